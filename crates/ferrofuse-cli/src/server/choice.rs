//! Follows one reply from the engine's tokens to the events of its text, reasoning and tool calls.

use std::sync::Arc;

use ferrofuse_lm::{FinishReason, Output, ReplyParser, ReplyPart, Request, TextStream};
use futures_util::{Stream, stream};

use super::echo::Echo;
use super::error::Result;
use super::events::{Call, Delta, Event, Finish, Kind, Score, Usage};
use super::stamps::random_id;
use super::worker::{self, Outputs};

pub struct Choice {
    /// Without a tokenizer, the text is the token ids.
    text: Option<TextStream>,
    /// Present in a chat.
    parser: Option<ReplyParser>,
    max_tokens: Option<usize>,
    /// The prompt, until it has been given back.
    echo: Option<Arc<Echo>>,
    /// Evaluations drop an echo's last score as the reply's, so there even an end token or a stop string has one.
    scores_all: bool,
    /// Those of the tokens whose text is still held back.
    scores: Vec<Score>,
    usage: Usage,
    /// How many have been echoed or have come out of `text`.
    characters: usize,
    open: Option<Kind>,
    calls: usize,
}

impl Choice {
    pub fn new(request: &Request, text: Option<TextStream>, parser: Option<ReplyParser>) -> Choice {
        Choice {
            text,
            parser,
            max_tokens: request.max_tokens,
            echo: None,
            scores_all: request.prompt_logprobs.is_some(),
            scores: Vec::new(),
            usage: Usage { prompt: request.prompt.len(), ..Usage::default() },
            characters: 0,
            open: None,
            calls: 0,
        }
    }

    /// Makes the text start with the prompt.
    pub fn after(self, echo: Option<Arc<Echo>>) -> Choice {
        Choice { echo, ..self }
    }

    /// A delta for each token. After the last, or an error, the request leaves the engine.
    pub fn deltas(self, index: usize, outputs: Outputs) -> impl Stream<Item = Result<Delta>> {
        stream::unfold(Some((self, outputs)), move |state| async move {
            let (mut choice, mut outputs) = state?;
            let delta = worker::next(&mut outputs).await.and_then(|output| choice.take(index, output));
            let goes_on = delta.as_ref().is_ok_and(|delta| delta.finish.is_none());
            Some((delta, goes_on.then_some((choice, outputs))))
        })
    }

    fn take(&mut self, index: usize, output: Output) -> Result<Delta> {
        let (mut events, mut text, reason) = (Vec::new(), String::new(), output.finish_reason);
        self.usage.cached = output.cached_tokens;
        if let Some(echo) = self.echo.take() {
            self.scores.extend(echo.scores(output.prompt_logprobs).filter(|_| self.scores_all));
            self.characters = echo.text.chars().count();
            self.add(ReplyPart::Content(echo.text.clone()), &mut events);
        }
        let (token, offset) = (output.token, self.characters + self.text.as_ref().map_or(0, TextStream::withheld));
        let (is_token, is_end) = (token != Output::NO_TOKEN, reason == Some(FinishReason::Stop));
        self.usage.reply += usize::from(is_token);
        if is_token && (!is_end || self.scores_all) {
            self.scores.extend(output.logprobs.map(|logprobs| Score { token, logprobs: Some(logprobs), offset }));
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
            (ReplyPart::Content(text), _) => (Kind::Content, text),
            (ReplyPart::Reasoning(text), _) => (Kind::Reasoning, text),
            (ReplyPart::Arguments(text), Some(call @ Kind::Call(_))) => (call.clone(), text),
            (ReplyPart::Call(name), _) => {
                // Mistral's templates accept only ids of nine characters.
                let call = Call { index: self.calls, id: random_id()[..9].to_owned(), name };
                self.calls += 1;
                return self.enter(&Kind::Call(Arc::new(call)), events);
            }
            _ => return,
        };
        if !text.is_empty() {
            self.enter(&kind, events);
            events.push(Event::Text(kind, text));
        }
    }

    /// Opens a block, unless it is the open one.
    fn enter(&mut self, kind: &Kind, events: &mut Vec<Event>) {
        if self.open.as_ref() != Some(kind) {
            events.extend(self.open.replace(kind.clone()).map(Event::Close));
            events.push(Event::Open(kind.clone()));
        }
    }

    /// Why the reply has ended, if it has. The engine knows only of end tokens and lengths.
    fn finish(&self, reason: Option<FinishReason>) -> Option<Finish> {
        let is_done = self.text.as_ref().is_some_and(TextStream::stopped)
            || self.parser.as_ref().is_some_and(ReplyParser::is_done);
        Some(match if is_done { FinishReason::Stop } else { reason? } {
            FinishReason::Length if self.max_tokens == Some(self.usage.reply) => Finish::MaxTokens,
            FinishReason::Length => Finish::ContextFull,
            _ if self.calls > 0 => Finish::Calls,
            _ => match self.parser.as_ref().and_then(ReplyParser::stop_string) {
                Some(stop) => Finish::StopString(stop.to_owned()),
                None => Finish::Turn,
            },
        })
    }

    /// A token's score goes out with the start of its text, so those of a stop string never do.
    fn due_scores(&mut self, is_last: bool) -> Vec<Score> {
        if self.scores.is_empty() {
            return Vec::new();
        }
        let unparsed = self.parser.as_ref().map_or(0, ReplyParser::withheld);
        let is_whole = is_last && unparsed == 0 && !self.text.as_ref().is_some_and(TextStream::stopped);
        let due = self
            .scores
            .partition_point(|score| self.scores_all || is_whole || score.offset + unparsed < self.characters);
        self.scores.drain(..due).collect()
    }
}
