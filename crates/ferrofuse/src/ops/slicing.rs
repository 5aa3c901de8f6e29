//! Reading and writing a window of an array, at an offset that is fixed or held in an array.

use ferrofuse_ir::Dims;

use super::helpers::example;
use super::promote::{AsTerm, Operand, Term, arrays_among};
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
    #[inline(never)]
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
        #[track_caller]
        #[inline(never)]
        fn inner(x: &Array, slices: &[Slice], update: Term) -> Array {
            Array::op("slice_update", &arrays_among(&[x.term(), update]), || {
                let Selection { window, sizes, shape } = Selection::new(slices, x.shape())?;
                let update = update.spread(&shape, x.dtype())?.reshaped(&sizes)?;
                if update.size() == 0 {
                    return Ok(x.clone());
                }
                Array::primitive(Op::SliceUpdate(Box::new(window)), &[x, &update], x.shape(), x.dtype())
            })
        }
        inner(self, slices, update.term())
    }

    /// The part with these `sizes` along `axes` that begins at `starts`, an array with one integer for each axis.
    ///
    /// A negative start counts from the end. Positions outside the array read the nearest element.
    #[doc = example!("assert_eq!(Array::arange(5).slice_at(0, &Array::scalar(2), &[2]).to_vec::<i32>()?, [2, 3]);")]
    #[track_caller]
    pub fn slice_at(&self, axes: impl Axes, starts: &Array, sizes: impl Shape) -> Array {
        #[track_caller]
        #[inline(never)]
        fn inner(x: &Array, axes: &dyn Axes, starts: &Array, sizes: &dyn Shape) -> Array {
            Array::op("slice_at", &[x, starts], || {
                let (axes, sizes) = (shape::axes(axes, x.ndim())?, shape::sizes(sizes)?);
                ensure!(sizes.len() == axes.len(), Value, "each axis needs one size");
                let mut shape = Dims::from_slice(x.shape());
                for (&axis, &size) in axes.iter().zip(&sizes) {
                    shape[axis] = size;
                }
                x.gather_positions(&axes, &x.window_positions(&axes, starts, &shape)?)
            })
        }
        inner(self, &axes, starts, &sizes)
    }

    /// [`Array::slice_update`] at an offset held in an array, so that one compiled function can write anywhere.
    ///
    /// Along `axes`, `update` begins at `starts`, an array with one integer for each; along the others it broadcasts.
    /// A negative start counts from the end. Elements that fall outside the array are dropped.
    #[doc = example!(
        "let y = Array::zeros(&[4], DType::I32).slice_update_at(0, &Array::scalar(1), &Array::from([7, 8]));",
        "assert_eq!(y.to_vec::<i32>()?, [0, 7, 8, 0]);",
    )]
    #[track_caller]
    pub fn slice_update_at(&self, axes: impl Axes, starts: &Array, update: impl Operand) -> Array {
        #[track_caller]
        #[inline(never)]
        fn inner(x: &Array, axes: &dyn Axes, starts: &Array, update: Term) -> Array {
            Array::op("slice_update_at", &arrays_among(&[x.term(), starts.term(), update]), || {
                let axes = shape::axes(axes, x.ndim())?;
                let given = update.array().map_or(&[][..], Array::shape);
                let size = |axis: usize| (given.len() + axis).checked_sub(x.ndim()).map_or(1, |axis| given[axis]);
                let mut shape = Dims::from_slice(x.shape());
                for &axis in &axes {
                    shape[axis] = size(axis);
                }
                let update = update.spread(&shape, x.dtype())?;
                x.put_positions(&axes, &x.window_positions(&axes, starts, &shape)?, &update)
            })
        }
        inner(self, &axes, starts, update.term())
    }

    /// For each of `axes`, the position in the array of every element of a window of this shape.
    fn window_positions(&self, axes: &[usize], starts: &Array, shape: &[usize]) -> Result<Vec<Array>> {
        let fits = !axes.is_empty() && starts.ndim() <= 1 && starts.size() == axes.len();
        ensure!(fits, Shape, "each axis needs one start");
        let mut positions = Vec::new();
        for (index, &axis) in axes.iter().enumerate() {
            // Clamping the start to the end changes no result, and keeps the sum from overflowing.
            let start = starts.flatten().slice(s![index]).as_indices(self.dim(axis))?.minimum(self.dim(axis));
            positions.push((start + Array::indices_along(shape, axis)?).checked()?);
        }
        Ok(positions)
    }
}
