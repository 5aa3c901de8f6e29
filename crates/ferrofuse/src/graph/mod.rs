//! The lazy graph: what each array is made from, until it has a value.

mod attention;
mod custom;
mod host;
mod mark;
mod node;
mod op;
mod op_scope;
mod origin;
mod trace;
mod walk;

pub use custom::{Custom, HostArray};

pub(crate) use attention::{AttentionInputs, AttentionParams};
pub(crate) use custom::{CustomOp, QueuedCustom};
pub(crate) use host::HostSource;
pub(crate) use mark::{Mark, Pullback};
pub(crate) use node::{Node, Recipe};
pub(crate) use op::{Op, Shared};
pub(crate) use origin::{CallSite, Origin};
pub(crate) use trace::{Trace, TraceGuard};
pub(crate) use walk::{GraphLock, Visit};
