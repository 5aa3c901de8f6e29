//! The counters of an engine.

/// The current load of an [`Engine`](super::Engine), and its totals so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct EngineStats {
    /// The requests that are running.
    pub running: usize,
    /// The requests that wait to be admitted, including preempted ones.
    pub waiting: usize,
    /// The pages of the KV cache.
    pub pages: usize,
    /// The pages that running requests hold. The others are free, or hold a cached prefix until they are evicted.
    pub pages_in_use: usize,
    /// The tokens of all prompts that were started.
    pub prompt_tokens: u64,
    /// The prompt tokens that came from the prefix cache.
    pub cached_tokens: u64,
    /// The tokens of all replies.
    pub generated_tokens: u64,
    /// The tokens that were drafted and verified.
    pub drafted_tokens: u64,
    /// The drafted tokens that were accepted.
    pub accepted_tokens: u64,
    /// How often a running request was preempted, to be recomputed later.
    pub preemptions: u64,
}
