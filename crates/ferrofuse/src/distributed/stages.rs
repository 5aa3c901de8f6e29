//! Cuts one graph among the ranks. Each builds all of it, and keeps its own part with the transfers that this needs.
//!
//! An op that depends on an input belongs to the stage in which it was made. Any other is computed by whichever ranks
//! need it. So is a write into such an array, or a view of one: the new entries of a cache travel, and never the cache.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::smallvec;

use super::Group;
use super::exchange::{Exchange, Kind, first_element};
use crate::graph::{GraphLock, Mark, Node, Op, Visit};
use crate::transforms::tape::{Values, remake, zeros_for};
use crate::{Array, Result};

/// Where a stage runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Placement {
    /// On one rank.
    Rank(usize),
    /// On all of them, with the same results.
    Everywhere,
}

/// Notes which stage each op is made in, from stage 0 on.
pub struct Stages {
    /// The first node id of each run of ops, and its stage.
    runs: Vec<(u64, usize)>,
    inputs: Vec<Array>,
}

/// The graph behind some results, with a label for each stage.
struct Labelled<L> {
    visits: Vec<Visit>,
    results: Vec<usize>,
    /// The visits in the order in which they were made, which is the same on every rank.
    order: Vec<usize>,
    /// Where each is computed, unless that is wherever it is needed.
    homes: Vec<Option<L>>,
    /// Where each is needed.
    users: Vec<BTreeSet<L>>,
}

impl Stages {
    /// Starts stage 0.
    pub fn begin() -> Stages {
        Stages { runs: vec![(Node::next_id(), 0)], inputs: Vec::new() }
    }

    /// An array whose values only the present stage has. The other ranks give one of the same shape and type.
    pub fn input(&mut self, x: &Array) -> Array {
        self.inputs.push(x.marked(Mark::Identity, &[], None));
        self.inputs[self.inputs.len() - 1].clone()
    }

    /// The ops from now on belong to this stage.
    pub fn enter(&mut self, stage: usize) {
        self.runs.push((Node::next_id(), stage));
    }

    /// The stages that read each of some older `arrays`, if each result is wanted in the stage beside it.
    pub fn readers(&self, results: &[(&Array, Vec<usize>)], arrays: &[&Array]) -> Result<Vec<BTreeSet<usize>>> {
        let Labelled { visits, users, .. } = self.label(results, |stage| stage)?;
        let users: FxHashMap<u64, _> = visits.iter().map(|visit| visit.array.0.id).zip(users).collect();
        Ok(arrays.iter().map(|array| users.get(&array.0.id).cloned().unwrap_or_default()).collect())
    }

    /// This rank's version of each result, which is wanted in the places beside it. One that it lacks is zeros.
    ///
    /// Evaluating the first result runs all transfers of this rank.
    pub fn distribute(
        &self,
        places: &[Placement],
        results: &[(&Array, Vec<Placement>)],
        group: &Group,
    ) -> Result<Vec<Array>> {
        let Labelled { visits, results, order, homes, users } = self.label(results, |stage| places[stage])?;
        let is_here = |place: &Placement| [Placement::Everywhere, Placement::Rank(group.rank())].contains(place);
        let (mut values, mut transfers): (Vec<Values<Array>>, _) = (vec![Values::new(); visits.len()], Vec::new());
        // A transform sees only ops that depend on its arguments, as the inputs do.
        let anchor = first_element(&self.inputs[0]);
        for at in order {
            let Visit { array, op, inputs } = &visits[at];
            if homes[at].as_ref().map_or(users[at].iter().any(is_here), is_here) && !users[at].is_empty() {
                let new: Vec<Array> = inputs.iter().map(|&input| values[input][0].clone()).collect();
                values[at] = match op {
                    None => smallvec![array.clone()],
                    Some(Op::Output(index)) => smallvec![values[inputs[0]][*index].clone()],
                    Some(op) => array.device().scope(|| remake(array, op.clone(), &new, <[usize]>::to_vec))?,
                };
            }
            let Some(Placement::Rank(home)) = homes[at] else { continue };
            for kind in transfers_from(home, &users[at], group.rank()) {
                let source = values[at].first().unwrap_or(&anchor);
                let transfer = Exchange::new(kind, array.shape(), array.dtype(), group).apply(source)?;
                if home != group.rank() {
                    values[at] = smallvec![transfer.clone()];
                }
                transfers.push(transfer);
            }
        }
        let value = |at: usize| values[at].first().cloned().map_or_else(|| zeros_for(&visits[at].array), Ok);
        let mut results = results.into_iter().map(value).collect::<Result<Vec<_>>>()?;
        results[0] = results[0].depends(&transfers);
        Ok(results)
    }

    fn label<L: Copy + Ord>(&self, results: &[(&Array, Vec<L>)], label: impl Fn(usize) -> L) -> Result<Labelled<L>> {
        let roots: Vec<&Array> = results.iter().map(|&(array, _)| array).collect();
        roots.iter().try_for_each(|root| root.check())?;
        let is_new = |node: &Node| node.id > self.runs[0].0;
        let (visits, places) = GraphLock::take().walk(&roots, |node, state| is_new(node) && state.storage.is_none());
        let mut order: Vec<usize> = (0..visits.len()).collect();
        order.sort_by_key(|&at| visits[at].array.0.id);

        let given: FxHashSet<u64> = self.inputs.iter().map(|input| input.0.id).collect();
        let (mut follows_input, mut homes) = (vec![false; visits.len()], vec![None; visits.len()]);
        for &at in &order {
            let Visit { array, op, inputs } = &visits[at];
            follows_input[at] = given.contains(&array.0.id) || inputs.iter().any(|&input| follows_input[input]);
            let stays_with_base = op.as_ref().is_some_and(has_base) && homes[inputs[0]].is_none();
            if follows_input[at] && !stays_with_base {
                let run = self.runs.partition_point(|&(first, _)| first < array.0.id) - 1;
                homes[at] = Some(label(self.runs[run].1));
            }
        }

        let mut users = vec![BTreeSet::new(); visits.len()];
        places.iter().zip(results).for_each(|(&at, (_, wanted))| users[at].extend(wanted.iter().copied()));
        for &at in order.iter().rev() {
            let computed = homes[at].filter(|_| !users[at].is_empty()).map_or(users[at].clone(), |home| [home].into());
            visits[at].inputs.iter().for_each(|&input| users[input].extend(computed.iter().copied()));
        }
        Ok(Labelled { visits, results: places, order, homes, users })
    }
}

/// Whether an op gives its first input, or a part of it, with at most some elements replaced.
fn has_base(op: &Op) -> bool {
    matches!(op, Op::Put(_) | Op::SliceUpdate(_) | Op::Reshape | Op::Transpose(_) | Op::Broadcast | Op::Slice(_))
}

/// What a `rank` does so that a value gets from its `home` to its `users`.
fn transfers_from(home: usize, users: &BTreeSet<Placement>, rank: usize) -> Vec<Kind> {
    if users.contains(&Placement::Everywhere) {
        return vec![Kind::Broadcast(home)];
    }
    let transfer = |user: &Placement| match *user {
        Placement::Rank(user) if user != home && rank == home => Some(Kind::Send(user)),
        Placement::Rank(user) if user != home && rank == user => Some(Kind::Receive(home)),
        _ => None,
    };
    users.iter().filter_map(transfer).collect()
}
