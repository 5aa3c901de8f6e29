//! Constant folding for compiled functions: finds the work on captured arrays alone that is worth doing only once.
//!
//! Only a value that some kernel would store counts: what fuses into its users costs nothing to begin with.

use ferrofuse_ir::Capabilities;

use super::dag::{Dag, Id, Kind};
use super::fuse::fuse;

/// The bytes of a value that is too small to count as a copy of a weight.
const SMALL_VALUE: usize = 64 << 10;
/// A larger one is kept only if it is at least this many times smaller than the captured arrays that it is made from.
const MIN_REDUCTION: usize = 16;

/// The work that is done once.
pub(crate) struct Constants {
    /// It has the captured inputs of the function's DAG, under the same ids.
    pub dag: Dag,
    pub results: Vec<Id>,
    /// The vertex of the function's DAG that each result has become an input for.
    pub replaced: Vec<Id>,
}

/// Takes the work on the `captured` inputs out of a DAG that computes `wanted`, if there is any.
pub(crate) fn split_constants(
    dag: &mut Dag,
    captured: &[Id],
    wanted: &[Id],
    device: &Capabilities,
) -> Option<Constants> {
    let sources = source_bytes(dag, captured);
    let replaced = worth_keeping(dag, &sources, wanted, device);
    if replaced.is_empty() {
        return None;
    }
    let mut once = dag.clone();
    (0..sources.len()).filter(|&id| sources[id].is_none()).for_each(|id| once.replace_with_input(id));
    let results = replaced.iter().map(|&id| once.copy(id)).collect();
    replaced.iter().for_each(|&id| dag.replace_with_input(id));
    Some(Constants { dag: once, results, replaced })
}

fn worth_keeping(dag: &Dag, sources: &[Option<usize>], wanted: &[Id], device: &Capabilities) -> Vec<Id> {
    let is_worth_keeping = |id: Id| {
        let bytes = dag.size(id) * dag[id].dtype.size();
        !dag.is_input(id) && sources[id].is_some_and(|from| from > 0 && bytes <= SMALL_VALUE.max(from / MIN_REDUCTION))
    };
    if !(0..sources.len()).any(is_worth_keeping) {
        return Vec::new();
    }
    let live_out = dag.live_out(wanted);
    let mut schedule = fuse(dag, &live_out, device);
    schedule.drop_dead_steps(&live_out);

    // What a step reads is needed if the step is left to run at every call. Results and the bases of updates are
    // overwritten, so they would have to be copied each time.
    let (mut is_needed, mut is_overwritten) = (vec![false; sources.len()], vec![false; sources.len()]);
    live_out.iter().for_each(|&id| is_needed[id] = true);
    live_out.iter().chain(wanted).for_each(|&id| is_overwritten[id] = true);
    let mut kept = Vec::new();
    for step in schedule.steps.iter().rev() {
        let needed = || step.writes.iter().copied().filter(|&id| is_needed[id]);
        if needed().all(|id| is_worth_keeping(id) && !is_overwritten[id]) {
            kept.extend(needed());
        } else {
            step.reads.iter().for_each(|&id| is_needed[id] = true);
            step.updates.iter().for_each(|update| is_overwritten[update.old] = true);
        }
    }
    kept
}

/// For each vertex that is the same in every call, the bytes of the largest captured array behind it.
fn source_bytes(dag: &Dag, captured: &[Id]) -> Vec<Option<usize>> {
    let mut sources = vec![None; dag.vertices().len()];
    captured.iter().for_each(|&id| sources[id] = Some(dag.size(id) * dag[id].dtype.size()));
    for (id, vertex) in dag.vertices().iter().enumerate() {
        if vertex.kind != Kind::Input && !vertex.is_ordered() {
            sources[id] = vertex.inputs.iter().try_fold(0, |most: usize, &input| Some(most.max(sources[input]?)));
        }
    }
    sources
}
