//! The op and the line of the program that made a node. They are recorded only while kernels are timed.

use std::cell::RefCell;
use std::panic::Location;
use std::sync::Arc;

use crate::runtime::times_kernels;

/// The outermost op that was running when a node was made.
#[derive(Clone, PartialEq)]
pub(crate) struct CallSite {
    pub op: &'static str,
    pub at: &'static Location<'static>,
    /// Whether the node belongs to the op's derivative.
    pub is_gradient: bool,
}

/// The call site of a node, if it was recorded.
#[derive(Clone, Default)]
pub(crate) struct Origin(Option<Arc<CallSite>>);

/// Keeps an origin the current one until it is dropped.
pub(crate) struct OriginGuard(Origin);

thread_local! {
    static CURRENT: RefCell<Origin> = const { RefCell::new(Origin(None)) };
}

impl Origin {
    /// The origin of the nodes that this thread makes now.
    pub fn current() -> Origin {
        if times_kernels() { CURRENT.with_borrow(Origin::clone) } else { Origin(None) }
    }

    /// Makes an op the current origin, unless it runs inside another.
    pub fn enter_op(op: &'static str, at: &'static Location<'static>) -> Option<OriginGuard> {
        if !times_kernels() || Origin::current().0.is_some() {
            return None;
        }
        Origin(Some(Arc::new(CallSite { op, at, is_gradient: false }))).enter()
    }

    /// Makes this the current origin, for nodes that a transform makes in place of one that has it.
    pub fn enter(&self) -> Option<OriginGuard> {
        self.0.is_some().then(|| OriginGuard(CURRENT.replace(self.clone())))
    }

    pub fn of_gradient(&self) -> Origin {
        Origin(self.call().map(|call| Arc::new(CallSite { is_gradient: true, ..*call })))
    }

    pub fn call(&self) -> Option<&CallSite> {
        self.0.as_deref()
    }
}

impl Drop for OriginGuard {
    fn drop(&mut self) {
        CURRENT.set(std::mem::take(&mut self.0));
    }
}
