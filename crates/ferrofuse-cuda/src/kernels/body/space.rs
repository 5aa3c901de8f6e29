//! A body's index space, put in the order of memory and reduced to the fewest axes.

use std::cmp::Reverse;
use std::ops::Range;

use ferrofuse_ir::{Access, Body, Expr, Param, Store, Value};

/// The side of the tiles in which a transposition is done.
const TRANSPOSE_TILE: usize = 32;

/// A body whose axes fall in two groups: those that number the rows, and those of a row. One that does not reduce is a
/// single row.
pub struct Space {
    pub body: Body,
    /// The number of axes in the first group.
    pub outer: usize,
    pub reduces: bool,
    /// For each value, the axes that it varies along.
    pub varying: Vec<u64>,
}

impl Space {
    pub fn new(body: &Body, params: &[Param]) -> Space {
        if body.row_axes > 0 {
            return Space::arranged(body, body.dims.len() - body.row_axes, largest_access(body, params, body.loads()));
        }
        let mut space = Space::arranged(body, 0, body.stores.first().map(|store| &store.to));
        if let Some(axis) = space.transposed_axis() {
            space.tile_for_transpose(axis);
        }
        space
    }

    /// An axis along which a load's elements are neighbours, while along the last axis they lie far apart.
    fn transposed_axis(&self) -> Option<usize> {
        let (last, dims) = (self.row_axes().last()?, &self.body.dims);
        let mut far = self.body.loads().filter(|load| load.at.strides[last].unsigned_abs() >= TRANSPOSE_TILE as u64);
        let axis = far.find_map(|load| load.at.strides.iter().position(|stride| stride.abs() == 1))?;
        (dims[axis].is_multiple_of(TRANSPOSE_TILE) && dims[last].is_multiple_of(TRANSPOSE_TILE)).then_some(axis)
    }

    /// Goes through `axis` and the last axis tile by tile, so that a block uses all of each cache line it loads.
    fn tile_for_transpose(&mut self, axis: usize) {
        for axis in [axis, self.body.dims.len() - 1] {
            self.body.dims[axis] /= TRANSPOSE_TILE;
            self.body.dims.push(TRANSPOSE_TILE);
            self.body.row_axes += 1;
            for at in self.body.affines_mut() {
                at.strides.push(at.strides[axis]);
                at.strides[axis] *= TRANSPOSE_TILE as i64;
            }
        }
        self.varying = self.body.varying_axes();
    }

    /// The space whose first group is the first `outer` axes, each group ordered by the strides of `guide`.
    pub fn arranged(body: &Body, outer: usize, guide: Option<&Access>) -> Space {
        let mut axes: Vec<usize> = (0..body.dims.len()).filter(|&axis| body.dims[axis] > 1).collect();
        let step = |axis: usize| guide.map(|access| access.at.strides[axis].unsigned_abs().wrapping_sub(1));
        axes.sort_unstable_by_key(|&axis| (axis >= outer, Reverse(step(axis)), axis));

        let mut body = body.clone();
        let dims = body.dims.clone();
        // Each merged axis is its size and the innermost of the axes that it is made of.
        let mut merged: Vec<(usize, usize)> = Vec::new();
        for axis in axes {
            let mut continues = |last: usize| {
                let in_step = body.affines_mut().all(|at| at.strides[last] == at.strides[axis] * dims[axis] as i64);
                in_step && (last < outer) == (axis < outer)
            };
            match merged.last_mut() {
                Some((size, last)) if continues(*last) => (*size, *last) = (*size * dims[axis], axis),
                _ => merged.push((dims[axis], axis)),
            }
        }
        body.affines_mut().for_each(|at| at.strides = merged.iter().map(|&(_, axis)| at.strides[axis]).collect());
        body.dims = merged.iter().map(|&(size, _)| size).collect();
        let (outer, reduces) = (merged.iter().filter(|&&(_, axis)| axis < outer).count(), body.row_axes > 0);
        body.row_axes = merged.len() - outer;
        Space { varying: body.varying_axes(), body, outer, reduces }
    }

    pub fn outer_axes(&self) -> Range<usize> {
        0..self.outer
    }

    pub fn row_axes(&self) -> Range<usize> {
        self.outer..self.body.dims.len()
    }

    /// The number of points along a group of axes.
    pub fn count(&self, axes: Range<usize>) -> usize {
        self.body.dims[axes].iter().product()
    }

    pub fn accesses(&self) -> impl Iterator<Item = &Access> {
        self.body.loads().chain(self.body.stores.iter().map(|store| &store.to))
    }

    pub fn values(&self) -> impl DoubleEndedIterator<Item = Value> + use<> {
        (0..self.body.instrs.len() as u32).map(Value)
    }

    pub fn expr(&self, value: Value) -> &Expr {
        &self.body.instrs[value.index()].expr
    }

    /// Whether a value is a load that waits for no other value.
    pub fn is_plain_load(&self, value: Value) -> bool {
        matches!(self.expr(value), Expr::Load(access) if access.indirect.is_empty())
    }

    pub fn varies_in_row(&self, value: Value) -> bool {
        self.varying[value.index()] & self.body.row_mask() != 0
    }

    pub fn writes_once_a_row(&self, store: &Store) -> bool {
        !self.varies_in_row(store.value) && store.to.axes(&self.varying) & self.body.row_mask() == 0
    }

    /// Whether one thread overwrites an element that all threads of its row may load.
    pub fn overwrites_shared_load(&self) -> bool {
        let is_loaded = |store: &Store| self.body.loads().any(|load| load.param == store.to.param);
        self.body.stores.iter().any(|store| self.writes_once_a_row(store) && is_loaded(store))
    }

    /// The C type that holds every index and every distance within an access.
    pub fn index_type(&self) -> &'static str {
        let reach = |access: &Access| {
            let direct = self.body.dims.iter().copied().zip(access.at.strides.iter().copied());
            let axes = direct.chain(access.indirect.iter().map(|part| (part.extent, part.stride)));
            axes.map(|(size, stride)| size as u128 * u128::from(stride.unsigned_abs().max(1))).sum::<u128>()
        };
        let small = self.body.size() <= 1 << 30 && self.accesses().all(|access| reach(access) < 1 << 31);
        if small { "i32" } else { "i64" }
    }
}

/// The first of the accesses that touch the most bytes.
pub fn largest_access<'a>(
    body: &Body,
    params: &[Param],
    accesses: impl Iterator<Item = &'a Access>,
) -> Option<&'a Access> {
    let varying = body.varying_axes();
    accesses.min_by_key(|access| {
        let axes = access.axes(&varying);
        let sizes = body.dims.iter().enumerate().filter(|(axis, _)| axes >> axis & 1 == 1);
        Reverse(sizes.map(|(_, size)| size).product::<usize>().saturating_mul(params[access.param].dtype.size()))
    })
}
