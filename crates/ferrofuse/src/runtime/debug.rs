//! What `FERROFUSE_DEBUG` asks to have printed to standard error.

use std::fmt::Write;
use std::sync::LazyLock;

use crate::compiler::Task;
use crate::graph::Call;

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

/// Whether each kernel is timed, for which nodes note where they were made.
#[inline]
pub(crate) fn times_kernels() -> bool {
    DEBUG.time
}

/// The kind of a kernel, the shapes of its tensors and bodies, and the ops that it computes, line by line.
pub(super) fn label(task: &Task, calls: &[&Call]) -> String {
    let mut label = match task {
        Task::Kernel(kernel) => {
            let tensors = kernel.anchor.tensors().into_iter().map(|tensor| &tensor.layout.shape);
            let shapes = tensors.chain(kernel.anchor.bodies().into_iter().map(|body| &body.dims));
            shapes.fold(kernel.anchor.name().to_owned(), |label, shape| format!("{label} {shape:?}"))
        }
        Task::Custom(call) => {
            call.inputs.iter().fold(call.op.name().to_owned(), |label, (shape, _)| format!("{label} {shape:?}"))
        }
    };
    let mut lines: Vec<((&str, u32), Vec<String>)> = Vec::new();
    for Call { op, at, is_gradient } in calls {
        let (line, op) = ((at.file(), at.line()), format!("{}{op}", if *is_gradient { "gradient of " } else { "" }));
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
    label
}
