//! A plan whose kernels are compiled and whose temporaries have places. It only lacks the buffers.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use ferrofuse_ir::{Binding, Kernel, Program};
use smallvec::SmallVec;

use super::command::{Command, Routine};
use super::debug::{DEBUG, label};
use super::fetch::{self, Fetch};
use super::pool::Buffer;
use super::queue::Queue;
use crate::compiler::{Arenas, Flow, Lifetime, Ownership, Plan, Schedule, Task};
use crate::{Device, Result};

/// Runs on *external* buffers, which are the plan's inputs and then its fresh results, and on arenas.
pub(super) struct Executable {
    /// The bytes of each fresh result.
    pub fresh: Vec<usize>,
    /// For each kept value, the external buffer that holds it.
    pub kept: Vec<usize>,
    pub arenas: Arenas,
    steps: Vec<Step>,
    /// For each slot of the plan, its external buffer. A slot without one has a place in the arenas.
    externals: Vec<Option<usize>>,
}

struct Step {
    routine: Box<dyn Routine>,
    slots: SmallVec<[usize; 6]>,
    workspace: Option<usize>,
    /// The copies of offloaded inputs that start before it, and whether it is the first to read any.
    fetches: Vec<Fetch>,
    awaits_fetches: bool,
    /// Empty unless kernels are timed.
    label: String,
}

impl Executable {
    /// `is_offloaded` tells that of each input.
    pub fn new(
        device: &Device,
        flow: &Flow,
        schedule: Schedule,
        ownership: &Ownership,
        is_offloaded: &[bool],
    ) -> Result<Executable> {
        let (queue, mut plan) = (device.queue()?, Plan::new(schedule, ownership));
        let kernels: Vec<&Kernel> = plan.tasks.iter().filter_map(|(task, _)| task.kernel()).collect();
        print_plan(flow, &kernels);
        let programs = queue.backend.compile(&kernels)?;
        print_sources(&programs);

        let inputs = ownership.inputs.len();
        let (mut fresh, mut externals, mut lifetimes) = (Vec::new(), Vec::new(), Vec::new());
        for (index, slot) in plan.slots.iter().enumerate() {
            let is_fresh = index >= inputs && slot.protected;
            let external = if is_fresh { Some(inputs + fresh.len()) } else { (index < inputs).then_some(index) };
            fresh.extend(is_fresh.then_some(slot.lifetime.bytes));
            externals.push(external);
            lifetimes
                .push(Lifetime { bytes: if external.is_some() { 0 } else { slot.lifetime.bytes }, ..slot.lifetime });
        }
        let fetches = fetch::plan(&mut plan.tasks, is_offloaded, lifetimes.len());
        lifetimes.extend(fetches.iter().map(|fetch| Lifetime { bytes: 0, ..fetch.lifetime }));
        let (mut steps, mut programs) = (Vec::with_capacity(plan.tasks.len()), programs.into_iter());
        for (now, (task, slots)) in plan.tasks.into_iter().enumerate() {
            let routine: Box<dyn Routine> = match &task {
                Task::Kernel(_) => Box::new(programs.next().expect("a program for each kernel")),
                Task::Custom(call) => call.routine(device)?,
            };
            let bytes = routine.workspace();
            let workspace = (bytes > 0).then_some(lifetimes.len());
            lifetimes.extend(workspace.map(|_| Lifetime { bytes, first: now, last: now }));
            let [reads, writes] = &plan.touched[now];
            let label = if DEBUG.time { label(&task, &flow.calls_between(reads, writes)) } else { String::new() };
            steps.push(Step { routine, slots, workspace, fetches: Vec::new(), awaits_fetches: false, label });
        }
        for &fetch in &fetches {
            steps[fetch.lifetime.first].fetches.push(fetch);
            steps[fetch.first_reader].awaits_fetches = true;
        }
        let kept =
            plan.kept.iter().map(|&slot| externals[slot].expect("kept values lie in external buffers")).collect();
        let arenas = fetch::pack(lifetimes, &fetches, queue.capabilities().max_allocation)?;
        Ok(Executable { fresh, kept, arenas, steps, externals })
    }

    /// One run on these external buffers and arenas.
    pub fn commands(&self, externals: &[Binding], arenas: &[Binding]) -> Vec<Command> {
        self.steps.iter().flat_map(|step| self.commands_of(step, externals, arenas)).collect()
    }

