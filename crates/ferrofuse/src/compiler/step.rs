//! Kernels before memory is planned: each names values, and writes each of its values once.

use std::sync::Arc;

use ferrofuse_ir::{Access, Anchor, Body, Expr, Layout, Param, Store};
use smallvec::SmallVec;

use super::Id;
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

/// Work, and the values that it touches.
pub(super) struct Step {
    pub work: Work,
    /// Pairs of an old value and a new one that starts out as it, which the anchor then changes in part.
    pub inherits: SmallVec<[(Id, Id); 1]>,
    /// What the anchor reads or inherits from other steps, in rising order.
    pub reads: Vec<Id>,
    /// What the anchor writes, in rising order.
    pub writes: Vec<Id>,
}

impl Schedule {
    /// Whether a value is in memory once its step has run.
    pub fn is_stored(&self, id: Id) -> bool {
        !self.values[id].local
    }

    /// Drops the steps whose results nothing reads, as happens when unrolling folds a choice away.
    pub(super) fn drop_dead_steps(&mut self, pinned: &[Id]) {
        let mut is_live = vec![false; self.values.len()];
        pinned.iter().for_each(|&id| is_live[id] = true);
        self.steps.reverse();
        self.steps.retain(|step| {
            let needed = step.writes.iter().any(|&id| is_live[id]);
            step.reads.iter().for_each(|&id| is_live[id] |= needed);
            step.writes.iter().for_each(|&id| self.values[id].local = !needed);
            needed
        });
        self.steps.reverse();
    }

    /// Has each ordered op wait for a result of the one before it, so that no pass swaps the two.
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
        let mut steps: Vec<_> = std::mem::take(&mut self.steps).into_iter().enumerate().collect();
        steps.sort_by_key(|(position, step)| {
            let reader = step.writes.iter().map(|&id| first_reader[id]).min().filter(|_| step.reads.is_empty());
            reader.unwrap_or(*position)
        });
        self.steps = steps.into_iter().map(|(_, step)| step).collect();
    }

    /// Adds a value of the type and length of `like`.
    pub(super) fn add_value(&mut self, like: Id, local: bool) -> Id {
        self.values.push(Param { local, ..self.values[like] });
        self.values.len() - 1
    }
}

impl Step {
    pub fn new(anchor: Anchor, inherits: impl IntoIterator<Item = (Id, Id)>) -> Step {
        let inherits: SmallVec<_> = inherits.into_iter().collect();
        let (mut reads, mut writes) = (anchor.reads(), anchor.writes());
        reads.extend(inherits.iter().map(|&(old, _)| old));
        for ids in [&mut reads, &mut writes] {
            ids.sort_unstable();
            ids.dedup();
        }
        reads.retain(|id| !writes.contains(id));
        Step { work: Work::Kernel(anchor), inherits, reads, writes }
    }

    pub fn custom(call: CustomCall, mut reads: Vec<Id>, writes: Vec<Id>) -> Step {
        let work = Work::Custom(Arc::new(call), [&reads[..], &writes].concat());
        reads.sort_unstable();
        reads.dedup();
        Step { work, inherits: SmallVec::new(), reads, writes }
    }

    /// The anchor of a step that is a kernel.
    pub fn anchor(&self) -> Option<&Anchor> {
        match &self.work {
            Work::Kernel(anchor) => Some(anchor),
            Work::Custom(..) => None,
        }
    }

    /// The body of a step that is one.
    pub fn body(&self) -> Option<&Body> {
        match self.anchor()? {
            Anchor::Map(body) => Some(body),
            _ => None,
        }
    }
}

/// A body that copies a value whole, as an array of `shape`.
pub(super) fn copy_body(from: Id, to: Id, shape: &[usize], values: &[Param]) -> Body {
    let layout = Layout::contiguous(shape);
    let mut body = Body { dims: layout.shape.clone(), ..Body::default() };
    let value = body.push(values[from].dtype, Expr::Load(Access::direct(from, layout.clone())));
    body.stores.push(Store { to: Access::direct(to, layout), value });
    body
}
