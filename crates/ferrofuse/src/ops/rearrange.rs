//! Ops that change an array's shape or the order of its elements. Most are views, which copy nothing.

use std::borrow::Borrow;

use ferrofuse_ir::Dims;

use super::promote::promote_types;
use crate::error::{bail, ensure};
use crate::graph::Op;
use crate::{Array, Axes, Integer, Result, Shape, Slice, shape, r#where};

impl Array {
    /// The same elements in another shape. One size may be -1, and is then worked out.
    #[track_caller]
    pub fn reshape(&self, shape: impl Shape) -> Array {
        Array::op("reshape", &[self], || {
            let written = shape.integers();
            let open = written.iter().filter(|&&size| size == -1).count();
            let valid = open <= 1 && written.iter().all(|&size| size >= -1);
            ensure!(valid, Shape, "the shape {written:?} may have one -1 and no other negative size");
            let known =
                written.iter().try_fold(1usize, |product, size| product.checked_mul(size.unsigned_abs() as usize));
            let rest = match known {
                Some(known) if open == 0 && known == self.size() => 1,
                Some(known) if open == 1 && known > 0 && self.size().is_multiple_of(known) => self.size() / known,
                _ => bail!(Shape, "{} elements do not make the shape {written:?}", self.size()),
            };
            self.reshaped(&written.iter().map(|&size| usize::try_from(size).unwrap_or(rest)).collect::<Dims>())
        })
    }

    pub(crate) fn reshaped(&self, shape: &[usize]) -> Result<Array> {
        if self.shape() == shape {
            Ok(self.clone())
        } else {
            Array::primitive(Op::Reshape, &[self], shape, self.dtype())
        }
    }

    /// The axes in another order: axis `i` of the result is axis `order[i]` of the array.
    #[track_caller]
    pub fn transpose(&self, order: impl Axes) -> Array {
        Array::op("transpose", &[self], || {
            let order = shape::axes(order, self.ndim())?;
            ensure!(order.len() == self.ndim(), Index, "the order names {} of {} axes", order.len(), self.ndim());
            let shape: Dims = order.iter().map(|&axis| self.shape()[axis]).collect();
            Array::primitive(Op::Transpose(order), &[self], &shape, self.dtype())
        })
    }

    /// The array with two axes exchanged.
    #[track_caller]
    pub fn swapaxes(&self, a: impl Integer, b: impl Integer) -> Array {
        Array::op("swapaxes", &[self], || {
            let mut order: Vec<usize> = (0..self.ndim()).collect();
            order.swap(shape::axis(a, self.ndim())?, shape::axis(b, self.ndim())?);
            Ok(self.transpose(order))
        })
    }

    /// The array with its axes in reverse order, as NumPy's `.T`.
    #[track_caller]
    pub fn t(&self) -> Array {
        Array::op("t", &[self], || Ok(self.transpose((0..self.ndim()).rev().collect::<Vec<_>>())))
    }

    /// The array with a new axis of size 1 at this place.
    #[track_caller]
    pub fn expand_dims(&self, axis: impl Integer) -> Array {
        Array::op("expand_dims", &[self], || {
            let mut shape = Dims::from_slice(self.shape());
            shape.insert(shape::axis(axis, self.ndim() + 1)?, 1);
            self.reshaped(&shape)
        })
    }

    /// The array repeated along its axes of size 1 and along new leading ones.
    #[track_caller]
    pub fn broadcast_to(&self, shape: impl Shape) -> Array {
        Array::op("broadcast_to", &[self], || self.spread(&shape::sizes(shape)?))
    }

    pub(crate) fn spread(&self, shape: &[usize]) -> Result<Array> {
        if self.shape() == shape {
            return Ok(self.clone());
        }
        let mut pairs = self.shape().iter().rev().zip(shape.iter().rev());
        let fits = self.ndim() <= shape.len() && pairs.all(|(from, to)| from == to || *from == 1);
        ensure!(fits, Shape, "{:?} does not broadcast to {shape:?}", self.shape());
        Array::primitive(Op::Broadcast, &[self], shape, self.dtype())
    }

    /// The array in row-major memory of its own, which lets go of a larger array that it is a view of.
    #[track_caller]
    pub fn copy(&self) -> Array {
        Array::op("copy", &[self], || Array::primitive(Op::Copy, &[self], self.shape(), self.dtype()))
    }
}

/// Joins arrays along an axis that they have. Their other sizes must be equal.
#[track_caller]
pub fn concatenate(arrays: &[impl Borrow<Array>], axis: impl Integer) -> Array {
    let arrays: Vec<&Array> = arrays.iter().map(Borrow::borrow).collect();
    Array::op("concatenate", &arrays, || {
        let Some(first) = arrays.first() else { bail!(Value, "there are no arrays to join") };
        let (axis, rank) = (shape::axis(axis, first.ndim())?, first.ndim());
        let fits =
            |array: &&Array| array.ndim() == rank && (0..rank).all(|a| a == axis || array.dim(a) == first.dim(a));
        ensure!(arrays.iter().all(fits), Shape, "the sizes differ besides axis {axis}");
        let mut shape = Dims::from_slice(first.shape());
        shape[axis] = arrays.iter().fold(0usize, |total, array| total.saturating_add(array.dim(axis)));
        if let [a, b] = arrays[..]
            && a.shape() == b.shape()
            && rank < shape::MAX_RANK
        {
            return join_halves(a, b, axis)?.reshaped(&shape);
        }
        let dtype = arrays.iter().map(|array| array.dtype()).fold(first.dtype(), promote_types);
        let (mut joined, mut start) = (Array::literal(0, &shape, dtype)?, 0);
        let mut slices = vec![Slice::from(..); axis + 1];
        for array in &arrays {
            slices[axis] = Slice::from(start..start + array.dim(axis));
            joined = joined.slice_update(&slices, array);
            start += array.dim(axis);
        }
        Ok(joined)
    })
}

/// Two arrays of one shape side by side along a new axis. As a choice by index, this fuses like element-wise work.
fn join_halves(a: &Array, b: &Array, axis: usize) -> Result<Array> {
    let (a, b) = (a.expand_dims(axis), b.expand_dims(axis));
    let mut shape = Dims::from_slice(a.shape());
    shape[axis] = 2;
    Ok(r#where(&Array::indices_along(&shape, axis)?, b, a))
}
