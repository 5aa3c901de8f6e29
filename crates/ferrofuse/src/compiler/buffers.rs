//! Buffer assignment: decides which values share memory.
//!
//! A step overwrites a value that dies in it, unless that could change its result. A *logical buffer* is the memory of
//! such a chain of values. It gets an address later: the caller's buffer, or a range of an arena.

use std::sync::Arc;

use ferrofuse_ir::{Access, Anchor, Body, Kernel, Param};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::step::{Schedule, Step, Update, Work, copy_body};
use super::{Id, Lifetime};
use crate::runtime::CustomCall;

/// What the caller lets a plan do with memory, and what it wants back.
pub(crate) struct Ownership {
    pub inputs: Vec<Input>,
    /// The values that must be in memory at the end.
    pub kept: Vec<Id>,
    /// The kept values that must end up in the memory of a donated input.
    pub updates: Vec<Update>,
}

/// A value that exists before the first kernel.
#[derive(Clone, Copy)]
pub(crate) struct Input {
    pub id: Id,
    /// Whether nobody needs its contents afterward, so that it may be overwritten.
    pub is_donated: bool,
}

/// Kernels, and the logical buffers that they run on.
pub(crate) struct BufferAssignment {
    pub tasks: Vec<BoundTask>,
    /// The first ones hold the inputs, in the order of [`Ownership::inputs`].
    pub buffers: Vec<LogicalBuffer>,
    /// The buffer of each value of [`Ownership::kept`] at the end.
    pub kept: Vec<usize>,
}

/// A task with its operands.
pub(crate) struct BoundTask {
    pub task: Task,
    /// The logical buffer of each parameter that it binds.
    pub buffers: SmallVec<[usize; 6]>,
    pub reads: Vec<Id>,
    pub writes: Vec<Id>,
}

/// What one step of a plan runs.
pub(crate) enum Task {
    Kernel(Kernel),
    Custom(Arc<CustomCall>),
}

impl Task {
    pub fn kernel(&self) -> Option<&Kernel> {
        match self {
            Task::Kernel(kernel) => Some(kernel),
            Task::Custom(_) => None,
        }
    }
}

/// Memory that holds one value after another, each overwriting the one before.
#[derive(Clone, Copy)]
pub(crate) struct LogicalBuffer {
    pub lifetime: Lifetime,
    /// Whether its contents must outlast the plan.
    pub is_live_out: bool,
}

const UNASSIGNED: usize = usize::MAX;

struct Assigner {
    schedule: Schedule,
    buffers: Vec<LogicalBuffer>,
    buffer_of: Vec<usize>,
    /// For each value, how many steps have yet to read it.
    readers: Vec<usize>,
    is_kept: Vec<bool>,
    /// For the buffer of an input that is updated, the value that belongs there in the end.
    reserved: FxHashMap<usize, Id>,
    steps: Vec<Step>,
}

impl BufferAssignment {
    pub fn new(mut schedule: Schedule, ownership: &Ownership) -> BufferAssignment {
        let (steps, count) = (std::mem::take(&mut schedule.steps), schedule.values.len());
        let mut assigner = Assigner {
            schedule,
            buffers: Vec::new(),
            buffer_of: vec![UNASSIGNED; count],
            readers: vec![0; count],
            is_kept: vec![false; count],
            reserved: FxHashMap::default(),
            steps: Vec::with_capacity(steps.len()),
        };
        steps.iter().flat_map(|step| &step.reads).for_each(|&id| assigner.readers[id] += 1);
        ownership.kept.iter().for_each(|&id| assigner.is_kept[id] = true);
        for &Input { id, is_donated } in &ownership.inputs {
            let buffer = assigner.new_buffer(id);
            assigner.buffers[buffer].is_live_out |= !is_donated;
        }
        assigner.reserved =
            ownership.updates.iter().map(|update| (assigner.buffer_of[update.old], update.new)).collect();
        steps.into_iter().for_each(|step| assigner.add(step));
        let moved = assigner.finish_updates(ownership);
        let kept = ownership.kept.iter().map(|id| assigner.buffer_of[*moved.get(id).unwrap_or(id)]).collect();
        let tasks = std::mem::take(&mut assigner.steps).into_iter().map(|step| assigner.bind(step)).collect();
        BufferAssignment { tasks, buffers: assigner.buffers, kept }
    }
}

