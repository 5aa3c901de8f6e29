//! What `FERROFUSE_DEBUG` asks to have printed to standard error.

use std::fmt::Write;
use std::sync::LazyLock;
use std::time::Instant;

use ferrofuse_ir::{Dims, Kernel};

use super::command::{Command, Routine};
use super::queue::Queue;
use crate::Result;
use crate::compiler::Task;
use crate::graph::CallSite;

/// How many lines of the program the label of a kernel names.
const SHOWN_LINES: usize = 4;

/// The topics that are switched on.
#[derive(Default)]
pub(super) struct Topics {
    /// The graph that the compiler is given.
    pub graph: bool,
    /// The IR of each kernel.
    pub kernels: bool,
    /// The code that the back end generates for each kernel.
    pub source: bool,
    /// How long each kernel takes when it is run alone.
    pub time: bool,
}

impl Topics {
    pub fn any(&self) -> bool {
        self.graph || self.kernels || self.source || self.time
    }
}

pub(super) static DEBUG: LazyLock<Topics> = LazyLock::new(|| {
    let mut topics = Topics::default();
    for word in std::env::var("FERROFUSE_DEBUG").unwrap_or_default().split(',') {
        match word.trim() {
            "" | "0" => {}
            "1" | "all" => topics = Topics { graph: true, kernels: true, source: true, time: true },
            "graph" => topics.graph = true,
            "kernels" => topics.kernels = true,
            "source" | "metal" => topics.source = true,
            "time" => topics.time = true,
            other => eprintln!("FERROFUSE_DEBUG: `{other}` is none of graph, kernels, source, metal, time and all"),
        }
    }
    topics
});

/// Whether each kernel is timed, in which case nodes record their call sites.
#[inline]
pub(crate) fn times_kernels() -> bool {
    DEBUG.time
}

/// Runs the commands of one kernel alone, and prints their time.
pub(super) fn submit_timed(queue: &Queue, commands: &[Command], index: usize, label: &str) -> Result<()> {
    queue.backend.wait(&queue.backend.fence()?)?;
    let start = Instant::now();
    queue.submit(commands)?;
    queue.backend.wait(&queue.backend.fence()?)?;
    eprintln!("{:10.1} µs  kernel {index}: {label}", start.elapsed().as_secs_f64() * 1e6);
    Ok(())
}

/// The kind of a kernel, the shapes of its tensors and bodies, and the ops that it computes, line by line.
pub(super) fn label(task: &Task, routine: &dyn Routine, calls: &[&CallSite]) -> String {
    let (name, shapes): (&str, Vec<&Dims>) = match task {
        Task::Kernel(Kernel { anchor, .. }) => {
            let tensors = anchor.tensors().into_iter().map(|tensor| &tensor.layout.shape);
            (anchor.name(), tensors.chain(anchor.bodies().into_iter().map(|body| &body.dims)).collect())
        }
        Task::Custom(call) => (call.op.name(), call.inputs.iter().map(|(shape, _)| shape).collect()),
    };
    let mut label = name.to_owned();
    for shape in shapes {
        _ = write!(label, " {shape:?}");
    }
    // Each file and line, with the ops that were called there.
    let mut lines: Vec<((&str, u32), Vec<String>)> = Vec::new();
    for CallSite { op, at, is_gradient } in calls {
        let line = (at.file(), at.line());
        let op = if *is_gradient { format!("gradient of {op}") } else { op.to_string() };
        match lines.iter_mut().find(|(known, _)| *known == line) {
            Some((_, ops)) if ops.contains(&op) => {}
            Some((_, ops)) => ops.push(op),
            None => lines.push((line, vec![op])),
        }
    }
    for (number, ((file, line), ops)) in lines.iter().enumerate().take(SHOWN_LINES) {
        _ = write!(label, "{} {} at {file}:{line}", if number == 0 { ":" } else { ";" }, ops.join(", "));
    }
    if lines.len() > SHOWN_LINES {
        _ = write!(label, "; and {} more lines", lines.len() - SHOWN_LINES);
    }
    for inner in routine.labels() {
        _ = write!(label, "\n{:17}each step: {inner}", "");
    }
    label
}
