//! A plan whose kernels are compiled and whose temporaries have offsets in arenas. It only lacks the buffers.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use ferrofuse_ir::{Binding, Kernel, Program};
use smallvec::SmallVec;

use super::command::{Command, Routine};
use super::debug::{DEBUG, label, submit_timed};
use super::pool::Buffer;
use super::prefetch::{self, Prefetch};
use super::queue::Queue;
use crate::compiler::{Arenas, BoundTask, BufferAssignment, Dag, Lifetime, Ownership, Schedule, Task};
use crate::{Device, Result};

/// Runs on *external* buffers, which are the plan's inputs and then its fresh results, and on arenas.
pub(super) struct Executable {
    /// The bytes of each fresh result.
    pub fresh: Vec<usize>,
    /// For each kept value, the external buffer that holds it.
    pub kept: Vec<usize>,
    pub arenas: Arenas,
    steps: Vec<CompiledStep>,
    /// For each logical buffer, its external buffer. One without that has a location in the arenas.
    externals: Vec<Option<usize>>,
}

struct CompiledStep {
    routine: Box<dyn Routine>,
    /// The logical buffers of its parameters, and of its workspace.
    buffers: SmallVec<[usize; 6]>,
    workspace: Option<usize>,
    /// The copies of offloaded inputs that start before it.
    prefetches: Vec<Prefetch>,
    /// Whether it is the first to read such a copy.
    awaits_prefetches: bool,
    /// Empty unless kernels are timed.
    label: String,
}

impl Executable {
    /// `is_offloaded` has an entry for each input.
    pub fn new(
        device: &Device,
        dag: &Dag,
        schedule: Schedule,
        ownership: &Ownership,
        is_offloaded: &[bool],
    ) -> Result<Executable> {
        let queue = device.queue()?;
        let BufferAssignment { mut tasks, buffers, kept } = BufferAssignment::new(schedule, ownership);
        let kernels: Vec<&Kernel> = tasks.iter().filter_map(|bound| bound.task.kernel()).collect();
        print_plan(dag, &kernels);
        let programs = queue.backend.compile(&kernels)?;
        print_sources(&programs);

        let inputs = ownership.inputs.len();
        let (mut fresh, mut externals, mut lifetimes) = (Vec::new(), Vec::new(), Vec::new());
        for (index, buffer) in buffers.iter().enumerate() {
            let external = if index < inputs {
                Some(index)
            } else if buffer.is_live_out {
                fresh.push(buffer.lifetime.bytes);
                Some(inputs + fresh.len() - 1)
            } else {
                None
            };
            let bytes = if external.is_some() { 0 } else { buffer.lifetime.bytes };
            externals.push(external);
            lifetimes.push(Lifetime { bytes, ..buffer.lifetime });
        }
        let prefetches = prefetch::plan(&mut tasks, is_offloaded, lifetimes.len());
        lifetimes.extend(prefetches.iter().map(|prefetch| Lifetime { bytes: 0, ..prefetch.lifetime }));

        let (mut steps, mut programs) = (Vec::with_capacity(tasks.len()), programs.into_iter());
        for (now, BoundTask { task, buffers, reads, writes }) in tasks.into_iter().enumerate() {
            let routine: Box<dyn Routine> = match &task {
                Task::Kernel(_) => Box::new(programs.next().expect("a program for each kernel")),
                Task::Custom(call) => call.routine(device)?,
            };
            let (bytes, mut workspace) = (routine.workspace(), None);
            if bytes > 0 {
                workspace = Some(lifetimes.len());
                lifetimes.push(Lifetime { bytes, first: now, last: now });
            }
            let label = DEBUG.time.then(|| label(&task, &*routine, &dag.calls_between(&reads, &writes)));
            steps.push(CompiledStep {
                routine,
                buffers,
                workspace,
                prefetches: Vec::new(),
                awaits_prefetches: false,
                label: label.unwrap_or_default(),
            });
        }
        for &prefetch in &prefetches {
            steps[prefetch.lifetime.first].prefetches.push(prefetch);
            steps[prefetch.first_reader].awaits_prefetches = true;
        }
        let kept = kept.iter().map(|&buffer| externals[buffer].expect("kept values are in external buffers")).collect();
        let arenas = prefetch::pack(lifetimes, &prefetches, queue.capabilities().max_allocation)?;
        Ok(Executable { fresh, kept, arenas, steps, externals })
    }

    /// One run on these external buffers and arenas.
    pub fn commands(&self, externals: &[Binding], arenas: &[Binding]) -> Vec<Command> {
        let mut commands = Vec::with_capacity(self.steps.len());
        for step in &self.steps {
            self.push_commands(step, externals, arenas, &mut commands);
        }
        commands
    }

    fn push_commands(
        &self,
        step: &CompiledStep,
        externals: &[Binding],
        arenas: &[Binding],
        commands: &mut Vec<Command>,
    ) {
        let bind = |buffer: usize| match self.externals.get(buffer) {
            Some(&Some(external)) => externals[external].clone(),
            _ => {
                let location = self.arenas.locations[buffer];
                let arena = &arenas[location.arena];
                Binding { memory: arena.memory.clone(), offset: arena.offset + location.offset }
            }
        };
        for Prefetch { from, to, lifetime, .. } in &step.prefetches {
            commands.push(Command::Prefetch { from: bind(*from), to: bind(*to), bytes: lifetime.bytes });
        }
        if step.awaits_prefetches {
            commands.push(Command::AwaitPrefetches);
        }
        let bindings = step.buffers.iter().map(|&buffer| bind(buffer)).collect();
        commands.append(&mut step.routine.commands(bindings, step.workspace.map(bind)));
    }

    /// Queues the kernels one by one.
    pub fn run(&self, queue: &Queue, externals: &[Arc<Buffer>], arenas: &[Arc<Buffer>]) -> Result<()> {
        self.count_launches(queue);
        let (externals, arenas) = (starts(externals), starts(arenas));
        if !DEBUG.time {
            return queue.submit(&self.commands(&externals, &arenas));
        }
        for (index, step) in self.steps.iter().enumerate() {
            let mut commands = Vec::new();
            self.push_commands(step, &externals, &arenas, &mut commands);
            submit_timed(queue, &commands, index, &step.label)?;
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
    pub fn count_launches(&self, queue: &Queue) {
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

    fn labels(&self) -> Vec<&str> {
        self.steps.iter().map(|step| step.label.as_str()).collect()
    }

    fn commands(&self, bindings: Vec<Binding>, workspace: Option<Binding>) -> Vec<Command> {
        let mut arenas = Vec::new();
        if let Some(mut next) = workspace {
            for bytes in &self.arenas.sizes {
                arenas.push(next.clone());
                next.offset += bytes;
            }
        }
        Executable::commands(self, &bindings, &arenas)
    }
}

/// The start of each buffer.
pub(super) fn starts(buffers: &[Arc<Buffer>]) -> Vec<Binding> {
    buffers.iter().map(|buffer| buffer.at(0)).collect()
}

fn print_plan(dag: &Dag, kernels: &[&Kernel]) {
    if DEBUG.graph {
        eprint!("graph\n{dag}");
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