impl Assigner {
    fn add(&mut self, step: Step) {
        step.reads.iter().for_each(|&id| self.readers[id] -= 1);
        let mut overwritten: SmallVec<[Id; 2]> = SmallVec::new();
        for &Update { old, new } in &step.updates {
            let in_place = self.is_dead(old) && !overwritten.contains(&old) && can_overwrite(&step, old, new);
            let source = if in_place { old } else { self.copy(old, None) };
            self.occupy(new, self.buffer_of[source]);
            overwritten.push(source);
        }
        for &new in &step.writes {
            if self.schedule.is_stored(new) && self.buffer_of[new] == UNASSIGNED {
                match self.donor(&step, new, &overwritten) {
                    Some(old) => {
                        self.occupy(new, self.buffer_of[old]);
                        overwritten.push(old);
                    }
                    None => _ = self.new_buffer(new),
                }
            }
        }
        self.push(step);
    }

    /// A value that dies in `step` and whose memory `new` can take, preferably the input that it updates.
    fn donor(&self, step: &Step, new: Id, taken: &[Id]) -> Option<Id> {
        let values = &self.schedule.values;
        let reserved = |old: Id| self.reserved.get(&self.buffer_of[old]);
        let suits = |&old: &Id| {
            values[old] == values[new]
                && self.is_dead(old)
                && !taken.contains(&old)
                && reserved(old).is_none_or(|&successor| successor == new)
                && !step.updates.iter().any(|update| update.old == old)
                && can_overwrite(step, old, new)
        };
        step.reads.iter().copied().filter(suits).min_by_key(|&old| reserved(old).is_none())
    }

    fn is_dead(&self, id: Id) -> bool {
        self.readers[id] == 0 && !self.buffers[self.buffer_of[id]].is_live_out
    }

    /// Brings each updated value into its input's memory. Returns the kept values that were copied, with their copies.
    fn finish_updates(&mut self, ownership: &Ownership) -> FxHashMap<Id, Id> {
        let mut moved = FxHashMap::default();
        for &id in &ownership.kept {
            if self.reserved.get(&self.buffer_of[id]).is_some_and(|&successor| successor != id) {
                let copy = self.copy(id, None);
                self.buffers[self.buffer_of[copy]].is_live_out = true;
                moved.insert(id, copy);
            }
        }
        let mut renamed: Vec<usize> = (0..self.buffers.len()).collect();
        for &Update { old, new } in &ownership.updates {
            let current = *moved.get(&new).unwrap_or(&new);
            let (target, buffer) = (self.buffer_of[old], self.buffer_of[current]);
            if buffer == target {
                continue;
            }
            if self.buffers[target].lifetime.last < self.buffers[buffer].lifetime.first {
                renamed[buffer] = target;
                self.buffers[buffer].lifetime.bytes = 0;
            } else {
                moved.insert(new, self.copy(current, Some(target)));
            }
            self.buffers[buffer].is_live_out = false;
        }
        self.buffer_of.iter_mut().for_each(|buffer| *buffer = *renamed.get(*buffer).unwrap_or(buffer));
        moved
    }

    /// Adds a step that copies a value, to a new buffer unless one is given.
    fn copy(&mut self, from: Id, buffer: Option<usize>) -> Id {
        let to = self.schedule.add_value(from, false);
        self.buffer_of.push(UNASSIGNED);
        self.is_kept.push(false);
        match buffer {
            Some(buffer) => self.occupy(to, buffer),
            None => _ = self.new_buffer(to),
        }
        self.push(Step::new(Anchor::Map(copy_body(from, to, self.schedule.values[from])), &[]));
        to
    }

