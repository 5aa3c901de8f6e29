//! Order statistics and binary search.

use super::helpers::{along, example};
use super::promote::literal;
use crate::error::ensure;
use crate::{Array, Axes, Integer, Result, shape, r#where};

impl Array {
    /// The middle element along the axes, or the mean of the two middle ones, as a float. It is NaN if any element is.
    #[doc = example!("assert_eq!(Array::from([[9, 1], [2, 4]]).median(..).item::<f32>()?, 3.0);")]
    #[track_caller]
    pub fn median(&self, axes: impl Axes) -> Array {
        Array::op("median", &[self], || {
            let axes = shape::axes(&axes, self.ndim())?;
            let (kept, count) = (self.shape_without(&axes), axes.iter().map(|&axis| self.dim(axis)).product::<usize>());
            ensure!(count > 0, Shape, "an empty axis has no median");
            self.with_last(&axes)?.reshaped(&[&kept[..], &[count]].concat())?.in_working_float(|rows| {
                let sorted = rows.sort(-1);
                let [low, high, last] =
                    [(count - 1) / 2, count / 2, count - 1].map(|at| sorted.slice(&along(kept.len(), at)));
                let middle = if count % 2 == 1 { low } else { low * literal(0.5) + high * literal(0.5) };
                Ok(r#where(&last.isnan(), &last, middle))
            })
        })
    }

    /// The elements reordered along an axis, so that none before index `kth` is larger than the one there, and none
    /// after it smaller. It costs as much as [`Array::sort`]; for a few of the largest, [`Array::topk`] costs less.
    #[doc = example!("assert_eq!(Array::from([30, 10, 20]).partition(1, 0).to_vec::<i32>()?, [10, 20, 30]);")]
    #[track_caller]
    pub fn partition(&self, kth: impl Integer, axis: impl Integer) -> Array {
        Array::op("partition", &[self], || Ok(self.take_along_axis(&self.argpartition(kth, axis), axis)))
    }

    /// The `i32` indices that give [`Array::partition`].
    #[doc = example!("assert_eq!(Array::from([30, 10, 20]).argpartition(1, 0).to_vec::<i32>()?, [1, 2, 0]);")]
    #[track_caller]
    pub fn argpartition(&self, kth: impl Integer, axis: impl Integer) -> Array {
        Array::op("argpartition", &[self], || {
            let (kth, size) = (kth.to_i64(), self.dim(shape::axis(axis, self.ndim())?) as i64);
            ensure!((-size..size).contains(&kth), Index, "there is no index {kth} among {size}");
            Ok(self.argsort(axis))
        })
    }

    /// For each of `values`, the first index in this ascending vector at which inserting it keeps the order.
    #[doc = example!("assert_eq!(Array::from([1, 2, 2]).searchsorted(&Array::from([2, 9])).to_vec::<i32>()?, [1, 3]);")]
    #[track_caller]
    pub fn searchsorted(&self, values: &Array) -> Array {
        Array::op("searchsorted", &[self, values], || self.count_leading(values, |x| precedes(x, values)))
    }

    /// [`Array::searchsorted`] for the last such index: NumPy's `side="right"`.
    #[doc = example!("assert_eq!(Array::from([1, 2, 2]).searchsorted_right(&Array::scalar(2)).item::<i32>()?, 3);")]
    #[track_caller]
    pub fn searchsorted_right(&self, values: &Array) -> Array {
        Array::op("searchsorted_right", &[self, values], || self.count_leading(values, |x| !precedes(values, x)))
    }

    /// A binary search for each of `values`: for how many elements at the start of this vector `holds` is true.
    fn count_leading(&self, values: &Array, holds: impl Fn(&Array) -> Array) -> Result<Array> {
        ensure!(self.ndim() == 1, Shape, "the sorted array must be a vector");
        let mut count = Array::literal(0, values.shape(), Array::positions(&[2 * self.size()])?.dtype())?;
        for bit in (0..usize::BITS - self.size().leading_zeros()).rev() {
            let more = &count + (1usize << bit);
            let fits = more.less_equal(self.size()) & holds(&self.take(&(&more - literal(1)), 0));
            count = r#where(&fits, more, count);
        }
        Ok(count)
    }
}

/// Whether `a` comes before `b` in the order of [`Array::sort`].
fn precedes(a: &Array, b: &Array) -> Array {
    a.less(b) | (b.isnan() & !a.isnan())
}