    fn commands_of(&self, step: &Step, externals: &[Binding], arenas: &[Binding]) -> Vec<Command> {
        let bind = |slot: usize| match self.externals.get(slot) {
            Some(&Some(external)) => externals[external].clone(),
            _ => {
                let (arena, offset) = self.arenas.places[slot];
                Binding { memory: arenas[arena].memory.clone(), offset: arenas[arena].offset + offset }
            }
        };
        let mut commands =
            step.routine.commands(step.slots.iter().map(|&slot| bind(slot)).collect(), step.workspace.map(bind));
        let start =
            |fetch: &Fetch| Command::Fetch { from: bind(fetch.from), to: bind(fetch.to), bytes: fetch.lifetime.bytes };
        commands
            .splice(..0, step.fetches.iter().map(start).chain(step.awaits_fetches.then_some(Command::AwaitFetches)));
        commands
    }

    /// Queues the kernels one by one.
    pub fn run(&self, queue: &Queue, externals: &[Arc<Buffer>], arenas: &[Arc<Buffer>]) -> Result<()> {
        self.count(queue);
        let (backend, externals, arenas) = (&queue.backend, starts(externals), starts(arenas));
        if !DEBUG.time {
            return queue.submit(&self.commands(&externals, &arenas));
        }
        backend.wait(&backend.fence()?)?;
        for (index, step) in self.steps.iter().enumerate() {
            let (commands, start) = (self.commands_of(step, &externals, &arenas), Instant::now());
            queue.submit(&commands)?;
            backend.wait(&backend.fence()?)?;
            eprintln!("{:10.1} µs  kernel {index}: {}", start.elapsed().as_secs_f64() * 1e6, step.label);
        }
        Ok(())
    }

    /// Allocates all that a run on these inputs needs and queues it. Returns the external buffers.
    ///
    /// Everything is allocated before anything is overwritten, so running out of memory loses nothing.
    pub fn run_once(&self, queue: &Queue, mut externals: Vec<Arc<Buffer>>) -> Result<Vec<Arc<Buffer>>> {
        let allocate = |sizes: &[usize]| sizes.iter().map(|&bytes| queue.allocate(bytes)).collect::<Result<Vec<_>>>();
        externals.extend(allocate(&self.fresh)?);
        self.run(queue, &externals, &allocate(&self.arenas.sizes)?).map(|()| externals)
    }

    /// Adds one run to the queue's counter.
    pub fn count(&self, queue: &Queue) {
        queue.launches.fetch_add(self.launches() as u64, Ordering::Relaxed);
    }
}

/// A plan without fresh results as a step of another. It takes the inputs, and has its arenas in the workspace.
impl Routine for Executable {
    fn workspace(&self) -> usize {
        self.arenas.total()
    }

    fn launches(&self) -> usize {
        self.steps.iter().map(|step| step.routine.launches()).sum()
    }

    fn commands(&self, bindings: Vec<Binding>, workspace: Option<Binding>) -> Vec<Command> {
        let place = |next: &mut Option<Binding>, bytes: &usize| {
            let arena = next.take()?;
            *next = Some(Binding { offset: arena.offset + bytes, ..arena.clone() });
            Some(arena)
        };
        Executable::commands(self, &bindings, &self.arenas.sizes.iter().scan(workspace, place).collect::<Vec<_>>())
    }
}

/// The start of each buffer.
pub(super) fn starts(buffers: &[Arc<Buffer>]) -> Vec<Binding> {
    buffers.iter().map(|buffer| buffer.at(0)).collect()
}

fn print_plan(flow: &Flow, kernels: &[&Kernel]) {
    if DEBUG.graph {
        eprint!("graph\n{flow}");
    }
    if DEBUG.kernels {
        kernels.iter().enumerate().for_each(|(index, kernel)| eprintln!("kernel {index}: {kernel}"));
    }
}

fn print_sources(programs: &[Program]) {
    if DEBUG.source {
        for (index, source) in programs.iter().enumerate().filter_map(|(index, p)| Some((index, p.source.as_ref()?))) {
            eprintln!("source of kernel {index}:\n{source}");
        }
    }
}
