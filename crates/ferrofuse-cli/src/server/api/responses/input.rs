//! Gathers the input items of a response, and reads them as a conversation.

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::item::decode_reasoning;
use super::tools::{CUSTOM_PARAMETER, flat_name};
use crate::server::ServedModel;
use crate::server::content::{Content, text};
use crate::server::conversation::History;
use crate::server::error::{ApiError, Result};
use crate::server::fields::{Fields, typed};

/// What hosted tools leave in a history that began with OpenAI's own models.
const HOSTED: [&str; 6] =
    ["web_search_", "file_search_", "code_interpreter_", "image_generation_", "tool_search_", "mcp_"];

#[derive(Deserialize)]
struct Call {
    call_id: String,
    name: String,
    namespace: Option<String>,
    /// A function's arguments, or a custom tool's input.
    #[serde(alias = "input")]
    arguments: String,
}

#[derive(Deserialize)]
struct CallOutput {
    call_id: String,
    output: Value,
}

/// An item, and what an error calls it.
pub struct Item {
    pub name: String,
    pub value: Value,
}

/// The items of the previous response, and then those of the input, with references replaced by what they refer to.
pub fn items(served: &ServedModel, fields: &mut Fields) -> Result<Vec<Item>> {
    let store = &served.store;
    let limit = served.max_body_bytes;
    let input = match fields.optional("input")? {
        None if fields.peek("previous_response_id").is_none() => return Err(ApiError::field("input", "is missing")),
        None => Vec::new(),
        Some(Value::String(text)) => vec![json!({"role": "user", "content": text})],
        Some(items) => typed("input", items)?,
    };
    let previous = fields
        .optional::<String>("previous_response_id")?
        .map(|id| store.conversation(&id).ok_or_else(not_found))
        .transpose()?;
    // What comes from the store has the limits of a body.
    let mut bytes = 0;
    let mut parse_stored = |json: &str| {
        bytes += json.len();
        if bytes > limit {
            let problem = format!("the stored items that the request refers to are over {limit} bytes");
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, problem));
        }
        fields.count_embedded(json)?;
        serde_json::from_str::<Value>(json).map_err(ApiError::internal)
    };
    let mut items = Vec::new();
    for json in previous.iter().flat_map(|previous| previous.lines()) {
        items.push(Item { name: "previous_response_id".to_owned(), value: parse_stored(json)? });
    }
    for (index, mut value) in input.into_iter().enumerate() {
        let name = format!("input[{index}]");
        let is_reference = value["type"] == "item_reference" || value["type"].is_null() && value["role"].is_null();
        if let Some(id) = value["id"].as_str().filter(|_| is_reference) {
            value = parse_stored(
                &store.item(id).ok_or_else(|| ApiError::field(&name, "refers to an item that is not stored"))?,
            )?;
        }
        items.push(Item { name, value });
    }
    Ok(items)
}

fn not_found() -> ApiError {
    let problem = "names a response that was not found; send the whole conversation as `input`";
    ApiError::field("previous_response_id", problem).code("previous_response_not_found")
}

/// Adds the items to a history.
pub fn add_to_history(history: &mut History, items: Vec<Item>) -> Result<()> {
    for Item { name, mut value } in items {
        match value["type"].as_str().unwrap_or("message") {
            "message" => match value["role"].as_str().map(str::to_owned).as_deref() {
                Some(role @ ("system" | "developer" | "user" | "assistant")) => {
                    history.add_content(&name, role, Content::read(&name, value["content"].take())?)?;
                }
                _ => return Err(ApiError::field(&name, "must have the role system, developer, user or assistant")),
            },
            "reasoning" => reasoning(&name, value)?.into_iter().for_each(|text| history.add_reasoning(text)),
            kind @ ("function_call" | "custom_tool_call") => {
                let is_custom = kind == "custom_tool_call";
                let call: Call = typed(&name, value)?;
                let arguments =
                    if is_custom { json!({CUSTOM_PARAMETER: call.arguments}) } else { call.arguments.into() };
                history.add_tool_call(call.call_id, flat_name(call.namespace.as_deref(), &call.name), arguments);
            }
            "function_call_output" | "custom_tool_call_output" => {
                let result: CallOutput = typed(&name, value)?;
                history.add_tool_result(result.call_id, Content::read(&name, result.output)?);
            }
            // These are read with the other tools.
            "additional_tools" => {}
            kind if HOSTED.iter().any(|prefix| kind.starts_with(prefix)) => {}
            kind => return Err(ApiError::unsupported(&name, format!("has the type {kind}, which is not supported"))),
        }
    }
    Ok(())
}

/// Clients differ in which of its three forms they send back.
fn reasoning(name: &str, mut item: Value) -> Result<Option<String>> {
    let encoded = item["encrypted_content"].as_str().and_then(decode_reasoning).unwrap_or_default();
    let forms = [text(name, item["content"].take())?, encoded, text(name, item["summary"].take())?];
    Ok(forms.into_iter().find(|text| !text.is_empty()))
}
