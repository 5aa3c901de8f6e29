//! Decides which values share memory. A step writes over a value that dies in it wherever that cannot show.

use std::sync::Arc;

use ferrofuse_ir::{Access, Anchor, Body, Kernel, Param};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::step::{Schedule, Step, Work, copy_body};
use super::{Id, Lifetime};
use crate::runtime::CustomCall;

/// What the caller lets a plan do with memory, and what it wants back.
#[derive(Default)]
pub(crate) struct Ownership {
    /// Every input, and whether nobody needs its contents afterward.
    pub inputs: Vec<(Id, bool)>,
    /// The values that must be there at the end.
    pub kept: Vec<Id>,
    /// Pairs of an expendable input and a kept value that must end up in its memory.
    pub updates: Vec<(Id, Id)>,
}

/// Kernels and the memory that they run on.
pub(crate) struct Plan {
    /// Each with the slot of each parameter that it binds.
    pub tasks: Vec<(Task, SmallVec<[usize; 6]>)>,
    /// The values that each task reads, and those that it writes.
    pub touched: Vec<[Vec<Id>; 2]>,
    /// The first ones hold the inputs, in the order of [`Ownership::inputs`].
    pub slots: Vec<Slot>,
    /// The slot of each value of [`Ownership::kept`] at the end.
    pub kept: Vec<usize>,
}

/// One step of a plan.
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

/// Memory that holds one value after another, each written over the one before.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub lifetime: Lifetime,
    /// Whether its contents must outlast the plan.
    pub protected: bool,
}

const NOWHERE: usize = usize::MAX;

struct Planner {
    schedule: Schedule,
    slots: Vec<Slot>,
    slot_of: Vec<usize>,
    /// For each value, how many steps have yet to read it.
    readers: Vec<usize>,
    is_kept: Vec<bool>,
    /// For the slot of an input that is updated, the value that belongs there in the end.
    reserved: FxHashMap<usize, Id>,
    steps: Vec<Work>,
    touched: Vec<[Vec<Id>; 2]>,
}

impl Plan {
    pub fn new(mut schedule: Schedule, ownership: &Ownership) -> Plan {
        let (steps, count) = (std::mem::take(&mut schedule.steps), schedule.values.len());
        let mut planner = Planner {
            schedule,
            slots: Vec::new(),
            slot_of: vec![NOWHERE; count],
            readers: vec![0; count],
            is_kept: vec![false; count],
            reserved: FxHashMap::default(),
            steps: Vec::with_capacity(steps.len()),
            touched: Vec::with_capacity(steps.len()),
        };
        steps.iter().flat_map(|step| &step.reads).for_each(|&id| planner.readers[id] += 1);
        ownership.kept.iter().for_each(|&id| planner.is_kept[id] = true);
        for &(id, expendable) in &ownership.inputs {
            let slot = planner.new_slot(id);
            planner.slots[slot].protected |= !expendable;
        }
        planner.reserved = ownership.updates.iter().map(|&(old, new)| (planner.slot_of[old], new)).collect();
        steps.into_iter().for_each(|step| planner.add(step));
        let moved = planner.finish_updates(ownership);
        let kept = ownership.kept.iter().map(|id| planner.slot_of[*moved.get(id).unwrap_or(id)]).collect();
        let tasks = std::mem::take(&mut planner.steps).into_iter().map(|work| planner.task(work)).collect();
        Plan { tasks, touched: planner.touched, slots: planner.slots, kept }
    }
}

impl Planner {
    fn add(&mut self, step: Step) {
        step.reads.iter().for_each(|&id| self.readers[id] -= 1);
        let mut overwritten: SmallVec<[Id; 2]> = SmallVec::new();
        for &(old, new) in &step.inherits {
            let in_place = self.is_dead(old) && !overwritten.contains(&old) && can_overwrite(&step, old, new);
            let source = if in_place { old } else { self.copy(old, None) };
            self.occupy(new, self.slot_of[source]);
            overwritten.push(source);
        }
        for &new in &step.writes {
            if self.schedule.is_stored(new) && self.slot_of[new] == NOWHERE {
                match self.donor(&step, new, &overwritten) {
                    Some(old) => {
                        self.occupy(new, self.slot_of[old]);
                        overwritten.push(old);
                    }
                    None => _ = self.new_slot(new),
                }
            }
        }
        self.push(step);
    }

    /// A value that dies in `step` and whose memory `new` can take, best of all the one that it is to replace.
    fn donor(&self, step: &Step, new: Id, taken: &[Id]) -> Option<Id> {
        let values = &self.schedule.values;
        let reserved = |old: Id| self.reserved.get(&self.slot_of[old]);
        let suits = |&old: &Id| {
            values[old] == values[new]
                && self.is_dead(old)
                && !taken.contains(&old)
                && reserved(old).is_none_or(|&heir| heir == new)
                && !step.inherits.iter().any(|&(inherited, _)| inherited == old)
                && can_overwrite(step, old, new)
        };
        step.reads.iter().copied().filter(suits).min_by_key(|&old| reserved(old).is_none())
    }

