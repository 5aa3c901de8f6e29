//! Follows one reply from the engine's tokens to text, reasoning and tool calls.

use std::hash::{BuildHasher, RandomState};

use ferrofuse_lm::{FinishReason, ReplyParser, ReplyPart, TextStream};
use futures_util::{Stream, stream};

use super::delta::{Call, Delta, End, Score};
use super::error::Result;
use super::worker::{self, Outputs};

pub struct Choice {
    index: usize,
    outputs: Outputs,
    /// Without a tokenizer, the text is the token ids.
    text: Option<TextStream>,
    parser: Option<ReplyParser>,
    /// Those of the tokens whose text is still held back.
    scores: Vec<Score>,
    tokens: usize,
    reasoning_tokens: usize,
    /// How many have come out of `text`.
    characters: usize,
    calls: usize,
}

impl Choice {
    pub fn new(index: usize, outputs: Outputs, text: Option<TextStream>, parser: Option<ReplyParser>) -> Choice {
        let scores = Vec::new();
        Choice { index, outputs, text, parser, scores, tokens: 0, reasoning_tokens: 0, characters: 0, calls: 0 }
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
            let (token, offset) = (output.token, self.characters + self.text.as_ref().map_or(0, TextStream::withheld));
            self.scores.extend(output.logprobs.map(|logprobs| Score { token, logprobs, offset }));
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
        delta.scores = self.due_scores(reason.is_some());
        delta.end = reason.map(|reason| End {
            reason: match reason {
                FinishReason::Length => "length",
                _ if self.calls > 0 => "tool_calls",
                _ => "stop",
            },
            tokens: self.tokens,
            reasoning_tokens: self.reasoning_tokens,
            cached_tokens: output.cached_tokens,
        });
        Ok(delta)
    }

    fn parse(&mut self, text: String, is_last: bool, delta: &mut Delta) {
        let Some(parser) = &mut self.parser else { return delta.content = text };
        let was_reasoning = parser.is_reasoning();
        let mut parts = parser.push(&text);
        self.reasoning_tokens += usize::from(was_reasoning || parser.is_reasoning());
        if is_last {
            parts.extend(parser.finish());
        }
        for part in parts {
            match part {
                ReplyPart::Content(text) => delta.content += &text,
                ReplyPart::Reasoning(text) => delta.reasoning += &text,
                ReplyPart::Call(name) => {
                    // Mistral's templates accept only ids of nine characters.
                    let head = Some((random_id()[..9].to_owned(), name));
                    delta.add_call(Call { index: self.calls, head, arguments: String::new() });
                    self.calls += 1;
                }
                ReplyPart::Arguments(arguments) => {
                    delta.add_call(Call { index: self.calls - 1, head: None, arguments });
                }
                _ => {}
            }
        }
    }

    /// A token's score goes out with the start of its text, so those of a stop string never do.
    fn due_scores(&mut self, is_last: bool) -> Vec<Score> {
        if self.scores.is_empty() {
            return Vec::new();
        }
        let unparsed = self.parser.as_ref().map_or(0, ReplyParser::withheld);
        let is_whole = is_last && unparsed == 0 && !self.text.as_ref().is_some_and(TextStream::stopped);
        let due = self.scores.partition_point(|score| is_whole || score.offset + unparsed < self.characters);
        self.scores.drain(..due).collect()
    }
}

/// Sixteen hexadecimal digits.
pub fn random_id() -> String {
    format!("{:016x}", RandomState::new().hash_one(0))
}
