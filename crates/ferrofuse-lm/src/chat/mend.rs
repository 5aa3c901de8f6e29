//! Reshapes a history that OpenAI's API allows until a model's template takes it too.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::{Value, json};

use crate::{ChatOptions, ChatTemplate, Message, Result};

/// What stands in for a turn that a template misses. Some refuse an empty one.
const FILLER: &str = "...";
/// The length of a call's id in Mistral's templates.
const ID_LENGTH: usize = 9;

/// Those that change least come first, and each builds on the ones before.
const MENDS: [fn(Vec<Message>) -> Vec<Message>; 7] =
    [short_ids, object_arguments, one_system_message, join_turns, single_calls, alternate, no_system_message];

/// The text of the first form that renders, in which the input is then left. The error is that of the original.
pub(super) fn render(
    template: &ChatTemplate,
    messages: &mut Vec<Message>,
    options: &mut ChatOptions,
) -> Result<String> {
    template.render(messages, options).or_else(|error| {
        add_parameters(options);
        let retry = |mend: fn(Vec<Message>) -> Vec<Message>| {
            *messages = mend(std::mem::take(messages));
            template.render(messages, options).ok()
        };
        MENDS.into_iter().find_map(retry).ok_or(error)
    })
}

/// A function that takes nothing may go without a schema.
fn add_parameters(options: &mut ChatOptions) {
    let tools = options.variables.get_mut("tools").and_then(Value::as_array_mut).into_iter().flatten();
    for function in tools.filter_map(|tool| tool.get_mut("function")?.as_object_mut()) {
        function.entry("parameters").or_insert_with(|| json!({"type": "object", "properties": {}}));
    }
}

fn short_ids(mut messages: Vec<Message>) -> Vec<Message> {
    let shorten = |id: &mut Value| {
        if !id.as_str().is_some_and(|id| id.len() == ID_LENGTH && id.chars().all(|c| c.is_ascii_alphanumeric())) {
            // The same id must give the same text in every turn, or the cache would be of no use.
            let mut hasher = DefaultHasher::new();
            id.hash(&mut hasher);
            *id = format!("{:016x}", hasher.finish())[..ID_LENGTH].into();
        }
    };
    for message in &mut messages {
        calls_mut(message).filter_map(|call| call.get_mut("id")).for_each(shorten);
        message.extra.get_mut("tool_call_id").into_iter().for_each(shorten);
    }
    messages
}

fn object_arguments(mut messages: Vec<Message>) -> Vec<Message> {
    let arguments = messages.iter_mut().flat_map(calls_mut).filter_map(|call| call.pointer_mut("/function/arguments"));
    arguments.filter(|arguments| !arguments.is_object()).for_each(|arguments| *arguments = json!({}));
    messages
}

/// Joins the system messages at the start. A later one keeps its place, as the user's.
fn one_system_message(mut messages: Vec<Message>) -> Vec<Message> {
    let mut later = messages.split_off(messages.iter().take_while(|message| message.role == "system").count());
    later.iter_mut().for_each(give_to_user);
    [join_turns(messages), later].concat()
}

/// Drops empty replies, and joins the messages that follow each other in one role.
fn join_turns(mut messages: Vec<Message>) -> Vec<Message> {
    messages.retain(|message| message.role != "assistant" || !message.content.is_empty() || !calls(message).is_empty());
    messages.dedup_by(|later, earlier| {
        let joins = later.role == earlier.role && later.role != "tool" && calls(earlier).is_empty();
        if joins {
            let gap = if earlier.content.is_empty() || later.content.is_empty() { "" } else { "\n\n" };
            earlier.content += &format!("{gap}{}", later.content);
            earlier.extra.append(&mut later.extra);
        }
        joins
    });
    messages
}

/// Gives each call a turn of its own, followed by its result.
fn single_calls(messages: Vec<Message>) -> Vec<Message> {
    let mut mended = Vec::new();
    for step in messages.chunk_by(|_, next| next.role == "tool") {
        let (mut turn, mut results) = (step[0].clone(), step[1..].to_vec());
        if calls(&turn).is_empty() {
            mended.push(turn.clone());
        }
        for call in calls(&step[0]) {
            turn.extra.insert("tool_calls".to_owned(), json!([call]));
            mended.push(std::mem::replace(&mut turn, Message::assistant("")));
            let result = results.iter().position(|result| result.extra.get("tool_call_id") == call.get("id"));
            mended.extend(result.map(|at| results.remove(at)));
        }
        mended.extend(results);
    }
    mended
}

/// Fills in turns so that the user speaks first, and gets a reply in words before speaking again.
fn alternate(messages: Vec<Message>) -> Vec<Message> {
    let (mut mended, mut awaits_reply) = (Vec::new(), false);
    for message in messages {
        match (message.role.as_str(), awaits_reply) {
            ("user", true) => mended.push(Message::assistant(FILLER)),
            ("assistant", false) => mended.push(Message::user(FILLER)),
            _ => {}
        }
        awaits_reply = matches!(message.role.as_str(), "user" | "tool") || !calls(&message).is_empty();
        mended.push(message);
    }
    if mended.iter().all(|message| message.role == "system") {
        mended.push(Message::user(FILLER));
    }
    mended
}

fn no_system_message(mut messages: Vec<Message>) -> Vec<Message> {
    messages.iter_mut().for_each(give_to_user);
    join_turns(messages)
}

fn give_to_user(message: &mut Message) {
    if message.role == "system" {
        message.role = "user".to_owned();
    }
}

fn calls(message: &Message) -> &[Value] {
    message.extra.get("tool_calls").and_then(Value::as_array).map_or(&[], Vec::as_slice)
}

fn calls_mut(message: &mut Message) -> impl Iterator<Item = &mut Value> {
    message.extra.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten()
}
