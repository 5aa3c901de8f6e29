//! Compiles plans and runs them on a card.

mod cache;
mod card;
mod communicator;
mod compiler;
mod context;
mod program;
mod queue;
mod upload;

pub use card::Card;
pub use communicator::{Collective, Communicator};
#[cfg(test)]
pub use compiler::{in_parallel, options};
#[cfg(all(test, target_os = "linux"))]
pub use context::Context;
pub use queue::Queue;
