//! What the three chat APIs have in common, once each has unpacked its own shapes: turns, tools, schemas, reasoning.

use std::collections::HashMap;
use std::sync::Once;

use ferrofuse_lm::{Conversation, Image, Message, ReasoningEffort, ToolChoice};
use serde_json::{Map, Value, json};

use super::content::{self, Content};
use super::error::{ApiError, Result};
use super::fields::{Fields, typed};

const MAX_SCHEMA_BYTES: usize = 64 << 10;
const MAX_TOOLS: usize = 128;

/// Builds the messages of OpenAI's chat format, which templates expect, from a flat list of items or blocks.
#[derive(Default)]
pub struct History {
    turns: Vec<Map<String, Value>>,
    /// The images of each turn with their byte offsets in its text, by the index of the turn.
    images: HashMap<usize, Vec<(usize, Image)>>,
}

impl History {
    /// A system message joins one just before it, and the assistant's text joins its reasoning and calls.
    pub fn add_text(&mut self, role: &str, text: String) {
        match role {
            "system" | "developer" => append(self.turn("system"), "content", text),
            "assistant" => append(self.turn("assistant"), "content", text),
            _ => append(self.new_turn(role), "content", text),
        }
    }

    /// The same for a content that may have images, if it is the user's.
    pub fn add_content(&mut self, name: &str, role: &str, Content { text, images }: Content) -> Result<()> {
        self.add_text(role, text);
        match role {
            "user" => drop(self.images.insert(self.turns.len() - 1, images)),
            _ if images.is_empty() => {}
            _ => return Err(content::misplaced_image(name)),
        }
        Ok(())
    }

    pub fn add_reasoning(&mut self, text: String) {
        append(self.turn("assistant"), "reasoning_content", text);
    }

    /// The arguments are an object, or its JSON.
    pub fn add_tool_call(&mut self, id: String, name: String, arguments: Value) {
        let call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
        match self.turn("assistant").entry("tool_calls").or_insert(Value::Null) {
            Value::Array(calls) => calls.push(call),
            none => *none = json!([call]),
        }
    }

    pub fn add_tool_result(&mut self, id: String, Content { text, images }: Content) {
        self.images.insert(self.turns.len(), images);
        let turn = self.new_turn("tool");
        turn.insert("tool_call_id".to_owned(), id.into());
        append(turn, "content", text);
    }

    pub fn into_messages(self, name: &str, fields: &mut Fields) -> Result<Vec<Message>> {
        check_not_empty(name, &self.turns)?;
        let mut messages =
            self.turns.into_iter().map(|entry| message(name, entry, fields)).collect::<Result<Vec<_>>>()?;
        for (turn, images) in self.images {
            messages[turn].images = images;
        }
        order_results(&mut messages);
        Ok(messages)
    }

    fn turn(&mut self, role: &str) -> &mut Map<String, Value> {
        match self.turns.iter().enumerate().next_back() {
            Some((index, last)) if last["role"] == role => &mut self.turns[index],
            _ => self.new_turn(role),
        }
    }

    fn new_turn(&mut self, role: &str) -> &mut Map<String, Value> {
        let index = self.turns.len();
        self.turns.push(Map::from_iter([("role".to_owned(), role.into())]));
        &mut self.turns[index]
    }
}

fn append(turn: &mut Map<String, Value>, key: &str, text: String) {
    match turn.entry(key).or_insert(Value::Null) {
        Value::String(earlier) if !earlier.is_empty() => *earlier += &format!("\n\n{text}"),
        empty => *empty = text.into(),
    }
}

pub fn check_not_empty<T>(name: &str, list: &[T]) -> Result<()> {
    if list.is_empty() { Err(ApiError::field(name, "is empty")) } else { Ok(()) }
}

/// A message in OpenAI's chat format.
pub fn message(name: &str, mut entry: Map<String, Value>, fields: &mut Fields) -> Result<Message> {
    let mut images = Vec::new();
    if let Some(parts) = entry.get_mut("content").filter(|parts| parts.is_array()) {
        let content = Content::read(name, parts.take())?;
        *parts = content.text.into();
        images = content.images;
    }
    let calls = entry.get("tool_calls").and_then(Value::as_array).into_iter().flatten();
    let mut arguments = calls.filter_map(|call| call["function"]["arguments"].as_str());
    arguments.try_for_each(|json| fields.count_embedded(json))?;
    let mut message = Message::from_openai(entry).map_err(|problem| ApiError::field(name, problem))?;
    if !images.is_empty() && !["user", "tool"].contains(&message.role.as_str()) {
        return Err(content::misplaced_image(name));
    }
    message.images = images;
    Ok(message)
}

/// The APIs pair results with calls by their ids, but most templates show no id and leave a model only the order.
pub fn order_results(messages: &mut [Message]) {
    for step in messages.chunk_by_mut(|_, next| next.role == "tool") {
        let Some((turn, results)) = step.split_first_mut() else { continue };
        let calls = turn.extra.get("tool_calls").and_then(Value::as_array).into_iter().flatten();
        let positions: HashMap<&str, usize> =
            calls.enumerate().filter_map(|(position, call)| Some((call["id"].as_str()?, position))).collect();
        let position = |result: &Message| positions.get(result.extra.get("tool_call_id")?.as_str()?).copied();
        if results.iter().all(|result| position(result).is_some()) {
            results.sort_by_cached_key(position);
        }
    }
}

