//! The compiler's copy of a graph, with common subexpressions eliminated and views folded into strides.

use std::fmt;
use std::hash::BuildHasher;
use std::ops::Index;

use ferrofuse_ir::{Dims, Layout};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use smallvec::{SmallVec, smallvec};

use super::space::compose;
use crate::DType;
use crate::graph::{CallSite, Mark, Node, Op, Origin};
use crate::ordering::sort_and_dedup;

/// The index of a vertex in its [`Dag`], which also names its value.
pub(crate) type Id = usize;

/// Vertices in topological order.
#[derive(Clone, Default)]
pub(crate) struct Dag {
    vertices: Vec<Vertex>,
    /// The tables for common subexpression elimination. `first_users[id]` is the first vertex whose latest input is
    /// `id`, and any other vertex is found by its hash. A long chain thus needs no hash table, which would outgrow the
    /// CPU's caches.
    first_users: Vec<Option<Id>>,
    by_hash: FxHashMap<u64, Id>,
    /// The views that stem from a [`Mark::NoCse`].
    no_cse: FxHashSet<Id>,
    /// Empty unless kernels are timed.
    origins: FxHashMap<Id, Origin>,
}

#[derive(Clone, PartialEq, Hash)]
pub(crate) struct Vertex {
    pub kind: Kind,
    pub inputs: SmallVec<[Id; 3]>,
    pub shape: Dims,
    pub dtype: DType,
}

#[derive(Clone, PartialEq, Hash)]
pub(crate) enum Kind {
    /// A buffer that exists before the first kernel.
    Input,
    /// A strided view of the input's row-major elements. The input is a view itself only if the two layouts do not
    /// compose into one.
    View(Box<Layout>),
    /// Any primitive but a view. One with several results is followed directly by an [`Op::Output`] for each.
    Op(Op),
}

impl Vertex {
    pub fn size(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn is_ordered(&self) -> bool {
        matches!(&self.kind, Kind::Op(op) if op.is_ordered())
    }
}

impl Dag {
    /// An empty DAG with room for `vertices` vertices.
    pub fn with_capacity(vertices: usize) -> Dag {
        Dag { vertices: Vec::with_capacity(vertices), first_users: Vec::with_capacity(vertices), ..Dag::default() }
    }

    /// Adds a buffer of `len` elements.
    pub fn input(&mut self, len: usize, dtype: DType) -> Id {
        self.push(Vertex { kind: Kind::Input, inputs: SmallVec::new(), shape: smallvec![len], dtype })
    }

    /// The elements of `base` that `layout` picks.
    pub fn view(&mut self, base: Id, layout: Layout) -> Id {
        if layout.shape == self[base].shape && layout.is_contiguous() {
            return base;
        }
        let (shape, dtype) = (layout.shape.clone(), self[base].dtype);
        self.find_or_push(Vertex { kind: Kind::View(Box::new(layout)), inputs: smallvec![base], shape, dtype })
    }

    /// [`Dag::view`] of a vertex that may be a view itself.
    pub(super) fn view_through(&mut self, id: Id, layout: &Layout) -> Id {
        match compose(&layout.shape, &layout.clone().into(), &self.layout(id).merged()) {
            Some(composed) => self.view(self.base(id), composed.over(&layout.shape)),
            None => self.view(id, layout.clone()),
        }
    }

    /// A view that equals no other vertex, so that nothing made from it is merged with earlier work.
    fn distinct_view(&mut self, base: Id, layout: Layout) -> Id {
        let (shape, dtype) = (layout.shape.clone(), self[base].dtype);
        let id = self.push(Vertex { kind: Kind::View(Box::new(layout)), inputs: smallvec![base], shape, dtype });
        self.no_cse.insert(id);
        id
    }

    /// A vertex with the elements of `id` and, if it is stored, memory of its own.
    pub fn copy(&mut self, id: Id) -> Id {
        let (shape, dtype) = (self[id].shape.clone(), self[id].dtype);
        self.push(Vertex { kind: Kind::Op(Op::Copy), inputs: smallvec![id], shape, dtype })
    }

