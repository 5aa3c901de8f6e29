//! Gives tools to a model whose template has no place for them, by writing them into the messages.

use serde_json::Value;

use super::dialect::Hermes;
use crate::Message;

const CALL: &str = Hermes::CALL;
const END_CALL: &str = Hermes::END_CALL;

/// The conversation with only system, user and assistant text.
pub(super) fn rewrite(messages: &[Message], tools: &[Value]) -> Vec<Message> {
    let mut messages: Vec<Message> = messages.iter().map(as_text).collect();
    if tools.is_empty() {
        return messages;
    }
    let functions: String = tools.iter().map(|tool| format!("{}\n", tool["function"])).collect();
    let instructions = format!(
        "You can call these functions:\n{functions}\nTo call one, write:\n\
         {CALL}\n{{\"name\": NAME, \"arguments\": ARGUMENTS}}\n{END_CALL}"
    );
    match messages.first_mut().filter(|first| first.role == "system") {
        Some(system) => system.content += &format!("\n\n{instructions}"),
        None => messages.insert(0, Message::system(instructions)),
    }
    messages
}

fn as_text(message: &Message) -> Message {
    if message.role == "tool" {
        let mut result = Message::user("The function returned:\n");
        result.append(message);
        return result;
    }
    let mut message = message.clone();
    let calls = message.extra.remove("tool_calls").unwrap_or_default();
    for function in calls.as_array().into_iter().flatten().map(|call| &call["function"]) {
        let (name, arguments) = (&function["name"], &function["arguments"]);
        let gap = if message.content.is_empty() { "" } else { "\n" };
        message.content += &format!("{gap}{CALL}\n{{\"name\": {name}, \"arguments\": {arguments}}}\n{END_CALL}");
    }
    message
}
