//! Finds the work of a compiled function that depends on its captured arrays alone, and is worth doing once.
//!
//! Only a value that some kernel would store counts: what fuses into its users costs nothing to begin with.

use ferrofuse_ir::Capabilities;

use super::flow::{Flow, Id, Kind};
use super::fuse::fuse;

/// The bytes of a value that is too small to count as a copy of a weight.
const SMALL_VALUE: usize = 64 << 10;
/// A larger one is kept only if it is at most this part of the captured arrays that it is made from.
const SUMMARY: usize = 16;

/// The work that is done once.
pub(crate) struct Constants {
    /// It has the captured inputs of the function's flow, under the same ids.
    pub flow: Flow,
    pub results: Vec<Id>,
    /// The vertex of the function's flow that each result has become an input for.
    pub replaced: Vec<Id>,
}

/// Takes the work on the `captured` inputs out of a flow that computes `wanted`, if there is any.
pub(crate) fn split_constants(
    flow: &mut Flow,
    captured: &[Id],
    wanted: &[Id],
    device: &Capabilities,
) -> Option<Constants> {
    let sources = source_bytes(flow, captured);
    let replaced = Some(worth_keeping(flow, &sources, wanted, device)).filter(|values| !values.is_empty())?;
    let mut once = flow.clone();
    (0..sources.len()).filter(|&id| sources[id].is_none()).for_each(|id| once.make_input(id));
    let results = replaced.iter().map(|&id| once.copy(id)).collect();
    replaced.iter().for_each(|&id| flow.make_input(id));
    Some(Constants { flow: once, results, replaced })
}

fn worth_keeping(flow: &Flow, sources: &[Option<usize>], wanted: &[Id], device: &Capabilities) -> Vec<Id> {
    let is_worth_keeping = |id: Id| {
        let bytes = flow.size(id) * flow[id].dtype.size();
        !flow.is_input(id) && sources[id].is_some_and(|from| from > 0 && bytes <= SMALL_VALUE.max(from / SUMMARY))
    };
    if !(0..sources.len()).any(is_worth_keeping) {
        return Vec::new();
    }
    let pinned: Vec<Id> = wanted.iter().map(|&id| flow.base(id)).chain(flow.ordered_results()).collect();
    let mut schedule = fuse(flow, &pinned, device);
    schedule.drop_dead_steps(&pinned);

    // What a step reads is needed if the step is left to run at every call. Results and the starts of updates are
    // written over, so they would have to be copied each time.
    let (mut is_needed, mut is_written_over) = (vec![false; sources.len()], vec![false; sources.len()]);
    pinned.iter().for_each(|&id| is_needed[id] = true);
    pinned.iter().chain(wanted).for_each(|&id| is_written_over[id] = true);
    let mut kept = Vec::new();
    for step in schedule.steps.iter().rev() {
        let needed = || step.writes.iter().copied().filter(|&id| is_needed[id]);
        if needed().all(|id| is_worth_keeping(id) && !is_written_over[id]) {
            kept.extend(needed());
        } else {
            step.reads.iter().for_each(|&id| is_needed[id] = true);
            step.inherits.iter().for_each(|&(old, _)| is_written_over[old] = true);
        }
    }
    kept
}

/// For each vertex that is the same in every call, the bytes of the largest captured array behind it.
fn source_bytes(flow: &Flow, captured: &[Id]) -> Vec<Option<usize>> {
    let mut sources = vec![None; flow.vertices().len()];
    captured.iter().for_each(|&id| sources[id] = Some(flow.size(id) * flow[id].dtype.size()));
    for (id, vertex) in flow.vertices().iter().enumerate() {
        let is_ordered = matches!(&vertex.kind, Kind::Op(op) if op.is_ordered());
        if vertex.kind != Kind::Input && !is_ordered {
            sources[id] = vertex.inputs.iter().try_fold(0, |most: usize, &input| Some(most.max(sources[input]?)));
        }
    }
    sources
}
