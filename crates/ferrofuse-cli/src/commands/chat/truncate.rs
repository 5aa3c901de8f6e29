//! Truncates a conversation that fills the context.

use ferrofuse_lm::{ChatFormat, Conversation, Error, Message, Result};

/// An exchange whose messages are down to this many bytes is not worth keeping.
const MIN_KEPT_BYTES: usize = 16;

/// Drops the oldest text between message `first` and the last, if the reply needs room. Returns whether it did.
pub fn make_room(conversation: &mut Conversation, first: usize, format: &ChatFormat, context: usize) -> Result<bool> {
    let length = |conversation: &Conversation| format.prompt(conversation).map(|tokens| tokens.len());
    if length(conversation)? <= context - context / 8 {
        return Ok(false);
    }
    let mut bare = conversation.clone();
    bare.messages.drain(first..bare.messages.len() - 1);
    let shortest = length(&bare)?;
    if shortest >= context {
        return Err(Error::ContextFull { tokens: shortest + 1, context });
    }
    // What is left needs a new prefill, so enough goes at once to last for some turns.
    let mut has_dropped = false;
    while length(conversation)? > shortest.midpoint(context) {
        drop_oldest(&mut conversation.messages, first);
        has_dropped = true;
    }
    Ok(has_dropped)
}

/// Drops the oldest exchange. The latest is what the user refers to, so that only loses its start while it can.
fn drop_oldest(messages: &mut Vec<Message>, first: usize) {
    if let [question, reply, _] = &mut messages[first..] {
        if !question.images.is_empty() {
            question.images.remove(0);
            return;
        }
        let text =
            if question.content.len() > reply.content.len() { &mut question.content } else { &mut reply.content };
        if text.len() > MIN_KEPT_BYTES {
            text.drain(..text.ceil_char_boundary(text.len() / 4));
            return;
        }
    }
    messages.drain(first..first + 2);
}
