//! Partitions one graph among the ranks, for pipeline parallelism.

use std::collections::BTreeSet;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::smallvec;

use super::Group;
use super::exchange::{Exchange, Kind, first_element};
use crate::error::{bail, ensure};
use crate::graph::{GraphLock, Mark, Node, Op, Visit};
use crate::ordering::argsort;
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

/// Records which pipeline stage each op is made in, and then partitions the graph among the ranks.
///
/// Every rank builds the whole graph, and keeps its own part with the transfers that this needs. An op that depends on
/// an [input](Stages::input) belongs to the stage in which it was made. Any other is computed by whichever ranks need
/// it. So is a write into such an array, or a view of one: the new entries of a KV cache are sent, but never the cache.
///
/// ```
/// use ferrofuse::Array;
/// use ferrofuse::distributed::{self, Placement, Stages};
///
/// let world = distributed::init()?;
/// let (first, last) = (Placement::Rank(0), Placement::Rank(world.size() - 1));
/// let mut stages = Stages::begin();
/// let hidden = stages.input(&Array::scalar(3.0f32)) * 2;
/// stages.enter(1);
/// let output = hidden + 1;
/// let own = stages.distribute(&[first, last], &[(&output, vec![Placement::Everywhere])], &world)?;
/// assert_eq!(own[0].item::<f32>()?, 7.0);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
pub struct Stages {
    /// In the order in which they were entered.
    spans: Vec<Span>,
    inputs: Vec<Array>,
}

/// The nodes that were made between two changes of the stage.
struct Span {
    first_id: u64,
    stage: usize,
}

/// The graph behind some results, with a placement for each node.
struct PlacedGraph {
    visits: Vec<Visit>,
    results: Vec<usize>,
    /// The visits in the order in which they were made, which is the same on every rank.
    order: Vec<usize>,
    /// Where each is computed, unless that is wherever it is needed.
    owners: Vec<Option<Placement>>,
    /// Where each is needed.
    users: Vec<BTreeSet<Placement>>,
}

impl Stages {
    /// Starts stage 0.
    pub fn begin() -> Stages {
        Stages { spans: vec![Span { first_id: Node::next_id(), stage: 0 }], inputs: Vec::new() }
    }

    /// An array whose values only the current stage has. The other ranks give one of the same shape and type.
    pub fn input(&mut self, x: &Array) -> Array {
        let input = x.marked(Mark::Identity, &[], None);
        self.inputs.push(input.clone());
        input
    }

    /// The ops from now on belong to this stage.
    pub fn enter(&mut self, stage: usize) {
        self.spans.push(Span { first_id: Node::next_id(), stage });
    }

    /// For each of `arrays`, which were made before stage 0, the stages that read it. Each result comes with the stages
    /// that need it.
    pub fn readers(&self, results: &[(&Array, Vec<usize>)], arrays: &[&Array]) -> Result<Vec<BTreeSet<usize>>> {
        // As if each stage ran on the rank of its number.
        let on_ranks = |stages: &[usize]| stages.iter().copied().map(Placement::Rank).collect();
        let results: Vec<_> = results.iter().map(|(array, stages)| (*array, on_ranks(stages))).collect();
        let PlacedGraph { visits, users, .. } = self.place(&results, &Placement::Rank)?;
        let indices: FxHashMap<u64, usize> = visits.iter().map(|visit| visit.array.0.id).zip(0..).collect();

        let mut readers = vec![BTreeSet::new(); arrays.len()];
        for (array, stages) in arrays.iter().zip(&mut readers) {
            let Some(&index) = indices.get(&array.0.id) else { continue };
            for user in &users[index] {
                if let Placement::Rank(stage) = *user {
                    stages.insert(stage);
                }
            }
        }
        Ok(readers)
    }

