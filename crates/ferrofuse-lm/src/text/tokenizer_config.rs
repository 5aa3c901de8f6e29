//! What `tokenizer_config.json` and its legacy companions add to a `tokenizer.json`, as transformers reads them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tokenizers::{AddedToken, NormalizerWrapper};

use super::files::{TOKENIZER_CONFIG, TextFiles};
use super::token_bytes::is_byte_level;
use crate::checkpoint::Config;
use crate::checkpoint::files::{self, Object};
use crate::vocabularies::{bert_normalizer, sentence_piece_decoder};
use crate::{Error, Result, source};

pub(super) const LISTED_TOKENS: &str = "added_tokens_decoder";
/// The files that count only where the config has no [`LISTED_TOKENS`].
pub(super) const LEGACY_FILES: [&str; 2] = ["special_tokens_map.json", "added_tokens.json"];
/// Each of these is a list of special tokens, or an object of named ones.
const EXTRA_TOKENS: [&str; 2] = ["extra_special_tokens", "additional_special_tokens"];
const END_OF_TEXT: &str = "<|endoftext|>";
/// How Mistral's own tokenizer splits a text.
const TEKKEN: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);

pub(super) struct TokenizerConfig {
    path: PathBuf,
    fields: Object,
    /// Without `Fast`, and empty where transformers takes `tokenizer.json` as it is.
    class: String,
    /// The tokens of `added_tokens.json`, by id.
    legacy_tokens: BTreeMap<u64, String>,
}

impl TokenizerConfig {
    pub fn load(source: &TextFiles) -> Result<TokenizerConfig> {
        let (path, mut fields) = source.config_companion(TOKENIZER_CONFIG)?;
        let mut legacy_tokens = BTreeMap::new();
        if !fields.contains_key(LISTED_TOKENS) {
            let [token_map, added_tokens] = LEGACY_FILES.map(|name| source.config_companion(name));
            fields.extend(token_map?.1);
            let (path, added_tokens) = added_tokens?;
            for (token, id) in added_tokens {
                legacy_tokens.insert(id.as_u64().ok_or_else(|| Error::file(&path, format!("{id} is no id")))?, token);
            }
        }
        let class = fields.get("tokenizer_class").and_then(Value::as_str).unwrap_or_default();
        let mut class = class.trim_end_matches("Fast").to_owned();
        if class == "LlamaTokenizer" && is_mistral(&source.model)? {
            class.clear();
        }
        for &(name, token) in default_tokens(&class) {
            fields.entry(name).or_insert(token.into());
        }
        Ok(TokenizerConfig { path, fields, class, legacy_tokens })
    }

    /// The text of the special tokens that have names, such as `eos_token`.
    pub fn named_tokens(&self) -> Object {
        let with_text = |(name, token): (&String, &Value)| Some((name.clone(), content(token)?.into()));
        self.named_entries().filter_map(with_text).collect()
    }

    fn named_entries(&self) -> impl Iterator<Item = (&String, &Value)> {
        const STANDARD: [&str; 7] =
            ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
        // The order decides the ids of tokens that are new.
        let standard = STANDARD.into_iter().filter_map(|name| self.fields.get_key_value(name));
        let own = self.fields.iter().filter(|(name, _)| name.ends_with("_token") && !STANDARD.contains(&name.as_str()));
        let extra = EXTRA_TOKENS.into_iter().filter_map(|field| self.fields.get(field)?.as_object()).flatten();
        standard.chain(own).chain(extra)
    }

    /// Makes a tokenizer from `tokenizer.json` what the config describes.
    pub fn apply(&self, tokenizer: &mut tokenizers::Tokenizer) -> Result<()> {
        let config = Config::from(self.fields.clone());
        let outcome = self.set_splitting(&config, tokenizer).and_then(|()| self.add_tokens(&config, tokenizer));
        outcome.map_err(|error| error.in_file(&self.path))
    }

    fn set_splitting(&self, config: &Config, tokenizer: &mut tokenizers::Tokenizer) -> Result<()> {
        if !config.get("fast_tokenizer_files").is_none_or(files::is_off) {
            return Err(Error::config("fast_tokenizer_files", "is set, and only tokenizer.json is read"));
        }
        tokenizer.set_encode_special_tokens(config.flag("split_special_tokens")?);
        let add_prefix_space: Option<bool> = config.optional("add_prefix_space")?;
        if !tokenizer.get_decoder().is_some_and(is_byte_level) {
            if self.class == "LlamaTokenizer" {
                set_metaspace(tokenizer, add_prefix_space.unwrap_or(true), config.flag("legacy")?)?;
            }
            if self.class == "BertTokenizer" {
                let is_on = |field| config.optional(field).map(|flag: Option<bool>| flag.unwrap_or(true));
                let strip_accents = config.optional("strip_accents")?;
                let normalizer =
                    bert_normalizer(is_on("do_lower_case")?, strip_accents, is_on("tokenize_chinese_chars")?);
                tokenizer
                    .with_normalizer(with_only("normalizer", &normalizer)?.get_normalizer().cloned())
                    .map_err(invalid)?;
            }
            return Ok(());
        }

        let mut steps = match json!(tokenizer.get_pre_tokenizer()) {
            Value::Null => return Ok(()),
            sequence if sequence["type"] == "Sequence" => sequence,
            step => json!({"type": "Sequence", "pretokenizers": [step]}),
        };
        let has_prefix_setting = ["GPT2Tokenizer", "Qwen2Tokenizer", "Qwen3_5Tokenizer"].contains(&self.class.as_str());
        let (add_prefix_space, fix_regex) =
            (add_prefix_space.filter(|_| has_prefix_setting), config.flag("fix_mistral_regex")?);
        let before = steps.clone();
        for step in steps["pretokenizers"].as_array_mut().into_iter().flatten() {
            match (step["type"].as_str(), add_prefix_space) {
                (Some("ByteLevel"), Some(adds)) => step["add_prefix_space"] = adds.into(),
                (Some("Split"), _) if fix_regex && is_mistral_vocabulary(tokenizer) => {
                    step["pattern"] = json!({"Regex": TEKKEN});
                }
                _ => {}
            }
        }
        if steps != before {
            tokenizer.with_pre_tokenizer(with_only("pre_tokenizer", &steps)?.get_pre_tokenizer().cloned());
        }
        Ok(())
    }

