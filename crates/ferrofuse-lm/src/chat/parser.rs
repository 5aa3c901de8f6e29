//! Splits the text of a reply into reasoning, content and tool calls as it comes.

use std::sync::Arc;

use serde_json::Value;

use super::calls::{Arguments, Head};
use super::style::CallStyle;
use super::tags::{END_CALL, END_THINK, Miss, THINK, after};
use super::{Conversation, Thinking};
use crate::text::StopStrings;
use crate::{TextStream, Tokenizer};

/// A piece of a reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum ReplyPart {
    /// More of the model's reasoning.
    Reasoning(String),
    /// More of its answer.
    Content(String),
    /// The start of a call to the function of this name.
    Call(String),
    /// More of the latest call's arguments. They add up to a JSON object, unless the model errs or is cut off.
    Arguments(String),
}

#[derive(Clone)]
enum State {
    /// Reasoning may yet open.
    Start,
    Reasoning,
    /// At the start of the answer, which shows whether it is JSON.
    Answer,
    Content,
    /// The answer is the JSON value that was asked for, in which a tag is only text.
    Verbatim,
    /// The held text starts with the tag that opens a call.
    Opener,
    Arguments(Box<Arguments>),
    /// Another call may follow without an opener of its own.
    AfterCall,
    /// A stop string has come, or the one call that is allowed.
    Done,
}

/// Takes a reply's text in pieces of any size. What opens like a call but names no function is content.
#[derive(Clone)]
pub struct ReplyParser {
    state: State,
    /// Text that cannot be given out yet.
    held: String,
    /// Whether white space that comes now follows a tag, and so is only layout.
    after_tag: bool,
    /// Whether more text may come.
    is_open: bool,
    stops: StopStrings,
    thinking: Thinking,
    style: CallStyle,
    /// Shared by the clones for all choices of a request.
    tools: Arc<[Value]>,
    single_call: bool,
    has_schema: bool,
}

impl ReplyParser {
    pub(super) fn new(
        conversation: &Conversation,
        model_stops: &[String],
        style: CallStyle,
        thinking: Thinking,
    ) -> ReplyParser {
        ReplyParser {
            state: match thinking {
                Thinking::Never => State::Answer,
                Thinking::Maybe => State::Start,
                Thinking::Begun => State::Reasoning,
            },
            held: String::new(),
            after_tag: thinking == Thinking::Begun,
            is_open: true,
            stops: StopStrings::new(&[&conversation.stop, model_stops].concat()),
            thinking,
            style,
            tools: conversation.offered().into(),
            single_call: conversation.allows_one_call(),
            has_schema: conversation.schema.is_some(),
        }
    }

    /// The stream that makes this parser's text. It keeps the special tokens that are tags in this reply, or
    /// that take part in a stop string.
    pub fn text_stream(&self, tokenizer: &Tokenizer) -> TextStream {
        let of_reasoning = if self.thinking == Thinking::Never { &[][..] } else { &[THINK, END_THINK] };
        let of_calls = if self.tools.is_empty() { &[] } else { self.style.tags() };
        TextStream::for_parser(tokenizer, self.stops.strings(), &[of_reasoning, of_calls].concat())
    }

    /// Takes more text, and returns the parts that are now certain.
    pub fn push(&mut self, text: &str) -> Vec<ReplyPart> {
        self.held.push_str(text);
        let mut parts = Vec::new();
        while let Some(next) = self.advance(&mut parts) {
            self.state = next;
        }
        self.until_stop(parts)
    }

    /// Returns what was held back, once no more text will come.
    pub fn finish(&mut self) -> Vec<ReplyPart> {
        self.is_open = false;
        self.push("")
    }

    /// Whether the reply is within its reasoning.
    pub fn is_reasoning(&self) -> bool {
        matches!(self.state, State::Reasoning)
    }

    /// Whether the rest of the reply is of no use: it has come to a stop string, or made the only call that it may.
    pub fn is_done(&self) -> bool {
        matches!(self.state, State::Done)
    }

    /// How many characters at the end of the text are held back, or cut off by a stop string.
    pub fn withheld(&self) -> usize {
        self.stops.withheld() + self.held.chars().count()
    }

    /// Gives out what the present state can, and returns the next if that is known.
    fn advance(&mut self, parts: &mut Vec<ReplyPart>) -> Option<State> {
        if self.after_tag {
            self.keep_last(self.held.trim_start().len());
            self.after_tag = self.held.is_empty();
        }
        match &mut self.state {
            State::Start => match after(&self.held, THINK) {
                Ok(_) => self.skip(THINK, State::Reasoning),
                Err(miss) => self.unless_open(miss, State::Answer),
            },
            State::Reasoning => {
                self.give_until(END_THINK, ReplyPart::Reasoning, parts)?;
                self.skip(END_THINK, State::Answer)
            }
            State::Answer => self.begin_answer(parts),
            State::Content => self.give_until(self.style.opener(), ReplyPart::Content, parts).map(|()| State::Opener),
            State::Verbatim => {
                parts.push(ReplyPart::Content(std::mem::take(&mut self.held)));
                None
            }
            State::Opener => self.follow_opener(parts),
            State::Arguments(reader) => {
                let (mut rest, mut json) = (self.held.as_str(), String::new());
                let has_ended = reader.read(&mut rest, &mut json);
                self.keep_last(if has_ended || self.is_open { rest.len() } else { 0 });
                parts.extend((!json.is_empty()).then_some(ReplyPart::Arguments(json)));
                has_ended.then(|| self.after_call())
            }
            State::AfterCall => self.follow_call(parts),
            State::Done => None,
        }
    }