    fn new_buffer(&mut self, id: Id) -> usize {
        let (bytes, now) = (self.schedule.values[id].bytes(), self.steps.len());
        self.buffers.push(LogicalBuffer { lifetime: Lifetime { bytes, first: now, last: now }, is_live_out: false });
        self.occupy(id, self.buffers.len() - 1);
        self.buffers.len() - 1
    }

    fn occupy(&mut self, id: Id, buffer: usize) {
        self.buffer_of[id] = buffer;
        self.buffers[buffer].is_live_out = self.is_kept[id];
    }

    fn push(&mut self, step: Step) {
        for &id in step.reads.iter().chain(&step.writes).filter(|&&id| self.schedule.is_stored(id)) {
            self.buffers[self.buffer_of[id]].lifetime.last = self.steps.len();
        }
        self.steps.push(step);
    }

    fn bind(&self, Step { work, reads, writes, .. }: Step) -> BoundTask {
        let (task, buffers) = match work {
            Work::Kernel(anchor) => self.kernel(anchor),
            Work::Custom(call, values) => (Task::Custom(call), values.iter().map(|&id| self.buffer_of[id]).collect()),
        };
        BoundTask { task, buffers, reads, writes }
    }

    /// Numbers an anchor's parameters: one for each buffer that it touches, then one for each local value.
    fn kernel(&self, mut anchor: Anchor) -> (Task, SmallVec<[usize; 6]>) {
        let (mut buffers, mut locals) = (SmallVec::<[usize; 6]>::new(), SmallVec::<[Id; 4]>::new());
        let mut params: Vec<Param> = Vec::new();
        anchor.map_params(|id| {
            if !self.schedule.is_stored(id) {
                if !locals.contains(&id) {
                    locals.push(id);
                }
            } else if !buffers.contains(&self.buffer_of[id]) {
                buffers.push(self.buffer_of[id]);
                params.push(self.schedule.values[id]);
            }
            id
        });
        params.extend(locals.iter().map(|&id| self.schedule.values[id]));
        anchor.map_params(|id| match locals.iter().position(|&local| local == id) {
            Some(local) => buffers.len() + local,
            None => buffers.iter().take_while(|&&buffer| buffer != self.buffer_of[id]).count(),
        });
        (Task::Kernel(Kernel { params, anchor }), buffers)
    }
}

/// Whether a step gives the same result if `new` aliases `old`.
fn can_overwrite(step: &Step, old: Id, new: Id) -> bool {
    let Some(anchor) = step.anchor() else { return false };
    let bodies = anchor.bodies();
    let writer = bodies.iter().find(|body| body.stores.iter().any(|store| store.to.param == new));
    // Every thread block may repeat a prologue, so one could read what another has overwritten.
    let prologue = if let Anchor::Product(op) = anchor { op.prologue.as_ref() } else { None };
    prologue.is_none_or(|body| body.stores.iter().all(|store| store.to.param != new))
        && anchor.tensors().iter().all(|tensor| tensor.param != old)
        && bodies.iter().all(|body| {
            let mut loads = body.loads().filter(|load| load.param == old);
            loads.all(|load| writer.is_some_and(|writer| std::ptr::eq(*writer, *body)) && is_safe(body, load, new))
        })
}

/// Whether a load sees no element that another point of the body stores to `new`.
fn is_safe(body: &Body, load: &Access, new: Id) -> bool {
    let mut stores = body.stores.iter().map(|store| &store.to).filter(|store| store.param == new);
    if !load.indirect.is_empty() || stores.clone().any(|store| !store.indirect.is_empty()) {
        return false;
    }
    let (low, high) = load.at.over(&body.dims).span();
    let own_element = load.at.over(&body.dims).axes().all(|(size, stride)| size == 1 || stride != 0)
        && stores.clone().any(|store| store.at == load.at);
    own_element || stores.all(|store| matches!(store.at.over(&body.dims).span(), (from, to) if to < low || from > high))
}
