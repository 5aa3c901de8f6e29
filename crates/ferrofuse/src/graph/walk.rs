//! Lists the nodes behind some arrays, inputs first.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Mutex, MutexGuard};
use smallvec::SmallVec;

use super::node::State;
use super::{Node, Op};
use crate::Array;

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
    /// The places of its inputs in the list.
    pub inputs: SmallVec<[usize; 3]>,
}

impl GraphLock {
    pub fn take() -> GraphLock {
        static LOCK: Mutex<()> = Mutex::new(());
        GraphLock { _guard: LOCK.lock() }
    }

    /// Every node that `roots` depend on, each after its inputs, and the places of the roots in that list.
    ///
    /// The walk stops at nodes without a recipe, and at those that `descend` turns down. With a node that has several
    /// results come all of them that still exist. Ordered ops are listed in the order in which they were made.
    pub fn walk(&self, roots: &[&Array], descend: impl Fn(&Node, &State) -> bool) -> (Vec<Visit>, Vec<usize>) {
        let (visits, places) = self.depth_first(roots, &descend);
        let ordered = visits.iter().filter(|visit| visit.op.as_ref().is_some_and(Op::is_ordered));
        let mut first: Vec<&Array> = ordered.map(|visit| &visit.array).collect();
        if first.is_sorted_by_key(|array| array.0.id) {
            return (visits, places);
        }
        first.sort_by_key(|array| array.0.id);
        let (visits, mut places) = self.depth_first(&[&first, roots].concat(), &descend);
        (visits, places.split_off(first.len()))
    }

    fn depth_first(&self, roots: &[&Array], descend: &impl Fn(&Node, &State) -> bool) -> (Vec<Visit>, Vec<usize>) {
        let mut visits: Vec<Visit> = Vec::new();
        // Each node, and whether its inputs have been listed.
        let mut tasks: Vec<(Array, bool)> = roots.iter().rev().map(|&root| (root.clone(), false)).collect();
        while let Some((array, is_ready)) = tasks.pop() {
            if visits.get(place(&array)).is_some_and(|visit| Arc::ptr_eq(&visit.array.0, &array.0)) {
                continue;
            }
            let state = array.0.state.lock();
            let (mut op, mut inputs) = (None, SmallVec::new());
            if let Some(recipe) = state.recipe.as_ref().filter(|_| is_ready || descend(&array.0, &state)) {
                if !is_ready && !recipe.inputs.is_empty() {
                    let below = tasks.len();
                    tasks.extend(recipe.inputs.iter().rev().map(|input| (input.clone(), false)));
                    drop(state);
                    tasks.insert(below, (array, true));
                    continue;
                }
                op = Some(recipe.op.clone());
                recipe.inputs.iter().for_each(|input| inputs.push(place(input)));
                let results = array.0.results.get().into_iter().flatten().rev();
                results.filter_map(|result| result.node.upgrade()).for_each(|node| tasks.push((Array(node), false)));
            }
            drop(state);
            visits.reserve(tasks.len() + 1);
            array.0.place.store(visits.len(), Relaxed);
            visits.push(Visit { array, op, inputs });
        }
        (visits, roots.iter().map(|root| place(root)).collect())
    }
}

fn place(array: &Array) -> usize {
    array.0.place.load(Relaxed)
}
