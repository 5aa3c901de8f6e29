//! Gathers. A negative index counts from the end, and one that is still out of range is clamped.

use ferrofuse_ir::{Dims, Kind};

use super::helpers::example;
use super::promote::literal;
use crate::error::ensure;
use crate::graph::Op;
use crate::{Array, Axes, DType, Integer, Result, shape, r#where};

/// NumPy's advanced indexing, `x[:, i, j]`: an array of indices for each of some axes.
pub(super) struct AdvancedIndex {
    pub axes: Dims,
    /// For each of the axes, its positions, as vectors of one length.
    pub positions: Vec<Array>,
    /// How many of the other axes come before those of the indices in `shape`.
    pub result_axis: usize,
    /// The shape of the result.
    pub shape: Dims,
}

impl AdvancedIndex {
    pub fn new(array: &Array, axes: &dyn Axes, indices: &[&Array]) -> Result<AdvancedIndex> {
        let axes = indexed_axes(array, axes, indices)?;
        let common = shape::broadcast(indices.iter().map(|indices| indices.shape()))?;
        let mut positions = Vec::new();
        for (indices, &axis) in indices.iter().zip(&axes) {
            positions.push(indices.as_indices(array.dim(axis))?.spread(&common)?.flatten().checked()?);
        }
        let first = axes.iter().copied().min().unwrap_or(0);
        let are_adjacent = axes.iter().all(|axis| axis - first < axes.len());
        let result_axis = if are_adjacent { first } else { 0 };
        let mut shape = array.shape_without(&axes);
        shape.insert_from_slice(result_axis, &common);
        Ok(AdvancedIndex { axes, positions, result_axis, shape })
    }
}

/// The axes of `array` that `indices` are for, one each.
pub(super) fn indexed_axes(array: &Array, axes: &dyn Axes, indices: &[&Array]) -> Result<Dims> {
    let axes = shape::axes(axes, array.ndim())?;
    ensure!(!axes.is_empty() && axes.len() == indices.len(), Value, "each axis needs one array of indices");
    Ok(axes)
}

impl Array {
    /// The parts along `axis` that `indices` name. The axes of `indices` replace that one.
    ///
    /// A negative index counts from the end, and one that is still out of range is clamped.
    #[doc = example!(
        "let table = Array::from([[1, 2], [3, 4], [5, 6]]);",
        "assert_eq!(table.take(&Array::from([-1, 0]), 0).to_vec::<i32>()?, [5, 6, 1, 2]);",
    )]
    #[track_caller]
    pub fn take(&self, indices: &Array, axis: impl Integer) -> Array {
        #[track_caller]
        #[inline(never)]
        fn inner(x: &Array, indices: &Array, axis: i64) -> Array {
            Array::op("take", &[x, indices], || x.gather_indexed(&AdvancedIndex::new(x, &axis, &[indices])?))
        }
        inner(self, indices, axis.to_i64())
    }

    /// [`Array::take`] along several axes at once, with an array of indices for each: NumPy's `x[i, j]`.
    ///
    /// The indices broadcast against each other. Their axes replace `axes` if those are adjacent, and else
    /// come first.
    #[doc = example!(
        "let (rows, columns) = (Array::from([0, 1]), Array::from([1, 0]));",
        "assert_eq!(Array::from([[1, 2], [3, 4]]).gather([0, 1], &[&rows, &columns]).to_vec::<i32>()?, [2, 3]);",
    )]
    #[track_caller]
    pub fn gather(&self, axes: impl Axes, indices: &[&Array]) -> Array {
        #[track_caller]
        #[inline(never)]
        fn inner(x: &Array, axes: &dyn Axes, indices: &[&Array]) -> Array {
            Array::op("gather", &[&[x], indices].concat(), || x.gather_indexed(&AdvancedIndex::new(x, axes, indices)?))
        }
        inner(self, &axes, indices)
    }

    /// For each element of `indices`, the element that it names along `axis`. The other axes broadcast.
    #[doc = example!(
        "let x = Array::from([[1, 2], [3, 4]]);",
        "assert_eq!(x.take_along_axis(&Array::from([[1], [0]]), 1).to_vec::<i32>()?, [2, 3]);",
    )]
    #[track_caller]
    pub fn take_along_axis(&self, indices: &Array, axis: impl Integer) -> Array {
        #[track_caller]
        #[inline(never)]
        fn inner(x: &Array, indices: &Array, axis: i64) -> Array {
            Array::op("take_along_axis", &[x, indices], || {
                let axis = shape::axis(axis, x.ndim())?;
                ensure!(indices.ndim() == x.ndim(), Shape, "the indices must have the array's {} axes", x.ndim());
                let shape = shape::broadcast([&x.shape_with(axis, 1)[..], indices.shape()])?;
                let positions = indices.as_indices(x.dim(axis))?.spread(&shape)?.checked()?;
                x.spread(&positions.shape_with(axis, x.dim(axis)))?.gather_along(&positions, axis)
            })
        }
        inner(self, indices, axis.to_i64())
    }

    fn gather_indexed(&self, index: &AdvancedIndex) -> Result<Array> {
        let (axis, count) = (index.axes[0], index.positions[0].size());
        let (mut column, mut shape) = (Dims::from_elem(1, self.ndim()), Dims::from_slice(self.shape()));
        for &axis in &index.axes {
            shape[axis] = 1;
        }
        (column[axis], shape[axis]) = (count, count);
        let mut positions = Vec::new();
        for vector in &index.positions {
            positions.push(vector.reshaped(&column)?.spread(&shape)?);
        }
        let gathered = self.gather_positions(&index.axes, &positions)?;
        if index.axes.len() == 1 || index.result_axis > 0 {
            return gathered.reshaped(&index.shape);
        }
        gathered.moveaxis(axis, 0).reshaped(&index.shape)
    }

    /// [`Array::gather_positions`] along one axis.
    pub(super) fn gather_along(&self, positions: &Array, axis: usize) -> Result<Array> {
        self.gather_positions(&[axis], std::slice::from_ref(positions))
    }

    /// [`Op::Gather`], with positions that need no conversion or broadcast.
    pub(super) fn gather_positions(&self, axes: &[usize], positions: &[Array]) -> Result<Array> {
        let mut inputs = vec![self];
        inputs.extend(positions);
        inputs.iter().try_for_each(|input| input.check())?;
        ensure!(self.size() > 0 || positions[0].size() == 0, Index, "nothing can be read from an empty axis");
        Array::primitive(Op::Gather(Dims::from_slice(axes)), &inputs, positions[0].shape(), self.dtype())
    }

    /// These integers as the `i32` or `i64` positions that primitives take along an axis of size `extent`.
    pub(crate) fn as_indices(&self, extent: usize) -> Result<Array> {
        self.check()?;
        ensure!(self.dtype().is_integer(), DType, "indices must be integers, not {}", self.dtype());
        let dtype = if self.dtype().size() <= 4 && extent < i32::MAX as usize { DType::I32 } else { DType::I64 };
        if Kind::of(self.dtype()) == Kind::Unsigned {
            let fits = self.dtype().size() < dtype.size();
            return if fits { self.cast(dtype) } else { self.minimum(extent).cast(dtype) };
        }
        let indices = self.cast(dtype)?;
        r#where(&indices.less(literal(0)), &indices + extent, &indices).checked()
    }
}
