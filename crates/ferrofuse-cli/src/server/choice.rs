//! Follows one reply from the engine's tokens to text, reasoning and tool calls.

use std::hash::{BuildHasher, RandomState};

use ferrofuse_lm::{FinishReason, Logprobs, ReplyParser, ReplyPart, TextStream, ToolCall};
use futures_util::{Stream, stream};

use super::error::Result;
use super::worker::{self, Outputs};

/// What a choice has gained: with one token, or, added up, with all of them.
#[derive(Clone, Default)]
pub struct Delta {
    pub index: usize,
    pub content: String,
    pub reasoning: String,
    pub calls: Vec<Call>,
    pub scores: Vec<Score>,
    pub end: Option<End>,
}

#[derive(Clone)]
pub struct Call {
    /// Its place among the choice's calls.
    pub index: usize,
    pub id: String,
    pub call: ToolCall,
}

#[derive(Clone)]
pub struct Score {
    pub token: u32,
    pub logprobs: Logprobs,
    /// The characters of the reply before it.
    pub offset: usize,
}

#[derive(Clone, Copy)]
pub struct End {
    pub reason: &'static str,
    pub tokens: usize,
    pub cached_tokens: usize,
}

impl Delta {
    pub fn append(&mut self, later: Delta) {
        self.content += &later.content;
        self.reasoning += &later.reasoning;
        self.calls.extend(later.calls);
        self.scores.extend(later.scores);
        (self.index, self.end) = (later.index, later.end);
    }

    pub fn is_empty(&self) -> bool {
        let has_text = !self.content.is_empty() || !self.reasoning.is_empty();
        !has_text && self.calls.is_empty() && self.scores.is_empty() && self.end.is_none()
    }
}

pub struct Choice {
    index: usize,
    outputs: Outputs,
    /// Without a tokenizer, the text is the token ids.
    text: Option<TextStream>,
    parser: Option<ReplyParser>,
    tokens: usize,
    characters: usize,
    calls: usize,
}

impl Choice {
    pub fn new(index: usize, outputs: Outputs, text: Option<TextStream>, parser: Option<ReplyParser>) -> Choice {
        Choice { index, outputs, text, parser, tokens: 0, characters: 0, calls: 0 }
    }

    /// A delta for each token. After the last, or an error, the request leaves the engine.
    pub fn deltas(self) -> impl Stream<Item = Result<Delta>> {
        stream::unfold(Some(self), |choice| async {
            let mut choice = choice?;
            let delta = choice.next().await;
            let goes_on = delta.as_ref().is_ok_and(|delta| delta.end.is_none());
            Some((delta, goes_on.then_some(choice)))
        })
    }

    async fn next(&mut self) -> Result<Delta> {
        let output = self.outputs.recv().await.ok_or_else(worker::stopped)??;
        let (mut delta, mut reason) = (Delta { index: self.index, ..Delta::default() }, output.finish_reason);
        let mut text = String::new();
        if reason != Some(FinishReason::Stop) {
            let (token, offset) = (output.token, self.characters);
            delta.scores.extend(output.logprobs.map(|logprobs| Score { token, logprobs, offset }));
            text = self.text.as_mut().map_or_else(|| Ok(format!(" {token}")), |text| text.push(token))?;
        }
        if let Some(stream) = &mut self.text {
            text += &reason.map_or(Ok(String::new()), |_| stream.finish())?;
            reason = stream.stopped().then_some(FinishReason::Stop).or(reason);
        }
        self.tokens += 1;
        self.characters += text.chars().count();
        self.parse(text, reason.is_some(), &mut delta);
        if self.parser.as_ref().is_some_and(ReplyParser::is_done) {
            reason = Some(FinishReason::Stop);
        }
        delta.end = reason.map(|reason| End {
            reason: match reason {
                FinishReason::Length => "length",
                _ if self.calls > 0 => "tool_calls",
                _ => "stop",
            },
            tokens: self.tokens,
            cached_tokens: output.cached_tokens,
        });
        Ok(delta)
    }

    fn parse(&mut self, text: String, is_last: bool, delta: &mut Delta) {
        let Some(parser) = &mut self.parser else { return delta.content = text };
        let mut parts = parser.push(&text);
        if is_last {
            parts.extend(parser.finish());
        }
        for part in parts {
            match part {
                ReplyPart::Content(text) => delta.content += &text,
                ReplyPart::Reasoning(text) => delta.reasoning += &text,
                ReplyPart::Call(call) => {
                    // Mistral's templates accept only ids of nine characters.
                    delta.calls.push(Call { index: self.calls, id: random_id()[..9].to_owned(), call });
                    self.calls += 1;
                }
                _ => {}
            }
        }
    }
}

/// Sixteen hexadecimal digits.
pub fn random_id() -> String {
    format!("{:016x}", RandomState::new().hash_one(0))
}
