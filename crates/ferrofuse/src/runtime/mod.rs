//! Devices, their memory, and the evaluator that runs graphs on them.

mod command;
mod debug;
mod device;
mod discovery;
mod eval;
mod executable;
mod fetch;
mod function;
mod lower;
mod offload;
mod plans;
mod pool;
mod queue;
mod region;
mod replay;
mod segments;

pub use device::{Counters, Device};
pub use discovery::{BackendStatus, set_threads};
pub use eval::{async_eval, eval};
pub use pool::MemoryUsage;

pub(crate) use command::{Command, CustomCall, Routine};
pub(crate) use debug::times_kernels;
pub(crate) use eval::read;
pub(crate) use function::Function;
pub(crate) use queue::Storage;