    /// Adds a node that applies `op` to `inputs`. A `distinct` one is not merged with an equal one before it.
    pub fn add(&mut self, node: &Node, op: &Op, inputs: SmallVec<[Id; 3]>, distinct: bool) -> Id {
        let next = self.vertices.len();
        let id = self.vertex_for(node, op, inputs, distinct);
        if id >= next && node.origin.call().is_some() {
            self.origins.insert(id, node.origin.clone());
        }
        id
    }

    fn vertex_for(&mut self, node: &Node, op: &Op, mut inputs: SmallVec<[Id; 3]>, distinct: bool) -> Id {
        if let Some((base, layout)) = self.as_view(op, &inputs, &node.shape) {
            return if self.no_cse.contains(&inputs[0]) {
                self.distinct_view(base, layout)
            } else {
                self.view(base, layout)
            };
        }
        if let (Op::Mark(mark), Some(&marked)) = (op, inputs.last()) {
            return if *mark == Mark::NoCse {
                self.distinct_view(self.base(marked), self.layout(marked))
            } else {
                marked
            };
        }
        if let Op::Output(index) = op {
            return inputs[0] + 1 + index;
        }
        let shape = || Dims::from_slice(&node.shape);
        let kind = Kind::Op(match *op {
            Op::WithConstant(op, value) => {
                let (kind, dtype) = (Kind::Op(Op::Constant(value)), value.dtype());
                inputs.push(self.find_or_push(Vertex { kind, inputs: SmallVec::new(), shape: shape(), dtype }));
                Op::Binary(op)
            }
            _ => op.clone(),
        });
        let vertex = Vertex { kind, inputs, shape: shape(), dtype: node.dtype };
        let Some(results) = node.results.get() else {
            return if distinct { self.push(vertex) } else { self.find_or_push(vertex) };
        };
        let id = self.push(vertex);
        for (index, result) in results.iter().enumerate() {
            let kind = Kind::Op(Op::Output(index));
            self.push(Vertex { kind, inputs: smallvec![id], shape: result.shape.clone(), dtype: result.dtype });
        }
        id
    }

    fn as_view(&self, op: &Op, inputs: &[Id], shape: &[usize]) -> Option<(Id, Layout)> {
        let &[input] = inputs else { return None };
        let layout = match op {
            Op::Transpose(order) => self.layout(input).select(order.iter().copied()),
            Op::Slice(window) => window.within(&self.layout(input), shape),
            Op::Broadcast => broadcast(&self.layout(input), shape),
            Op::Reshape => match self.layout(input).reshape(shape) {
                Some(layout) => layout,
                None => return Some((input, Layout::contiguous(shape))),
            },
            _ => return None,
        };
        Some((self.base(input), layout))
    }

    /// The input of a view, or any other vertex itself.
    pub fn base(&self, id: Id) -> Id {
        if matches!(self[id].kind, Kind::View(_)) { self[id].inputs[0] } else { id }
    }

    /// The layout of a vertex within its [`Dag::base`].
    pub fn layout(&self, id: Id) -> Layout {
        match &self[id].kind {
            Kind::View(layout) => (**layout).clone(),
            _ => Layout::contiguous(&self[id].shape),
        }
    }

    /// The base of a view that covers all of it in row-major order, such as a reshape, or else the vertex itself.
    pub fn whole(&self, id: Id) -> Id {
        let base = self.base(id);
        if self.size(base) == self.size(id) && self.layout(id).is_contiguous() { base } else { id }
    }

    pub fn size(&self, id: Id) -> usize {
        self[id].size()
    }

    pub fn is_input(&self, id: Id) -> bool {
        self[id].kind == Kind::Input
    }

