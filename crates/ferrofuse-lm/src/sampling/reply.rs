//! How a whole reply is made, and why it ends.

use super::Sampling;

/// How a reply is made and when it ends.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct GenerateOptions {
    /// How each token is chosen.
    pub sampling: Sampling,
    /// The repetition penalty sees only so many of the latest tokens; by default all.
    pub penalty_window: Option<usize>,
    /// The most tokens of the reply; by default as many as the context holds.
    pub max_tokens: Option<usize>,
    /// The reply ends with any of these tokens.
    pub end_tokens: Vec<u32>,
    /// The reply ends before any of these texts.
    pub stop: Vec<String>,
    /// The special tokens that the reply's text spells out, such as the markers around reasoning.
    pub shown_tokens: Vec<u32>,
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
