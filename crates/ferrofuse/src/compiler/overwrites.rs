//! Finds the arrays that a chain of slice updates overwrites completely, such as the zeros that a concatenation starts
//! from. Those need not be computed.

use std::cell::OnceCell;

use super::dag::{Dag, Id, Kind};
use crate::graph::Op;

#[derive(Clone, Copy)]
enum Users {
    None,
    One(Id),
    /// Several vertices, or the caller.
    Many,
}

pub(super) struct Overwrites<'a> {
    dag: &'a Dag,
    live_out: &'a [Id],
    /// For each vertex. Most graphs never need them.
    users: OnceCell<Vec<Users>>,
}

impl<'a> Overwrites<'a> {
    pub fn new(dag: &'a Dag, live_out: &'a [Id]) -> Overwrites<'a> {
        Overwrites { dag, live_out, users: OnceCell::new() }
    }

    /// Whether the update `first` and those after it write every element before anything else reads one.
    pub fn cover_base_of(&self, first: Id) -> bool {
        let shape = &self.dag[first].shape;
        let mut slabs = Vec::new();
        for update in std::iter::successors(Some(first), |&update| self.next_update(update)) {
            let Some(slab) = self.slab(update) else { break };
            slabs.push(slab);
        }
        slabs.sort_unstable();
        slabs.chunk_by(|a, b| a.0 == b.0).any(|along| {
            let extend =
                |end: usize, &(_, start, length): &Slab| if start <= end { end.max(start + length) } else { end };
            along.iter().fold(0, extend) == shape[along[0].0]
        })
    }

    /// What a slice update writes, if that is a range of one axis and all of the others.
    fn slab(&self, update: Id) -> Option<Slab> {
        let vertex = &self.dag[update];
        let Kind::Op(Op::SliceUpdate(window)) = &vertex.kind else { return None };
        let sizes = &self.dag[vertex.inputs[1]].shape;
        let mut partial_axes = (0..sizes.len()).filter(|&axis| sizes[axis] < vertex.shape[axis]);
        let axis = partial_axes.next()?;
        (partial_axes.next().is_none() && window.steps[axis] == 1).then(|| (axis, window.starts[axis], sizes[axis]))
    }

    /// The only user of a vertex, if that has it as its first input.
    fn next_update(&self, id: Id) -> Option<Id> {
        let Users::One(user) = self.users.get_or_init(|| self.find_users())[id] else { return None };
        (self.dag[user].inputs[0] == id).then_some(user)
    }

    fn find_users(&self) -> Vec<Users> {
        let mut users = vec![Users::None; self.dag.vertices().len()];
        self.live_out.iter().for_each(|&id| users[id] = Users::Many);
        for (id, vertex) in self.dag.vertices().iter().enumerate() {
            for &input in &vertex.inputs {
                users[input] = if matches!(users[input], Users::None) { Users::One(id) } else { Users::Many };
            }
        }
        users
    }
}

/// An axis, and the start and the length of a range along it.
type Slab = (usize, usize, usize);
