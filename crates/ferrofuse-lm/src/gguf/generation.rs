//! Makes a model's generation config from a GGUF file's metadata.

use serde_json::json;

use super::{Metadata, Vocabulary, object};
use crate::Result;
use crate::checkpoint::files::Object;

const SAMPLING: [(&str, &str); 4] =
    [("temp", "temperature"), ("top_k", "top_k"), ("top_p", "top_p"), ("min_p", "min_p")];
/// The latest tokens that llama.cpp penalises, unless a file says how many.
const PENALTY_WINDOW: i64 = 64;

pub(super) fn config(metadata: Metadata) -> Result<Object> {
    check_supported(metadata)?;
    let given = metadata.fields("general.sampling", &SAMPLING)?;
    let mut fields = Object::new();
    if !given.is_empty() {
        // llama.cpp's defaults stand for the settings that the file leaves out.
        fields = object(json!({"do_sample": true, "temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}));
        fields.extend(given);
    }
    let penalty = metadata.fields("general.sampling", &[("penalty_repeat", "repetition_penalty")])?;
    let window = metadata.integer("general.sampling.penalty_last_n").unwrap_or(PENALTY_WINDOW);
    if !penalty.is_empty() && window != 0 {
        fields.extend(penalty);
        fields.extend((window > 0).then(|| ("repetition_context_size".to_owned(), window.into())));
    }
    if let Some(tokens) = metadata.integers("tokenizer.ggml.suppress_tokens") {
        fields.insert("suppress_tokens".to_owned(), tokens.into());
    }
    fields.insert("eos_token_id".to_owned(), Vocabulary::read(metadata)?.end_tokens.into());
    Ok(fields)
}

/// Fails on a key that turns on one of llama.cpp's samplers that there is none of here.
fn check_supported(metadata: Metadata) -> Result<()> {
    let is_on = |key: &&str| {
        metadata.number(key).is_some_and(|value| value != 0.0)
            || metadata.text(key).is_some_and(|text| !text.is_empty())
    };
    let keys = ["general.sampling.mirostat", "general.sampling.xtc_probability", "general.sampling.sequence"];
    let refuse = |key| Err(metadata.error(key, "is set, which is not supported; remove it to do without"));
    keys.into_iter().find(is_on).map_or(Ok(()), refuse)
}
