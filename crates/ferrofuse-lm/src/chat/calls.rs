//! The ways in which models write a tool call, and how each is read.

use serde_json::{Map, Value, json};

use crate::{ChatOptions, ChatTemplate, Message};

pub(super) const CALL: &str = "<tool_call>";
pub(super) const END_CALL: &str = "</tool_call>";

/// A function that the model wants called.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ToolCall {
    /// The function's name.
    pub name: String,
    /// Its arguments.
    pub arguments: Map<String, Value>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum CallStyle {
    /// Anywhere in the reply, between tags: JSON as Qwen2 and Qwen3 write it, or XML as Qwen3.5 does.
    Tagged,
    /// The whole reply is one JSON object, as in Llama 3.
    Bare,
    /// The whole reply is a list of them, as in Mistral.
    List,
}

impl CallStyle {
    /// The style of a template, or `None` if it does not show tools to the model.
    pub fn of(template: &ChatTemplate) -> Option<CallStyle> {
        let parameters = json!({"type": "object", "properties": {}});
        let function = json!({"name": "probe_tool", "description": "", "parameters": parameters});
        let mut options = ChatOptions::default();
        options.variables.insert("tools".to_owned(), json!([{"type": "function", "function": function}]));
        template.render(&[Message::user("?")], &options).ok().filter(|text| text.contains("probe_tool"))?;
        Some(match (template.mentions(CALL), template.mentions("[TOOL_CALLS]")) {
            (true, _) => CallStyle::Tagged,
            (false, true) => CallStyle::List,
            (false, false) => CallStyle::Bare,
        })
    }

    pub fn is_tagged(self) -> bool {
        self == CallStyle::Tagged
    }
}

/// The call between a pair of tags.
pub(super) fn tagged(text: &str, tools: &[Value]) -> Option<ToolCall> {
    match text.trim().strip_prefix("<function=") {
        Some(rest) => from_xml(rest, tools),
        None => from_json(&serde_json::from_str(text).ok()?),
    }
}

/// The calls that make up a whole reply. Nothing marks them, so other JSON must not pass for one.
pub(super) fn bare(text: &str, tools: &[Value]) -> Option<Vec<ToolCall>> {
    let values = match serde_json::from_str(text).ok()? {
        Value::Array(values) => values,
        value => vec![value],
    };
    let known = |value: &Value| from_json(value).filter(|call| find(tools, &call.name).is_some());
    values.iter().map(known).collect::<Option<Vec<_>>>().filter(|calls| !calls.is_empty())
}

fn find<'a>(tools: &'a [Value], name: &str) -> Option<&'a Value> {
    tools.iter().map(|tool| &tool["function"]).find(|function| function["name"] == name)
}

fn from_json(call: &Value) -> Option<ToolCall> {
    let arguments = match call.get("arguments").or(call.get("parameters")) {
        None => Map::new(),
        Some(Value::String(text)) => serde_json::from_str(text).ok()?,
        Some(value) => value.as_object()?.clone(),
    };
    Some(ToolCall { name: call["name"].as_str()?.to_owned(), arguments })
}

/// Reads `NAME><parameter=KEY>VALUE</parameter>...</function>`.
fn from_xml(text: &str, tools: &[Value]) -> Option<ToolCall> {
    let (name, mut rest) = text.strip_suffix("</function>")?.split_once('>')?;
    let properties = find(tools, name).map_or(&Value::Null, |function| &function["parameters"]["properties"]);
    let mut arguments = Map::new();
    while !rest.trim().is_empty() {
        let (key, after) = rest.trim_start().strip_prefix("<parameter=")?.split_once('>')?;
        let (value, after) = after.split_once("</parameter>")?;
        let value = value.strip_prefix('\n').unwrap_or(value);
        arguments.insert(key.to_owned(), typed(value.strip_suffix('\n').unwrap_or(value), &properties[key]));
        rest = after;
    }
    Some(ToolCall { name: name.to_owned(), arguments })
}

/// XML has only text, so the parameter's schema says whether `42` is a number.
fn typed(text: &str, schema: &Value) -> Value {
    match text.trim() {
        "None" | "null" if allows(schema, "null") => Value::Null,
        _ if allows(schema, "string") => text.into(),
        "True" => true.into(),
        "False" => false.into(),
        trimmed => serde_json::from_str(trimmed).unwrap_or_else(|_| text.into()),
    }
}

fn allows(schema: &Value, kind: &str) -> bool {
    let list = |key: &str| schema[key].as_array().into_iter().flatten();
    schema["type"] == kind
        || list("type").any(|listed| listed == kind)
        || list("anyOf").chain(list("oneOf")).any(|option| allows(option, kind))
}
