//! Reads a message in OpenAI's format, as requests and data files hold them.

use serde_json::{Map, Value, json};

use crate::{Error, Message, Result};

impl Message {
    /// Converts a message of OpenAI's API to what templates expect: plain text, `system` for `developer`, and the
    /// arguments of calls as objects where they parse. An error's text is a predicate, such as "must have a content",
    /// for the caller to put after its name for the message.
    pub fn from_openai(fields: Map<String, Value>) -> Result<Message> {
        message(fields).map_err(|problem| Error::Invalid(problem.to_owned()))
    }
}

fn message(mut fields: Map<String, Value>) -> Result<Message, &'static str> {
    fields.retain(|key, value| !value.is_null() && (key == "content" || value != &json!([])));
    let role = match fields.remove("role").as_ref().and_then(Value::as_str) {
        Some("developer") => "system".to_owned(),
        Some(role @ ("system" | "user" | "assistant" | "tool")) => role.to_owned(),
        _ => return Err("must have the role system, developer, user, assistant or tool"),
    };
    let content = match fields.remove("content") {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => {
            let texts = parts.iter().map(|part| match part["type"].as_str() {
                Some(kind @ ("text" | "refusal")) => part[kind].as_str(),
                _ => None,
            });
            texts.collect::<Option<Vec<_>>>().ok_or("has a part that is not text; only text is supported")?.join("\n")
        }
        None if role == "assistant" => fields.get("refusal").and_then(Value::as_str).unwrap_or_default().to_owned(),
        _ => return Err("must have a content that is a string or a list of parts"),
    };
    if fields.contains_key("function_call") || fields.contains_key("audio") {
        return Err("has a `function_call` or `audio`, which are not supported");
    }
    if let Some(calls) = fields.get_mut("tool_calls") {
        calls.as_array_mut().ok_or("has `tool_calls` that are not a list")?.iter_mut().try_for_each(parse_arguments)?;
    }
    let mut message = Message::new(role, content);
    message.extra = fields;
    Ok(message)
}

fn parse_arguments(call: &mut Value) -> Result<(), &'static str> {
    let function = call.get_mut("function").filter(|function| function["name"].is_string());
    let arguments = &mut function.ok_or("has a tool call without a function's name")?["arguments"];
    *arguments = match arguments.take() {
        Value::Null => json!({}),
        Value::String(text) if text.trim().is_empty() => json!({}),
        // Invalid JSON is kept as text: the model may have written it, and the client may have replied with an error.
        Value::String(text) => serde_json::from_str(&text).map_or(Value::String(text), Value::Object),
        object @ Value::Object(_) => object,
        _ => return Err("has a tool call whose arguments are neither a string nor an object"),
    };
    Ok(())
}
