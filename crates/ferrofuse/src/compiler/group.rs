//! A fusion group: the vertices that one fused kernel computes, and the body that they become.

use ferrofuse_ir::{Access, Anchor, Body, Expr, Indirect, Store, Value};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::dag::{Dag, Id, Kind};
use super::simplify::simplify;
use super::space::{IndexSpace, MapId};
use super::step::{Step, Update};
use crate::graph::Op;

/// The index of a [`Use`] in its group.
pub(super) type UseId = usize;

/// A kernel that grows backward from what it stores.
pub(super) struct Group {
    /// The vertex that it was started for. Kernels run in the order of their positions.
    pub position: Id,
    pub space: IndexSpace,
    pub stores: Vec<(PendingAccess, UseId)>,
    /// The value that the first store updates in place.
    pub updated: Option<Id>,
    /// The most parameters that the kernel can come to have if nothing more is fused into it.
    pub params: usize,
    uses: Vec<Use>,
    known: FxHashMap<(Id, MapId), UseId>,
    /// How each use gets its value, users first.
    sources: Vec<(UseId, Source)>,
}

/// An element of a vertex that each point needs.
#[derive(Clone, Copy)]
pub(super) struct Use {
    pub vertex: Id,
    pub map: MapId,
}

/// How a use gets its value.
pub(super) enum Source {
    Load(PendingAccess),
    /// The vertex's own op, on these operands.
    Compute(SmallVec<[UseId; 3]>),
}

/// An [`Access`] in terms of a group's maps and uses.
pub(super) struct PendingAccess {
    pub value: Id,
    pub map: MapId,
    pub indirect: Vec<PendingIndex>,
}

/// An [`Indirect`] whose index is a use.
pub(super) struct PendingIndex {
    pub index: UseId,
    pub stride: i64,
    pub extent: usize,
}

impl PendingAccess {
    pub fn direct(value: Id, map: MapId) -> PendingAccess {
        PendingAccess { value, map, indirect: Vec::new() }
    }
}

impl Group {
    pub fn new(position: Id, size: usize) -> Group {
        let (stores, uses, known, sources) = Default::default();
        Group { position, space: IndexSpace::new(size), stores, updated: None, params: 1, uses, known, sources }
    }

    pub fn len(&self) -> usize {
        self.uses.len()
    }

    pub fn get(&self, id: UseId) -> Use {
        self.uses[id]
    }

    /// A new use of a vertex through a map, which [`Group::share_use`] will not find.
    pub fn add_use(&mut self, vertex: Id, map: MapId) -> UseId {
        self.uses.push(Use { vertex, map });
        self.uses.len() - 1
    }

    /// The use of a vertex through a map that an earlier call gave, or else a new one.
    pub fn share_use(&mut self, vertex: Id, map: MapId) -> UseId {
        let next = self.uses.len();
        let id = *self.known.entry((vertex, map)).or_insert(next);
        if id == next { self.add_use(vertex, map) } else { id }
    }

    pub fn resolve(&mut self, id: UseId, source: Source) {
        self.sources.push((id, source));
    }

    /// The finished kernel. Every use must have been resolved.
    pub fn into_step(self, dag: &Dag) -> Step {
        let mut body = Body { dims: self.space.dims.clone(), row_axes: self.space.row_axes, ..Body::default() };
        body.instrs.reserve(self.uses.len());
        let mut values = vec![Value(0); self.uses.len()];
        for (id, source) in self.sources.iter().rev() {
            let Use { vertex, map } = self.uses[*id];
            let vertex = &dag[vertex];
            values[*id] = match (source, &vertex.kind) {
                (Source::Load(access), _) => body.push(vertex.dtype, Expr::Load(self.access(access, &values))),
                (Source::Compute(_), Kind::Op(Op::Iota)) => {
                    body.push(vertex.dtype, Expr::Index(self.space.map(map).clone()))
                }
                (Source::Compute(operands), kind) => {
                    let operand = |index: usize| values[operands[index]];
                    expression(kind, operand).map_or_else(|| operand(0), |expr| body.push(vertex.dtype, expr))
                }
            };
        }
        let store =
            |(access, id): &(PendingAccess, UseId)| Store { to: self.access(access, &values), value: values[*id] };
        body.stores = self.stores.iter().map(store).collect();
        Step::new(Anchor::Map(simplify(body)), self.updated.map(|old| Update { old, new: self.position }).as_slice())
    }

    fn access(&self, access: &PendingAccess, values: &[Value]) -> Access {
        let indirect = access.indirect.iter().map(|&PendingIndex { index, stride, extent }| Indirect {
            index: values[index],
            stride,
            extent,
        });
        Access { param: access.value, at: self.space.map(access.map).clone(), indirect: indirect.collect() }
    }
}

/// What a vertex computes from its operands, or `None` if it passes the first one on, as views and copies do.
fn expression(kind: &Kind, operand: impl Fn(usize) -> Value) -> Option<Expr> {
    let Kind::Op(op) = kind else { return None };
    Some(match *op {
        Op::Constant(value) => Expr::Arg(value),
        Op::Literal(value) => Expr::Const(value),
        Op::Unary(op) => Expr::Unary(op, operand(0)),
        Op::Binary(op) => Expr::Binary(op, operand(0), operand(1)),
        Op::Select => Expr::Select(operand(0), operand(1), operand(2)),
        Op::Cast => Expr::Cast(operand(0)),
        Op::Bitcast => Expr::Bitcast(operand(0)),
        Op::Reduce(op, _) => Expr::Reduce(op, operand(0)),
        _ => return None,
    })
}
