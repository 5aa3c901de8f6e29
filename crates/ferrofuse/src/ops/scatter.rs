//! Scatters. A negative index counts from the end, and an update whose index is still out of range is dropped.

use ferrofuse_ir::ReduceOp;

use super::gather::{AdvancedIndex, indexed_axes};
use super::helpers::{example, inverse_permutation};
use super::promote::{AsTerm, Operand, Term, arrays_among, literal, working_type};
use crate::error::ensure;
use crate::graph::Op;
use crate::{Array, Axes, DType, Integer, Result, shape, r#where};

macro_rules! scatters {
    ($($(#[$doc:meta])* $name:ident => $combine:expr, $result:literal;)+) => {$(
        $(#[$doc])*
        #[doc = example!(
            "let (x, indices) = (Array::from([5, 5, 5]), Array::from([0, 2, 0]));",
            concat!("let y = x.", stringify!($name), "(0, &[&indices], Array::from([7, 1, 2]));"),
            concat!("assert_eq!(y.to_vec::<i32>()?, ", $result, ");"),
        )]
        #[track_caller]
        pub fn $name(&self, axes: impl Axes, indices: &[&Array], updates: impl Operand) -> Array {
            self.scatter_op(stringify!($name), $combine, &axes, indices, updates.term())
        }
    )+};
}

impl Array {
    scatters! {
        /// The array with the parts that [`Array::gather`] would read replaced: NumPy's `x[i, j] = updates`.
        ///
        /// The updates are converted and broadcast to fit. Of several for one element, the last wins. One whose index is
        /// out of range is dropped.
        scatter => None, "[2, 5, 1]";
        /// [`Array::scatter`] that adds each update, in a fixed order: NumPy's `add.at`. Half types accumulate in `f32`.
        scatter_add => Some(ReduceOp::Sum), "[14, 5, 6]";
        /// [`Array::scatter`] that keeps the smallest of an element and its updates.
        scatter_min => Some(ReduceOp::Min), "[2, 5, 1]";
        /// [`Array::scatter`] that keeps the largest of an element and its updates.
        scatter_max => Some(ReduceOp::Max), "[7, 5, 5]";
    }

    /// The array with the elements that [`Array::take_along_axis`] would read replaced by `values`, as
    /// [`Array::scatter`] does it.
    #[doc = example!(
        "let hot = Array::zeros(&[2, 2], DType::I32).put_along_axis(&Array::from([[1], [0]]), 1, -1);",
        "assert_eq!(hot.to_vec::<i32>()?, [0, 1, 1, 0]);",
    )]
    #[track_caller]
    pub fn put_along_axis(&self, indices: &Array, values: impl Operand, axis: impl Integer) -> Array {
        let inputs = arrays_among(&[self.term(), indices.term(), values.term()]);
        Array::op("put_along_axis", &inputs, || self.scatter_along(None, indices, values.term(), axis.to_i64()))
    }

    /// [`Array::put_along_axis`] that adds each value.
    #[doc = example!(
        "let counts = Array::zeros(&[2, 2], DType::I32).add_along_axis(&Array::from([[1, 1], [0, 1]]), 1, -1);",
        "assert_eq!(counts.to_vec::<i32>()?, [0, 2, 1, 1]);",
    )]
    #[track_caller]
    pub fn add_along_axis(&self, indices: &Array, values: impl Operand, axis: impl Integer) -> Array {
        let (inputs, add) = (arrays_among(&[self.term(), indices.term(), values.term()]), Some(ReduceOp::Sum));
        Array::op("add_along_axis", &inputs, || self.scatter_along(add, indices, values.term(), axis.to_i64()))
    }

    /// The array with each element of `update` written where `indices` say, in place if nothing else holds the array.
    ///
    /// `update` has the array's rank. Along each of `axes`, an element goes to the position that the matching index
    /// array, broadcast to `update`, names; along the others it keeps its own. A negative index counts from the end,
    /// and an element whose index is still out of range is dropped.
    ///
    /// No two elements may go to the same position. In return, unlike [`Array::scatter`], this fuses with the work that makes
    /// the update.
    #[doc = example!(
        "let cache = Array::zeros(&[3, 2], DType::I32).put(0, &[&Array::scalar(1)], &Array::from([[7, 8]]));",
        "assert_eq!(cache.to_vec::<i32>()?, [0, 0, 7, 8, 0, 0]);",
    )]
    #[track_caller]
    pub fn put(&self, axes: impl Axes, indices: &[&Array], update: &Array) -> Array {
        #[track_caller]
        #[inline(never)]
        fn inner(x: &Array, axes: &dyn Axes, indices: &[&Array], update: &Array) -> Array {
            Array::op("put", &[&[x, update], indices].concat(), || {
                let axes = indexed_axes(x, axes, indices)?;
                let fits = update.ndim() == x.ndim() && update.shape_without(&axes) == x.shape_without(&axes);
                ensure!(fits, Shape, "the update must match the array except along the axes {axes:?}");
                let mut positions = Vec::new();
                for (indices, &axis) in indices.iter().zip(&axes) {
                    positions.push(indices.as_indices(x.dim(axis))?.spread(update.shape())?);
                }
                x.put_positions(&axes, &positions, &update.cast(x.dtype())?)
            })
        }
        inner(self, &axes, indices, update)
    }

    /// [`Op::Put`], with positions and an update that need no conversion or broadcast.
    pub(super) fn put_positions(&self, axes: &[usize], positions: &[Array], update: &Array) -> Result<Array> {
        if update.size() == 0 {
            return Ok(self.clone());
        }
        let mut inputs = vec![self, update];
        inputs.extend(positions);
        Array::primitive(Op::Put(axes.into()), &inputs, self.shape(), self.dtype())
    }

    #[track_caller]
    fn scatter_op(
        &self,
        name: &'static str,
        combine: Option<ReduceOp>,
        axes: &dyn Axes,
        indices: &[&Array],
        updates: Term,
    ) -> Array {
        let inputs = [&[self], indices, updates.array().as_slice()].concat();
        Array::op(name, &inputs, || self.scatter_indexed(combine, &AdvancedIndex::new(self, axes, indices)?, updates))
    }

    fn scatter_along(&self, combine: Option<ReduceOp>, indices: &Array, values: Term, axis: i64) -> Result<Array> {
        let axis = shape::axis(axis, self.ndim())?;
        ensure!(indices.ndim() == self.ndim(), Shape, "the indices must have the array's {} axes", self.ndim());
        let positions = indices.as_indices(self.dim(axis))?.spread(&self.shape_with(axis, indices.dim(axis)))?;
        let values = values.spread(positions.shape(), self.dtype())?;
        let lines = |array: &Array| array.reshaped(&array.around(axis));
        lines(self)?.scatter_lines(combine, &lines(&positions)?, &lines(&values)?)?.reshaped(self.shape())
    }

    fn scatter_indexed(&self, combine: Option<ReduceOp>, index: &AdvancedIndex, updates: Term) -> Result<Array> {
        let others: Vec<usize> = (0..self.ndim()).filter(|axis| !index.axes.contains(axis)).collect();
        let order = [&others[..index.result_axis], &index.axes, &others[index.result_axis..]].concat();
        let permuted = self.transpose(&order).checked()?;
        let target = permuted.flatten_axes(index.result_axis, index.result_axis + index.axes.len() - 1).checked()?;
        let [outer, extent, inner] = target.around(index.result_axis);
        let flat = self.flat_positions(index, extent)?;
        let lines = [outer, flat.size(), inner];
        let positions = flat.reshaped(&[flat.size(), 1])?.spread(&lines)?;
        let updates = updates.spread(&index.shape, self.dtype())?.reshaped(&lines)?;
        let result = target.reshaped(&[outer, extent, inner])?.scatter_lines(combine, &positions, &updates)?;
        Ok(result.reshaped(permuted.shape())?.transpose(inverse_permutation(&order)))
    }

    /// The positions along the indexed axes merged into one of size `extent`; -1 where any is out of range.
    fn flat_positions(&self, index: &AdvancedIndex, extent: usize) -> Result<Array> {
        if let [only] = &index.positions[..] {
            return Ok(only.clone());
        }
        let mut flat = Array::literal(0, &[], Array::positions(&[extent])?.dtype())?;
        let mut inside = Array::literal(1, &[], DType::Bool)?;
        for (positions, &axis) in index.positions.iter().zip(&index.axes) {
            flat = flat * self.dim(axis) + positions;
            inside &= positions.greater_equal(literal(0)) & positions.less(self.dim(axis));
        }
        r#where(&inside, flat, literal(-1)).checked()
    }

    /// [`Op::Scatter`] for any type and any sizes.
    fn scatter_lines(&self, combine: Option<ReduceOp>, positions: &Array, updates: &Array) -> Result<Array> {
        let adds = combine == Some(ReduceOp::Sum);
        ensure!(!adds || self.dtype() != DType::Bool, DType, "it is not defined for bool");
        if updates.size() == 0 {
            return Ok(self.clone());
        }
        let dtype = if adds { working_type(self.dtype()) } else { self.dtype() };
        let inputs = [&self.cast(dtype)?, positions, &updates.cast(dtype)?];
        Array::primitive(Op::Scatter(combine), &inputs, self.shape(), dtype)?.cast(self.dtype())
    }
}
