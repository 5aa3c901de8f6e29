//! One module for each command: its arguments and its `run`.

pub mod bench;
pub mod devices;
pub mod generate;
pub mod logits;
pub mod plan;
mod sampling;
