//! Lists the nodes behind some arrays, inputs first.

use parking_lot::{Mutex, MutexGuard};
use rustc_hash::FxHashMap;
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
    /// results come all of them that still exist.
    pub fn walk(&self, roots: &[&Array], descend: impl Fn(&Node, &State) -> bool) -> (Vec<Visit>, Vec<usize>) {
        enum Task {
            Enter(Array),
            Leave(Array, Op, SmallVec<[u64; 3]>),
        }
        let mut visits: Vec<Visit> = Vec::new();
        let mut places = FxHashMap::<u64, usize>::default();
        let mut tasks: Vec<Task> = roots.iter().rev().map(|&root| Task::Enter(root.clone())).collect();
        while let Some(task) = tasks.pop() {
            let visit = match task {
                Task::Enter(array) if places.contains_key(&array.0.id) => continue,
                Task::Enter(array) => {
                    let state = array.0.state.lock();
                    let recipe = state.recipe.clone().filter(|_| descend(&array.0, &state));
                    drop(state);
                    let Some(recipe) = recipe else {
                        places.insert(array.0.id, visits.len());
                        visits.push(Visit { array, op: None, inputs: SmallVec::new() });
                        continue;
                    };
                    tasks.push(Task::Leave(array, recipe.op, recipe.inputs.iter().map(|x| x.0.id).collect()));
                    tasks.extend(recipe.inputs.into_iter().rev().map(Task::Enter));
                    continue;
                }
                Task::Leave(array, ..) if places.contains_key(&array.0.id) => continue,
                Task::Leave(array, op, inputs) => {
                    Visit { array, op: Some(op), inputs: inputs.iter().map(|id| places[id]).collect() }
                }
            };
            let results = visit.array.0.results.get().into_iter().flatten().rev();
            tasks.extend(results.filter_map(|result| result.node.upgrade()).map(|node| Task::Enter(Array(node))));
            places.insert(visit.array.0.id, visits.len());
            visits.push(visit);
        }
        (visits, roots.iter().map(|root| places[&root.0.id]).collect())
    }
}
