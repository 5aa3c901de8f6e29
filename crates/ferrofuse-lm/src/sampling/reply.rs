//! The options of a whole reply, and why one ends.

use super::Sampling;

/// How a reply is made and when it ends.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// How each token is sampled.
    pub sampling: Sampling,
    /// Limits the repetition penalty to this many of the latest tokens; by default it sees all.
    pub penalty_window: Option<usize>,
    /// The most tokens of the reply; by default as many as the context holds.
    pub max_tokens: Option<usize>,
    /// The reply ends with any of these tokens.
    pub end_tokens: Vec<u32>,
    /// The reply ends before any of these texts.
    pub stop: Vec<String>,
    /// The special tokens that are kept in the reply's text, such as the markers around reasoning.
    pub shown_tokens: Vec<u32>,
}

impl GenerateOptions {
    /// Greedy decoding until the context is full. Most programs start from
    /// [`Generator::default_options`](crate::Generator::default_options) instead, which has the model's end tokens.
    pub fn new() -> GenerateOptions {
        GenerateOptions::default()
    }

    /// Sets [`sampling`](field@Self::sampling).
    #[must_use]
    pub fn sampling(self, sampling: Sampling) -> GenerateOptions {
        GenerateOptions { sampling, ..self }
    }

    /// Sets [`penalty_window`](field@Self::penalty_window).
    #[must_use]
    pub fn penalty_window(self, penalty_window: impl Into<Option<usize>>) -> GenerateOptions {
        GenerateOptions { penalty_window: penalty_window.into(), ..self }
    }

    /// Sets [`max_tokens`](field@Self::max_tokens).
    #[must_use]
    pub fn max_tokens(self, max_tokens: impl Into<Option<usize>>) -> GenerateOptions {
        GenerateOptions { max_tokens: max_tokens.into(), ..self }
    }

    /// Sets [`end_tokens`](field@Self::end_tokens).
    #[must_use]
    pub fn end_tokens(self, end_tokens: Vec<u32>) -> GenerateOptions {
        GenerateOptions { end_tokens, ..self }
    }

    /// Sets [`stop`](field@Self::stop).
    #[must_use]
    pub fn stop(self, stop: Vec<String>) -> GenerateOptions {
        GenerateOptions { stop, ..self }
    }

    /// Sets [`shown_tokens`](field@Self::shown_tokens).
    #[must_use]
    pub fn shown_tokens(self, shown_tokens: Vec<u32>) -> GenerateOptions {
        GenerateOptions { shown_tokens, ..self }
    }
}

/// Why a reply ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FinishReason {
    /// At an end token or a stop string.
    Stop,
    /// At the token limit or the end of the context.
    Length,
}
