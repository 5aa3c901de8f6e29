//! What `FERROFUSE_DEBUG` asks to have printed to standard error.

use std::sync::LazyLock;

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
