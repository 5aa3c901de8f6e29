//! Reads the messages of a row, in OpenAI's format or ShareGPT's, and tells which of them are replies to learn.

use serde_json::{Map, Value, json};

use super::columns::{self, Columns};
use super::fields::{Field, parsed};
use crate::finetune::invalid;
use crate::{Message, Result};

/// Other names of the roles.
const ROLES: [(&str, &[&str]); 3] = [
    ("user", &["human"]),
    ("assistant", &["gpt", "chatgpt", "model", "bard", "bing", "function_call"]),
    ("tool", &["observation", "function_response", "ipython"]),
];
/// Fields of a message that `is_label` does not cover, and that training would not honour either.
const UNSUPPORTED: [&str; 4] = ["train", "training", "image", "images"];
/// Other names of `reasoning_content`.
const REASONING: [&str; 2] = ["reasoning", "thinking"];

/// The messages of one row.
pub(super) struct Turns<'a> {
    pub messages: Vec<Message>,
    /// Whether a message has the `tool_calls: null` of an export through Arrow.
    pub has_arrow_nulls: bool,
    columns: &'a Columns,
}

impl<'a> Turns<'a> {
    pub fn new(columns: &'a Columns) -> Turns<'a> {
        Turns { messages: Vec::new(), has_arrow_nulls: false, columns }
    }

    /// Adds a field's messages, or its text as one message of `role`.
    pub fn add(&mut self, field: Field, role: &str) -> Result<()> {
        match field.value {
            Value::Array(_) => return self.add_list(field),
            Value::Object(_) => return self.add_list(Field { value: json!([field.value]), ..field }),
            _ => self.messages.push(Message::new(role, field.into_text()?)),
        }
        Ok(())
    }

    /// Adds the messages of a field that holds a list of them.
    pub fn add_list(&mut self, field: Field) -> Result<()> {
        let name = field.name.clone();
        let no_list = || invalid(format!("`{name}` must be a list of objects with a `role` and a `content`"));
        let Value::Array(entries) = field.into_json()? else { return Err(no_list()) };
        for (index, entry) in entries.into_iter().enumerate() {
            let Value::Object(entry) = entry else { return Err(no_list()) };
            let message = self.message(entry).map_err(|problem| invalid(format!("`{name}[{index}]` {problem}")))?;
            self.messages.push(message);
        }
        Ok(())
    }

    fn message(&mut self, mut entry: Map<String, Value>) -> Result<Message> {
        self.has_arrow_nulls |=
            entry.get("tool_calls") == Some(&Value::Null) && entry.get("role") == Some(&json!("user"));
        let is_standard = |name: &str| ["role", "content", "from", "value"].contains(&name);
        entry.retain(|name, value| {
            !value.is_null() && (is_standard(name) || !self.columns.ignores(&columns::key(name)))
        });
        let is_unsupported = |name: &str| name != "weight" && (columns::is_label(name) || UNSUPPORTED.contains(&name));
        if let Some(name) = entry.keys().find(|name| is_unsupported(name)) {
            let remedy = format!("a reply with `\"weight\": 0` is not learnt; to go without: --columns ignore={name}");
            return Err(invalid(format!("has `{name}`, which is not supported; {remedy}")));
        }
        in_openai_format(&mut entry)?;
        Message::from_openai(entry)
    }
}

fn in_openai_format(entry: &mut Map<String, Value>) -> Result<()> {
    for (alias, standard) in [("from", "role"), ("value", "content")] {
        if !entry.contains_key(standard)
            && let Some(value) = entry.remove(alias)
        {
            entry.insert(standard.to_owned(), value);
        }
    }
    let speaker = entry.get("role").and_then(Value::as_str).unwrap_or_default().trim().to_lowercase();
    let role = ROLES.iter().find(|(_, names)| names.contains(&speaker.as_str())).map_or(&speaker[..], |(role, _)| role);
    entry.insert("role".to_owned(), role.into());
    if speaker == "function_call" {
        let calls = entry.remove("content").unwrap_or_default();
        entry.insert("tool_calls".to_owned(), calls);
    }
    if let Some(calls) = entry.remove("tool_calls").filter(|calls| calls != "") {
        entry.insert(
            "tool_calls".to_owned(),
            super::tools::functions(parsed(calls, "tool_calls")?, "tool_calls")?.into(),
        );
    }
    if let Some(reasoning) = REASONING.iter().find_map(|&name| entry.get(name)).cloned() {
        entry.entry("reasoning_content").or_insert(reasoning);
    }
    if entry.get("reasoning_content").is_some_and(|reasoning| !reasoning.is_string()) {
        return Err(invalid("has reasoning that is not a string"));
    }
    Ok(())
}

/// The indices of the replies to learn, from message `first` on.
pub(super) fn replies(messages: &[Message], first: usize) -> Result<Vec<usize>> {
    let mut replies = Vec::new();
    for (index, message) in messages.iter().enumerate().skip(first) {
        if is_learnt(message)? {
            replies.push(index);
        }
    }
    if replies.is_empty() { Err(invalid("there is no `assistant` message to learn")) } else { Ok(replies) }
}

/// Whether a message is a reply that is not weighted 0. It is an error if such a reply would teach nothing good.
fn is_learnt(message: &Message) -> Result<bool> {
    let weight = message.extra.get("weight").map_or(Some(1.0), Value::as_f64);
    if message.role != "assistant" || weight == Some(0.0) {
        return Ok(false);
    }
    let calls = message.extra.get("tool_calls").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
    if weight != Some(1.0) {
        Err(invalid("a reply's `weight` must be 0 or 1"))
    } else if calls.is_empty() && message.content.trim().is_empty() {
        Err(invalid("the reply to learn is empty"))
    } else if !calls.iter().all(|call| call["function"]["arguments"].is_object()) {
        Err(invalid("the arguments of a tool call to learn are not a JSON object"))
    } else {
        Ok(true)
    }
}
