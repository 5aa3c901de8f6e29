//! Reads the messages, the tools and the response format of a chat request.

use ferrofuse_lm::{Conversation, Message, ToolChoice};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::error::{ApiError, Result};
use super::fields::Fields;

const MAX_SCHEMA_BYTES: usize = 64 << 10;
const MAX_TOOLS: usize = 128;

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ResponseFormat {
    Text,
    JsonObject,
    JsonSchema { json_schema: NamedSchema },
}

#[derive(Deserialize)]
struct NamedSchema {
    #[serde(default)]
    schema: Map<String, Value>,
}

pub fn read(fields: &mut Fields) -> Result<Conversation> {
    let mut conversation = Conversation::default();
    let messages: Vec<Map<String, Value>> = fields.required("messages")?;
    if messages.is_empty() {
        return Err(ApiError::field("messages", "is empty"));
    }
    for (index, entry) in messages.into_iter().enumerate() {
        let message = message(entry).map_err(|problem| ApiError::field(&format!("messages[{index}]"), problem))?;
        conversation.messages.push(message);
    }
    conversation.tools = tools(fields)?;
    conversation.tool_choice = fields.optional("tool_choice")?.map_or(Ok(ToolChoice::Auto), tool_choice)?;
    conversation.single_call = fields.optional("parallel_tool_calls")? == Some(false);
    conversation.schema = match fields.optional("response_format")? {
        None | Some(ResponseFormat::Text) => None,
        Some(ResponseFormat::JsonObject) => Some(json!({"type": "object"})),
        Some(ResponseFormat::JsonSchema { json_schema }) => Some(json_schema.schema.into()),
    };
    conversation.schema.iter().try_for_each(|schema| check_size("response_format", schema))?;
    conversation.variables = fields.optional("chat_template_kwargs")?.unwrap_or_default();
    Ok(conversation)
}

/// A message as templates expect it: with plain text, and with the arguments of its calls as objects.
fn message(mut fields: Map<String, Value>) -> Result<Message, &'static str> {
    fields.retain(|_, value| !value.is_null() && value != &json!([]));
    let role = match fields.remove("role").as_ref().and_then(Value::as_str) {
        Some("developer") => "system".to_owned(),
        Some(role @ ("system" | "user" | "assistant" | "tool")) => role.to_owned(),
        _ => return Err("must have the role system, developer, user, assistant or tool"),
    };
    let content = match fields.remove("content") {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => {
            let texts = parts.iter().map(|part| part["text"].as_str().filter(|_| part["type"] == "text"));
            texts.collect::<Option<Vec<_>>>().ok_or("has a part that is not text; only text is supported")?.join("\n")
        }
        None if role == "assistant" => String::new(),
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
        Value::String(text) => serde_json::from_str(&text).unwrap_or_default(),
        other => other,
    };
    if arguments.is_object() { Ok(()) } else { Err("has a tool call whose arguments are not a JSON object") }
}

fn tools(fields: &mut Fields) -> Result<Vec<Value>> {
    let tools: Vec<Value> = fields.optional("tools")?.unwrap_or_default();
    if tools.len() > MAX_TOOLS {
        return Err(ApiError::field("tools", format!("has more than {MAX_TOOLS} entries")));
    }
    for (index, tool) in tools.iter().enumerate() {
        let (field, parameters) = (format!("tools[{index}]"), &tool["function"]["parameters"]);
        let is_named = tool["function"]["name"].as_str().is_some_and(|name| !name.is_empty());
        if tool["type"] != "function" || !is_named || !(parameters.is_null() || parameters.is_object()) {
            return Err(ApiError::field(&field, "must be a function with a name, and any parameters as a schema"));
        }
        check_size(&field, parameters)?;
    }
    Ok(tools)
}

fn tool_choice(choice: Value) -> Result<ToolChoice> {
    match (choice.as_str(), choice["function"]["name"].as_str()) {
        (Some("auto"), _) => Ok(ToolChoice::Auto),
        (Some("none"), _) => Ok(ToolChoice::None),
        (Some("required"), _) => Ok(ToolChoice::Required),
        (_, Some(name)) => Ok(ToolChoice::Named(name.to_owned())),
        _ => Err(ApiError::field("tool_choice", "must be auto, none, required or a named function")),
    }
}

fn check_size(field: &str, schema: &Value) -> Result<()> {
    match schema.to_string().len() {
        ..=MAX_SCHEMA_BYTES => Ok(()),
        bytes => Err(ApiError::field(field, format!("has a schema of {bytes} bytes; the limit is {MAX_SCHEMA_BYTES}"))),
    }
}
