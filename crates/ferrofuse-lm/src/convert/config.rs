//! The config of a converted model, which transformers and mlx-lm must both read right.

use std::path::Path;

use ferrofuse::DType;
use ferrofuse_nn::{Linear, Module};
use serde_json::{Value, json};

use crate::architecture::Export;
use crate::checkpoint::Config;
use crate::checkpoint::files::Object;
use crate::quantization::Scheme;
use crate::{Model, Result, source};

/// These describe how the source was stored.
const OUTDATED: [&str; 4] = ["quantization", "quantization_config", "torch_dtype", "transformers_weights"];
/// These are looked for outside a `text_config`.
const OUTER: [&str; 3] = ["architectures", "bos_token_id", "eos_token_id"];

pub(super) fn new(source: &Path, model: &Model, export: &Export, scheme: Option<Scheme>) -> Result<Config> {
    let mut config = source::json_file(source, "config.json")?.unwrap_or_default();
    config.retain(|field, _| !OUTDATED.contains(&field.as_str()));
    if export.nests_config {
        config = as_whole_model(config);
    }

    let has_head = model.decoder().find::<Linear>().iter().any(|(layer, _)| layer == "lm_head");
    let dtype = match model.dtype() {
        DType::BF16 => "bfloat16",
        DType::F16 => "float16",
        _ => "float32",
    };
    let shared = [("dtype".to_owned(), json!(dtype)), ("tie_word_embeddings".to_owned(), json!(!has_head))];
    config.extend(shared.clone());
    let text = match config.get_mut("text_config") {
        Some(Value::Object(text)) => text,
        _ => &mut config,
    };
    text.extend(shared);
    add_legacy_fields(text);
    let mut exported = Config::from(text.clone());
    (export.config)(&mut exported)?;
    *text = exported.into();
    if let Some(Scheme { bits, group }) = scheme {
        config.insert("quantization".to_owned(), json!({"group_size": group, "bits": bits, "mode": "affine"}));
    }
    Ok(config.into())
}

/// mlx-lm knows a text model only by the `model_type` of the multimodal one, for which transformers expects a
/// `text_config`.
fn as_whole_model(config: Object) -> Object {
    let model_type = config.get("model_type").and_then(Value::as_str);
    let Some(name) = model_type.and_then(|name| name.strip_suffix("_text")) else { return config };
    let mut whole: Object = config.clone().into_iter().filter(|(field, _)| OUTER.contains(&field.as_str())).collect();
    whole.insert("model_type".to_owned(), name.into());
    whole.insert("text_config".to_owned(), config.into());
    whole
}

/// Repeats some fields under the legacy names that mlx-lm reads. It would otherwise silently use its defaults.
fn add_legacy_fields(config: &mut Object) {
    let rope_config = config.get("rope_parameters").cloned().unwrap_or_default();
    let is_scaled = rope_config["rope_type"].as_str().is_some_and(|kind| kind != "default");
    let legacy = [
        ("num_experts", config.get("num_local_experts").cloned()),
        ("rope_theta", rope_config.get("rope_theta").cloned()),
        ("rope_scaling", is_scaled.then_some(rope_config)),
    ];
    for (name, value) in legacy {
        if config.get(name).is_none_or(Value::is_null) {
            config.extend(value.map(|value| (name.to_owned(), value)));
        }
    }
}