    /// This rank's version of each result, given the placement of each stage. Each result comes with the placements
    /// that need it, and a rank that does not get it has zeros.
    ///
    /// Evaluating the first result runs all transfers of this rank.
    pub fn distribute(
        &self,
        placements: &[Placement],
        results: &[(&Array, Vec<Placement>)],
        group: &Group,
    ) -> Result<Vec<Array>> {
        self.check(placements, results, group)?;
        let PlacedGraph { visits, results, order, owners, users } = self.place(results, &|stage| placements[stage])?;
        let is_here =
            |placement: &Placement| [Placement::Everywhere, Placement::Rank(group.rank())].contains(placement);
        let mut values: Vec<Values<Array>> = vec![Values::new(); visits.len()];
        let mut transfers = Vec::new();
        // A receive is made to depend on this, since a transform sees only the ops that depend on its arguments.
        let receive_input = first_element(&self.inputs[0]);
        for at in order {
            let Visit { array, op, inputs } = &visits[at];
            let is_computed_here = match &owners[at] {
                Some(owner) => is_here(owner) && !users[at].is_empty(),
                None => users[at].iter().any(is_here),
            };
            if is_computed_here {
                let new: Vec<Array> = inputs.iter().map(|&input| values[input][0].clone()).collect();
                values[at] = match op {
                    None => smallvec![array.clone()],
                    Some(Op::Output(index)) => smallvec![values[inputs[0]][*index].clone()],
                    Some(op) => array.device().scope(|| remake(array, op.clone(), &new, <[usize]>::to_vec))?,
                };
            }
            let Some(Placement::Rank(owner)) = owners[at] else { continue };
            if group.transport() == "none" {
                continue;
            }
            for kind in transfers_from(owner, &users[at], group.rank()) {
                let source = values[at].first().unwrap_or(&receive_input);
                let transfer = Exchange::new(kind, array.shape(), array.dtype(), group).apply(source)?;
                if owner != group.rank() {
                    values[at] = smallvec![transfer.clone()];
                }
                transfers.push(transfer);
            }
        }

        let mut own = Vec::new();
        for at in results {
            own.push(values[at].first().cloned().map_or_else(|| zeros_for(&visits[at].array), Ok)?);
        }
        own[0] = own[0].depends(&transfers);
        Ok(own)
    }

    fn check(&self, placements: &[Placement], results: &[(&Array, Vec<Placement>)], group: &Group) -> Result<()> {
        ensure!(!self.inputs.is_empty(), Value, "a pipeline needs an input: mark one with `Stages::input`");
        ensure!(!results.is_empty(), Value, "a pipeline needs a result");
        if let Some(Span { stage, .. }) = self.spans.iter().find(|span| span.stage >= placements.len()) {
            bail!(Value, "stage {stage} has no placement: {} are given", placements.len());
        }
        for placement in placements.iter().chain(results.iter().flat_map(|(_, users)| users)) {
            if let Placement::Rank(rank) = *placement {
                ensure!(rank < group.size(), Value, "a group of {} has no rank {rank}", group.size());
            }
        }
        Ok(())
    }

    fn place(
        &self,
        results: &[(&Array, Vec<Placement>)],
        of_stage: &dyn Fn(usize) -> Placement,
    ) -> Result<PlacedGraph> {
        let roots: Vec<&Array> = results.iter().map(|&(array, _)| array).collect();
        roots.iter().try_for_each(|root| root.check())?;
        let is_new = |node: &Node| node.id > self.spans[0].first_id;
        let (visits, roots) = GraphLock::take().walk(&roots, |node, state| is_new(node) && state.storage.is_none());
        let order = argsort(&visits.iter().map(|visit| visit.array.0.id).collect::<Vec<_>>());

        let input_ids: FxHashSet<u64> = self.inputs.iter().map(|input| input.0.id).collect();
        let mut depends_on_input = vec![false; visits.len()];
        let mut owners = vec![None; visits.len()];
        for &at in &order {
            let Visit { array, op, inputs } = &visits[at];
            depends_on_input[at] =
                input_ids.contains(&array.0.id) || inputs.iter().any(|&input| depends_on_input[input]);
            let stays_with_base = op.as_ref().is_some_and(is_view_or_update) && owners[inputs[0]].is_none();
            if depends_on_input[at] && !stays_with_base {
                let span = self.spans.partition_point(|span| span.first_id < array.0.id) - 1;
                owners[at] = Some(of_stage(self.spans[span].stage));
            }
        }

        let mut users = vec![BTreeSet::new(); visits.len()];
        for (&at, (_, wanted)) in roots.iter().zip(results) {
            users[at].extend(wanted);
        }
        for &at in order.iter().rev() {
            let computed_at: Vec<Placement> = match owners[at] {
                Some(owner) if !users[at].is_empty() => vec![owner],
                _ => users[at].iter().copied().collect(),
            };
            for &input in &visits[at].inputs {
                users[input].extend(&computed_at);
            }
        }
        Ok(PlacedGraph { visits, results: roots, order, owners, users })
    }
}

/// Whether an op gives its first input, or a part of it, with at most some elements replaced.
fn is_view_or_update(op: &Op) -> bool {
    matches!(op, Op::Put(_) | Op::SliceUpdate(_) | Op::Reshape | Op::Transpose(_) | Op::Broadcast | Op::Slice(_))
}

/// What `rank` does so that a value gets from its `owner` to its `users`.
fn transfers_from(owner: usize, users: &BTreeSet<Placement>, rank: usize) -> Vec<Kind> {
    if users.contains(&Placement::Everywhere) {
        return vec![Kind::Broadcast(owner)];
    }
    let transfer = |user: &Placement| match *user {
        Placement::Rank(user) if user != owner && rank == owner => Some(Kind::Send(user)),
        Placement::Rank(user) if user != owner && rank == user => Some(Kind::Receive(owner)),
        _ => None,
    };
    users.iter().filter_map(transfer).collect()
}
