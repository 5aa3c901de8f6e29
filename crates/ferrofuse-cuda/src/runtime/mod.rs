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
#[cfg(all(test, target_os = "linux"))]
pub use context::Context;
pub use queue::Queue;
