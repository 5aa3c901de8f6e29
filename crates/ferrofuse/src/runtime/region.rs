//! Compiles and runs a part of the graph that consists of kernels on one device, and decides what outlives it.
//!
//! A node is *held* if anything outside the part refers to it. It is *retained* if it is held, or if a retained node
//! that gets no storage needs it to be computed later. Only buffers of retained nodes are kept or left unharmed.

use std::sync::Arc;

use ferrofuse_ir::Layout;
use rustc_hash::{FxHashMap, FxHashSet};

use super::executable::Executable;
use super::pool::Buffer;
use super::queue::Storage;
use crate::compiler::{self, Flow, Id, Ownership, Schedule};
use crate::graph::Visit;
use crate::{DType, Result};

/// A result that is at most this part of the array that it is a view of gets memory of its own.
const SMALL_VIEW: usize = 16;
/// The bytes of a node that is always cheap to store.
const SMALL_NODE: usize = 1 << 20;
/// The ops in a row that are cheap to compute again.
const SHORT_CHAIN: usize = 32;

/// The buffers that exist before a flow runs, each once.
#[derive(Default)]
pub(super) struct Inputs {
    pub ids: Vec<Id>,
    pub buffers: Vec<Arc<Buffer>>,
    /// How many nodes were seen to hold each.
    holders: Vec<usize>,
    places: FxHashMap<u64, usize>,
}

impl Inputs {
    /// The vertex for a node with this storage.
    pub fn add(&mut self, flow: &mut Flow, storage: Storage, dtype: DType) -> Id {
        let place = *self.places.entry(storage.buffer.id()).or_insert(self.ids.len());
        if place == self.ids.len() {
            self.ids.push(flow.input(storage.buffer.bytes / dtype.size(), dtype));
            self.buffers.push(storage.buffer);
            self.holders.push(0);
        }
        self.holders[place] += 1;
        flow.view(self.ids[place], storage.layout)
    }

    pub fn are_offloaded(&self) -> impl Iterator<Item = bool> {
        self.buffers.iter().map(|buffer| buffer.is_offloaded)
    }

    /// Whether only the nodes that were seen, and this list, hold a buffer that may be written.
    fn is_exclusive(&self, place: usize) -> bool {
        self.buffers[place].is_private() && Arc::strong_count(&self.buffers[place]) == self.holders[place] + 1
    }
}

/// Gives storage to the visits at `roots`, and to every other retained node that ends up in memory.
pub(super) fn run(visits: &[Visit], roots: &[usize]) -> Result<()> {
    let device = visits[roots[0]].array.device();
    let queue = device.queue()?;
    let held = held(visits);
    let mut is_wanted = overdue(visits);
    roots.iter().for_each(|&root| is_wanted[root] = true);
    let (mut flow, mut inputs) = (Flow::with_capacity(visits.len()), Inputs::default());
    let mut ids: Vec<Id> = Vec::with_capacity(visits.len());
    for (Visit { array, op, inputs: operands }, &wanted) in visits.iter().zip(&is_wanted) {
        ids.push(match op {
            Some(op) => flow.add(&array.0, op, operands.iter().map(|&at| ids[at]).collect(), wanted),
            None => inputs.add(&mut flow, array.0.storage().expect("a walk ends at values"), array.dtype()),
        });
    }
    let wanted = detach_small_views(&mut flow, &mut ids, &is_wanted);
    let schedule = compiler::schedule(&flow, &wanted, &[], queue.capabilities());

    let fates = fates(visits, &held, |at| locate(&flow, &schedule, ids[at]));
    let mut is_kept = vec![false; schedule.value_count()];
    fates.iter().flatten().for_each(|&(id, _)| is_kept[id] = true);
    let expendable = |(place, &id): (usize, &Id)| (id, !is_kept[id] && inputs.is_exclusive(place));
    let ownership = Ownership {
        inputs: inputs.ids.iter().enumerate().map(expendable).collect(),
        kept: (0..is_kept.len()).filter(|&id| is_kept[id]).collect(),
        updates: Vec::new(),
    };
    let executable = Executable::new(device, &flow, schedule, &ownership, &inputs.are_offloaded().collect::<Vec<_>>())?;

    // Everything is allocated before anything is overwritten, so running out of memory loses nothing.
    let allocate = |sizes: &[usize]| sizes.iter().map(|&bytes| queue.allocate(bytes)).collect::<Result<Vec<_>>>();
    let mut externals = inputs.buffers;
    externals.extend(allocate(&executable.fresh)?);
    executable.run(queue, &externals, &allocate(&executable.arenas.sizes)?)?;
    externals[ownership.inputs.len()..].iter().for_each(|fresh| queue.backend.expect_read(&fresh.at(0), fresh.bytes));
    let fence = queue.backend.fence()?;

    for ((visit, fate), held) in visits.iter().zip(fates).zip(held) {
        let node = &visit.array.0;
        match fate {
            _ if visit.op.is_none() => node.forget_finished_trace(),
            Some((id, layout)) => {
                let kept = ownership.kept.binary_search(&id).expect("every located value is kept");
                node.fill(Storage { buffer: externals[executable.kept[kept]].clone(), layout, fence: fence.clone() });
            }
            None if held => node.state.lock().passed_over = true,
            None => {}
        }
    }
    Ok(())
}

