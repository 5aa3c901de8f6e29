//! Reading and writing a window of an array, at a place that is fixed or held in an array.

use ferrofuse_ir::Dims;

use super::helpers::example;
use super::promote::{AsTerm, Operand, arrays_among};
use crate::error::ensure;
use crate::graph::Op;
use crate::slice::Selection;
use crate::{Array, Axes, Result, Shape, Slice, s, shape};

impl Array {
    /// A view of part of the array; see [`s!`](crate::s).
    #[doc = example!(
        "let x = Array::from([[1, 2, 3], [4, 5, 6]]);",
        "assert_eq!(x.slice(s![-1, ..;2]).to_vec::<i32>()?, [4, 6]);",
    )]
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
    #[doc = example!("assert_eq!(Array::arange(4).slice_update(s![1..3], 9).to_vec::<i32>()?, [0, 9, 9, 3]);")]
    #[track_caller]
    pub fn slice_update(&self, slices: &[Slice], update: impl Operand) -> Array {
        let update = update.term();
        Array::op("slice_update", &arrays_among(&[self.term(), update]), || {
            let Selection { window, sizes, shape } = Selection::new(slices, self.shape())?;
            let update = update.spread(&shape, self.dtype())?.reshaped(&sizes)?;
            if update.size() == 0 {
                return Ok(self.clone());
            }
            Array::primitive(Op::SliceUpdate(Box::new(window)), &[self, &update], self.shape(), self.dtype())
        })
    }

    /// The part with these `sizes` along `axes` that begins at `starts`, an array with one integer for each axis.
    ///
    /// A negative start counts from the back. Positions outside the array read the nearest element.
    #[doc = example!("assert_eq!(Array::arange(5).slice_at(0, &Array::scalar(2), &[2]).to_vec::<i32>()?, [2, 3]);")]
    #[track_caller]
    pub fn slice_at(&self, axes: impl Axes, starts: &Array, sizes: impl Shape) -> Array {
        Array::op("slice_at", &[self, starts], || {
            let (axes, sizes) = (shape::axes(axes, self.ndim())?, shape::sizes(sizes)?);
            ensure!(sizes.len() == axes.len(), Value, "each axis needs one size");
            let mut shape = Dims::from_slice(self.shape());
            axes.iter().zip(sizes).for_each(|(&axis, size)| shape[axis] = size);
            self.gather_positions(&axes, &self.window_positions(&axes, starts, &shape)?)
        })
    }

    /// [`Array::slice_update`] at a place held in an array, which one compiled function can write at any offset.
    ///
    /// Along `axes`, `update` begins at `starts`, an array with one integer for each; along the others it broadcasts.
    /// A negative start counts from the back. Elements that fall outside the array are dropped.
    #[doc = example!(
        "let y = Array::zeros(&[4], DType::I32).slice_update_at(0, &Array::scalar(1), &Array::from([7, 8]));",
        "assert_eq!(y.to_vec::<i32>()?, [0, 7, 8, 0]);",
    )]
    #[track_caller]
    pub fn slice_update_at(&self, axes: impl Axes, starts: &Array, update: impl Operand) -> Array {
        let update = update.term();
        Array::op("slice_update_at", &arrays_among(&[self.term(), starts.term(), update]), || {
            let axes = shape::axes(axes, self.ndim())?;
            let given = update.array().map_or(&[][..], Array::shape);
            let size = |axis: usize| (given.len() + axis).checked_sub(self.ndim()).map_or(1, |axis| given[axis]);
            let mut shape = Dims::from_slice(self.shape());
            axes.iter().for_each(|&axis| shape[axis] = size(axis));
            let update = update.spread(&shape, self.dtype())?;
            self.put_positions(&axes, &self.window_positions(&axes, starts, &shape)?, &update)
        })
    }

    /// For each of `axes`, the position in the array of every element of a window of this shape.
    fn window_positions(&self, axes: &[usize], starts: &Array, shape: &[usize]) -> Result<Vec<Array>> {
        let fits = !axes.is_empty() && starts.ndim() <= 1 && starts.size() == axes.len();
        ensure!(fits, Shape, "each axis needs one start");
        let positions = |(index, &axis): (usize, &usize)| {
            // A start past the end is as good as the end, and cannot overflow.
            let start = starts.flatten().slice(s![index]).as_indices(self.dim(axis))?.minimum(self.dim(axis));
            (start + Array::indices_along(shape, axis)?).checked()
        };
        axes.iter().enumerate().map(positions).collect()
    }
}
