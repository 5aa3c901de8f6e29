//! A plan whose kernels are compiled and whose temporaries have places. It only lacks the buffers.

use std::fmt::Write;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use ferrofuse_ir::{Kernel, Launch, Program};
use smallvec::SmallVec;

use super::debug::DEBUG;
use super::pool::Buffer;
use super::queue::Queue;
use crate::Result;
use crate::compiler::{Arenas, Flow, Lifetime, Ownership, Plan, Schedule};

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
    program: Program,
    slots: SmallVec<[usize; 6]>,
    workspace: Option<usize>,
    /// Empty unless kernels are timed.
    label: String,
}

impl Executable {
    pub fn new(queue: &Queue, flow: &Flow, schedule: Schedule, ownership: &Ownership) -> Result<Executable> {
        let plan = Plan::new(schedule, ownership);
        let kernels: Vec<&Kernel> = plan.kernels.iter().map(|(kernel, _)| kernel).collect();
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
        let mut steps = Vec::with_capacity(programs.len());
        for (now, ((kernel, slots), program)) in plan.kernels.into_iter().zip(programs).enumerate() {
            let workspace = (program.workspace > 0).then_some(lifetimes.len());
            lifetimes.extend(workspace.map(|_| Lifetime { bytes: program.workspace, first: now, last: now }));
            let label = if DEBUG.time { label(&kernel) } else { String::new() };
            steps.push(Step { program, slots, workspace, label });
        }
        let kept =
            plan.kept.iter().map(|&slot| externals[slot].expect("kept values lie in external buffers")).collect();
        let arenas = Arenas::pack(&lifetimes, queue.capabilities().max_allocation)?;
        Ok(Executable { fresh, kept, arenas, steps, externals })
    }

    pub fn launches(&self, externals: &[Arc<Buffer>], arenas: &[Arc<Buffer>]) -> Vec<Launch> {
        let bind = |slot: usize| match self.externals.get(slot) {
            Some(&Some(external)) => externals[external].at(0),
            _ => {
                let (arena, offset) = self.arenas.places[slot];
                arenas[arena].at(offset)
            }
        };
        let launch = |step: &Step| Launch {
            program: step.program.clone(),
            bindings: step.slots.iter().map(|&slot| bind(slot)).collect(),
            workspace: step.workspace.map(bind),
        };
        self.steps.iter().map(launch).collect()
    }

    /// Queues the kernels one by one.
    pub fn run(&self, queue: &Queue, externals: &[Arc<Buffer>], arenas: &[Arc<Buffer>]) -> Result<()> {
        self.count(queue);
        let (backend, launches) = (&queue.backend, self.launches(externals, arenas));
        if !DEBUG.time {
            return Ok(launches.iter().try_for_each(|launch| backend.launch(launch))?);
        }
        backend.wait(&backend.fence()?)?;
        for (index, (launch, step)) in launches.iter().zip(&self.steps).enumerate() {
            let start = Instant::now();
            backend.launch(launch)?;
            backend.wait(&backend.fence()?)?;
            eprintln!("{:10.1} µs  kernel {index}: {}", start.elapsed().as_secs_f64() * 1e6, step.label);
        }
        Ok(())
    }

    /// Adds one run to the queue's counter.
    pub fn count(&self, queue: &Queue) {
        let launches: usize = self.steps.iter().map(|step| step.program.device_launches).sum();
        queue.launches.fetch_add(launches as u64, Ordering::Relaxed);
    }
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

/// The kind of a kernel, with the shapes of its tensors and bodies.
fn label(kernel: &Kernel) -> String {
    let mut label = kernel.anchor.name().to_owned();
    let tensors = kernel.anchor.tensors().into_iter().map(|tensor| &tensor.layout.shape);
    for shape in tensors.chain(kernel.anchor.bodies().into_iter().map(|body| &body.dims)) {
        _ = write!(label, " {shape:?}");
    }
    label
}
