//! Reads and writes LoRA adapters in PEFT's format.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use ferrofuse::{Array, DType, io};
use ferrofuse_nn::{Linear, Lora, Module, Parameters};
use regex::Regex;
use serde_json::{Value, json};

use crate::checkpoint::files::{self, Object};
use crate::checkpoint::{Config, Tensors};
use crate::{Decoder, Error, Result};

pub(crate) const CONFIG_FILE: &str = "adapter_config.json";
pub(crate) const WEIGHTS_FILE: &str = "adapter_model.safetensors";
/// What PEFT puts before a model's own names.
const PREFIX: &str = "base_model.model.";
/// PEFT saves the head's own weight with its factors, and loads it in the place of the model's.
const SAVED_HEAD: &str = "lm_head.base_layer.weight";
/// Settings that change what an adapter computes, when they are on.
const VARIANTS: [&str; 8] = [
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "lora_bias",
    "layer_replication",
    "alora_invocation_tokens",
    "arrow_config",
    "target_parameters",
];
/// Ways to start training that also change the base model, so that the factors alone do not give the result.
const BASE_CHANGING_STARTS: [&str; 5] = ["pissa", "olora", "corda", "loftq", "lora_ga"];

/// An adapter's files, with its tensors still lazy.
pub(crate) struct Adapter {
    path: PathBuf,
    scales: Scales,
    factors: Parameters,
    head: Option<Array>,
}

impl Adapter {
    /// Opens the adapter in `folder`, on the current device.
    pub fn open(folder: &Path) -> Result<Adapter> {
        let (scales, path) = (Scales::read(&folder.join(CONFIG_FILE))?, folder.join(WEIGHTS_FILE));
        let mut factors = read_tensors(&path)?;
        Ok(Adapter { head: factors.remove(SAVED_HEAD), path, scales, factors })
    }

    /// Gives a checkpoint a head that is apart from its embedding, if the adapter has factors for one.
    pub fn provide_head(&mut self, config: &mut Config, tensors: Option<&mut Tensors>) -> Result<()> {
        if !self.factors.keys().any(|name| name.starts_with("lm_head.")) {
            return Ok(());
        }
        match (tensors, self.head.take()) {
            (Some(tensors), Some(head)) => tensors.replace_head(head),
            (Some(tensors), None) if config.flag("tie_word_embeddings")? => tensors.untie_head(),
            _ => {}
        }
        config.set("tie_word_embeddings", false);
        Ok(())
    }

    /// Puts the factors, in `f32`, beside the weights of `decoder`.
    pub fn attach(self, decoder: &mut Decoder) -> Result<()> {
        let Adapter { path, scales, mut factors, .. } = self;
        decoder.try_update(|name, layer: &mut Linear| {
            let mut factor = |letter| Some(factors.remove(&format!("{name}.lora_{letter}.weight"))?.astype(DType::F32));
            let misfit = |problem: &str| Error::file(&path, format!("`{name}`: {problem}"));
            match (factor('A'), factor('B')) {
                (None, None) => Ok(()),
                (Some(down), Some(up)) => {
                    let scale = scales.of(name, down.shape().first().copied().unwrap_or(1));
                    let outcome = layer.adapt(Lora::new(down, up, scale));
                    outcome.map_err(|error| misfit(&format!("{error}; is the adapter for another model?")))
                }
                _ => Err(misfit("one of the two factors is missing")),
            }
        })?;
        let surplus = |name| format!("`{name}` is not a LoRA factor of one of this model's linear layers");
        factors.keys().next().map_or(Ok(()), |name| Err(Error::file(&path, surplus(name))))
    }
}

/// The tensors under the model's names. Those of a vision tower play no part in text.
fn read_tensors(path: &Path) -> Result<Parameters> {
    if !path.exists() && path.with_extension("bin").exists() {
        return Err(Error::file(
            path,
            "the file is missing, and pickles are not read; save the adapter as safetensors",
        ));
    }
    let own_name = |name: &str| name.trim_start_matches(PREFIX).replacen("model.language_model.", "model.", 1);
    let renamed = io::load_safetensors(path)?.into_iter().map(|(name, x)| (own_name(&name), x));
    let tensors: Parameters = renamed.filter(|(name, _)| !name.starts_with("model.visual.")).collect();
    if tensors.is_empty() {
        return Err(Error::file(path, "it holds no factors for the text model"));
    }
    Ok(tensors)
}

/// What an adapter's config says of the factor that each layer's product is multiplied by.
struct Scales {
    alpha: f64,
    /// The layers that have an alpha of their own. The first pattern that matches counts.
    patterns: Vec<(Regex, f64)>,
    by_root_of_rank: bool,
}

