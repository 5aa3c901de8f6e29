//! Reading and writing parts of an array, by slices and by arrays of indices.
//!
//! A negative index counts from the back. One that is out of range all the same reads the nearest element, and writes
//! nothing.

use ferrofuse_ir::{Dims, Kind};

use super::promote::Operand;
use crate::error::ensure;
use crate::graph::Op;
use crate::slice::Selection;
use crate::{Array, Axes, DType, Integer, Result, Slice, shape, r#where};

impl Array {
    /// A view of part of the array; see [`s!`](crate::s).
    #[track_caller]
    pub fn slice(&self, slices: &[Slice]) -> Array {
        Array::op("slice", &[self], || {
            let Selection { window, sizes, shape } = Selection::new(slices, self.shape())?;
            Array::primitive(Op::Slice(Box::new(window)), &[self], &sizes, self.dtype())?.reshaped(&shape)
        })
    }

    /// The array with a part replaced by `update`, which is converted and broadcast to fit.
    ///
    /// This happens in place if nothing else holds the array by the time it is evaluated.
    #[track_caller]
    pub fn slice_update(&self, slices: &[Slice], update: impl Operand) -> Array {
        let update = update.term();
        Array::op("slice_update", &[self].into_iter().chain(update.array()).collect::<Vec<_>>(), || {
            let Selection { window, sizes, shape } = Selection::new(slices, self.shape())?;
            let update = update.spread(&shape, self.dtype())?.reshaped(&sizes)?;
            if update.size() == 0 {
                return Ok(self.clone());
            }
            Array::primitive(Op::SliceUpdate(Box::new(window)), &[self, &update], self.shape(), self.dtype())
        })
    }

    /// The parts along `axis` that `indices` name. The axes of `indices` take the place of that one.
    #[track_caller]
    pub fn take(&self, indices: &Array, axis: impl Integer) -> Array {
        Array::op("take", &[self, indices], || {
            let axis = shape::axis(axis, self.ndim())?;
            let mut column = Dims::from_elem(1, self.ndim());
            column[axis] = indices.size();
            let shape = [&self.shape()[..axis], indices.shape(), &self.shape()[axis + 1..]].concat();
            self.take_along_axis(&indices.reshaped(&column)?, axis).reshaped(&shape)
        })
    }

    /// For each element of `indices`, the element that it names along `axis`. The other axes broadcast.
    #[track_caller]
    pub fn take_along_axis(&self, indices: &Array, axis: impl Integer) -> Array {
        Array::op("take_along_axis", &[self, indices], || {
            let axis = shape::axis(axis, self.ndim())?;
            ensure!(indices.ndim() == self.ndim(), Shape, "the indices must have the array's {} axes", self.ndim());
            let with_size = |shape: &[usize], size| [&shape[..axis], &[size], &shape[axis + 1..]].concat();
            let shape = shape::broadcast([&with_size(self.shape(), 1)[..], indices.shape()])?;
            ensure!(self.dim(axis) > 0 || shape.contains(&0), Index, "axis {axis} is empty");
            let source = self.spread(&with_size(&shape, self.dim(axis)))?;
            let indices = indices.as_indices(self.dim(axis))?.spread(&shape)?;
            Array::primitive(Op::Gather(Dims::from_slice(&[axis])), &[&source, &indices], &shape, self.dtype())
        })
    }

    /// The array with each element of `update` written where `indices` say, in place if nothing else holds the array.
    ///
    /// `update` has the array's rank. Along each of `axes`, an element goes to the position that the matching index
    /// array, broadcast to `update`, names; along the others it keeps its own. No two may go to one place. A negative
    /// index counts from the back, and an element whose index is out of range all the same is dropped.
    #[track_caller]
    pub fn put(&self, axes: impl Axes, indices: &[&Array], update: &Array) -> Array {
        Array::op("put", &[&[self, update], indices].concat(), || {
            let (axes, rank) = (shape::axes(axes, self.ndim())?, self.ndim());
            ensure!(!axes.is_empty() && axes.len() == indices.len(), Value, "each axis needs one array of indices");
            let fits = update.ndim() == rank && (0..rank).all(|a| axes.contains(&a) || update.dim(a) == self.dim(a));
            ensure!(fits, Shape, "the update must match the array besides the axes {axes:?}");
            let prepare =
                |(indices, &axis): (&&Array, &usize)| indices.as_indices(self.dim(axis))?.spread(update.shape());
            let indices: Vec<Array> = indices.iter().zip(&axes).map(prepare).collect::<Result<_>>()?;
            if update.size() == 0 {
                return Ok(self.clone());
            }
            let update = update.cast(self.dtype())?;
            let inputs: Vec<&Array> = [self, &update].into_iter().chain(&indices).collect();
            Array::primitive(Op::Put(axes), &inputs, self.shape(), self.dtype())
        })
    }

    /// [`Op::Gather`] along one axis, with positions that need no conversion or broadcast.
    pub(super) fn gather_along(&self, positions: &Array, axis: usize) -> Result<Array> {
        Array::primitive(Op::Gather(Dims::from_slice(&[axis])), &[self, positions], positions.shape(), self.dtype())
    }

    /// These integers as the `i32` or `i64` positions that primitives take along an axis of size `extent`.
    pub(crate) fn as_indices(&self, extent: usize) -> Result<Array> {
        ensure!(self.dtype().is_integer(), DType, "indices must be integers, not {}", self.dtype());
        let dtype = if self.dtype().size() <= 4 && extent < i32::MAX as usize { DType::I32 } else { DType::I64 };
        if self.dtype().kind() == Kind::Unsigned {
            return if self.dtype().size() < dtype.size() {
                self.cast(dtype)
            } else {
                self.minimum(extent).cast(dtype)
            };
        }
        let indices = self.cast(dtype)?;
        Ok(r#where(&indices.less(0), &indices + extent, &indices))
    }
}
