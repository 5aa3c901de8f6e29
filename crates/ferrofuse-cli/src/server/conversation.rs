//! Reads the messages, the tools and the response format of a chat request.

use ferrofuse_lm::{Conversation, Message, ToolChoice};
use serde_json::{Map, Value, json};

use super::error::{ApiError, Result};
use super::fields::Fields;

const MAX_SCHEMA_BYTES: usize = 64 << 10;
const MAX_TOOLS: usize = 128;

pub fn read(fields: &mut Fields) -> Result<Conversation> {
    let mut conversation = Conversation::default();
    let messages: Vec<Map<String, Value>> = fields.required("messages")?;
    if messages.is_empty() {
        return Err(ApiError::field("messages", "is empty"));
    }
    for (index, entry) in messages.into_iter().enumerate() {
        let calls = entry.get("tool_calls").and_then(Value::as_array).into_iter().flatten();
        let mut arguments = calls.filter_map(|call| call["function"]["arguments"].as_str());
        arguments.try_for_each(|json| fields.count_embedded(json))?;
        let message =
            Message::from_openai(entry).map_err(|problem| ApiError::field(&format!("messages[{index}]"), problem))?;
        conversation.messages.push(message);
    }
    conversation.tools = tools(fields)?;
    conversation.tool_choice = fields.optional("tool_choice")?.map_or(Ok(ToolChoice::Auto), tool_choice)?;
    conversation.single_call = fields.optional("parallel_tool_calls")? == Some(false);
    conversation.schema = fields.optional("response_format")?.map_or(Ok(None), response_schema)?;
    conversation.schema.iter().try_for_each(|schema| check_size("response_format", schema))?;
    conversation.variables = variables(fields)?;
    Ok(conversation)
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

fn response_schema(format: Value) -> Result<Option<Value>> {
    let field = "response_format";
    match format["type"].as_str() {
        Some("text") => check_keys(field, &format, &["type"]).map(|()| None),
        Some("json_object") => check_keys(field, &format, &["type"]).map(|()| Some(json!({"type": "object"}))),
        Some("json_schema") => {
            check_keys(field, &format, &["type", "json_schema"])?;
            let named = &format["json_schema"];
            check_keys("response_format.json_schema", named, &["name", "description", "strict", "schema"])?;
            Ok(Some(if named["schema"].is_null() { json!({}) } else { named["schema"].clone() }))
        }
        _ => Err(ApiError::field(field, "must have the type text, json_object or json_schema")),
    }
}

/// A schema in the wrong place must not pass for one that is enforced.
fn check_keys(field: &str, object: &Value, known: &[&str]) -> Result<()> {
    let object = object.as_object().ok_or_else(|| ApiError::field(field, "must be an object"))?;
    match object.iter().find(|(key, value)| !value.is_null() && !known.contains(&key.as_str())) {
        Some((key, _)) => {
            let problem = "is not supported; a schema goes in `response_format.json_schema.schema`";
            Err(ApiError::field(&format!("{field}.{key}"), problem).code("unsupported_parameter"))
        }
        None => Ok(()),
    }
}

fn variables(fields: &mut Fields) -> Result<Map<String, Value>> {
    let mut variables: Map<String, Value> = fields.optional("chat_template_kwargs")?.unwrap_or_default();
    if let Some(effort) = fields.optional::<String>("reasoning_effort")? {
        if effort != "none" {
            let error = ApiError::field("reasoning_effort", "is not supported, except as `none`");
            return Err(error.code("unsupported_parameter"));
        }
        variables.entry("enable_thinking").or_insert(false.into());
    }
    Ok(variables)
}

fn check_size(field: &str, schema: &Value) -> Result<()> {
    match schema.to_string().len() {
        ..=MAX_SCHEMA_BYTES => Ok(()),
        bytes => Err(ApiError::field(field, format!("has a schema of {bytes} bytes; the limit is {MAX_SCHEMA_BYTES}"))),
    }
}
