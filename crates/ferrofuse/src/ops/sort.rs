//! Sorting.

use crate::error::ensure;
use crate::graph::Op;
use crate::{Array, DType, Integer, shape};

impl Array {
    /// The `i32` indices that put an axis in ascending order. Equal elements keep their order, and NaNs come last.
    #[track_caller]
    pub fn argsort(&self, axis: impl Integer) -> Array {
        Array::op("argsort", &[self], || {
            let axis = shape::axis(axis, self.ndim())?;
            ensure!(self.dim(axis) <= i32::MAX as usize, Size, "an axis of 2³¹ or more elements cannot be sorted");
            let last = self.swapaxes(axis, -1);
            let rows = last.reshaped(&last.around(self.ndim() - 1)[..2])?;
            let order = Array::primitive(Op::ArgSort, &[&rows], rows.shape(), DType::I32)?;
            Ok(order.reshaped(last.shape())?.swapaxes(axis, -1))
        })
    }

    /// The elements in ascending order along an axis, with NaNs last.
    #[track_caller]
    pub fn sort(&self, axis: impl Integer) -> Array {
        Array::op("sort", &[self], || Ok(self.take_along_axis(&self.argsort(axis), axis)))
    }
}