/// Whether the last message is an assistant message without tool calls, and no schema or forced call shows that a new one is wanted.
pub fn awaits_continuation(conversation: &Conversation) -> bool {
    let is_reply = |last: &Message| last.role == "assistant" && !last.extra.contains_key("tool_calls");
    let is_free =
        conversation.schema.is_none() && matches!(conversation.tool_choice, ToolChoice::Auto | ToolChoice::None);
    is_free && conversation.messages.last().is_some_and(is_reply)
}

/// A tool in OpenAI's chat format, from one that has its name, description and `strict` at the top.
pub fn function(tool: &Value, parameters: &Value) -> Value {
    let mut function = json!({"name": tool["name"], "description": tool["description"].as_str().unwrap_or_default()});
    if !parameters.is_null() {
        function["parameters"] = parameters.clone();
    }
    if tool["strict"] == true {
        function["strict"] = true.into();
    }
    json!({"type": "function", "function": function})
}

/// Offers the model a tool in OpenAI's chat format.
pub fn add_tool(conversation: &mut Conversation, name: &str, tool: Value) -> Result<()> {
    if conversation.tools.len() == MAX_TOOLS {
        return Err(ApiError::field("tools", format!("has more than {MAX_TOOLS} entries")));
    }
    let parameters = &tool["function"]["parameters"];
    let is_named = tool["function"]["name"].as_str().is_some_and(|name| !name.is_empty());
    if tool["type"] != "function" || !is_named || !(parameters.is_null() || parameters.is_object()) {
        return Err(ApiError::field(name, "must be a function with a name, and any parameters as a schema"));
    }
    check_size(name, parameters)?;
    conversation.tools.push(tool);
    Ok(())
}

/// The schema of a format whose `type` is text, json_object or json_schema, and which may have a `schema` at the same level.
pub fn format_schema(name: &str, format: &Value) -> Result<Option<Value>> {
    check_keys(name, format, &["type", "name", "description", "strict", "schema"])?;
    let schema = match (format["type"].as_str(), &format["schema"]) {
        (Some("text"), Value::Null) => return Ok(None),
        (Some("json_object"), Value::Null) => json!({"type": "object"}),
        (Some("json_schema"), Value::Null) => json!({}),
        (Some("json_object" | "json_schema"), schema) => schema.clone(),
        _ => return Err(ApiError::field(name, "must have the type text, json_object or json_schema")),
    };
    check_size(name, &schema).map(|()| Some(schema))
}

/// The entries of a field that is an object of some known options, without those that are null.
pub fn options(name: &str, known: &[&str], fields: &mut Fields) -> Result<Map<String, Value>> {
    let Some(object) = fields.optional(name)? else { return Ok(Map::new()) };
    check_keys(name, &object, known)?;
    let mut options: Map<String, Value> = typed(name, object)?;
    options.retain(|_, value| !value.is_null());
    Ok(options)
}

/// A schema in the wrong place must not pass for one that is enforced.
pub fn check_keys(name: &str, object: &Value, known: &[&str]) -> Result<()> {
    let object = object.as_object().ok_or_else(|| ApiError::field(name, "must be an object"))?;
    match object.iter().find(|(key, value)| !value.is_null() && !known.contains(&key.as_str())) {
        Some((key, _)) => {
            let problem = format!("is not supported; the keys are {}", known.join(", "));
            Err(ApiError::unsupported(&format!("{name}.{key}"), problem))
        }
        None => Ok(()),
    }
}

pub fn check_size(name: &str, schema: &Value) -> Result<()> {
    match schema.to_string().len() {
        ..=MAX_SCHEMA_BYTES => Ok(()),
        bytes => Err(ApiError::field(name, format!("has a schema of {bytes} bytes; the limit is {MAX_SCHEMA_BYTES}"))),
    }
}

/// Reads the template's variables, and how much to reason under any API's or server's name for that.
pub fn read_reasoning(conversation: &mut Conversation, fields: &mut Fields) -> Result<()> {
    conversation.variables = fields.optional("chat_template_kwargs")?.unwrap_or_default();
    let mut is_on = None;
    for name in ["enable_thinking", "think", "thinking", "reasoning", "reasoning_effort"] {
        let (switch, level) = match fields.optional(name)? {
            None => continue,
            Some(Value::Bool(switch)) => (Some(switch), Value::Null),
            Some(Value::Object(mut options)) => {
                let by_type = options.get("type").map(|kind| kind != "disabled");
                let level = options.remove("effort").unwrap_or_default();
                (by_type.or(options.get("enabled").and_then(Value::as_bool)), level)
            }
            Some(level) => (None, level),
        };
        is_on = switch.or(is_on);
        conversation.reasoning_effort = effort(name, level)?.or(conversation.reasoning_effort);
    }
    match is_on {
        Some(false) => conversation.reasoning_effort = Some(ReasoningEffort::None),
        Some(true) if conversation.reasoning_effort.is_none() => {
            conversation.variables.entry("enable_thinking").or_insert(true.into());
        }
        _ => {}
    }
    Ok(())
}

pub fn effort(name: &str, level: Value) -> Result<Option<ReasoningEffort>> {
    let level =
        typed::<Option<String>>(name, level)?.filter(|level| !["", "auto", "default"].contains(&level.as_str()));
    let effort = level.map(|level| level.parse()).transpose();
    effort.map_err(|error| ApiError::field(name, format_args!("is not valid: {error}")))
}

/// Clients offer their provider's tools in every request, so this is logged once.
pub fn report_skipped_tool() {
    static REPORTED: Once = Once::new();
    REPORTED
        .call_once(|| tracing::warn!("hosted and built-in tools, such as web search, are not offered to the model"));
}
