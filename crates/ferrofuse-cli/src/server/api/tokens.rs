//! `/tokenize` and `/detokenize`, in the shapes of both vLLM and llama.cpp.

use serde_json::{Value, json};

use super::chat;
use crate::server::ServedModel;
use crate::server::body::RequestParser;
use crate::server::error::{ApiError, Result};
use crate::server::fields::{Fields, SpecialFields};
use crate::server::lazy_json::LazyJson;
use crate::server::prompts::Prompt;

pub const TOKENIZE: RequestParser<LazyJson> = RequestParser { special: SpecialFields::NONE, read: tokenize };
pub const DETOKENIZE: RequestParser<LazyJson> =
    RequestParser { special: SpecialFields { prompts: Some("tokens"), kept: &[] }, read: detokenize };

fn tokenize(served: &ServedModel, mut fields: Fields) -> Result<LazyJson> {
    let tokenizer = served.tokenizer()?.clone();
    let with_pieces = fields.flag("with_pieces")?;
    let tokens = if fields.peek("messages").is_some() {
        let conversation = chat::read_conversation(&mut fields)?;
        fields.finish()?;
        served.format()?.prompt(&conversation)?
    } else {
        let name = fields.name(&["prompt", "content"]);
        let switch = fields.name(&["add_special_tokens", "add_special"]);
        let text: String = fields.required(name)?;
        // By default vLLM adds the start token, and llama.cpp does not.
        let adds_special = fields.optional(switch)?.unwrap_or(name == "prompt");
        fields.finish()?;
        if adds_special { tokenizer.encode_in_pieces(&text)? } else { tokenizer.encode_verbatim_in_pieces(&text)? }
    };
    let entry = move |token: u32| match with_pieces.then(|| String::from_utf8(tokenizer.token_bytes(token))) {
        None => Value::from(token),
        Some(Ok(piece)) => json!({"id": token, "piece": piece}),
        Some(Err(part_of_character)) => json!({"id": token, "piece": part_of_character.as_bytes()}),
    };
    let object = json!({"count": tokens.len(), "max_model_len": served.context, "tokens": []});
    Ok(LazyJson::with_field(object, "tokens", LazyJson::list(tokens.into_iter().map(entry).map(LazyJson::Value))))
}

fn detokenize(served: &ServedModel, mut fields: Fields) -> Result<LazyJson> {
    let Ok([Prompt::Tokens(tokens)]) = <[Prompt; 1]>::try_from(fields.prompts()?) else {
        return Err(ApiError::field("tokens", "must be a list of token ids"));
    };
    fields.finish()?;
    let limit = served.max_listed_tokens();
    if tokens.len() > limit {
        return Err(ApiError::field("tokens", format!("has more than {limit} entries")));
    }
    if let Some(token) = tokens.iter().find(|&&token| token as usize >= served.vocabulary) {
        return Err(ApiError::field("tokens", format!("has {token}, outside the vocabulary of {}", served.vocabulary)));
    }
    let text = served.tokenizer()?.decode_verbatim(&tokens)?;
    Ok(LazyJson::Value(json!({"prompt": text, "content": text})))
}
