//! Compiles and runs a part of the graph that consists of kernels on one device, and decides what outlives it.
//!
//! A node is *held* if anything outside the part refers to it. It is *retained* if it is held, or if a retained node
//! that gets no storage needs it to be computed later. Only buffers of retained nodes are kept or left unharmed.

use std::sync::Arc;

use ferrofuse_ir::Layout;
use rustc_hash::{FxHashMap, FxHashSet};

use super::debug::DEBUG;
use super::executable::Executable;
use super::plans::{self, Key};
use super::pool::Buffer;
use super::queue::Storage;
use crate::compiler::{self, Flow, Id, Ownership, Schedule};
use crate::graph::Visit;
use crate::{DType, Device, Result};

/// A result that is at most this part of the array that it is a view of gets memory of its own.
const SMALL_VIEW: usize = 16;
/// The bytes of a node that is always cheap to store.
pub(super) const SMALL_NODE: usize = 1 << 20;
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
        let place = self.hold(storage.buffer);
        self.vertex(flow, place, storage.layout, dtype)
    }

    /// The place of a buffer that one more node holds.
    fn hold(&mut self, buffer: Arc<Buffer>) -> usize {
        let place = *self.places.entry(buffer.id()).or_insert(self.buffers.len());
        if place == self.buffers.len() {
            self.buffers.push(buffer);
            self.holders.push(0);
        }
        self.holders[place] += 1;
        place
    }

    /// The vertex for a part of a buffer. Places must first come up in their order.
    fn vertex(&mut self, flow: &mut Flow, place: usize, layout: Layout, dtype: DType) -> Id {
        if place == self.ids.len() {
            self.ids.push(flow.input(self.buffers[place].bytes / dtype.size(), dtype));
        }
        flow.view(self.ids[place], layout)
    }

    pub fn are_offloaded(&self) -> impl Iterator<Item = bool> {
        self.buffers.iter().map(|buffer| buffer.is_offloaded)
    }

    /// Whether only the nodes that were seen, and this list, hold a buffer that may be written.
    fn is_exclusive(&self, place: usize) -> bool {
        self.buffers[place].is_private() && Arc::strong_count(&self.buffers[place]) == self.holders[place] + 1
    }
}

/// What a plan depends on besides the graph. It is read once, since other threads may let go of arrays meanwhile.
struct Circumstances {
    is_held: Vec<bool>,
    is_wanted: Vec<bool>,
    is_traced: Vec<bool>,
    /// For each visit that has a value, in order: the place of its buffer, and where it lies there.
    values: Vec<(usize, Layout)>,
    /// For each buffer.
    is_exclusive: Vec<bool>,
}

/// A plan, and what it leaves behind.
pub(super) struct Planned {
    executable: Executable,
    /// For each visit that gets storage, in order: its place, its external buffer, and where it lies there.
    stored: Vec<(usize, usize, Layout)>,
}

/// Gives storage to the visits at `roots`, and to every other retained node that ends up in memory.
pub(super) fn run(visits: &[Visit], roots: &[usize]) -> Result<()> {
    let device = visits[roots[0]].array.device();
    let (queue, mut inputs) = (device.queue()?, Inputs::default());
    let circumstances = Circumstances::new(visits, roots, &mut inputs);
    let planned = if visits.len() <= plans::MAX_NODES && !DEBUG.any() {
        let (key, ops) = (circumstances.key(visits, &inputs), visits.iter().filter_map(|visit| visit.op.as_ref()));
        queue.plans.find_or_make(key, ops, || plan(device, visits, &circumstances, &mut inputs))?
    } else {
        Arc::new(plan(device, visits, &circumstances, &mut inputs)?)
    };

    let given = inputs.buffers.len();
    let externals = planned.executable.run_once(queue, inputs.buffers)?;
    externals[given..].iter().for_each(|fresh| queue.backend.prefetch_read(&fresh.at(0), fresh.bytes));
    let fence = queue.backend.fence()?;

    let mut stored = planned.stored.iter().peekable();
    for (at, (visit, held)) in visits.iter().zip(circumstances.is_held).enumerate() {
        let node = &visit.array.0;
        match stored.next_if(|(place, ..)| *place == at) {
            _ if visit.op.is_none() => node.forget_finished_trace(),
            Some((_, external, layout)) => {
                node.fill(Storage {
                    buffer: externals[*external].clone(),
                    layout: layout.clone(),
                    fence: fence.clone(),
                });
            }
            None if held => node.state.lock().passed_over = true,
            None => {}
        }
    }
    Ok(())
}

