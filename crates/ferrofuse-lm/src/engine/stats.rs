//! The counters of an engine.

/// What an [`Engine`](super::Engine) holds now, and what it has done so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct EngineStats {
    /// The requests that have a place in the cache.
    pub running: usize,
    /// The requests that wait for one.
    pub waiting: usize,
    /// The pages of the cache.
    pub pages: usize,
    /// Those that running requests hold. The others are free, or keep a prefix until they are needed.
    pub pages_in_use: usize,
    /// The tokens of all prompts that were started.
    pub prompt_tokens: u64,
    /// Those of them that the cache already held.
    pub cached_tokens: u64,
    /// The tokens of all replies.
    pub generated_tokens: u64,
    /// The tokens that were guessed and went into a pass.
    pub drafted_tokens: u64,
    /// Those of them that a reply then chose.
    pub accepted_tokens: u64,
    /// How often a request had to give up its place, to be recomputed later.
    pub preemptions: u64,
}