impl Scales {
    fn read(path: &Path) -> Result<Scales> {
        let fields = files::read_object(path)?.ok_or_else(|| files::missing(path))?;
        if fields.contains_key("lora_parameters") {
            let remedy = "merge it into its model with `mlx_lm.fuse`, and load the result";
            return Err(Error::file(path, format!("this adapter is in mlx-lm's format, not PEFT's; {remedy}")));
        }
        if let Some(field) = unsupported_field(&fields) {
            let value = fields.get(field).unwrap_or(&Value::Null);
            return Err(Error::file(path, format!("`{field}` is {value}, but only plain LoRA is supported")));
        }
        Scales::parse(&fields.into()).map_err(|error| error.in_file(path))
    }

    fn parse(config: &Config) -> Result<Scales> {
        let pattern = |(layers, alpha): (String, Value)| {
            let regex = Regex::new(&format!(r"^(.*\.)?({layers})$")).ok();
            let unreadable = || Error::config("alpha_pattern", format!("has an invalid entry for `{layers}`"));
            regex.zip(alpha.as_f64()).ok_or_else(unreadable)
        };
        let patterns: Object = config.optional("alpha_pattern")?.unwrap_or_default();
        Ok(Scales {
            alpha: config.required("lora_alpha")?,
            patterns: patterns.into_iter().map(pattern).collect::<Result<_>>()?,
            by_root_of_rank: config.flag("use_rslora")?,
        })
    }

    fn of(&self, layer: &str, rank: usize) -> f64 {
        let own = self.patterns.iter().find(|(pattern, _)| pattern.is_match(layer));
        let (alpha, rank) = (own.map_or(self.alpha, |&(_, alpha)| alpha), rank.max(1) as f64);
        alpha / if self.by_root_of_rank { rank.sqrt() } else { rank }
    }
}

fn unsupported_field(fields: &Object) -> Option<&'static str> {
    let text = |field| fields.get(field).and_then(Value::as_str).unwrap_or_default().to_lowercase();
    let is_off = |value: &Value| value.is_null() || value == false || value.as_array().is_some_and(Vec::is_empty);
    if text("peft_type") != "lora" {
        return Some("peft_type");
    }
    if BASE_CHANGING_STARTS.iter().any(|start| text("init_lora_weights").starts_with(start)) {
        return Some("init_lora_weights");
    }
    VARIANTS.into_iter().find(|&field| !fields.get(field).is_none_or(is_off))
}

/// The factors in a decoder, under the names that they have there.
pub(crate) fn factors(decoder: &Decoder) -> Parameters {
    let is_factor = |(name, _): &(String, &Array)| name.contains(".lora_");
    decoder.parameters().into_iter().filter(is_factor).map(|(name, factor)| (name, factor.clone())).collect()
}

/// Writes [`factors`] as an adapter's weights.
pub(crate) fn write_weights(path: &Path, factors: &Parameters) -> Result<()> {
    let named = factors.iter().map(|(name, factor)| (format!("{PREFIX}{name}"), factor));
    Ok(io::save_safetensors_with_metadata(path, named, [("format", "pt")])?)
}

/// The config of the adapter that `decoder` has, over the model called `base`.
pub(crate) fn config(decoder: &Decoder, base: &str) -> Value {
    let sizes = |(name, lora): (String, &Lora)| (name, (lora.rank(), lora.scale() * lora.rank() as f64));
    let layers: BTreeMap<String, (usize, f64)> = decoder.find().into_iter().map(sizes).collect();
    let (rank, alpha) = layers.values().next().copied().unwrap_or_default();
    let others = || layers.iter().filter(|&(_, &own)| own != (rank, alpha));
    let number = |x: f64| if x.fract() == 0.0 { json!(x as i64) } else { json!(x) };

    // A short name stands for every layer that ends in it.
    let short = |name: &String| name.rsplit('.').next().unwrap_or_default().to_owned();
    let mut targets: BTreeSet<String> = layers.keys().map(short).collect();
    if decoder.find::<Linear>().iter().any(|(name, _)| targets.contains(&short(name)) && !layers.contains_key(name)) {
        targets = layers.keys().cloned().collect();
    }
    json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": number(alpha),
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": targets,
        "rank_pattern": Object::from_iter(others().map(|(name, own)| (name.clone(), own.0.into()))),
        "alpha_pattern": Object::from_iter(others().map(|(name, own)| (name.clone(), number(own.1)))),
        "inference_mode": true,
    })
}
