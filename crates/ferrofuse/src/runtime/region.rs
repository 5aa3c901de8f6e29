//! Compiles and runs a *region*: a part of the graph that consists of kernels on one device. Decides what outlives it.
//!
//! A node is *held* if anything outside the region refers to it. It is *retained* if it is held, or if a retained node
//! that gets no storage needs it to be computed later. The buffers of all other nodes are donated or freed.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use ferrofuse_ir::Layout;
use rustc_hash::{FxHashMap, FxHashSet};

use super::debug::DEBUG;
use super::executable::Executable;
use super::plan_cache::{self, Key};
use super::pool::Buffer;
use super::queue::Storage;
use crate::compiler::{self, Dag, Id, Input, Ownership, Schedule};
use crate::graph::Visit;
use crate::ordering::sort_and_dedup;
use crate::{DType, Device, Result};

/// A result that is a view of an array at least this many times larger gets memory of its own.
const SMALL_VIEW: usize = 16;
/// The bytes of a node that is always cheap to store.
pub(super) const SMALL_NODE: usize = 1 << 20;
/// The length of a chain of ops that is cheap to recompute.
const SHORT_CHAIN: usize = 32;

/// The buffers that exist before a plan runs, each once.
#[derive(Default)]
pub(super) struct Inputs {
    pub ids: Vec<Id>,
    pub buffers: Vec<Arc<Buffer>>,
    /// How many nodes were seen to hold each.
    holders: Vec<usize>,
    indices: FxHashMap<u64, usize>,
}

impl Inputs {
    /// The vertex for a node with this storage.
    pub fn add(&mut self, dag: &mut Dag, storage: Storage, dtype: DType) -> Id {
        let index = self.hold(storage.buffer);
        self.vertex(dag, index, storage.layout, dtype)
    }

    /// Counts one more node that holds a buffer, and returns the index of the buffer.
    fn hold(&mut self, buffer: Arc<Buffer>) -> usize {
        let index = *self.indices.entry(buffer.id()).or_insert(self.buffers.len());
        if index == self.buffers.len() {
            self.buffers.push(buffer);
            self.holders.push(0);
        }
        self.holders[index] += 1;
        index
    }

    /// The vertex for a part of a buffer. Buffers must first be named in the order of their indices.
    fn vertex(&mut self, dag: &mut Dag, index: usize, layout: Layout, dtype: DType) -> Id {
        if index == self.ids.len() {
            self.ids.push(dag.input(self.buffers[index].bytes / dtype.size(), dtype));
        }
        dag.view(self.ids[index], layout)
    }

    pub fn are_offloaded(&self) -> impl Iterator<Item = bool> {
        self.buffers.iter().map(|buffer| buffer.is_offloaded)
    }

    /// Whether only the nodes that were seen, and this list, hold a buffer that may be written.
    fn is_exclusive(&self, index: usize) -> bool {
        self.buffers[index].is_private() && Arc::strong_count(&self.buffers[index]) == self.holders[index] + 1
    }
}

/// What a plan depends on besides the graph. It is read once, since other threads may drop arrays meanwhile.
struct Liveness {
    /// For each visit.
    uses: Vec<Uses>,
    /// For each visit that has a value, in order: the index of its buffer, and its layout there.
    values: Vec<(usize, Layout)>,
    /// For each buffer.
    is_exclusive: Vec<bool>,
}

/// Who else needs a node.
#[derive(Clone, Copy)]
struct Uses {
    is_held: bool,
    /// Whether it must get storage.
    is_wanted: bool,
    is_traced: bool,
}

/// A plan, and the visits that it gives storage, in order.
pub(super) struct RegionPlan {
    executable: Executable,
    stored: Vec<Stored>,
}

struct Stored {
    visit: usize,
    /// The plan's external buffer that holds it.
    external: usize,
    layout: Layout,
}

/// A retained visit that ends up in memory.
struct Retained {
    visit: usize,
    /// The stored value that holds it.
    value: Id,
    layout: Layout,
}

/// Gives storage to the visits at `roots`, and to every other retained node that ends up in memory.
pub(super) fn run(mut visits: Vec<Visit>, roots: &[usize]) -> Result<()> {
    evaluate(&visits, roots)?;
    // Users go first, so that each node is freed as its visit is dropped, and not in a second pass along the chain.
    while visits.pop().is_some() {}
    Ok(())
}

