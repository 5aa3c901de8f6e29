//! Reading by arrays of indices. A negative one counts from the back; one still out of range reads the nearest element.

use ferrofuse_ir::{Dims, Kind};

use super::helpers::example;
use super::promote::literal;
use crate::error::ensure;
use crate::graph::Op;
use crate::{Array, Axes, DType, Integer, Result, shape, r#where};

/// Arrays of indices for some axes of an array, which together name parts of it as in NumPy's `x[:, i, j]`.
pub(super) struct Picks {
    pub axes: Dims,
    /// For each of the axes, its positions, as vectors of one length.
    pub positions: Vec<Array>,
    /// How many of the other axes come before those of the indices in `shape`.
    pub place: usize,
    /// The shape of all the parts.
    pub shape: Dims,
}

impl Picks {
    pub fn new(array: &Array, axes: impl Axes, indices: &[&Array]) -> Result<Picks> {
        let axes = indexed_axes(array, axes, indices)?;
        let common = shape::broadcast(indices.iter().map(|indices| indices.shape()))?;
        let prepare = |(indices, &axis): (&&Array, &usize)| {
            indices.as_indices(array.dim(axis))?.spread(&common)?.flatten().checked()
        };
        let positions = indices.iter().zip(&axes).map(prepare).collect::<Result<_>>()?;
        let first = axes.iter().fold(usize::MAX, |first, &axis| first.min(axis));
        let place = if axes.iter().all(|axis| axis - first < axes.len()) { first } else { 0 };
        let mut shape = array.shape_without(&axes);
        shape.insert_from_slice(place, &common);
        Ok(Picks { axes, positions, place, shape })
    }
}

/// The axes of `array` that `indices` are for, one each.
pub(super) fn indexed_axes(array: &Array, axes: impl Axes, indices: &[&Array]) -> Result<Dims> {
    let axes = shape::axes(axes, array.ndim())?;
    ensure!(!axes.is_empty() && axes.len() == indices.len(), Value, "each axis needs one array of indices");
    Ok(axes)
}

impl Array {
    /// The parts along `axis` that `indices` name. The axes of `indices` take the place of that one.
    ///
    /// A negative index counts from the back, and one that is out of range all the same reads the nearest part.
    #[doc = example!(
        "let table = Array::from([[1, 2], [3, 4], [5, 6]]);",
        "assert_eq!(table.take(&Array::from([-1, 0]), 0).to_vec::<i32>()?, [5, 6, 1, 2]);",
    )]
    #[track_caller]
    pub fn take(&self, indices: &Array, axis: impl Integer) -> Array {
        Array::op("take", &[self, indices], || self.pick(&Picks::new(self, axis.to_i64(), &[indices])?))
    }

    /// [`Array::take`] along several axes at once, with an array of indices for each: NumPy's `x[i, j]`.
    ///
    /// The indices broadcast against each other. Their axes take the place of `axes` if those are neighbours, and else
    /// come first.
    #[doc = example!(
        "let (rows, columns) = (Array::from([0, 1]), Array::from([1, 0]));",
        "assert_eq!(Array::from([[1, 2], [3, 4]]).gather([0, 1], &[&rows, &columns]).to_vec::<i32>()?, [2, 3]);",
    )]
    #[track_caller]
    pub fn gather(&self, axes: impl Axes, indices: &[&Array]) -> Array {
        Array::op("gather", &[&[self], indices].concat(), || self.pick(&Picks::new(self, axes, indices)?))
    }

    /// For each element of `indices`, the element that it names along `axis`. The other axes broadcast.
    #[doc = example!(
        "let x = Array::from([[1, 2], [3, 4]]);",
        "assert_eq!(x.take_along_axis(&Array::from([[1], [0]]), 1).to_vec::<i32>()?, [2, 3]);",
    )]
    #[track_caller]
    pub fn take_along_axis(&self, indices: &Array, axis: impl Integer) -> Array {
        Array::op("take_along_axis", &[self, indices], || {
            let axis = shape::axis(axis, self.ndim())?;
            ensure!(indices.ndim() == self.ndim(), Shape, "the indices must have the array's {} axes", self.ndim());
            let shape = shape::broadcast([&self.shape_with(axis, 1)[..], indices.shape()])?;
            let positions = indices.as_indices(self.dim(axis))?.spread(&shape)?.checked()?;
            self.spread(&positions.shape_with(axis, self.dim(axis)))?.gather_along(&positions, axis)
        })
    }

    fn pick(&self, picks: &Picks) -> Result<Array> {
        let (axis, count) = (picks.axes[0], picks.positions[0].size());
        let (mut column, mut shape) = (Dims::from_elem(1, self.ndim()), Dims::from_slice(self.shape()));
        picks.axes.iter().for_each(|&axis| shape[axis] = 1);
        (column[axis], shape[axis]) = (count, count);
        let spread = |positions: &Array| positions.reshaped(&column)?.spread(&shape);
        let positions: Vec<Array> = picks.positions.iter().map(spread).collect::<Result<_>>()?;
        let picked = self.gather_positions(&picks.axes, &positions)?;
        if picks.axes.len() == 1 || picks.place > 0 {
            return picked.reshaped(&picks.shape);
        }
        picked.moveaxis(axis, 0).reshaped(&picks.shape)
    }

    /// [`Array::gather_positions`] along one axis.
    pub(super) fn gather_along(&self, positions: &Array, axis: usize) -> Result<Array> {
        self.gather_positions(&[axis], std::slice::from_ref(positions))
    }

    /// [`Op::Gather`], with positions that need no conversion or broadcast.
    pub(super) fn gather_positions(&self, axes: &[usize], positions: &[Array]) -> Result<Array> {
        let inputs: Vec<&Array> = [self].into_iter().chain(positions).collect();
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
