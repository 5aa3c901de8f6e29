//! Devices, their memory, and the evaluator that runs graphs on them.

mod command;
mod debug;
mod device;
mod discovery;
mod eval;
mod executable;
mod function;
mod lower;
mod offload;
mod plan_cache;
mod pool;
mod prefetch;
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
pub(crate) use device::DeviceGuard;
pub(crate) use eval::read;
pub(crate) use function::{Function, FunctionResult};
pub(crate) use queue::Storage;