    /// Turns a computed vertex into an input, in row-major memory of its own.
    pub(super) fn replace_with_input(&mut self, id: Id) {
        (self.vertices[id].kind, self.vertices[id].inputs) = (Kind::Input, SmallVec::new());
    }

    /// Takes over the origins of a DAG whose vertices are `renamed` in this one.
    pub(super) fn take_origins(&mut self, old: &Dag, renamed: &[Id]) {
        for (&id, origin) in &old.origins {
            let new = if old.base(id) == id { self.base(renamed[id]) } else { renamed[id] };
            self.origins.insert(new, origin.clone());
        }
    }

    /// The call sites of the vertices from `reads` to `writes`, in order. Those of views count only if no other exists.
    pub fn calls_between(&self, reads: &[Id], writes: &[Id]) -> Vec<&CallSite> {
        let (mut pending, mut seen) = (writes.to_vec(), FxHashSet::default());
        let mut found = Vec::new();
        while let Some(id) = pending.pop() {
            if id < self.vertices.len() && !reads.contains(&id) && seen.insert(id) {
                found.push(id);
                pending.extend_from_slice(&self[id].inputs);
            }
        }
        sort_and_dedup(&mut found);
        let (mut of_ops, mut of_views) = (Vec::new(), Vec::new());
        for id in found {
            if let Some(call) = self.origins.get(&id).and_then(Origin::call) {
                if self.base(id) == id { of_ops.push(call) } else { of_views.push(call) }
            }
        }
        if of_ops.is_empty() { of_views } else { of_ops }
    }

    /// The values that must reach memory: the bases of `wanted`, and the first result of each ordered op.
    pub(super) fn live_out(&self, wanted: &[Id]) -> Vec<Id> {
        let mut live_out: Vec<Id> = wanted.iter().map(|&id| self.base(id)).collect();
        for (id, vertex) in self.vertices.iter().enumerate() {
            if vertex.is_ordered() {
                live_out.push(id + 1);
            }
        }
        live_out
    }

    pub(super) fn vertices(&self) -> &[Vertex] {
        &self.vertices
    }

    pub(super) fn push(&mut self, vertex: Vertex) -> Id {
        self.vertices.push(vertex);
        self.first_users.push(None);
        self.vertices.len() - 1
    }

    fn find_or_push(&mut self, vertex: Vertex) -> Id {
        let next = self.vertices.len();
        let first = vertex.inputs.iter().max().map(|&latest| *self.first_users[latest].get_or_insert(next));
        let known = match first {
            Some(first) if first == next || self[first] == vertex => first,
            _ => *self.by_hash.entry(FxBuildHasher.hash_one(&vertex)).or_insert(next),
        };
        if known < next && self[known] == vertex { known } else { self.push(vertex) }
    }
}

fn broadcast(layout: &Layout, shape: &[usize]) -> Layout {
    let added = std::iter::repeat_n(0, shape.len() - layout.shape.len());
    let kept = layout.axes().map(|(size, stride)| if size == 1 { 0 } else { stride });
    Layout { shape: Dims::from_slice(shape), strides: added.chain(kept).collect(), offset: layout.offset }
}

impl Index<Id> for Dag {
    type Output = Vertex;

    fn index(&self, id: Id) -> &Vertex {
        &self.vertices[id]
    }
}

impl fmt::Display for Dag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (id, Vertex { kind, inputs, shape, dtype }) in self.vertices.iter().enumerate() {
            write!(f, "  %{id}: {dtype}{shape:?} = ")?;
            match kind {
                Kind::Input => write!(f, "Input")?,
                Kind::View(layout) => write!(f, "View({:?} + {})", layout.strides, layout.offset)?,
                Kind::Op(Op::Custom(op)) => write!(f, "{}", op.name())?,
                Kind::Op(op) => write!(f, "{op:?}")?,
            }
            inputs.iter().try_for_each(|input| write!(f, " %{input}"))?;
            writeln!(f)?;
        }
        Ok(())
    }
}