fn evaluate(visits: &[Visit], roots: &[usize]) -> Result<()> {
    let device = visits[roots[0]].array.device();
    let (queue, mut inputs) = (device.queue()?, Inputs::default());
    let liveness = Liveness::new(visits, roots, &mut inputs);
    let plan = if visits.len() <= plan_cache::MAX_NODES && !DEBUG.any() {
        let (key, ops) = (liveness.key(visits, &inputs), visits.iter().filter_map(|visit| visit.op.as_ref()));
        queue.plans.find_or_make(key, ops, || plan(device, visits, &liveness, &mut inputs))?
    } else {
        Arc::new(plan(device, visits, &liveness, &mut inputs)?)
    };

    let given = inputs.buffers.len();
    let externals = plan.executable.run_once(queue, inputs.buffers)?;
    externals[given..].iter().for_each(|fresh| queue.backend.prefetch_read(&fresh.at(0), fresh.bytes));
    let fence = queue.backend.fence()?;

    let mut stored = plan.stored.iter().peekable();
    for (at, (visit, uses)) in visits.iter().zip(&liveness.uses).enumerate() {
        let (node, stored) = (&visit.array.0, stored.next_if(|stored| stored.visit == at));
        if visit.op.is_none() {
            node.release_inputs();
        } else if let Some(Stored { external, layout, .. }) = stored {
            let buffer = externals[*external].clone();
            node.set_storage(Storage { buffer, layout: layout.clone(), fence: fence.clone() });
        } else if uses.is_held {
            node.was_fused_away.store(true, Relaxed);
        }
    }
    Ok(())
}

impl Liveness {
    fn new(visits: &[Visit], roots: &[usize], inputs: &mut Inputs) -> Liveness {
        // The list of visits holds one reference to each node, and each user in the region another.
        let mut references = vec![1; visits.len()];
        for visit in visits {
            visit.inputs.iter().for_each(|&input| references[input] += 1);
        }
        let (mut uses, mut values) = (Vec::with_capacity(visits.len()), Vec::new());
        let mut any_fused_away = false;
        for (Visit { array, op, .. }, references) in visits.iter().zip(references) {
            let is_traced = array.0.trace().is_some();
            let is_held = is_traced || Arc::strong_count(&array.0) > references;
            uses.push(Uses { is_held, is_wanted: false, is_traced });
            if op.is_none() {
                let Storage { buffer, layout, .. } = array.0.storage().expect("a walk ends at values");
                values.push((inputs.hold(buffer), layout));
            } else {
                any_fused_away |= array.0.was_fused_away.load(Relaxed);
            }
        }
        if any_fused_away {
            due_for_storage(visits).into_iter().for_each(|at| uses[at].is_wanted = true);
        }
        roots.iter().for_each(|&root| uses[root].is_wanted = true);
        let is_exclusive = (0..inputs.buffers.len()).map(|index| inputs.is_exclusive(index)).collect();
        Liveness { uses, values, is_exclusive }
    }

    fn key(&self, visits: &[Visit], inputs: &Inputs) -> Key {
        let mut key = Key::with_capacity(visits.len());
        key.add((&self.values, &self.is_exclusive));
        inputs.buffers.iter().for_each(|buffer| key.add((buffer.bytes, buffer.is_offloaded)));
        for (Visit { array, op, inputs }, uses) in visits.iter().zip(&self.uses) {
            let results = array.0.results.get();
            let flags = [uses.is_held, uses.is_wanted, uses.is_traced, op.is_some(), results.is_some()];
            // One word for all that is small, which keeps the key short. A rank is at most 16.
            let flags = flags.into_iter().fold(0, |bits, flag| bits << 1 | u64::from(flag));
            key.add((inputs.len() as u64) << 24 | (array.ndim() as u64) << 16 | (array.dtype() as u64) << 8 | flags);
            inputs.iter().for_each(|input| key.add(input));
            array.shape().iter().for_each(|size| key.add(size));
            if let Some(results) = results {
                key.add(results.len());
                results.iter().for_each(|result| key.add((&result.shape, result.dtype)));
            }
            if let Some(op) = op {
                key.add_op(op);
            }
        }
        key
    }
}

