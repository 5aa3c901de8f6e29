//! Ops whose shape depends on values. They evaluate their input, so they work under `grad`, but not `compile` or `vmap`.

use super::helpers::example;
use super::promote::literal;
use crate::error::ensure;
use crate::{Array, DType, Result, concatenate, eval, s, stack, r#where};

impl Array {
    /// The indices of the elements that are true or not zero, in row-major order, with one row for each element.
    ///
    /// It evaluates the array, and so cannot depend on an argument of `compile` or `vmap`.
    #[doc = example!("assert_eq!(Array::from([[0, 7], [8, 0]]).argwhere().to_vec::<i32>()?, [0, 1, 1, 0]);")]
    #[track_caller]
    pub fn argwhere(&self) -> Array {
        Array::op("argwhere", &[self], || {
            let mut rest = self.flat_nonzero()?;
            if self.ndim() == 0 {
                return Array::literal(0, &[rest.size(), 0], rest.dtype());
            }
            let mut columns = Vec::new();
            for &size in self.shape().iter().rev() {
                columns.insert(0, &rest % size);
                rest = rest.floor_divide(size);
            }
            Ok(stack(&columns, 1))
        })
    }

    /// The columns of [`Array::argwhere`]: one array of indices for each axis, as [`Array::gather`] takes them.
    #[doc = example!("assert_eq!(Array::from([0, 7, 8]).nonzero()[0].to_vec::<i32>()?, [1, 2]);")]
    #[track_caller]
    pub fn nonzero(&self) -> Vec<Array> {
        Array::op("nonzero", &[self], || Ok(self.argwhere())).unstack(1)
    }

    /// The parts where a mask of bools over the leading axes is true, along a new first axis: NumPy's `x[mask]`.
    ///
    /// It evaluates the mask, which therefore cannot depend on an argument of `compile` or `vmap`.
    #[doc = example!(
        "let x = Array::from([3, -1, 4]);",
        "assert_eq!(x.masked_select(&x.greater(0)).to_vec::<i32>()?, [3, 4]);",
    )]
    #[track_caller]
    pub fn masked_select(&self, mask: &Array) -> Array {
        Array::op("masked_select", &[self, mask], || {
            ensure!(mask.dtype() == DType::Bool, DType, "the mask must hold bools");
            ensure!(self.shape().starts_with(mask.shape()), Shape, "the mask must have the array's leading sizes");
            Ok(self.reshaped(&[&[mask.size()], &self.shape()[mask.ndim()..]].concat())?.take(&mask.flat_nonzero()?, 0))
        })
    }

    /// The distinct elements in ascending order. All NaNs count as one.
    ///
    /// It evaluates the array, and so cannot depend on an argument of `compile` or `vmap`.
    #[doc = example!("assert_eq!(Array::from([3, 1, 3]).unique().to_vec::<i32>()?, [1, 3]);")]
    #[track_caller]
    pub fn unique(&self) -> Array {
        Array::op("unique", &[self], || Ok(self.unique_all().0))
    }

    /// [`Array::unique`], the flat index at which each value first occurs, the index of each element among the
    /// values, and how often each value occurs.
    #[doc = example!(
        "let (_, first, inverse, counts) = Array::from([3, 1, 3]).unique_all();",
        "assert_eq!((first.to_vec::<i32>()?, inverse.to_vec::<i32>()?), (vec![1, 0], vec![1, 0, 1]));",
        "assert_eq!(counts.to_vec::<i32>()?, [1, 2]);",
    )]
    #[track_caller]
    pub fn unique_all(&self) -> (Array, Array, Array, Array) {
        let results = Array::ops("unique_all", &[self], || {
            let (flat, count) = (self.flatten(), self.size());
            let order = flat.argsort(0);
            let sorted = flat.take(&order, 0);
            let previous = sorted.roll(1, 0);
            let is_new =
                Array::positions(&[count])?.equal(literal(0)) | (sorted.not_equal(&previous) & !previous.isnan());
            let starts = is_new.flat_nonzero()?;
            let inverse = order.zeros_like().put(0, &[&order], &(is_new.cumsum(0) - literal(1)));
            let ends = concatenate(&[&starts, &Array::full(&[1], count as i32)], 0).slice(s![1..]);
            Ok([sorted.take(&starts, 0), order.take(&starts, 0), inverse.reshaped(self.shape())?, ends - starts])
        });
        results.into()
    }

    /// The row-major positions of the elements that are not zero. Only their count is copied to the host.
    fn flat_nonzero(&self) -> Result<Array> {
        let (mask, positions) = (self.cast(DType::Bool)?.flatten(), Array::positions(&[self.size()])?);
        if mask.size() == 0 {
            return Ok(positions);
        }
        let counts = mask.cast(positions.dtype())?.cumsum(0);
        eval(&[&mask, &counts])?;
        let count = match counts.slice(s![-1]) {
            last if last.dtype() == DType::I32 => last.item::<i32>()? as usize,
            last => last.item::<i64>()? as usize,
        };
        // An index past the end drops the write.
        let targets = r#where(&mask, counts - literal(1), count);
        Array::literal(0, &[count], positions.dtype())?.put(0, &[&targets], &positions).checked()
    }
}
