//! Reads how an embedding model is used: from sentence-transformers' files, or from a GGUF file's pooling type.

use std::collections::BTreeMap;
use std::path::{Component, Path};

use ferrofuse::io::{self, GgufValue};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::checkpoint::files::{self, Object};
use crate::{Error, Result, gguf};

const MODULES: &str = "modules.json";
const TRANSFORMER_CONFIG: &str = "sentence_bert_config.json";
const MODEL_CONFIG: &str = "config_sentence_transformers.json";

/// Each mode's name, and the flag that older files set for it.
const MODES: [(&str, &str, Mode); 5] = [
    ("cls", "pooling_mode_cls_token", Mode::First),
    ("lasttoken", "pooling_mode_lasttoken", Mode::Last),
    ("mean", "pooling_mode_mean_tokens", Mode::Mean),
    ("mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens", Mode::ScaledSum),
    ("max", "pooling_mode_max_tokens", Mode::Max),
];

#[derive(Clone, Copy, Default)]
pub(super) enum Mode {
    First,
    Last,
    #[default]
    Mean,
    ScaledSum,
    Max,
}

#[derive(Clone, Default)]
pub(super) struct EmbeddingConfig {
    pub mode: Mode,
    /// Whether the tokens of a prompt are left out of the pooling.
    pub skips_prompt: bool,
    pub normalises: bool,
    pub max_tokens: Option<usize>,
    pub lower_case: bool,
    pub prompts: Prompts,
}

/// What `config_sentence_transformers.json` says.
#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub(super) struct Prompts {
    #[serde(rename = "prompts")]
    pub by_name: BTreeMap<String, Option<String>>,
    pub default_prompt_name: Option<String>,
    pub truncate_dim: Option<usize>,
}

#[derive(Deserialize)]
struct Module {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TransformerConfig {
    max_seq_length: Option<usize>,
    do_lower_case: bool,
    modality_config: Object,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct TokenizerLimit {
    /// A tokenizer without a limit has 1e30.
    model_max_length: Option<f64>,
}

/// Whether a file of a repository is one that [`EmbeddingConfig::read`] may need.
#[cfg(feature = "hub")]
pub(crate) fn is_config_file(name: &str) -> bool {
    [MODULES, TRANSFORMER_CONFIG, MODEL_CONFIG].contains(&name) || name.ends_with("_Pooling/config.json")
}

impl EmbeddingConfig {
    /// `None` if the model is not published as an embedding model.
    pub fn read(model: &Path) -> Result<Option<EmbeddingConfig>> {
        if gguf::is_file(model) {
            return EmbeddingConfig::of_gguf(model);
        }
        let path = model.join(MODULES);
        let Some(text) = files::read_text(&path)? else { return Ok(None) };
        let modules: Vec<Module> = serde_json::from_str(&text).map_err(|error| Error::file(&path, error))?;
        let classes: Vec<&str> = modules.iter().filter_map(|module| module.class.rsplit('.').next()).collect();
        let (["Transformer", "Pooling"] | ["Transformer", "Pooling", "Normalize"]) = classes[..] else {
            let problem = "only a Transformer, a Pooling and perhaps a Normalize are supported";
            return Err(Error::file(&path, format!("its modules are {}, and {problem}", classes.join(", "))));
        };
        let is_inside = Path::new(&modules[1].path).components().all(|part| matches!(part, Component::Normal(_)));
        if !modules[0].path.is_empty() || !is_inside {
            return Err(Error::file(&path, "the Transformer must be this folder, and the Pooling inside it"));
        }

        let transformer: TransformerConfig = read(&model.join(TRANSFORMER_CONFIG))?;
        if transformer.modality_config.contains_key("message") {
            let problem = "`modality_config` sends texts through the chat template, which is not supported";
            return Err(Error::file(&model.join(TRANSFORMER_CONFIG), problem));
        }
        let TokenizerLimit { model_max_length } = read(&model.join("tokenizer_config.json"))?;
        let path = model.join(&modules[1].path).join("config.json");
        let pooling = files::read_object(&path)?.ok_or_else(|| files::missing(&path))?;
        Ok(Some(EmbeddingConfig {
            mode: mode(&pooling).map_err(|problem| Error::file(&path, problem))?,
            skips_prompt: pooling.get("include_prompt") == Some(&Value::Bool(false)),
            normalises: modules.len() == 3,
            max_tokens: transformer.max_seq_length.or(model_max_length.map(|length| length as usize)),
            lower_case: transformer.do_lower_case,
            prompts: read(&model.join(MODEL_CONFIG))?,
        }))
    }

    /// Vectors are normalised, as llama.cpp does by default.
    fn of_gguf(path: &Path) -> Result<Option<EmbeddingConfig>> {
        let metadata = io::load_gguf_metadata(path)?;
        let architecture = metadata.get("general.architecture").and_then(GgufValue::as_str).unwrap_or_default();
        let key = format!("{architecture}.pooling_type");
        let mode = match metadata.get(&key).and_then(GgufValue::as_integer) {
            None | Some(0) => return Ok(None),
            Some(1) => Mode::Mean,
            Some(2) => Mode::First,
            Some(3) => Mode::Last,
            Some(other) => return Err(Error::file(path, format!("`{key}` is {other}, which gives no embedding"))),
        };
        Ok(Some(EmbeddingConfig { mode, normalises: true, ..EmbeddingConfig::default() }))
    }
}

/// A JSON file's fields, or their defaults if there is no such file.
fn read<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let fields = files::read_object(path)?.unwrap_or_default();
    serde_json::from_value(Value::Object(fields)).map_err(|error| Error::file(path, error))
}

fn mode(pooling: &Object) -> Result<Mode, String> {
    let is_set = |(key, value): &(&String, &Value)| key.starts_with("pooling_mode_") && **value == true;
    let names: Vec<&str> = match pooling.get("pooling_mode") {
        Some(Value::Array(names)) => names.iter().filter_map(Value::as_str).collect(),
        Some(Value::String(name)) => vec![name],
        _ => pooling.iter().filter(is_set).map(|(flag, _)| flag.as_str()).collect(),
    };
    let found = MODES.iter().find(|&&(name, flag, _)| names == [name] || names == [flag]);
    found.map(|&(_, _, mode)| mode).or(names.is_empty().then_some(Mode::Mean)).ok_or_else(|| {
        let known = MODES.map(|(name, ..)| name).join(", ");
        format!("the pooling is `{}`, and only one of {known} is supported", names.join("` with `"))
    })
}
