//! The engine's requests and outputs.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::sampling::Sampling;
use crate::{Error, FinishReason, Grammar, PlacedImage, Result, vision};

/// The most alternatives that come with a token.
pub(super) const MAX_LOGPROBS: usize = 20;

/// Identifies a request within one engine. A later request has a greater id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(super) u64);

/// A prompt, and how to continue it.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Request {
    /// The tokens to continue.
    pub prompt: Vec<u32>,
    /// The images in the prompt, from [`Model::place_images`](crate::Model::place_images).
    pub images: Vec<PlacedImage>,
    /// How each token is sampled.
    pub sampling: Sampling,
    /// The most tokens of the reply; by default as many as the context holds. With 0 the prompt is only prefilled.
    pub max_tokens: Option<usize>,
    /// End tokens are suppressed until the reply has this many tokens, unless a grammar allows nothing else.
    pub min_tokens: usize,
    /// The reply ends with any of these tokens.
    pub end_tokens: Vec<u32>,
    /// Subtracted from a token's logit once for each time that it occurs in the reply.
    pub frequency_penalty: f32,
    /// Subtracted from the logit of each token that occurs in the reply.
    pub presence_penalty: f32,
    /// Limits the frequency, presence and repetition penalties to this many of the latest tokens; by default they see
    /// all.
    pub penalty_window: Option<usize>,
    /// Added to the logits of some tokens.
    pub logit_bias: BTreeMap<u32, f32>,
    /// Asks for each token's log-probability, and for those of this many of the likeliest tokens, at most 20.
    pub logprobs: Option<usize>,
    /// The same for the tokens of the prompt. The whole prompt is then computed, whatever the prefix cache holds.
    pub prompt_logprobs: Option<usize>,
    /// What the reply must match.
    pub grammar: Option<Grammar>,
    /// Branch points: the prefix lengths at which later prompts are expected to diverge from this one, such as the end
    /// of a chat's messages.
    ///
    /// A later prompt reuses only whole pages of this one, unless it matches up to the last branch point, or the whole
    /// prompt if there is none. A hybrid model can resume only from a snapshot of its recurrent state, and takes one at
    /// each branch point.
    pub branches: Vec<usize>,
    /// Requests share cached prefixes only if their salts are equal.
    pub cache_salt: String,
    /// Asks for an embedding in place of a reply.
    pub(crate) pooling: Option<Pooling>,
}

impl Request {
    /// A greedy request that runs until the context is full.
    pub fn new(prompt: Vec<u32>) -> Request {
        Request { prompt, ..Request::default() }
    }

    /// Sets [`images`](field@Self::images).
    #[must_use]
    pub fn images(self, images: Vec<PlacedImage>) -> Request {
        Request { images, ..self }
    }

    /// Sets [`sampling`](field@Self::sampling).
    #[must_use]
    pub fn sampling(self, sampling: Sampling) -> Request {
        Request { sampling, ..self }
    }

    /// Sets [`max_tokens`](field@Self::max_tokens).
    #[must_use]
    pub fn max_tokens(self, max_tokens: impl Into<Option<usize>>) -> Request {
        Request { max_tokens: max_tokens.into(), ..self }
    }

    /// Sets [`min_tokens`](field@Self::min_tokens).
    #[must_use]
    pub fn min_tokens(self, min_tokens: usize) -> Request {
        Request { min_tokens, ..self }
    }

    /// Sets [`end_tokens`](field@Self::end_tokens).
    #[must_use]
    pub fn end_tokens(self, end_tokens: Vec<u32>) -> Request {
        Request { end_tokens, ..self }
    }

    /// Sets [`frequency_penalty`](field@Self::frequency_penalty).
    #[must_use]
    pub fn frequency_penalty(self, frequency_penalty: f32) -> Request {
        Request { frequency_penalty, ..self }
    }

    /// Sets [`presence_penalty`](field@Self::presence_penalty).
    #[must_use]
    pub fn presence_penalty(self, presence_penalty: f32) -> Request {
        Request { presence_penalty, ..self }
    }

    /// Sets [`penalty_window`](field@Self::penalty_window).
    #[must_use]
    pub fn penalty_window(self, penalty_window: impl Into<Option<usize>>) -> Request {
        Request { penalty_window: penalty_window.into(), ..self }
    }

    /// Sets [`logit_bias`](field@Self::logit_bias).
    #[must_use]
    pub fn logit_bias(self, logit_bias: impl Into<BTreeMap<u32, f32>>) -> Request {
        Request { logit_bias: logit_bias.into(), ..self }
    }

    /// Sets [`logprobs`](field@Self::logprobs).
    #[must_use]
    pub fn logprobs(self, logprobs: impl Into<Option<usize>>) -> Request {
        Request { logprobs: logprobs.into(), ..self }
    }

    /// Sets [`prompt_logprobs`](field@Self::prompt_logprobs).
    #[must_use]
    pub fn prompt_logprobs(self, prompt_logprobs: impl Into<Option<usize>>) -> Request {
        Request { prompt_logprobs: prompt_logprobs.into(), ..self }
    }

    /// Sets [`grammar`](field@Self::grammar).
    #[must_use]
    pub fn grammar(self, grammar: impl Into<Option<Grammar>>) -> Request {
        Request { grammar: grammar.into(), ..self }
    }

    /// Sets [`branches`](field@Self::branches).
    #[must_use]
    pub fn branches(self, branches: Vec<usize>) -> Request {
        Request { branches, ..self }
    }

