//! Splits the text of a reply into reasoning, content and tool calls as it comes.

use serde_json::Value;

use super::calls::{self, CALL, CallStyle, END_CALL};
use super::{Conversation, END_THINK, THINK, Thinking, ToolCall, ToolChoice};

/// A piece of a reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum ReplyPart {
    /// More of the model's reasoning.
    Reasoning(String),
    /// More of its answer.
    Content(String),
    /// A whole call.
    Call(ToolCall),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// Reasoning may yet open.
    Start,
    Reasoning,
    /// Before the answer's first character, which shows whether it is JSON.
    Answer,
    Content,
    /// The answer is the JSON value that was asked for, in which a tag is only text.
    Verbatim,
    TaggedCall,
    BareCalls,
    /// The one call that is allowed has been made.
    Done,
}

/// Takes a reply's text in pieces of any size. What looks like a call but cannot be read as one is content.
#[derive(Clone)]
pub struct ReplyParser {
    state: State,
    /// Text that cannot be given out yet.
    held: String,
    /// Whether white space that comes now follows a tag, and so is only layout.
    after_tag: bool,
    style: CallStyle,
    tools: Vec<Value>,
    single_call: bool,
    has_schema: bool,
}

impl ReplyParser {
    pub(super) fn new(conversation: &Conversation, style: CallStyle, thinking: Thinking) -> ReplyParser {
        ReplyParser {
            state: match thinking {
                Thinking::Never => State::Answer,
                Thinking::Maybe => State::Start,
                Thinking::Begun => State::Reasoning,
            },
            held: String::new(),
            after_tag: thinking == Thinking::Begun,
            style,
            tools: conversation.offered().to_vec(),
            single_call: conversation.single_call || matches!(conversation.tool_choice, ToolChoice::Named(_)),
            has_schema: conversation.schema.is_some(),
        }
    }

    /// Takes more text, and returns the parts that are now certain.
    pub fn push(&mut self, text: &str) -> Vec<ReplyPart> {
        self.held.push_str(text);
        let mut parts = Vec::new();
        while let Some(next) = self.advance(&mut parts) {
            self.state = next;
        }
        parts
    }

    /// Returns what was held back, once no more text will come.
    pub fn finish(&mut self) -> Vec<ReplyPart> {
        let held = std::mem::take(&mut self.held);
        let calls = match self.state {
            State::Done => return Vec::new(),
            _ if held.is_empty() => return Vec::new(),
            State::Reasoning => return vec![ReplyPart::Reasoning(held)],
            State::TaggedCall => calls::tagged(&held[CALL.len()..], &self.tools).map(|call| vec![call]),
            State::BareCalls => calls::bare(&held, &self.tools),
            _ => None,
        };
        let most = if self.single_call { 1 } else { usize::MAX };
        calls
            .map_or(vec![ReplyPart::Content(held)], |calls| calls.into_iter().take(most).map(ReplyPart::Call).collect())
    }

    /// Whether the reply has made the only call that it may, so that the rest of it is of no use.
    pub fn is_done(&self) -> bool {
        self.state == State::Done
    }

    /// Gives out what the present state can, and returns the next if that is known.
    fn advance(&mut self, parts: &mut Vec<ReplyPart>) -> Option<State> {
        if self.after_tag {
            self.held = self.held.trim_start().to_owned();
            self.after_tag = self.held.is_empty();
        }
        let start = self.held.trim_start();
        match self.state {
            State::Start if start.starts_with(THINK) => self.skip(THINK, State::Reasoning),
            State::Start => (!THINK.starts_with(start)).then_some(State::Answer),
            State::Reasoning => {
                self.give_until(END_THINK, ReplyPart::Reasoning, parts)?;
                self.skip(END_THINK, State::Answer)
            }
            State::Answer if self.tools.is_empty() => Some(State::Verbatim),
            State::Answer => Some(match (self.style.is_tagged(), start.chars().next()?) {
                (true, first) if first == '<' || !self.has_schema => State::Content,
                (false, '{' | '[') => State::BareCalls,
                _ => State::Verbatim,
            }),
            State::Content => self.give_until(CALL, ReplyPart::Content, parts).map(|()| State::TaggedCall),
            State::Verbatim => {
                parts.extend((!self.held.is_empty()).then(|| ReplyPart::Content(std::mem::take(&mut self.held))));
                None
            }
            State::TaggedCall => {
                // An argument may hold the end tag too.
                let read = |(end, _)| Some((end, calls::tagged(&self.held[CALL.len()..end], &self.tools)?));
                let (end, call) = self.held.match_indices(END_CALL).find_map(read)?;
                parts.push(ReplyPart::Call(call));
                self.held.drain(..end);
                self.skip(END_CALL, if self.single_call { State::Done } else { State::Content })
            }
            State::BareCalls | State::Done => None,
        }
    }

    /// Drops the tag that the held text starts with.
    fn skip(&mut self, tag: &str, next: State) -> Option<State> {
        self.held = self.held.trim_start()[tag.len()..].to_owned();
        self.after_tag = true;
        Some(next)
    }

    /// Gives out the text before `tag`, less the white space next to it. Without the tag, holds what may start it.
    fn give_until(&mut self, tag: &str, part: fn(String) -> ReplyPart, parts: &mut Vec<ReplyPart>) -> Option<()> {
        let found = self.held.find(tag);
        let begun = || self.held.rfind('<').filter(|&start| tag.starts_with(&self.held[start..]));
        let end = found.or_else(begun).unwrap_or(self.held.len());
        let certain = self.held[..end].trim_end().len();
        if certain > 0 {
            parts.push(part(self.held[..certain].to_owned()));
        }
        self.held.drain(..found.unwrap_or(certain));
        found.map(drop)
    }
}