    /// Adds the listed tokens in the order of their ids, and then the special tokens that are still not among them.
    fn add_tokens(&self, config: &Config, tokenizer: &mut tokenizers::Tokenizer) -> Result<()> {
        let extra = EXTRA_TOKENS.into_iter().filter_map(|field| self.fields.get(field)?.as_array()).flatten();
        let special: Vec<&Value> = self.named_entries().map(|(_, token)| token).chain(extra).collect();
        let is_special = |token: &str| special.iter().any(|entry| content(entry) == Some(token));
        let is_added = |tokenizer: &tokenizers::Tokenizer, token: &str| {
            tokenizer.get_added_vocabulary().get_vocab().contains_key(token)
        };

        let mut listed = BTreeMap::new();
        for (&id, token) in self.legacy_tokens.iter().filter(|(_, token)| !is_added(tokenizer, token)) {
            listed.insert(id, AddedToken::from(token, is_special(token)));
        }
        for (id, entry) in config.optional::<Object>(LISTED_TOKENS)?.unwrap_or_default() {
            let invalid = || Error::config(LISTED_TOKENS, format!("has an invalid entry for `{id}`"));
            let token = added_token(&entry, entry["special"] == true).ok_or_else(invalid)?;
            listed.insert(id.parse().map_err(|_| invalid())?, token);
        }
        tokenizer.add_tokens(listed.into_values()).map_err(invalid)?;

        let special = special.iter().filter_map(|entry| added_token(entry, true));
        let new: Vec<AddedToken> = special.filter(|token| !is_added(tokenizer, &token.content)).collect();
        if !new.is_empty() {
            tokenizer.add_tokens(new).map_err(invalid)?;
        }
        Ok(())
    }
}

/// transformers ignores the tokenizer class that a Mistral's files name.
fn is_mistral(model: &Path) -> Result<bool> {
    let config = source::json_file(model, "config.json")?.unwrap_or_default();
    Ok(config.get("model_type").and_then(Value::as_str).is_some_and(|name| name.starts_with("mistral")))
}

/// `fix_mistral_regex` is also set on other models, to silence a warning. Only Tekken has this token.
fn is_mistral_vocabulary(tokenizer: &tokenizers::Tokenizer) -> bool {
    tokenizer.token_to_id("[INST]").is_some()
}

/// The special tokens that a class has unless its config names others.
fn default_tokens(class: &str) -> &'static [(&'static str, &'static str)] {
    match class {
        "LlamaTokenizer" => &[("unk_token", "<unk>"), ("bos_token", "<s>"), ("eos_token", "</s>")],
        "GPT2Tokenizer" => &[("unk_token", END_OF_TEXT), ("bos_token", END_OF_TEXT), ("eos_token", END_OF_TEXT)],
        "Qwen2Tokenizer" | "Qwen3_5Tokenizer" => {
            &[("unk_token", END_OF_TEXT), ("eos_token", END_OF_TEXT), ("pad_token", END_OF_TEXT)]
        }
        _ => &[],
    }
}

/// Says where SentencePiece puts a space before a text: nowhere, at its start, or also after each special token.
fn set_metaspace(tokenizer: &mut tokenizers::Tokenizer, add_prefix_space: bool, legacy: bool) -> Result<()> {
    let scheme = match (add_prefix_space, legacy) {
        (false, _) => "never",
        (true, false) => "first",
        (true, true) => "always",
    };
    let metaspace = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false});
    let decoder = sentence_piece_decoder(add_prefix_space);
    tokenizer.with_normalizer(None::<NormalizerWrapper>).map_err(invalid)?;
    tokenizer.with_pre_tokenizer(with_only("pre_tokenizer", &metaspace)?.get_pre_tokenizer().cloned());
    tokenizer.with_decoder(with_only("decoder", &decoder)?.get_decoder().cloned());
    Ok(())
}

/// An empty tokenizer that has one step, such as its `normalizer`, from that step's JSON.
///
/// The library has compiled the parser of a whole tokenizer. That of a single step is generic, and is very large.
fn with_only(step: &str, description: &Value) -> Result<tokenizers::Tokenizer> {
    let model = r#"{"type": "BPE", "vocab": {}, "merges": []}"#;
    format!(r#"{{"{step}": {description}, "model": {model}}}"#).parse().map_err(invalid)
}

/// A token is stored as text, or as an object with a `content`.
fn content(entry: &Value) -> Option<&str> {
    entry.as_str().or(entry["content"].as_str())
}

fn added_token(entry: &Value, special: bool) -> Option<AddedToken> {
    let token = AddedToken::from(content(entry)?, special);
    let normalized = entry["normalized"].as_bool().unwrap_or(token.normalized);
    let is = |flag: &str| entry[flag] == true;
    Some(token.single_word(is("single_word")).lstrip(is("lstrip")).rstrip(is("rstrip")).normalized(normalized))
}

fn invalid(error: impl std::fmt::Display) -> Error {
    Error::Invalid(error.to_string())
}
