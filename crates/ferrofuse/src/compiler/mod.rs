//! Turns a graph into kernels over planned memory. It needs a device's [`Capabilities`], but no device.
//!
//! 1. [`flow`] merges equal nodes and reduces chains of views to strides. In a compiled function, [`siblings`] then
//!    merges large products that share an input, and [`constants`] takes out the work that is the same in every call.
//! 2. [`fuse`] gathers element-wise work and reductions into bodies, around the other anchors. [`hoist`] moves
//!    bodies up and merges them.
//! 3. [`products`] folds the bodies before and after a product into it. A large one takes just one, [`elementwise`].
//! 4. [`slots`] decides which values share memory, and [`arena`] packs the temporary ones.

mod anchors;
mod arena;
mod constants;
mod elementwise;
mod flow;
mod fuse;
mod group;
mod hoist;
mod products;
mod siblings;
mod slots;
mod space;
mod step;
mod tidy;
mod top_k;

use ferrofuse_ir::Capabilities;

pub(crate) use arena::{Arenas, Lifetime};
pub(crate) use constants::{Constants, split_constants};
pub(crate) use flow::{Flow, Id};
pub(crate) use siblings::{merge_products, sibling_weights};
pub(crate) use slots::{Ownership, Plan, Task};
pub(crate) use step::Schedule;

/// The steps that compute `wanted`, each of which ends up in memory or as a view of something that is.
///
/// `updates` pairs inputs with the values that will take over their memory.
pub(crate) fn schedule(flow: &Flow, wanted: &[Id], updates: &[(Id, Id)], device: &Capabilities) -> Schedule {
    let pinned: Vec<Id> = wanted.iter().map(|&id| flow.base(id)).chain(flow.ordered_results()).collect();
    let mut schedule = fuse::fuse(flow, &pinned, device);
    schedule.drop_dead_steps(&pinned);
    schedule.chain_ordered_steps();
    hoist::hoist(&mut schedule, updates, device);
    products::fuse_products(&mut schedule, &pinned, device);
    schedule.delay_fills();
    schedule
}