    /// Sets [`cache_salt`](field@Self::cache_salt).
    #[must_use]
    pub fn cache_salt(self, cache_salt: impl Into<String>) -> Request {
        Request { cache_salt: cache_salt.into(), ..self }
    }

    /// A request for the embedding of some tokens.
    pub(crate) fn pooled(tokens: Vec<u32>, pooling: Pooling) -> Request {
        Request { max_tokens: Some(0), pooling: Some(pooling), ..Request::new(tokens) }
    }

    /// The same, for the mean of all hidden states.
    pub(super) fn mean_of(tokens: Vec<u32>) -> Request {
        let (positions, reduction) = (0..tokens.len(), Reduction::Mean);
        Request::pooled(tokens, Pooling { positions, reduction, dimensions: usize::MAX, normalises: false })
    }

    /// Checks the request as an engine with this vocabulary size and context would.
    pub fn check(&self, vocabulary: usize, context: usize) -> Result<()> {
        let invalid = |message: &str| Err(Error::Invalid(message.to_owned()));
        self.sampling.check()?;
        let tokens = self.prompt.len() + usize::from(self.max_tokens != Some(0));
        if tokens > context {
            return Err(Error::ContextFull { tokens, context });
        }
        check_tokens(&self.prompt, vocabulary)?;
        vision::check_places(&self.images, self.prompt.len())?;
        if !self.images.is_empty() && self.prompt_logprobs.is_some() {
            return invalid("a prompt with images has no log-probabilities");
        }
        self.logit_bias.keys().try_for_each(|&token| check_in_vocabulary(token, vocabulary))?;
        let fits = |pooling: &Pooling| self.max_tokens == Some(0) && pooling.positions.end <= self.prompt.len();
        if !self.pooling.iter().all(fits) {
            return invalid("a request for an embedding must keep its prompt and its `max_tokens` of 0");
        }
        if self.logprobs.max(self.prompt_logprobs) > Some(MAX_LOGPROBS) {
            return invalid(&format!("at most {MAX_LOGPROBS} log-probabilities come with a token"));
        }
        if !self.logit_bias.values().chain([&self.frequency_penalty, &self.presence_penalty]).all(|x| x.is_finite()) {
            return invalid("penalties and biases must be finite");
        }
        Ok(())
    }
}

/// Fails unless there are tokens, all within the vocabulary.
pub(crate) fn check_tokens(tokens: &[u32], vocabulary: usize) -> Result<()> {
    if tokens.is_empty() {
        return Err(Error::Invalid("the prompt is empty".to_owned()));
    }
    tokens.iter().try_for_each(|&token| check_in_vocabulary(token, vocabulary))
}

fn check_in_vocabulary(token: u32, vocabulary: usize) -> Result<()> {
    if token as usize >= vocabulary {
        return Err(Error::Invalid(format!("the token {token} is outside the vocabulary of {vocabulary}")));
    }
    Ok(())
}

/// How the hidden states of a text become one vector.
#[derive(Clone)]
pub(crate) struct Pooling {
    /// The tokens that count; at least one.
    pub positions: Range<usize>,
    pub reduction: Reduction,
    /// The vector is truncated to this many values, and then scaled to length 1 if `normalises` is set.
    pub dimensions: usize,
    pub normalises: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reduction {
    Mean,
    /// The sum over the square root of the count.
    ScaledSum,
    Max,
}

impl Pooling {
    /// Makes the embedding from the sum or the maximum of the hidden states.
    pub(super) fn finish(&self, mut vector: Vec<f32>) -> Vec<f32> {
        vector.truncate(self.dimensions);
        let divisor = match self.reduction {
            _ if self.normalises => vector.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt().max(1e-12),
            Reduction::Mean => self.positions.len() as f64,
            Reduction::ScaledSum => (self.positions.len() as f64).sqrt(),
            Reduction::Max => 1.0,
        };
        vector.into_iter().map(|x| (f64::from(x) / divisor) as f32).collect()
    }
}

/// The next token of a reply, or the one result of a request that allows none.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Output {
    /// The token, or [`Output::NO_TOKEN`].
    pub token: u32,
    /// If the request asked for them.
    pub logprobs: Option<Logprobs>,
    /// Set on a reply's last token. With [`FinishReason::Stop`], that is an end token.
    pub finish_reason: Option<FinishReason>,
    /// How many of the prompt's tokens came from the prefix cache.
    pub cached_tokens: usize,
    /// The log-probabilities of every token of the prompt but the first. They come in a request's first output, if it
    /// asked for them.
    pub prompt_logprobs: Vec<Logprobs>,
    /// Empty unless the request came from an [`Embedder`](crate::Embedder).
    pub embedding: Vec<f32>,
}

impl Output {
    /// Stands for the token of a request whose `max_tokens` is 0. It is outside every vocabulary.
    pub const NO_TOKEN: u32 = u32::MAX;
}

/// The model's own log-probabilities, before any penalty, bias, grammar or temperature.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Logprobs {
    /// The log-probability of the sampled token.
    pub chosen: f32,
    /// The likeliest tokens and their log-probabilities, in descending order.
    pub top: Vec<(u32, f32)>,
}

impl Logprobs {
    pub(super) fn keeping(mut self, top: usize) -> Logprobs {
        self.top.truncate(top);
        self.top.shrink_to_fit();
        self
    }
}