    fn is_dead(&self, id: Id) -> bool {
        self.readers[id] == 0 && !self.slots[self.slot_of[id]].protected
    }

    /// Brings each updated value into its input's memory. Returns the kept values that were copied, with their copies.
    fn finish_updates(&mut self, ownership: &Ownership) -> FxHashMap<Id, Id> {
        let mut moved = FxHashMap::default();
        for &id in &ownership.kept {
            if self.reserved.get(&self.slot_of[id]).is_some_and(|&heir| heir != id) {
                let copy = self.copy(id, None);
                self.slots[self.slot_of[copy]].protected = true;
                moved.insert(id, copy);
            }
        }
        let mut renamed: Vec<usize> = (0..self.slots.len()).collect();
        for &(old, new) in &ownership.updates {
            let current = *moved.get(&new).unwrap_or(&new);
            let (home, slot) = (self.slot_of[old], self.slot_of[current]);
            if slot == home {
                continue;
            }
            if self.slots[home].lifetime.last < self.slots[slot].lifetime.first {
                renamed[slot] = home;
                self.slots[slot].lifetime.bytes = 0;
            } else {
                moved.insert(new, self.copy(current, Some(home)));
            }
            self.slots[slot].protected = false;
        }
        self.slot_of.iter_mut().for_each(|slot| *slot = *renamed.get(*slot).unwrap_or(slot));
        moved
    }

    /// Adds a step that copies a value, to a new slot unless one is given.
    fn copy(&mut self, from: Id, slot: Option<usize>) -> Id {
        let to = self.schedule.add_value(from, false);
        self.slot_of.push(NOWHERE);
        self.is_kept.push(false);
        match slot {
            Some(slot) => self.occupy(to, slot),
            None => _ = self.new_slot(to),
        }
        let values = &self.schedule.values;
        self.push(Step::new(Anchor::Map(copy_body(from, to, &[values[from].len], values)), None));
        to
    }

    fn new_slot(&mut self, id: Id) -> usize {
        let (bytes, now) = (self.schedule.values[id].bytes(), self.steps.len());
        self.slots.push(Slot { lifetime: Lifetime { bytes, first: now, last: now }, protected: false });
        self.occupy(id, self.slots.len() - 1);
        self.slots.len() - 1
    }

    fn occupy(&mut self, id: Id, slot: usize) {
        self.slot_of[id] = slot;
        self.slots[slot].protected = self.is_kept[id];
    }

    fn push(&mut self, step: Step) {
        for &id in step.reads.iter().chain(&step.writes).filter(|&&id| self.schedule.is_stored(id)) {
            self.slots[self.slot_of[id]].lifetime.last = self.steps.len();
        }
        self.steps.push(step.work);
        self.touched.push([step.reads, step.writes]);
    }

    fn task(&self, work: Work) -> (Task, SmallVec<[usize; 6]>) {
        match work {
            Work::Kernel(anchor) => self.kernel(anchor),
            Work::Custom(call, values) => (Task::Custom(call), values.iter().map(|&id| self.slot_of[id]).collect()),
        }
    }

    /// Numbers an anchor's parameters: one for each slot that it touches, then one for each local value.
    fn kernel(&self, mut anchor: Anchor) -> (Task, SmallVec<[usize; 6]>) {
        let (mut slots, mut locals) = (SmallVec::<[usize; 6]>::new(), SmallVec::<[Id; 4]>::new());
        let mut params: Vec<Param> = Vec::new();
        anchor.map_params(|id| {
            if !self.schedule.is_stored(id) {
                locals.extend(Some(id).filter(|id| !locals.contains(id)));
            } else if !slots.contains(&self.slot_of[id]) {
                slots.push(self.slot_of[id]);
                params.push(self.schedule.values[id]);
            }
            id
        });
        params.extend(locals.iter().map(|&id| self.schedule.values[id]));
        anchor.map_params(|id| match locals.iter().position(|&local| local == id) {
            Some(local) => slots.len() + local,
            None => slots.iter().take_while(|&&slot| slot != self.slot_of[id]).count(),
        });
        (Task::Kernel(Kernel { params, anchor }), slots)
    }
}

/// Whether a step gives the same result if `new` lies in the memory of `old`.
fn can_overwrite(step: &Step, old: Id, new: Id) -> bool {
    let Some(anchor) = step.anchor() else { return false };
    let bodies = anchor.bodies();
    let writer = bodies.iter().find(|body| body.stores.iter().any(|store| store.to.param == new));
    // Every group of threads may repeat a prologue, so one could read what another has written over.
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
