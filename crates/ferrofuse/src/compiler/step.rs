//! Kernels before memory is planned: each refers to values in SSA form, not to buffers.

use std::sync::Arc;

use ferrofuse_ir::{Access, Anchor, Body, Expr, Layout, Param, Store};
use smallvec::SmallVec;

use super::Id;
use crate::ordering::{argsort, sort_and_dedup};
use crate::runtime::CustomCall;

/// Steps in an order in which they can run.
pub(crate) struct Schedule {
    pub(super) steps: Vec<Step>,
    /// One for each vertex, then any that passes have added. A value that never reaches memory is `local`.
    pub(super) values: Vec<Param>,
}

/// What a step runs.
pub(super) enum Work {
    /// An anchor whose parameters are the [`Id`]s of values.
    Kernel(Anchor),
    /// A custom op, with its inputs and then its results.
    Custom(Arc<CustomCall>, Vec<Id>),
}

/// A new value that takes over the memory of an old one.
#[derive(Clone, Copy)]
pub(crate) struct Update {
    pub old: Id,
    pub new: Id,
}

/// Work, and the values that it reads and writes.
pub(super) struct Step {
    pub work: Work,
    /// The values that start as an old one, which the anchor then overwrites in part, such as a KV cache.
    pub updates: SmallVec<[Update; 1]>,
    /// What the anchor reads or updates from other steps, in ascending order.
    pub reads: Vec<Id>,
    /// What the anchor writes, in ascending order.
    pub writes: Vec<Id>,
}

impl Schedule {
    /// Whether a value is in memory once its step has run.
    pub fn is_stored(&self, id: Id) -> bool {
        !self.values[id].local
    }

    /// Drops the steps whose results nothing reads, as happens when unrolling folds a select away.
    pub(super) fn drop_dead_steps(&mut self, live_out: &[Id]) {
        let mut is_live = vec![false; self.values.len()];
        live_out.iter().for_each(|&id| is_live[id] = true);
        self.steps.reverse();
        self.steps.retain(|step| {
            let needed = step.writes.iter().any(|&id| is_live[id]);
            step.reads.iter().for_each(|&id| is_live[id] |= needed);
            step.writes.iter().for_each(|&id| self.values[id].local = !needed);
            needed
        });
        self.steps.reverse();
    }

    /// Makes each ordered op depend on a result of the one before it, so that no pass swaps the two.
    pub(super) fn chain_ordered_steps(&mut self) {
        let is_ordered = |step: &&mut Step| matches!(&step.work, Work::Custom(call, _) if call.op.is_ordered());
        let mut previous = None;
        for step in self.steps.iter_mut().filter(is_ordered) {
            if let Some(awaited) = previous.replace(step.writes[0])
                && let Err(at) = step.reads.binary_search(&awaited)
            {
                step.reads.insert(at, awaited);
            }
        }
    }

    /// Moves each step that reads nothing, such as a fill, down to the first step that reads its result.
    ///
    /// The graph lists the zeros that a concatenation starts from before the parts, so in a chain of concatenations all
    /// results would otherwise take their memory before the first is computed.
    pub(super) fn delay_fills(&mut self) {
        let mut first_reader = vec![usize::MAX; self.values.len()];
        for (position, step) in self.steps.iter().enumerate().rev() {
            step.reads.iter().for_each(|&id| first_reader[id] = position);
        }
        let new_position = |(position, step): (usize, &Step)| {
            let reader = step.writes.iter().map(|&id| first_reader[id]).min().filter(|_| step.reads.is_empty());
            reader.unwrap_or(position) as u64
        };
        let positions: Vec<u64> = self.steps.iter().enumerate().map(new_position).collect();
        self.sort_steps(&positions);
    }

    /// A stable sort of the steps, by a key for each.
    pub(super) fn sort_steps(&mut self, keys: &[u64]) {
        let mut steps: Vec<Option<Step>> = std::mem::take(&mut self.steps).into_iter().map(Some).collect();
        self.steps = argsort(keys).into_iter().filter_map(|at| steps[at].take()).collect();
    }

    /// Adds a value of the type and length of `like`.
    pub(super) fn add_value(&mut self, like: Id, local: bool) -> Id {
        self.values.push(Param { local, ..self.values[like] });
        self.values.len() - 1
    }
}

impl Step {
    pub fn new(anchor: Anchor, updates: &[Update]) -> Step {
        let (mut reads, mut writes) = (anchor.reads(), anchor.writes());
        reads.extend(updates.iter().map(|update| update.old));
        sort_and_dedup(&mut reads);
        sort_and_dedup(&mut writes);
        reads.retain(|id| !writes.contains(id));
        Step { work: Work::Kernel(anchor), updates: SmallVec::from_slice(updates), reads, writes }
    }

    pub fn custom(call: CustomCall, mut reads: Vec<Id>, writes: Vec<Id>) -> Step {
        let work = Work::Custom(Arc::new(call), [&reads[..], &writes].concat());
        sort_and_dedup(&mut reads);
        Step { work, updates: SmallVec::new(), reads, writes }
    }

    /// The anchor of a step that is a kernel.
    pub fn anchor(&self) -> Option<&Anchor> {
        match &self.work {
            Work::Kernel(anchor) => Some(anchor),
            Work::Custom(..) => None,
        }
    }

    /// The body of a step whose anchor is a map.
    pub fn body(&self) -> Option<&Body> {
        match self.anchor()? {
            Anchor::Map(body) => Some(body),
            _ => None,
        }
    }
}

/// A body that copies one value to another. Both have the type and length of `param`.
pub(super) fn copy_body(from: Id, to: Id, param: Param) -> Body {
    let layout = Layout::contiguous(&[param.len]);
    let mut body = Body { dims: layout.shape.clone(), ..Body::default() };
    let value = body.push(param.dtype, Expr::Load(Access::direct(from, layout.clone())));
    body.stores.push(Store { to: Access::direct(to, layout), value });
    body
}
