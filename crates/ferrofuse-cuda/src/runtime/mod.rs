//! Compiles plans and runs them on a card.

mod cache;
mod card;
mod compiler;
mod context;
mod program;
mod queue;
mod upload;

pub use card::Card;
#[cfg(test)]
pub use compiler::{in_parallel, options};
pub use queue::Queue;
