//! Joining arrays, and splitting one.

use std::borrow::Borrow;

use super::helpers::{along, example};
use super::promote::promote_types;
use crate::error::{bail, ensure};
use crate::ordering::argsort;
use crate::{Array, Integer, Result, Shape, shape, r#where};

/// Joins arrays along an existing axis. Their other sizes must be equal.
#[doc = example!(
    "let joined = concatenate(&[Array::from([1, 2]), Array::from([3])], 0);",
    "assert_eq!(joined.to_vec::<i32>()?, [1, 2, 3]);",
)]
#[track_caller]
pub fn concatenate(arrays: &[impl Borrow<Array>], axis: impl Integer) -> Array {
    #[track_caller]
    #[inline(never)]
    fn inner(arrays: &[&Array], axis: i64) -> Array {
        Array::op("concatenate", arrays, || join(arrays, axis))
    }
    inner(&borrowed(arrays), axis.to_i64())
}

/// Joins arrays of one shape along a new axis.
#[doc = example!(
    "let pairs = stack(&[Array::from([1, 2]), Array::from([3, 4])], -1);",
    "assert_eq!(pairs.to_vec::<i32>()?, [1, 3, 2, 4]);",
)]
#[track_caller]
pub fn stack(arrays: &[impl Borrow<Array>], axis: impl Integer) -> Array {
    #[track_caller]
    #[inline(never)]
    fn inner(arrays: &[&Array], axis: i64) -> Array {
        Array::op("stack", arrays, || {
            ensure!(arrays.windows(2).all(|pair| pair[0].shape() == pair[1].shape()), Shape, "the shapes differ");
            Ok(concatenate(&arrays.iter().map(|array| array.expand_dims(axis)).collect::<Vec<_>>(), axis))
        })
    }
    inner(&borrowed(arrays), axis.to_i64())
}

fn borrowed(arrays: &[impl Borrow<Array>]) -> Vec<&Array> {
    arrays.iter().map(Borrow::borrow).collect()
}

fn join(arrays: &[&Array], axis: i64) -> Result<Array> {
    let Some(first) = arrays.first() else { bail!(Value, "there are no arrays to join") };
    let (axis, rank) = (shape::axis(axis, first.ndim())?, first.ndim());
    let fits = |array: &&Array| array.ndim() == rank && array.shape_with(axis, 0) == first.shape_with(axis, 0);
    ensure!(arrays.iter().all(fits), Shape, "the sizes differ outside axis {axis}");
    let total = arrays.iter().fold(0usize, |total, array| total.saturating_add(array.dim(axis)));
    let shape = first.shape_with(axis, total);
    match *arrays {
        [only] => Ok(only.clone()),
        [a, b] if a.shape() == b.shape() && rank < shape::MAX_RANK => join_halves(a, b, axis)?.reshaped(&shape),
        _ => {
            let dtype = arrays.iter().map(|array| array.dtype()).fold(first.dtype(), promote_types);
            let mut joined = Array::literal(0, &shape, dtype)?;
            let mut starts = vec![0];
            for (index, array) in arrays.iter().enumerate() {
                starts.push(starts[index] + array.dim(axis));
            }
            // The largest part is computed before the result takes memory, so that a chain of joins holds two at a time.
            let largest_first: Vec<u64> = arrays.iter().map(|array| (total - array.dim(axis)) as u64).collect();
            for index in argsort(&largest_first) {
                joined = joined.slice_update(&along(axis, starts[index]..starts[index + 1]), arrays[index]);
            }
            Ok(joined)
        }
    }
}

/// Stacks two arrays of one shape. As a `where` on the index, this fuses like an element-wise op.
fn join_halves(a: &Array, b: &Array, axis: usize) -> Result<Array> {
    let (a, b) = (a.expand_dims(axis).checked()?, b.expand_dims(axis));
    Ok(r#where(&Array::indices_along(&a.shape_with(axis, 2), axis)?, b, a))
}

impl Array {
    /// Views of equal parts of an axis, as many as the caller takes.
    #[doc = example!(
        "let [first, second, third] = Array::arange(6).split(0);",
        "assert_eq!(second.to_vec::<i32>()?, [2, 3]);",
    )]
    #[track_caller]
    pub fn split<const N: usize>(&self, axis: impl Integer) -> [Array; N] {
        const { assert!(N > 0, "an array splits into at least one part") };
        Array::ops("split", &[self], || {
            let axis = shape::axis(axis, self.ndim())?;
            let size = self.dim(axis) / N;
            ensure!(size * N == self.dim(axis), Shape, "axis {axis} does not split into {N} equal parts");
            Ok(std::array::from_fn(|part| self.slice(&along(axis, part * size..(part + 1) * size))))
        })
    }

    /// Views of each part along an axis, without that axis: the inverse of [`stack`].
    #[doc = example!("assert_eq!(Array::from([[1, 2], [3, 4]]).unstack(1)[0].to_vec::<i32>()?, [1, 3]);")]
    #[track_caller]
    pub fn unstack(&self, axis: impl Integer) -> Vec<Array> {
        let moved = Array::op("unstack", &[self], || Ok(self.moveaxis(axis, 0)));
        (0..moved.dim(0)).map(|index| moved.slice(&along(0, index))).collect()
    }

    /// Views of the parts before, between and after some positions along an axis. Positions count as in a slice.
    #[doc = example!(
        "let parts = Array::arange(6).split_at(&[1, -2], 0);",
        "assert_eq!(parts[1].to_vec::<i32>()?, [1, 2, 3]);",
    )]
    #[track_caller]
    pub fn split_at(&self, positions: impl Shape, axis: impl Integer) -> Vec<Array> {
        let mut parts = Vec::new();
        for ends in [&[0], &positions.integers()[..], &[i64::MAX]].concat().windows(2) {
            let part = || Ok(self.slice(&along(shape::axis(axis, self.ndim())?, ends[0]..ends[1])));
            parts.push(Array::op("split_at", &[self], part));
        }
        parts
    }
}
