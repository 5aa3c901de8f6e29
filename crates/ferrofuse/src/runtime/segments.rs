//! Cuts a long graph into segments that are planned one at a time, so that the compiler's tables stay in the CPU's caches.

use std::sync::{Arc, Weak};

use super::region::SMALL_NODE;
use crate::graph::{Node, Op, Visit};

/// The fewest nodes of a segment.
const SEGMENT_NODES: usize = 2048;
/// The most values that a cut stores.
const MAX_CROSSING: usize = 8;

/// The nodes to evaluate for each segment but the last. A cut lies only where few and small values cross it.
pub(super) fn cuts(visits: &[Visit], roots: &[usize]) -> Vec<Vec<Weak<Node>>> {
    if visits.len() < 2 * SEGMENT_NODES {
        return Vec::new();
    }
    // For each visit that is computed, the index of its last reader. A root that nothing reads is its own.
    let (mut last_reader, mut is_root) = (vec![None; visits.len()], vec![false; visits.len()]);
    roots.iter().for_each(|&root| is_root[root] = true);
    for (at, Visit { op, inputs, .. }) in visits.iter().enumerate().rev() {
        last_reader[at] = op.as_ref().and(last_reader[at].or(is_root[at].then_some(at)));
        let unread = if matches!(op, Some(Op::Mark(_))) { inputs.len() - 1 } else { 0 };
        if last_reader[at].is_some() {
            inputs[unread..].iter().for_each(|&input| _ = last_reader[input].get_or_insert(at));
        }
    }

    let is_storable = |at: usize| visits[at].array.nbytes() <= SMALL_NODE && visits[at].array.0.results.get().is_none();
    let (mut cuts, mut start) = (Vec::new(), 0);
    // How many values of the segment are still to be read, and how many are read for the last time at each index.
    let (mut crossing, mut ending) = (0, vec![0; visits.len()]);
    let weight = |at: usize| if is_storable(at) { 1 } else { MAX_CROSSING + 1 };
    for at in 0..visits.len() - SEGMENT_NODES {
        if let Some(last) = last_reader[at] {
            crossing += weight(at);
            ending[last] += weight(at);
        }
        crossing -= ending[at];
        if at - start + 1 >= SEGMENT_NODES && crossing <= MAX_CROSSING {
            let stays = |&index: &usize| last_reader[index].is_some_and(|last| last > at || is_root[index]);
            let stored: Vec<usize> = (start..=at).filter(stays).collect();
            stored.iter().filter_map(|&index| last_reader[index]).for_each(|last| ending[last] = 0);
            cuts.push(stored.iter().map(|&index| Arc::downgrade(&visits[index].array.0)).collect());
            (start, crossing) = (at + 1, 0);
        }
    }
    cuts
}
