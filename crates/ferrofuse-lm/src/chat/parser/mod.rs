//! Splits the text of a reply into reasoning, content and tool calls as it comes.

mod splitter;
mod tentative;

use self::splitter::Splitter;
use super::Conversation;
use super::prompt::ReplyForm;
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

/// Takes a reply's text in pieces of any size. What opens like a call but names no function is content.
#[derive(Clone)]
pub struct ReplyParser {
    splitter: Splitter,
    stops: StopStrings,
}

impl ReplyParser {
    pub(super) fn new(
        conversation: &Conversation,
        model_stops: &[String],
        form: ReplyForm,
        tokenizer: &Tokenizer,
    ) -> ReplyParser {
        let stops = StopStrings::new(&[&conversation.stop, model_stops].concat());
        ReplyParser { splitter: Splitter::new(conversation, form, tokenizer), stops }
    }

    /// The stream that makes this parser's text. It keeps the special tokens that are markers in this reply, or
    /// that take part in a stop string.
    pub fn text_stream(&self, tokenizer: &Tokenizer) -> TextStream {
        TextStream::for_parser(tokenizer, self.stops.strings(), self.splitter.special_markers())
    }

    /// Takes more text, and returns the parts that are now certain.
    pub fn push(&mut self, text: &str) -> Vec<ReplyPart> {
        let parts = self.splitter.push(text);
        self.until_stop(parts)
    }

    /// Returns what was held back, once no more text will come.
    pub fn finish(&mut self) -> Vec<ReplyPart> {
        let parts = self.splitter.finish();
        let mut parts = self.until_stop(parts);
        parts.extend(content(self.stops.flush()));
        parts
    }

    /// Whether the reply is within its reasoning.
    pub fn is_reasoning(&self) -> bool {
        self.splitter.is_reasoning()
    }

    /// Whether the rest of the reply is of no use: it has come to a stop string, or made the only call that it may.
    pub fn is_done(&self) -> bool {
        self.splitter.is_done()
    }

    /// The stop string that has ended the reply, if one has.
    pub fn stop_string(&self) -> Option<&str> {
        self.stops.found()
    }

    /// How many characters at the end of the text are held back, or cut off by a stop string.
    pub fn withheld(&self) -> usize {
        self.stops.withheld() + self.splitter.withheld()
    }

    /// The parts before the first stop string in the content.
    fn until_stop(&mut self, parts: Vec<ReplyPart>) -> Vec<ReplyPart> {
        let mut kept = Vec::new();
        for part in parts {
            match part {
                ReplyPart::Content(text) => kept.extend(content(self.stops.push(&text))),
                other => kept.extend(content(self.stops.flush()).into_iter().chain([other])),
            }
            if self.stops.found().is_some() {
                self.splitter.stop();
                break;
            }
        }
        kept
    }
}

fn content(text: String) -> Option<ReplyPart> {
    (!text.is_empty()).then_some(ReplyPart::Content(text))
}
