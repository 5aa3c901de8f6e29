//! The wire formats. Each reads its requests into a job for the engine, and writes the events of the replies.

pub mod chat;
mod choices;
pub mod completions;
pub mod embeddings;
mod logprobs;
pub mod messages;
pub mod responses;
pub mod tokens;
