//! Makes room in a full context.

use ferrofuse_lm::{ChatFormat, Conversation, Error, Message, Result};

/// An exchange whose messages are down to so few bytes is not worth keeping.
const LEAST_TAIL: usize = 16;

/// Forgets the start of the exchanges between message `first` and the last, if the reply needs room. Says if it did.
pub fn make_room(conversation: &mut Conversation, first: usize, format: &ChatFormat, context: usize) -> Result<bool> {
    let length = |conversation: &Conversation| format.prompt(conversation).map(|tokens| tokens.len());
    if length(conversation)? <= context - context / 8 {
        return Ok(false);
    }
    let mut bare = conversation.clone();
    bare.messages.drain(first..bare.messages.len() - 1);
    let least = length(&bare)?;
    if least >= context {
        return Err(Error::ContextFull { tokens: least + 1, context });
    }
    // What is left has to be read again, so enough goes at once to last for some turns.
    let mut has_forgotten = false;
    while length(conversation)? > least.midpoint(context) {
        forget_some(&mut conversation.messages, first);
        has_forgotten = true;
    }
    Ok(has_forgotten)
}

/// Drops the oldest exchange. The latest is what the user refers to, so that only loses its start while it can.
fn forget_some(messages: &mut Vec<Message>, first: usize) {
    if let [question, reply, _] = &mut messages[first..] {
        if !question.images.is_empty() {
            question.images.remove(0);
            return;
        }
        let text =
            if question.content.len() > reply.content.len() { &mut question.content } else { &mut reply.content };
        if text.len() > LEAST_TAIL {
            text.drain(..text.ceil_char_boundary(text.len() / 4));
            return;
        }
    }
    messages.drain(first..first + 2);
}