impl Circumstances {
    fn new(visits: &[Visit], roots: &[usize], inputs: &mut Inputs) -> Circumstances {
        let is_traced: Vec<bool> = visits.iter().map(|visit| visit.array.0.trace().is_some()).collect();
        let is_held = held(visits, &is_traced);
        let mut is_wanted = overdue(visits);
        roots.iter().for_each(|&root| is_wanted[root] = true);
        let value = |visit: &Visit| {
            let Storage { buffer, layout, .. } = visit.array.0.storage().expect("a walk ends at values");
            (inputs.hold(buffer), layout)
        };
        let values = visits.iter().filter(|visit| visit.op.is_none()).map(value).collect();
        let is_exclusive = (0..inputs.buffers.len()).map(|place| inputs.is_exclusive(place)).collect();
        Circumstances { is_held, is_wanted, is_traced, values, is_exclusive }
    }

    fn key(&self, visits: &[Visit], inputs: &Inputs) -> Key {
        let Circumstances { is_held, is_wanted, is_traced, values, is_exclusive } = self;
        let mut key = Key::with_capacity(visits.len());
        key.add((values, is_exclusive));
        inputs.buffers.iter().for_each(|buffer| key.add((buffer.bytes, buffer.is_offloaded)));
        for (at, Visit { array, op, inputs }) in visits.iter().enumerate() {
            let results = array.0.results.get().map_or(&[][..], |results| results);
            let flags = [is_held[at], is_wanted[at], is_traced[at], op.is_some()];
            key.add(flags.into_iter().fold(array.dtype() as usize, |word, flag| 2 * word + usize::from(flag)));
            key.add((inputs.len(), array.ndim(), results.len()));
            inputs.iter().chain(array.shape()).for_each(|number| key.add(number));
            results.iter().for_each(|result| key.add((&result.shape, result.dtype)));
            op.iter().for_each(|op| key.add_op(op));
        }
        key
    }
}

fn plan(device: &Device, visits: &[Visit], circumstances: &Circumstances, inputs: &mut Inputs) -> Result<Planned> {
    let Circumstances { is_wanted, values, is_exclusive, .. } = circumstances;
    let (mut flow, mut values) = (Flow::with_capacity(visits.len()), values.iter().cloned());
    let mut ids: Vec<Id> = Vec::with_capacity(visits.len());
    for (Visit { array, op, inputs: operands }, &wanted) in visits.iter().zip(is_wanted) {
        ids.push(match op {
            Some(op) => flow.add(&array.0, op, operands.iter().map(|&at| ids[at]).collect(), wanted),
            None => {
                let (place, layout) = values.next().expect("a value for each visit without an op");
                inputs.vertex(&mut flow, place, layout, array.dtype())
            }
        });
    }
    let wanted = detach_small_views(&mut flow, &mut ids, is_wanted);
    let schedule = compiler::schedule(&flow, &wanted, &[], device.queue()?.capabilities());

    let fates = fates(visits, circumstances, |at| locate(&flow, &schedule, ids[at]));
    let mut kept: Vec<Id> = fates.iter().map(|&(_, id, _)| id).collect();
    kept.sort_unstable();
    kept.dedup();
    let expendable = |(&id, &is_exclusive): (&Id, &bool)| (id, is_exclusive && kept.binary_search(&id).is_err());
    let ownership =
        Ownership { inputs: inputs.ids.iter().zip(is_exclusive).map(expendable).collect(), kept, updates: Vec::new() };
    let executable = Executable::new(device, &flow, schedule, &ownership, &inputs.are_offloaded().collect::<Vec<_>>())?;
    let external = |id: Id| executable.kept[ownership.kept.binary_search(&id).expect("every located value is kept")];
    let stored = fates.into_iter().map(|(at, id, layout)| (at, external(id), layout)).collect();
    Ok(Planned { executable, stored })
}

fn held(visits: &[Visit], is_traced: &[bool]) -> Vec<bool> {
    let mut references = vec![1; visits.len()];
    visits.iter().flat_map(|visit| &visit.inputs).for_each(|&input| references[input] += 1);
    (0..visits.len()).map(|at| is_traced[at] || Arc::strong_count(&visits[at].array.0) > references[at]).collect()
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

/// Each visit that is retained and lies in memory, in order, with the value that holds it and where it lies there.
fn fates(
    visits: &[Visit],
    Circumstances { is_held, is_traced, .. }: &Circumstances,
    locate: impl Fn(usize) -> Option<(Id, Layout)>,
) -> Vec<(usize, Id, Layout)> {
    let (mut retained, mut fates) = (is_held.clone(), Vec::new());
    for (at, visit) in visits.iter().enumerate().rev() {
        if retained[at] {
            let fate = locate(at);
            if fate.is_none() || is_traced[at] {
                visit.inputs.iter().for_each(|&input| retained[input] = true);
            }
            fates.extend(fate.map(|(id, layout)| (at, id, layout)));
        }
    }
    fates.reverse();
    fates
}
