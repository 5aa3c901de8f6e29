//! Plans how kernels get at offloaded inputs: in place if they read only a part, and else from a copy in scratch memory.
//!
//! The copies run on a second stream. Each starts as soon as the one before it has been used up, so the bus stays busy
//! while the kernels between them run, and they all take turns in the same bytes.

use ferrofuse_ir::{Anchor, Body, Kernel, ParamId, Weight};
use smallvec::SmallVec;

use crate::Result;
use crate::compiler::{Arenas, Lifetime, Task};

/// A copy is kept for a kernel that reads it again within so many steps.
const REUSED_WITHIN: usize = 4;

/// A copy of an offloaded input.
#[derive(Clone, Copy)]
pub(super) struct Fetch {
    /// The input's slot.
    pub from: usize,
    /// Its own slot, which follows those of the plan.
    pub to: usize,
    /// From the step before which it starts, through its last reader.
    pub lifetime: Lifetime,
    pub first_reader: usize,
}

/// The copies that some tasks need, which then read those instead. Slots from `first_slot` on are free.
pub(super) fn plan(tasks: &mut [(Task, SmallVec<[usize; 6]>)], is_offloaded: &[bool], first_slot: usize) -> Vec<Fetch> {
    let (mut fetches, mut latest) = (Vec::<Fetch>::new(), vec![None::<usize>; is_offloaded.len()]);
    for (now, (task, slots)) in tasks.iter_mut().enumerate() {
        let Some(kernel) = task.kernel() else { continue };
        for (param, slot) in slots.iter_mut().enumerate() {
            if is_offloaded.get(*slot) != Some(&true) || reads_in_part(kernel, param) {
                continue;
            }
            let recent = latest[*slot].filter(|&index| fetches[index].lifetime.last + REUSED_WITHIN >= now);
            let index = recent.unwrap_or(fetches.len());
            if recent.is_none() {
                let lifetime = Lifetime { bytes: kernel.params[param].bytes(), first: now, last: now };
                fetches.push(Fetch { from: *slot, to: first_slot + index, lifetime, first_reader: now });
            }
            (latest[*slot], fetches[index].lifetime.last) = (Some(index), now);
            *slot = first_slot + index;
        }
    }
    let mut free_from = 0;
    for together in fetches.chunk_by_mut(|a, b| a.first_reader == b.first_reader) {
        together.iter_mut().for_each(|fetch| fetch.lifetime.first = free_from.min(fetch.first_reader));
        free_from = together.iter().map(|fetch| fetch.lifetime.last + 1).fold(free_from, usize::max);
    }
    fetches
}

/// Packs the `lifetimes`, among which the slots of the `fetches` have no bytes. Those get a region of their own, since
/// such large blocks would leave large gaps among the others.
pub(super) fn pack(mut lifetimes: Vec<Lifetime>, fetches: &[Fetch], max_allocation: usize) -> Result<Arenas> {
    let region = Arenas::pack(&fetches.iter().map(|fetch| fetch.lifetime).collect::<Vec<_>>(), max_allocation)?;
    let first_part = lifetimes.len();
    lifetimes.extend(region.sizes.iter().map(|&bytes| Lifetime { bytes, first: 0, last: usize::MAX }));
    let mut arenas = Arenas::pack(&lifetimes, max_allocation)?;
    for (fetch, &(part, offset)) in fetches.iter().zip(&region.places) {
        let (arena, start) = arenas.places[first_part + part];
        arenas.places[fetch.to] = (arena, start + offset);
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