fn held(visits: &[Visit]) -> Vec<bool> {
    let mut references = vec![1; visits.len()];
    visits.iter().flat_map(|visit| &visit.inputs).for_each(|&input| references[input] += 1);
    let is_held =
        |(visit, known): (&Visit, usize)| Arc::strong_count(&visit.array.0) > known || visit.array.0.trace().is_some();
    visits.iter().zip(references).map(is_held).collect()
}

/// The nodes that an earlier evaluation fused away although they were held.
///
/// Leaving a held node lazy is free if it is dropped unread, as most are. Storing it when it turns up again keeps a
/// loop that never asks for its own state from growing the graph without end. A node that is far larger than what it is
/// made from, such as an outer product, stays lazy for as long as the graph behind it is short.
fn overdue(visits: &[Visit]) -> Vec<bool> {
    // For each visit, the longest chain of ops behind it and the bytes of the values that it starts from.
    let mut behind: Vec<(usize, usize)> = Vec::with_capacity(visits.len());
    let is_overdue = |Visit { array, op, inputs }: &Visit| {
        let start = (0, if op.is_none() { array.nbytes() } else { 0 });
        let inputs = inputs.iter().map(|&input| behind[input]);
        let (depth, bytes) =
            inputs.fold(start, |(most, sum), (depth, bytes)| (most.max(depth + 1), sum.saturating_add(bytes)));
        behind.push((depth, bytes));
        let pays = array.nbytes() <= bytes.max(SMALL_NODE) || depth > SHORT_CHAIN;
        depth > 0 && pays && array.0.results.get().is_none() && array.0.state.lock().passed_over
    };
    visits.iter().map(is_overdue).collect()
}

/// The wanted vertices. A view of part of a new array is computed for itself, unless it is a large part of a wanted one.
fn detach_small_views(flow: &mut Flow, ids: &mut [Id], is_wanted: &[bool]) -> Vec<Id> {
    let places: Vec<usize> = (0..ids.len()).filter(|&at| is_wanted[at]).collect();
    let wholes: FxHashSet<Id> = places.iter().map(|&at| flow.whole(ids[at])).collect();
    for &at in &places {
        let (base, size) = (flow.base(ids[at]), flow.size(ids[at]));
        let limit = if wholes.contains(&base) { flow.size(base) / SMALL_VIEW } else { flow.size(base) - 1 };
        if size <= limit && !flow.is_input(base) {
            ids[at] = flow.copy(ids[at]);
        }
    }
    places.into_iter().map(|at| ids[at]).collect()
}

/// The stored value that holds a vertex, and where it lies there.
fn locate(flow: &Flow, schedule: &Schedule, id: Id) -> Option<(Id, Layout)> {
    let base = flow.base(id);
    if schedule.is_stored(base) {
        return Some((base, flow.layout(id)));
    }
    schedule.is_stored(id).then(|| (id, Layout::contiguous(&flow[id].shape)))
}

/// For each visit that is retained and lies in memory, where that is.
fn fates(visits: &[Visit], held: &[bool], locate: impl Fn(usize) -> Option<(Id, Layout)>) -> Vec<Option<(Id, Layout)>> {
    let mut retained = held.to_vec();
    let mut fates = vec![None; visits.len()];
    for (at, visit) in visits.iter().enumerate().rev() {
        if retained[at] {
            fates[at] = locate(at);
            if fates[at].is_none() || visit.array.0.trace().is_some() {
                visit.inputs.iter().for_each(|&input| retained[input] = true);
            }
        }
    }
    fates
}
