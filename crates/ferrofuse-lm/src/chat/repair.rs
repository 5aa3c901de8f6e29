//! Repairs a history that OpenAI's API allows, so that a model's chat template accepts it too.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::{Value, json};

use crate::{Conversation, Message};

/// The content of a turn that is inserted for a template's sake. Some reject an empty one.
const FILLER: &str = "...";
/// The length of a call's id in Mistral's templates.
const ID_LENGTH: usize = 9;

/// A change to a conversation's messages or tools, for the sake of a template.
#[derive(Clone, Copy, Debug)]
pub struct Repair {
    /// What the log says of it.
    pub description: &'static str,
    /// Makes the change, if it is needed.
    pub apply: fn(&mut Conversation),
}

impl Repair {
    /// A function may go without a description, and without a schema if it takes nothing.
    pub const COMPLETE_TOOLS: Repair =
        Repair { description: "a tool without a description or parameters gets empty ones", apply: complete_tools };
    /// Joins the system messages at the start. A later one keeps its place, as the user's.
    pub const ONE_SYSTEM_MESSAGE: Repair = Repair {
        description: "system messages at the start are joined, and later ones become the user's",
        apply: one_system_message,
    };
    /// Gives each call a turn of its own, followed by its result.
    pub const SINGLE_CALLS: Repair = Repair { description: "parallel calls get a turn each", apply: single_calls };

    /// Makes the change, and says whether there was anything to change.
    pub(super) fn changes(&self, conversation: &mut Conversation) -> bool {
        let before = (conversation.messages.clone(), conversation.tools.clone());
        (self.apply)(conversation);
        before.0 != conversation.messages || before.1 != conversation.tools
    }

    /// An agent's history needs the same repair in every turn, so only the first time is a warning.
    pub(super) fn log(&self) {
        let message = format!("the history does not fit the chat template as it is, so {}", self.description);
        super::warn_once(&message);
    }
}

/// What is tried when a template refuses a history. Those that change least come first, and each builds on the others.
pub(super) const AFTER_REFUSAL: [Repair; 8] = [
    Repair::COMPLETE_TOOLS,
    Repair { description: "the ids of calls become nine letters and digits", apply: short_ids },
    Repair { description: "past arguments that are no JSON object become `{}`", apply: object_arguments },
    Repair::ONE_SYSTEM_MESSAGE,
    Repair { description: "empty replies are dropped, and neighbours of one role are joined", apply: join_turns },
    Repair::SINGLE_CALLS,
    Repair { description: "a missing turn is filled in as `...`", apply: alternate },
    Repair { description: "the system message becomes the user's", apply: no_system_message },
];

fn complete_tools(conversation: &mut Conversation) {
    for function in conversation.tools.iter_mut().filter_map(|tool| tool.get_mut("function")?.as_object_mut()) {
        for (key, empty) in [("description", json!("")), ("parameters", json!({"type": "object", "properties": {}}))] {
            if function.get(key).is_none_or(Value::is_null) {
                function.insert(key.to_owned(), empty);
            }
        }
    }
}

fn short_ids(conversation: &mut Conversation) {
    let shorten = |id: &mut Value| {
        if !id.as_str().is_some_and(|id| id.len() == ID_LENGTH && id.chars().all(|c| c.is_ascii_alphanumeric())) {
            // The same id must give the same text in every turn, or the cache would be of no use.
            let mut hasher = DefaultHasher::new();
            id.hash(&mut hasher);
            *id = format!("{:016x}", hasher.finish())[..ID_LENGTH].into();
        }
    };
    for message in &mut conversation.messages {
        calls_mut(message).filter_map(|call| call.get_mut("id")).for_each(shorten);
        message.extra.get_mut("tool_call_id").into_iter().for_each(shorten);
    }
}

fn object_arguments(conversation: &mut Conversation) {
    let calls = conversation.messages.iter_mut().flat_map(calls_mut);
    let arguments = calls.filter_map(|call| call.pointer_mut("/function/arguments"));
    arguments.filter(|arguments| !arguments.is_object()).for_each(|arguments| *arguments = json!({}));
}

fn one_system_message(conversation: &mut Conversation) {
    let messages = &mut conversation.messages;
    messages.iter_mut().skip_while(|message| message.role == "system").for_each(give_to_user);
    join_neighbours(messages, |role| role == "system");
}

fn join_turns(conversation: &mut Conversation) {
    let messages = &mut conversation.messages;
    messages
        .retain(|message| message.role != "assistant" || !message.content.is_empty() || !message.calls().is_empty());
    join_neighbours(messages, |role| role != "tool");
}

/// Joins the messages that follow each other in one of some roles.
pub(super) fn join_neighbours(messages: &mut Vec<Message>, joins_role: fn(&str) -> bool) {
    messages.dedup_by(|later, earlier| {
        let joins = later.role == earlier.role && joins_role(&later.role) && earlier.calls().is_empty();
        if joins {
            let gap = if earlier.content.is_empty() || later.content.is_empty() { "" } else { "\n\n" };
            earlier.content += gap;
            earlier.append(later);
            earlier.extra.append(&mut later.extra);
        }
        joins
    });
}

fn single_calls(conversation: &mut Conversation) {
    let mut repaired = Vec::new();
    for step in conversation.messages.chunk_by(|_, next| next.role == "tool") {
        let (mut turn, mut results) = (step[0].clone(), step[1..].to_vec());
        if turn.calls().is_empty() {
            repaired.push(turn.clone());
        }
        for call in step[0].calls() {
            turn.extra.insert("tool_calls".to_owned(), json!([call]));
            repaired.push(std::mem::replace(&mut turn, Message::assistant("")));
            let result = results.iter().position(|result| result.extra.get("tool_call_id") == call.get("id"));
            repaired.extend(result.map(|at| results.remove(at)));
        }
        repaired.extend(results);
    }
    conversation.messages = repaired;
}

/// Fills in turns so that the user speaks first, and gets a reply in words before speaking again.
fn alternate(conversation: &mut Conversation) {
    let (mut repaired, mut awaits_reply) = (Vec::new(), false);
    for message in conversation.messages.drain(..) {
        match (message.role.as_str(), awaits_reply) {
            ("user", true) => repaired.push(Message::assistant(FILLER)),
            ("assistant", false) => repaired.push(Message::user(FILLER)),
            _ => {}
        }
        awaits_reply = matches!(message.role.as_str(), "user" | "tool") || !message.calls().is_empty();
        repaired.push(message);
    }
    if repaired.iter().all(|message| message.role == "system") {
        repaired.push(Message::user(FILLER));
    }
    conversation.messages = repaired;
}

fn no_system_message(conversation: &mut Conversation) {
    conversation.messages.iter_mut().for_each(give_to_user);
    join_turns(conversation);
}

fn give_to_user(message: &mut Message) {
    if message.role == "system" {
        message.role = "user".to_owned();
    }
}

fn calls_mut(message: &mut Message) -> impl Iterator<Item = &mut Value> {
    message.extra.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten()
}
