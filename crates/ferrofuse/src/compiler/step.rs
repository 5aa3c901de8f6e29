//! Kernels before memory is planned: each names values, and writes each of its values once.

use ferrofuse_ir::{Access, Anchor, Body, Expr, Layout, Param, Store};
use smallvec::SmallVec;

use super::Id;

/// Steps in an order in which they can run.
pub(crate) struct Schedule {
    pub(super) steps: Vec<Step>,
    /// One for each vertex, then any that passes have added. A value that never reaches memory is `local`.
    pub(super) values: Vec<Param>,
}

/// An anchor whose parameters are the [`Id`]s of values.
pub(super) struct Step {
    pub anchor: Anchor,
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

    /// The number of values.
    pub fn value_count(&self) -> usize {
        self.values.len()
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
        Step { anchor, inherits, reads, writes }
    }

    /// The body of a step that is one.
    pub fn body(&self) -> Option<&Body> {
        match &self.anchor {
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