    fn begin_answer(&mut self, parts: &mut Vec<ReplyPart>) -> Option<State> {
        if self.tools.is_empty() {
            return Some(State::Verbatim);
        }
        let unmarked = self.style.may_be_unmarked().then(|| Head::read_unmarked(&self.held, &self.tools));
        match (unmarked.unwrap_or(Err(Miss::Never)), after(&self.held, self.style.opener())) {
            (Ok(head), _) => self.begin_call(head, parts),
            (_, Ok(_)) => Some(State::Opener),
            (Err(Miss::NotYet), _) | (_, Err(Miss::NotYet)) if self.is_open => None,
            _ => Some(if self.has_schema { State::Verbatim } else { State::Content }),
        }
    }

    fn follow_opener(&mut self, parts: &mut Vec<ReplyPart>) -> Option<State> {
        let opener = self.style.opener();
        let (space, rest) = self.held.split_once(opener)?;
        match Head::read(rest, &self.tools) {
            Ok(head) => self.begin_call(head, parts),
            Err(miss) => {
                let next = self.unless_open(miss, State::Content)?;
                // A reply may speak of a tag, but the markers of the other styles are no text.
                let shown = if self.style == CallStyle::Tagged { opener } else { "" };
                parts.push(ReplyPart::Content(format!("{space}{shown}")));
                self.keep_last(rest.len());
                Some(next)
            }
        }
    }

    fn begin_call(&mut self, head: Head, parts: &mut Vec<ReplyPart>) -> Option<State> {
        self.keep_last(head.bytes_left);
        parts.extend([ReplyPart::Call(head.name), ReplyPart::Arguments(head.arguments)]);
        Some(head.reader.map_or_else(|| self.after_call(), |reader| State::Arguments(reader.into())))
    }

    fn after_call(&self) -> State {
        if self.single_call { State::Done } else { State::AfterCall }
    }

    fn follow_call(&mut self, parts: &mut Vec<ReplyPart>) -> Option<State> {
        let is_separator = |character: char| character.is_whitespace() || ",;]}".contains(character);
        self.keep_last(self.held.trim_start_matches(is_separator).len());
        if self.held.starts_with(self.style.opener()) {
            return Some(State::Opener);
        }
        match (after(&self.held, END_CALL), Head::read(&self.held, &self.tools)) {
            (Ok(_), _) => self.skip(END_CALL, State::Content),
            (_, Ok(head)) => self.begin_call(head, parts),
            // A closing tag that the end of the reply cuts short is no content either.
            (Err(Miss::NotYet), _) => None,
            (_, Err(Miss::NotYet)) if self.is_open => None,
            _ => Some(State::Content),
        }
    }

    /// The state after a miss, unless more text may yet turn that into a match.
    fn unless_open(&self, miss: Miss, next: State) -> Option<State> {
        (miss == Miss::Never || !self.is_open).then_some(next)
    }

    fn keep_last(&mut self, bytes: usize) {
        self.held.drain(..self.held.len() - bytes);
    }

    /// Drops the tag that the held text starts with.
    fn skip(&mut self, tag: &str, next: State) -> Option<State> {
        self.keep_last(self.held.trim_start().len() - tag.len());
        self.after_tag = true;
        Some(next)
    }

    /// Gives out the text before `tag`, less the white space next to it. Without the tag, holds what may start it.
    fn give_until(&mut self, tag: &str, part: fn(String) -> ReplyPart, parts: &mut Vec<ReplyPart>) -> Option<()> {
        let found = self.held.find(tag);
        let begun = || self.held.rfind(&tag[..1]).filter(|&start| tag.starts_with(&self.held[start..]));
        let end = found.or_else(begun).unwrap_or(self.held.len());
        let certain = if found.is_some() || self.is_open { self.held[..end].trim_end().len() } else { self.held.len() };
        if certain > 0 {
            parts.push(part(self.held.drain(..certain).collect()));
        }
        found.map(drop)
    }

    /// The parts before the first stop string in the content.
    fn until_stop(&mut self, parts: Vec<ReplyPart>) -> Vec<ReplyPart> {
        let content = |text: String| (!text.is_empty()).then_some(ReplyPart::Content(text));
        let mut kept = Vec::new();
        for part in parts {
            match part {
                ReplyPart::Content(text) => kept.extend(content(self.stops.push(&text))),
                other => kept.extend(content(self.stops.flush()).into_iter().chain([other])),
            }
            if self.stops.found() {
                self.state = State::Done;
                break;
            }
        }
        if !self.is_open {
            kept.extend(content(self.stops.flush()));
        }
        kept
    }
}
