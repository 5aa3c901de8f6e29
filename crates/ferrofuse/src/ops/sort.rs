//! Sorting.

use super::helpers::{along, example};
use super::is_tuned;
use super::promote::literal;
use crate::error::ensure;
use crate::graph::Op;
use crate::{Array, DType, Integer, Result, shape};

/// The limits on `k` and on the row length up to which top-k needs no sort. They cover the routers of MoE models.
const MAX_SELECTION_K: usize = 16;
const MAX_SELECTION_LENGTH: usize = 512;

impl Array {
    /// The `i32` indices that put an axis in ascending order. Equal elements keep their order, and NaNs come last.
    #[doc = example!("assert_eq!(Array::from([30, 10, 20]).argsort(-1).to_vec::<i32>()?, [1, 2, 0]);")]
    #[track_caller]
    pub fn argsort(&self, axis: impl Integer) -> Array {
        #[track_caller]
        #[inline(never)]
        fn inner(x: &Array, axis: i64) -> Array {
            Array::op("argsort", &[x], || {
                let axis = shape::axis(axis, x.ndim())?;
                ensure!(x.dim(axis) <= i32::MAX as usize, Size, "an axis of 2³¹ or more elements cannot be sorted");
                let last = x.swapaxes(axis, -1).checked()?;
                let rows = last.reshaped(&last.around(x.ndim() - 1)[..2])?;
                let order = Array::primitive(Op::ArgSort, &[&rows], rows.shape(), DType::I32)?;
                Ok(order.reshaped(last.shape())?.swapaxes(axis, -1))
            })
        }
        inner(self, axis.to_i64())
    }

    /// The elements in ascending order along an axis, with NaNs last.
    #[doc = example!("assert_eq!(Array::from([30, 10, 20]).sort(-1).to_vec::<i32>()?, [10, 20, 30]);")]
    #[track_caller]
    pub fn sort(&self, axis: impl Integer) -> Array {
        Array::op("sort", &[self], || self.gather_along(&self.argsort(axis), shape::axis(axis, self.ndim())?))
    }

    /// The `k` largest elements along an axis, from the largest down, and their `i32` indices.
    ///
    /// Of equal elements the first comes first, and NaNs count as the largest.
    #[doc = example!(
        "let (values, indices) = Array::from([20, 10, 30]).topk(2, -1);",
        "assert_eq!((values.to_vec::<i32>()?, indices.to_vec::<i32>()?), (vec![30, 20], vec![2, 0]));",
    )]
    #[track_caller]
    pub fn topk(&self, k: usize, axis: impl Integer) -> (Array, Array) {
        let results = Array::ops("topk", &[self], || {
            let axis = shape::axis(axis, self.ndim())?;
            ensure!(k <= self.dim(axis), Value, "axis {axis} has fewer than {k} elements");
            if (2..=MAX_SELECTION_K).contains(&k)
                && self.dim(axis) <= MAX_SELECTION_LENGTH
                && is_tuned(self.dtype())
                && self.size() > 0
            {
                return self.select_largest(k, axis);
            }
            let indices = if k == 1 {
                self.argmax_keepdims(axis)
            } else {
                // Sorting the reversed axis and reading that backwards keeps equal elements in order.
                let from_end = self.flip(axis).argsort(axis).flip(axis).slice(&along(axis, ..k));
                literal(self.dim(axis) as f64 - 1.0) - from_end
            };
            Ok([self.gather_along(&indices, axis)?, indices])
        });
        results.into()
    }

    /// [`Array::topk`] without a sort.
    fn select_largest(&self, k: usize, axis: usize) -> Result<[Array; 2]> {
        let last = self.swapaxes(axis, -1).checked()?;
        let rows = last.reshaped(&last.around(self.ndim() - 1)[..2])?;
        let selected = &[rows.dim(0), k][..];
        let results = Array::primitives(Op::TopK(k), &[&rows], &[(selected, self.dtype()), (selected, DType::I32)])?;
        let shape = [&last.shape()[..self.ndim() - 1], &[k]].concat();
        Ok([results[0].reshaped(&shape)?, results[1].reshaped(&shape)?].map(|result| result.swapaxes(axis, -1)))
    }
}
