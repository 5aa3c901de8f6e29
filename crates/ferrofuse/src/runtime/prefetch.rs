//! Plans how kernels read offloaded inputs: in place if they read only a part, or else from a prefetched copy.
//!
//! The copies run on a second stream. Each starts as soon as the last reader of the one before it is done, so the bus
//! stays busy while the kernels between them run, and they all reuse the same scratch memory.

use ferrofuse_ir::{Anchor, Body, Kernel, ParamId, Weight};

use crate::Result;
use crate::compiler::{Arenas, BoundTask, Lifetime};

/// A copy is kept for a kernel that reads it again within this many steps.
const REUSED_WITHIN: usize = 4;

/// A copy of an offloaded input to the device.
#[derive(Clone, Copy)]
pub(super) struct Prefetch {
    /// The input's logical buffer.
    pub from: usize,
    /// Its own logical buffer, which is numbered after those of the plan.
    pub to: usize,
    /// From the step before which it starts, through its last reader.
    pub lifetime: Lifetime,
    pub first_reader: usize,
}

/// Rebinds the tasks to prefetched copies, and returns those. Their logical buffers are numbered from `first_buffer`.
pub(super) fn plan(tasks: &mut [BoundTask], is_offloaded: &[bool], first_buffer: usize) -> Vec<Prefetch> {
    let mut prefetches: Vec<Prefetch> = Vec::new();
    // For each input, the index of its latest copy.
    let mut latest: Vec<Option<usize>> = vec![None; is_offloaded.len()];
    for (now, BoundTask { task, buffers, .. }) in tasks.iter_mut().enumerate() {
        let Some(kernel) = task.kernel() else { continue };
        for (param, buffer) in buffers.iter_mut().enumerate() {
            if is_offloaded.get(*buffer) != Some(&true) || reads_in_part(kernel, param) {
                continue;
            }
            let recent = latest[*buffer].filter(|&index| prefetches[index].lifetime.last + REUSED_WITHIN >= now);
            let index = recent.unwrap_or(prefetches.len());
            if recent.is_none() {
                let lifetime = Lifetime { bytes: kernel.params[param].bytes(), first: now, last: now };
                prefetches.push(Prefetch { from: *buffer, to: first_buffer + index, lifetime, first_reader: now });
            }
            latest[*buffer] = Some(index);
            prefetches[index].lifetime.last = now;
            *buffer = first_buffer + index;
        }
    }
    let mut free_from = 0;
    for together in prefetches.chunk_by_mut(|a, b| a.first_reader == b.first_reader) {
        together.iter_mut().for_each(|prefetch| prefetch.lifetime.first = free_from.min(prefetch.first_reader));
        free_from = together.iter().map(|prefetch| prefetch.lifetime.last + 1).fold(free_from, usize::max);
    }
    prefetches
}

/// Packs the `lifetimes`, among which the buffers of the `prefetches` have no bytes. Those are packed into blocks of
/// their own first, since they are large and would fragment the arenas.
pub(super) fn pack(mut lifetimes: Vec<Lifetime>, prefetches: &[Prefetch], max_allocation: usize) -> Result<Arenas> {
    let blocks =
        Arenas::pack(&prefetches.iter().map(|prefetch| prefetch.lifetime).collect::<Vec<_>>(), max_allocation)?;
    let first_block = lifetimes.len();
    lifetimes.extend(blocks.sizes.iter().map(|&bytes| Lifetime { bytes, first: 0, last: usize::MAX }));
    let mut arenas = Arenas::pack(&lifetimes, max_allocation)?;
    for (prefetch, in_block) in prefetches.iter().zip(&blocks.locations) {
        arenas.locations[prefetch.to] = arenas.locations[first_block + in_block.arena].plus(in_block.offset);
    }
    Ok(arenas)
}

/// Whether a kernel reads only rows that it gathers, or the experts of so few rows that most are chosen at most once.
fn reads_in_part(Kernel { anchor, .. }: &Kernel, param: ParamId) -> bool {
    let is_chosen_from = |weight: &Weight| weight.tensors().any(|tensor| tensor.param == param);
    if let Anchor::Product(op) = anchor
        && let Some(weight) = op.weights.iter().find(|weight| op.routing.is_some() && is_chosen_from(weight))
    {
        return op.rows() <= weight.matrix.layout.shape[0];
    }
    let mut loads = anchor.bodies().into_iter().flat_map(Body::loads).filter(|load| load.param == param);
    anchor.tensors().iter().all(|tensor| tensor.param != param) && loads.all(|load| !load.indirect.is_empty())
}
