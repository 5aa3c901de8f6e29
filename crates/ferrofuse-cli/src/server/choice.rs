//! Turns the engine's tokens for one choice into events of text, reasoning and tool calls.

use std::sync::Arc;

use ferrofuse_lm::{FinishReason, Output, ReplyParser, ReplyPart, Request, TextStream};
use futures_util::{Stream, stream};

use super::echo::Echo;
use super::error::Result;
use super::events::{BlockKind, Delta, Event, ScoredToken, StopReason, ToolCall, Usage};
use super::ids::random_id;
use super::worker::{self, Outputs};

pub struct ChoiceDecoder {
    /// Without a tokenizer, the text is the token ids.
    text: Option<TextStream>,
    /// Present in a chat.
    parser: Option<ReplyParser>,
    max_tokens: Option<usize>,
    /// The prompt, until it has been echoed.
    echo: Option<Arc<Echo>>,
    /// With `echo`, even an end token or a stop string gets log-probabilities, because evaluation harnesses drop the
    /// last entry as that of the generated token.
    scores_every_token: bool,
    /// The log-probabilities of the tokens whose text is still held back.
    scores: Vec<ScoredToken>,
    usage: Usage,
    /// How many characters have been echoed or have come out of `text`.
    characters: usize,
    /// The block that is open.
    open: Option<BlockKind>,
    calls: usize,
}

impl ChoiceDecoder {
    pub fn new(request: &Request, text: Option<TextStream>, parser: Option<ReplyParser>) -> ChoiceDecoder {
        ChoiceDecoder {
            text,
            parser,
            max_tokens: request.max_tokens,
            echo: None,
            scores_every_token: request.prompt_logprobs.is_some(),
            scores: Vec::new(),
            usage: Usage { prompt: request.prompt.len(), ..Usage::default() },
            characters: 0,
            open: None,
            calls: 0,
        }
    }

    /// Makes the text start with the prompt.
    pub fn with_echo(self, echo: Option<Arc<Echo>>) -> ChoiceDecoder {
        ChoiceDecoder { echo, ..self }
    }

    /// A delta for each token. After the last, or an error, the request leaves the engine.
    pub fn deltas(self, index: usize, outputs: Outputs) -> impl Stream<Item = Result<Delta>> {
        stream::unfold(Some((self, outputs)), move |state| async move {
            let (mut choice, mut outputs) = state?;
            let delta = worker::next(&mut outputs).await.and_then(|output| choice.decode(index, output));
            let goes_on = delta.as_ref().is_ok_and(|delta| delta.finish.is_none());
            Some((delta, goes_on.then_some((choice, outputs))))
        })
    }

    fn decode(&mut self, index: usize, output: Output) -> Result<Delta> {
        let mut events = Vec::new();
        let mut text = String::new();
        let reason = output.finish_reason;
        self.usage.cached = output.cached_tokens;
        if let Some(echo) = self.echo.take() {
            self.scores.extend(echo.scores(output.prompt_logprobs).filter(|_| self.scores_every_token));
            self.characters = echo.text.chars().count();
            self.add(ReplyPart::Content(echo.text.clone()), &mut events);
        }
        let token = output.token;
        let offset = self.characters + self.text.as_ref().map_or(0, TextStream::withheld);
        let is_token = token != Output::NO_TOKEN;
        let is_end = reason == Some(FinishReason::Stop);
        self.usage.reply += usize::from(is_token);
        if is_token && (!is_end || self.scores_every_token) {
            self.scores.extend(output.logprobs.map(|logprobs| ScoredToken { token, logprobs: Some(logprobs), offset }));
        }
        if is_token && !is_end {
            text = self.text.as_mut().map_or_else(|| Ok(format!(" {token}")), |text| text.push(token))?;
        }
        if let Some(stream) = self.text.as_mut().filter(|_| reason.is_some()) {
            text += &stream.finish()?;
        }
        self.characters += text.chars().count();
        for part in self.parse(text, reason.is_some()) {
            self.add(part, &mut events);
        }
        // With a limit of no tokens, a prompt that opens reasoning has still led to none.
        self.usage.reasoning = self.usage.reasoning.min(self.usage.reply);
        let finish = self.finish(reason);
        if finish.is_some() {
            events.extend(self.open.take().map(Event::Close));
        }
        Ok(Delta { index, events, scores: self.due_scores(finish.is_some()), usage: self.usage, finish })
    }

    fn parse(&mut self, text: String, is_last: bool) -> Vec<ReplyPart> {
        let Some(parser) = &mut self.parser else { return vec![ReplyPart::Content(text)] };
        let was_reasoning = parser.is_reasoning();
        let mut parts = parser.push(&text);
        self.usage.reasoning += usize::from(was_reasoning || parser.is_reasoning());
        if is_last {
            parts.extend(parser.finish());
        }
        parts
    }

    fn add(&mut self, part: ReplyPart, events: &mut Vec<Event>) {
        let (kind, text) = match (part, &self.open) {
            (ReplyPart::Content(text), _) => (BlockKind::Content, text),
            (ReplyPart::Reasoning(text), _) => (BlockKind::Reasoning, text),
            (ReplyPart::Arguments(text), Some(call @ BlockKind::Call(_))) => (call.clone(), text),
            (ReplyPart::Call(name), _) => {
                // Mistral's templates accept only ids of nine characters.
                let call = ToolCall { index: self.calls, id: random_id()[..9].to_owned(), name };
                self.calls += 1;
                return self.enter(&BlockKind::Call(Arc::new(call)), events);
            }
            _ => return,
        };
        if !text.is_empty() {
            self.enter(&kind, events);
            events.push(Event::Text(kind, text));
        }
    }

    /// Opens a block, unless it is the open one.
    fn enter(&mut self, kind: &BlockKind, events: &mut Vec<Event>) {
        if self.open.as_ref() != Some(kind) {
            events.extend(self.open.replace(kind.clone()).map(Event::Close));
            events.push(Event::Open(kind.clone()));
        }
    }

    /// Why the reply has ended, if it has. The engine knows only of end tokens and lengths.
    fn finish(&self, reason: Option<FinishReason>) -> Option<StopReason> {
        let is_done = self.text.as_ref().is_some_and(TextStream::stopped)
            || self.parser.as_ref().is_some_and(ReplyParser::is_done);
        Some(match if is_done { FinishReason::Stop } else { reason? } {
            FinishReason::Length if self.max_tokens == Some(self.usage.reply) => StopReason::MaxTokens,
            FinishReason::Length => StopReason::ContextFull,
            _ if self.calls > 0 => StopReason::ToolCalls,
            _ => match self.parser.as_ref().and_then(ReplyParser::stop_string) {
                Some(stop) => StopReason::StopString(stop.to_owned()),
                None => StopReason::EndOfTurn,
            },
        })
    }

    /// A token's log-probabilities are sent with the start of its text, so those of a stop string never are.
    fn due_scores(&mut self, is_last: bool) -> Vec<ScoredToken> {
        if self.scores.is_empty() {
            return Vec::new();
        }
        let unparsed = self.parser.as_ref().map_or(0, ReplyParser::withheld);
        let is_whole = is_last && unparsed == 0 && !self.text.as_ref().is_some_and(TextStream::stopped);
        let due = self
            .scores
            .partition_point(|score| self.scores_every_token || is_whole || score.offset + unparsed < self.characters);
        self.scores.drain(..due).collect()
    }
}
