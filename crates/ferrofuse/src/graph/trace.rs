//! Marks the arrays that depend on the inputs of a function while a transform runs it.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Node;

/// One run of a function under a transform. While it is active, evaluation leaves its nodes' recipes in place.
#[derive(Clone)]
pub(crate) struct Trace(Arc<TraceState>);

struct TraceState {
    first_id: u64,
    active: AtomicBool,
}

/// Keeps a trace active until it is dropped.
pub(crate) struct TraceGuard(pub Trace);

thread_local! {
    static OUTERMOST: RefCell<Option<Trace>> = const { RefCell::new(None) };
}

impl Trace {
    pub fn begin() -> TraceGuard {
        let trace = Trace(Arc::new(TraceState { first_id: Node::next_id(), active: AtomicBool::new(true) }));
        OUTERMOST.set(Trace::current().or_else(|| Some(trace.clone())));
        TraceGuard(trace)
    }

    /// The outermost trace that this thread has begun and that is still active.
    pub fn current() -> Option<Trace> {
        OUTERMOST.with_borrow(|trace| trace.clone().filter(Trace::is_active))
    }

    pub fn is_active(&self) -> bool {
        self.0.active.load(Ordering::Relaxed)
    }

    /// Whether the node was made before the trace began, so that it cannot depend on the trace's inputs.
    pub fn began_after(&self, node: &Node) -> bool {
        node.id < self.0.first_id
    }

    /// The outermost of some nested traces, which is the last to end.
    pub fn outermost<'a>(traces: impl IntoIterator<Item = &'a Trace>) -> Option<Trace> {
        traces.into_iter().min_by_key(|trace| trace.0.first_id).cloned()
    }
}

impl Drop for TraceGuard {
    fn drop(&mut self) {
        self.0.0.active.store(false, Ordering::Relaxed);
    }
}
