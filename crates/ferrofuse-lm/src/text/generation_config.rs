//! Reads a model's generation config: its default sampling, its end tokens and its stop strings.

use std::path::PathBuf;

use serde_json::Value;

use super::files::TextFiles;
use crate::checkpoint::Config;
use crate::checkpoint::files::{self, Object};
use crate::{ChatTemplate, Error, GenerateOptions, Result, Sampling, Tokenizer, source};

pub(super) const GENERATION_CONFIG: &str = "generation_config.json";
const END_TOKENS: &str = "eos_token_id";
/// What transformers samples with where a config does not say.
const DEFAULT_TOP_K: i64 = 50;

const SUPPORTED: [&str; 8] =
    ["do_sample", "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "stop_strings", "suppress_tokens"];
/// The other settings that change transformers' tokens, each with the number that turns it off, if one does.
const UNSUPPORTED: [(&str, Option<f64>); 19] = [
    ("num_beams", Some(1.0)),
    ("penalty_alpha", Some(0.0)),
    ("guidance_scale", Some(1.0)),
    ("no_repeat_ngram_size", Some(0.0)),
    ("encoder_no_repeat_ngram_size", Some(0.0)),
    ("encoder_repetition_penalty", Some(1.0)),
    ("min_length", Some(0.0)),
    ("min_new_tokens", Some(0.0)),
    ("bad_words_ids", None),
    ("force_words_ids", None),
    ("constraints", None),
    ("sequence_bias", None),
    ("begin_suppress_tokens", None),
    ("forced_bos_token_id", None),
    ("forced_eos_token_id", None),
    ("exponential_decay_length_penalty", None),
    ("dola_layers", None),
    ("token_healing", None),
    ("watermarking_config", None),
];
/// The same, for those that count only with `do_sample`.
const UNSUPPORTED_FILTERS: [(&str, Option<f64>); 4] =
    [("typical_p", Some(1.0)), ("epsilon_cutoff", Some(0.0)), ("eta_cutoff", Some(0.0)), ("top_h", None)];

impl TextFiles {
    /// The default options of a reply. It ends at each end token that any of the files names.
    pub fn generate_options(&self, tokenizer: &Tokenizer, template: &ChatTemplate) -> Result<GenerateOptions> {
        let (path, fields) = self.generation_config()?;
        let mut options = parse(&fields.into()).map_err(|error| error.in_file(&path))?;
        let named = template.special_token("eos_token").and_then(|token| tokenizer.token_id(token));
        options.end_tokens.extend(named.filter(|token| !options.end_tokens.contains(token)));
        Ok(options)
    }

    /// The end tokens that the configs name, whatever else those hold.
    pub fn end_tokens(&self) -> Result<Vec<u32>> {
        Config::from(self.generation_config()?.1).token_ids(END_TOKENS)
    }

    /// The model's fields overlaid with the adapter's, with the end tokens of all configs; and the last file read.
    pub(super) fn generation_config(&self) -> Result<(PathBuf, Object)> {
        let config = source::config(&self.model)?;
        let mut layers = vec![match source::json_file(&self.model, GENERATION_CONFIG)? {
            Some(fields) => (source::json_path(&self.model, GENERATION_CONFIG), fields),
            None => (self.model.join("config.json"), settings_in(&config)),
        }];
        if let Some(path) = self.adapter.as_ref().map(|folder| folder.join(GENERATION_CONFIG)) {
            layers.extend(files::read_object(&path)?.map(|fields| (path, fields)));
        }

        let (mut merged, mut last_path, mut end_tokens) = (Object::new(), PathBuf::new(), Vec::new());
        for (path, fields) in layers {
            let own = Config::from(fields.clone()).token_ids(END_TOKENS).map_err(|error| error.in_file(&path))?;
            end_tokens.splice(..0, own);
            merged.extend(fields);
            last_path = path;
        }
        end_tokens.extend(config.token_ids(END_TOKENS)?);
        let mut seen = std::collections::HashSet::new();
        end_tokens.retain(|&token| seen.insert(token));
        if !end_tokens.is_empty() {
            merged.insert(END_TOKENS.to_owned(), end_tokens.into());
        }
        Ok((last_path, merged))
    }
}

/// A model without a generation config has its settings in `config.json`.
fn settings_in(config: &Config) -> Object {
    let others = UNSUPPORTED.into_iter().chain(UNSUPPORTED_FILTERS).map(|(field, _)| field);
    let fields = SUPPORTED.into_iter().chain(others);
    fields.filter_map(|field| Some((field.to_owned(), config.get(field)?.clone()))).collect()
}

fn parse(config: &Config) -> Result<GenerateOptions> {
    let (samples, plain) = (config.flag("do_sample")?, Sampling::default());
    for (field, off) in UNSUPPORTED.into_iter().chain(UNSUPPORTED_FILTERS.into_iter().filter(|_| samples)) {
        // A prompt counts towards `min_length`, and has a token at least.
        let has_no_effect = |value: &Value| field == "min_length" && value == 1;
        let is_on =
            |value: &&Value| !files::is_off(value) && (off.is_none() || value.as_f64() != off) && !has_no_effect(value);
        if let Some(value) = config.get(field).filter(is_on) {
            return Err(Error::config(field, format!("is {value}, which is not supported; remove it to do without")));
        }
    }
    let top_k = config.optional("top_k")?.or(samples.then_some(DEFAULT_TOP_K));
    let sampling = Sampling {
        suppressed_tokens: config.token_ids("suppress_tokens")?,
        repetition_penalty: config.optional("repetition_penalty")?.unwrap_or(plain.repetition_penalty),
        temperature: if samples { config.optional("temperature")?.unwrap_or(1.0) } else { 0.0 },
        top_k: top_k.and_then(|count: i64| count.try_into().ok()).unwrap_or(plain.top_k),
        top_p: config.optional("top_p")?.unwrap_or(plain.top_p),
        min_p: config.optional("min_p")?.unwrap_or(plain.min_p),
        ..plain
    };
    sampling.check()?;
    let stop = match config.get("stop_strings") {
        Some(Value::String(stop)) => vec![stop.clone()],
        _ => config.optional("stop_strings")?.unwrap_or_default(),
    };
    // The name is mlx-lm's, to which 0 means all tokens.
    let penalty_window = config.optional("repetition_context_size")?.filter(|&tokens: &usize| tokens > 0);
    Ok(GenerateOptions {
        sampling,
        penalty_window,
        stop,
        end_tokens: config.token_ids(END_TOKENS)?,
        ..GenerateOptions::default()
    })
}