fn plan(device: &Device, visits: &[Visit], liveness: &Liveness, inputs: &mut Inputs) -> Result<RegionPlan> {
    let Liveness { uses, values, is_exclusive, .. } = liveness;
    let (mut dag, mut values) = (Dag::with_capacity(visits.len()), values.iter().cloned());
    let mut ids: Vec<Id> = Vec::with_capacity(visits.len());
    for (Visit { array, op, inputs: operands }, uses) in visits.iter().zip(uses) {
        ids.push(match op {
            Some(op) => dag.add(&array.0, op, operands.iter().map(|&at| ids[at]).collect(), uses.is_wanted),
            None => {
                let (index, layout) = values.next().expect("a value for each visit without an op");
                inputs.vertex(&mut dag, index, layout, array.dtype())
            }
        });
    }
    let wanted = detach_small_views(&mut dag, &mut ids, uses);
    let schedule = compiler::schedule(&dag, &wanted, &[], device.queue()?.capabilities());

    let retained = retained_in_memory(visits, uses, &|at| locate(&dag, &schedule, ids[at]));
    let mut kept: Vec<Id> = retained.iter().map(|retained| retained.value).collect();
    sort_and_dedup(&mut kept);
    let input =
        |(&id, &is_exclusive): (&Id, &bool)| Input { id, is_donated: is_exclusive && kept.binary_search(&id).is_err() };
    let ownership =
        Ownership { inputs: inputs.ids.iter().zip(is_exclusive).map(input).collect(), kept, updates: Vec::new() };
    let executable = Executable::new(device, &dag, schedule, &ownership, &inputs.are_offloaded().collect::<Vec<_>>())?;
    let stored = |Retained { visit, value, layout }| {
        let index = ownership.kept.binary_search(&value).expect("every retained value is kept");
        Stored { visit, external: executable.kept[index], layout }
    };
    let stored = retained.into_iter().map(stored).collect();
    Ok(RegionPlan { executable, stored })
}

/// The visits to store now, because an earlier evaluation fused them away although they were held.
///
/// Leaving a held node lazy is free if it is dropped unread, as most are. Storing it when it turns up again keeps a
/// loop that never asks for its own state from growing the graph without end. A node that is far larger than what it is
/// made from, such as an outer product, stays lazy for as long as the graph behind it is short.
fn due_for_storage(visits: &[Visit]) -> Vec<usize> {
    // For each visit, the longest chain of ops behind it and the bytes of the values that it starts from.
    let (mut depths, mut source_bytes) = (Vec::<usize>::new(), Vec::<usize>::new());
    let mut due = Vec::new();
    for (at, Visit { array, op, inputs }) in visits.iter().enumerate() {
        let (mut depth, mut bytes) = (0, if op.is_none() { array.nbytes() } else { 0 });
        for &input in inputs {
            depth = depth.max(depths[input] + 1);
            bytes = bytes.saturating_add(source_bytes[input]);
        }
        depths.push(depth);
        source_bytes.push(bytes);
        let is_worth_storing = array.nbytes() <= bytes.max(SMALL_NODE) || depth > SHORT_CHAIN;
        if depth > 0 && is_worth_storing && array.0.results.get().is_none() && array.0.was_fused_away.load(Relaxed) {
            due.push(at);
        }
    }
    due
}

/// The wanted vertices. A view of part of a new array is computed on its own, unless it is a large part of a wanted one.
fn detach_small_views(dag: &mut Dag, ids: &mut [Id], uses: &[Uses]) -> Vec<Id> {
    let indices: Vec<usize> = (0..ids.len()).filter(|&at| uses[at].is_wanted).collect();
    let wholes: FxHashSet<Id> = indices.iter().map(|&at| dag.whole(ids[at])).collect();
    for &at in &indices {
        let (base, size) = (dag.base(ids[at]), dag.size(ids[at]));
        let limit = if wholes.contains(&base) { dag.size(base) / SMALL_VIEW } else { dag.size(base) - 1 };
        if size <= limit && !dag.is_input(base) {
            ids[at] = dag.copy(ids[at]);
        }
    }
    indices.into_iter().map(|at| ids[at]).collect()
}

/// The stored value that holds a vertex, and its layout there.
fn locate(dag: &Dag, schedule: &Schedule, id: Id) -> Option<(Id, Layout)> {
    let base = dag.base(id);
    if schedule.is_stored(base) {
        return Some((base, dag.layout(id)));
    }
    schedule.is_stored(id).then(|| (id, Layout::contiguous(&dag[id].shape)))
}

/// The retained visits that end up in memory, in order.
fn retained_in_memory(
    visits: &[Visit],
    uses: &[Uses],
    locate: &dyn Fn(usize) -> Option<(Id, Layout)>,
) -> Vec<Retained> {
    let mut is_retained: Vec<bool> = uses.iter().map(|uses| uses.is_held).collect();
    let mut retained = Vec::new();
    for at in (0..visits.len()).rev() {
        if !is_retained[at] {
            continue;
        }
        let location = locate(at);
        if location.is_none() || uses[at].is_traced {
            visits[at].inputs.iter().for_each(|&input| is_retained[input] = true);
        }
        if let Some((value, layout)) = location {
            retained.push(Retained { visit: at, value, layout });
        }
    }
    retained.reverse();
    retained
}
