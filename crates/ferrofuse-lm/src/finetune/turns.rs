//! Reads the messages of a record, and tells which of them are replies to learn.

use serde_json::Value;

use crate::{Error, Message, Result};

/// The list of messages in a field. Where `speaker` is given, a string is one message of that role.
pub(super) fn messages(record: &Value, field: &str, speaker: Option<&str>) -> Result<Vec<Message>> {
    let message = |(index, entry): (usize, &Value)| {
        let message = Message::from_openai(entry.as_object().cloned().unwrap_or_default());
        message.map_err(|problem| Error::Invalid(format!("`{field}[{index}]` {problem}")))
    };
    match (&record[field], speaker) {
        (Value::Array(list), _) => list.iter().enumerate().map(message).collect(),
        (Value::String(text), Some(role)) => Ok(vec![Message::new(role, text)]),
        (_, Some(_)) => Err(Error::Invalid(format!("`{field}` must be a string or a list of messages"))),
        (_, None) => Err(Error::Invalid(format!("`{field}` must be a list of objects with a `role` and a `content`"))),
    }
}

/// Whether a message is a reply that is not weighted 0. It is an error if such a reply would teach nothing good.
pub(super) fn is_learnt(message: &Message) -> Result<bool> {
    let invalid = |problem: &str| Err(Error::Invalid(problem.to_owned()));
    let weight = message.extra.get("weight").map_or(Some(1.0), Value::as_f64);
    if message.role != "assistant" || weight == Some(0.0) {
        return Ok(false);
    }
    let calls = message.extra.get("tool_calls").and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
    if weight != Some(1.0) {
        invalid("a reply's `weight` must be 0 or 1")
    } else if calls.is_empty() && message.content.trim().is_empty() {
        invalid("the reply to learn is empty")
    } else if !calls.iter().all(|call| call["function"]["arguments"].is_object()) {
        invalid("the arguments of a tool call to learn are not a JSON object")
    } else {
        Ok(true)
    }
}
