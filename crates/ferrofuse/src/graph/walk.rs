//! Lists the nodes behind some arrays in topological order.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;

use super::node::State;
use super::{Node, Op};
use crate::error::ensure;
use crate::ordering::argsort;
use crate::{Array, Result};

/// The right to look at the inputs of nodes and to give nodes their values.
///
/// Evaluation overwrites a buffer when the reference counts say that nobody else can reach it. Following a node's
/// inputs is the one way to gain a reference without holding one, so that happens under this lock only.
pub(crate) struct GraphLock {
    _guard: MutexGuard<'static, ()>,
}

/// A node that a walk reached. The list holds one reference to it.
pub(crate) struct Visit {
    pub array: Array,
    /// The op, unless the walk stopped here.
    pub op: Option<Op>,
    /// The indices of its inputs in the list.
    pub inputs: SmallVec<[usize; 3]>,
}

/// A node on the stack of a depth-first walk.
struct Task {
    array: Array,
    inputs_are_listed: bool,
}

impl Task {
    fn new(array: Array) -> Task {
        Task { array, inputs_are_listed: false }
    }
}

/// Decides whether a walk goes on to the inputs of a node.
type Descend<'a> = dyn Fn(&Node, &State) -> bool + 'a;

thread_local! {
    /// Whether this thread holds the lock.
    static IS_LOCKED: Cell<bool> = const { Cell::new(false) };
}

impl Drop for GraphLock {
    fn drop(&mut self) {
        IS_LOCKED.set(false);
    }
}

impl GraphLock {
    pub fn take() -> GraphLock {
        static LOCK: Mutex<()> = Mutex::new(());
        let guard = LOCK.lock();
        IS_LOCKED.set(true);
        GraphLock { _guard: guard }
    }

    /// [`GraphLock::take`], or an error where that would deadlock: in a host function, which runs under the lock.
    pub fn for_evaluation() -> Result<GraphLock> {
        ensure!(!IS_LOCKED.get(), Value, "a custom op cannot evaluate arrays while it runs: pass them as its inputs");
        Ok(GraphLock::take())
    }

    /// Every node that `roots` depend on, each after its inputs, and the indices of the roots in that list.
    ///
    /// The walk stops at nodes without a recipe, and at those that `descend` rejects. With a node that has several
    /// results come all of them that still exist. Ordered ops are listed in the order in which they were made.
    pub fn walk(&self, roots: &[&Array], descend: impl Fn(&Node, &State) -> bool) -> (Vec<Visit>, Vec<usize>) {
        self.walk_with(roots, &descend)
    }

    fn walk_with(&self, roots: &[&Array], descend: &Descend) -> (Vec<Visit>, Vec<usize>) {
        let (visits, indices) = self.depth_first(roots, descend);
        let ordered = visits.iter().filter(|visit| visit.op.as_ref().is_some_and(Op::is_ordered));
        let ordered: Vec<&Array> = ordered.map(|visit| &visit.array).collect();
        let ids: Vec<u64> = ordered.iter().map(|array| array.0.id).collect();
        if ids.is_sorted() {
            return (visits, indices);
        }
        let first: Vec<&Array> = argsort(&ids).into_iter().map(|at| ordered[at]).collect();
        let (visits, mut indices) = self.depth_first(&[&first, roots].concat(), descend);
        (visits, indices.split_off(first.len()))
    }

    fn depth_first(&self, roots: &[&Array], descend: &Descend) -> (Vec<Visit>, Vec<usize>) {
        let mut visits: Vec<Visit> = Vec::new();
        let mut stack: Vec<Task> = roots.iter().rev().map(|&root| Task::new(root.clone())).collect();
        while let Some(Task { array, inputs_are_listed }) = stack.pop() {
            if visits.get(index_of(&array)).is_some_and(|visit| Arc::ptr_eq(&visit.array.0, &array.0)) {
                continue;
            }
            let state = array.0.state.lock();
            let (mut op, mut inputs) = (None, SmallVec::new());
            if let Some(recipe) = state.recipe.as_ref().filter(|_| inputs_are_listed || descend(&array.0, &state)) {
                if !inputs_are_listed && !recipe.inputs.is_empty() {
                    // The node goes below its inputs, once it is unlocked and can be moved.
                    let below = stack.len();
                    for input in &recipe.inputs {
                        stack.push(Task::new(input.clone()));
                    }
                    drop(state);
                    stack.push(Task { array, inputs_are_listed: true });
                    stack[below..].reverse();
                    continue;
                }
                op = Some(recipe.op.clone());
                for input in &recipe.inputs {
                    inputs.push(index_of(input));
                }
                if let Some(results) = array.0.results.get() {
                    let alive = results.iter().rev().filter_map(|result| result.node.upgrade());
                    stack.extend(alive.map(|node| Task::new(Array(node))));
                }
            }
            drop(state);
            visits.reserve(stack.len() + 1);
            array.0.visit_index.store(visits.len(), Relaxed);
            visits.push(Visit { array, op, inputs });
        }
        (visits, roots.iter().map(|root| index_of(root)).collect())
    }
}

fn index_of(array: &Array) -> usize {
    array.0.visit_index.load(Relaxed)
}
