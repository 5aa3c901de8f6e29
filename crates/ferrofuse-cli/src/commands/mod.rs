//! One module for each command: its arguments and its `run`.

pub mod bench;
pub mod chat;
pub mod completions;
pub mod convert;
pub mod devices;
mod draft;
pub mod embed;
pub mod finetune;
pub mod generate;
pub mod list;
pub mod logits;
pub mod perplexity;
pub mod plan;
pub mod pull;
pub mod remove;
pub mod sampling;
pub mod serve;
