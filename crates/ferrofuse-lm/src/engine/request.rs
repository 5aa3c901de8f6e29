//! What goes into the engine, and what comes out.

use std::collections::BTreeMap;

use crate::{Error, FinishReason, Grammar, Result, Sampling};

/// The most alternatives that come with a token.
pub(super) const MAX_LOGPROBS: usize = 20;

/// Names a request of one engine. A later request has a greater id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(super) u64);

/// A prompt, and how to continue it.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Request {
    /// The tokens to continue.
    pub prompt: Vec<u32>,
    /// How each token is chosen.
    pub sampling: Sampling,
    /// The most tokens of the reply; by default as many as the context holds.
    pub max_tokens: Option<usize>,
    /// The reply ends with any of these tokens.
    pub end_tokens: Vec<u32>,
    /// Taken off a token's logit for each time that the reply holds it.
    pub frequency_penalty: f32,
    /// Taken off the logit of each token that the reply holds.
    pub presence_penalty: f32,
    /// Added to the logits of some tokens.
    pub logit_bias: BTreeMap<u32, f32>,
    /// Asks for each token's log-probability, and for those of so many of the likeliest, at most 20.
    pub logprobs: Option<usize>,
    /// What the reply must match.
    pub grammar: Option<Grammar>,
    /// The lengths at which later prompts are expected to part from this one, such as the end of a chat's messages.
    ///
    /// A later prompt reuses only whole pages of this one, unless it holds all up to the greatest of these, or without
    /// any the whole prompt. A hybrid model can resume only where its recurrent state was kept, and keeps it at these.
    pub branches: Vec<usize>,
    /// Requests share nothing in the cache unless this is the same.
    pub cache_salt: String,
}

impl Request {
    /// A greedy request that runs until the context is full.
    pub fn new(prompt: Vec<u32>) -> Request {
        Request { prompt, ..Request::default() }
    }

    /// Says why an engine with this vocabulary and context would refuse the request.
    pub fn check(&self, vocabulary: usize, context: usize) -> Result<()> {
        let invalid = |message: &str| Err(Error::Invalid(message.to_owned()));
        self.sampling.check()?;
        if self.prompt.is_empty() {
            return invalid("the prompt is empty");
        }
        if self.prompt.len() >= context {
            return Err(Error::ContextFull { tokens: self.prompt.len() + 1, context });
        }
        if let Some(token) = self.prompt.iter().chain(self.logit_bias.keys()).find(|&&id| id as usize >= vocabulary) {
            return invalid(&format!("the token {token} is outside the vocabulary of {vocabulary}"));
        }
        if self.max_tokens == Some(0) {
            return invalid("a reply must be allowed at least one token");
        }
        if self.logprobs > Some(MAX_LOGPROBS) {
            return invalid(&format!("at most {MAX_LOGPROBS} log-probabilities come with a token"));
        }
        if !self.logit_bias.values().chain([&self.frequency_penalty, &self.presence_penalty]).all(|x| x.is_finite()) {
            return invalid("penalties and biases must be finite");
        }
        Ok(())
    }
}

/// The next token of a reply.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Output {
    /// The token.
    pub token: u32,
    /// If the request asked for them.
    pub logprobs: Option<Logprobs>,
    /// Set on a reply's last token. With [`FinishReason::Stop`], that is an end token.
    pub finish_reason: Option<FinishReason>,
    /// How many of the prompt's tokens the cache already held.
    pub cached_tokens: usize,
}

/// The model's own log-probabilities, before any penalty, bias, grammar or temperature.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprobs {
    /// That of the token that was chosen.
    pub chosen: f32,
    /// The likeliest tokens with theirs, in order.
    pub top: Vec<(u32, f32)>,
}
