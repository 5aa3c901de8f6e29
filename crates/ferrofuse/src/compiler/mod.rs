//! Turns a graph into kernels over planned memory. It needs a device's [`Capabilities`], but no device.
//!
//! 1. [`dag`] eliminates common subexpressions and folds chains of views into strides. In a compiled function,
//!    [`siblings`] then merges large products that share an input, and [`constants`] hoists out the work that is the
//!    same in every call.
//! 2. [`fuse`] fuses element-wise ops and reductions into bodies, around the other anchors. [`hoist`] moves bodies
//!    earlier and merges them.
//! 3. [`products`] folds the bodies before and after a product into its prologue and epilogues. A large product takes
//!    only a [`tile_epilogue`].
//! 4. [`buffers`] decides which values share memory, and [`arena`] packs the temporary ones.

mod anchors;
mod arena;
mod buffers;
mod constants;
mod dag;
mod fuse;
mod group;
mod hoist;
mod overwrites;
mod products;
mod siblings;
mod simplify;
mod space;
mod step;
mod tile_epilogue;
mod top_k;

use ferrofuse_ir::Capabilities;

pub(crate) use arena::{Arenas, Lifetime};
pub(crate) use buffers::{BoundTask, BufferAssignment, Input, Ownership, Task};
pub(crate) use constants::{Constants, split_constants};
pub(crate) use dag::{Dag, Id};
pub(crate) use siblings::{merge_products, sibling_weights};
pub(crate) use step::{Schedule, Update};

/// The steps that compute `wanted`, each of which ends up in memory or as a view of something that is.
///
/// `updates` are the inputs whose memory a result will take over.
pub(crate) fn schedule(dag: &Dag, wanted: &[Id], updates: &[Update], device: &Capabilities) -> Schedule {
    let live_out = dag.live_out(wanted);
    let mut schedule = fuse::fuse(dag, &live_out, device);
    schedule.drop_dead_steps(&live_out);
    schedule.chain_ordered_steps();
    hoist::hoist(&mut schedule, updates, device);
    products::fuse_products(&mut schedule, &live_out, device);
    schedule.delay_fills();
    schedule
}
