//! Reductions and running combinations along axes.

use ferrofuse_ir::{Dims, ReduceOp};

use super::promote::{as_float, working_type};
use crate::error::ensure;
use crate::graph::Op;
use crate::{Array, Axes, DType, Integer, Result, shape, r#where};

macro_rules! reductions {
    ($($(#[$doc:meta])* $name:ident, $keepdims:ident => |$x:ident, $axes:ident| $body:expr;)+) => {$(
        $(#[$doc])*
        #[track_caller]
        pub fn $name(&self, axes: impl Axes) -> Array {
            self.reduction(stringify!($name), &axes, false, |$x, $axes| $body)
        }

        #[doc = concat!("[`Array::", stringify!($name), "`], with each reduced axis kept at size 1.")]
        #[track_caller]
        pub fn $keepdims(&self, axes: impl Axes) -> Array {
            self.reduction(stringify!($keepdims), &axes, true, |$x, $axes| $body)
        }
    )+};
}

impl Array {
    reductions! {
        /// The sum. Half types add up in `f32`, and bools are counted as `i32`.
        sum, sum_keepdims => |x, axes| x.reduce(ReduceOp::Sum, axes);
        /// The largest element; NaN if any is.
        max, max_keepdims => |x, axes| x.reduce(ReduceOp::Max, axes);
        /// The smallest element; NaN if any is.
        min, min_keepdims => |x, axes| x.reduce(ReduceOp::Min, axes);
        /// The mean.
        mean, mean_keepdims => |x, axes| {
            let (dtype, count) = (as_float(x.dtype()), axes.iter().map(|&axis| x.dim(axis)).product::<usize>());
            (x.cast(working_type(dtype))?.reduce(ReduceOp::Sum, axes)? / count).cast(dtype)
        };
    }

    /// The index of the first largest element along an axis, or of the first NaN, as `i32`.
    #[track_caller]
    pub fn argmax(&self, axis: impl Integer) -> Array {
        self.reduction("argmax", &axis, false, |x, axes| {
            let found = x.equal(x.reduce(ReduceOp::Max, axes)?) | x.not_equal(x);
            r#where(&found, Array::indices_along(x.shape(), axes[0])?, x.dim(axes[0])).reduce(ReduceOp::Min, axes)
        })
    }

    /// `eˣ` scaled to sum to 1 along the axes.
    #[track_caller]
    pub fn softmax(&self, axes: impl Axes) -> Array {
        self.reduction("softmax", &axes, true, |x, axes| {
            let dtype = as_float(x.dtype());
            if x.size() == 0 {
                return x.cast(dtype);
            }
            let x = x.cast(working_type(dtype))?;
            let powers = (&x - x.reduce(ReduceOp::Max, axes)?).exp();
            (&powers * (1.0 / powers.reduce(ReduceOp::Sum, axes)?)).cast(dtype)
        })
    }

    /// The running sum along an axis.
    #[track_caller]
    pub fn cumsum(&self, axis: impl Integer) -> Array {
        Array::op("cumsum", &[self], || self.scan(ReduceOp::Sum, shape::axis(axis, self.ndim())?))
    }

    /// The running product along an axis.
    #[track_caller]
    pub fn cumprod(&self, axis: impl Integer) -> Array {
        Array::op("cumprod", &[self], || self.scan(ReduceOp::Prod, shape::axis(axis, self.ndim())?))
    }

    /// Runs `reduce`, which keeps the axes, and then drops them unless `keep` is set.
    #[track_caller]
    fn reduction(
        &self,
        name: &'static str,
        axes: &dyn Axes,
        keep: bool,
        reduce: fn(&Array, &[usize]) -> Result<Array>,
    ) -> Array {
        Array::op(name, &[self], || {
            let axes = shape::listed_axes(axes, self.ndim())?;
            let reduced = reduce(self, &axes)?;
            let others = (0..self.ndim()).filter(|axis| !axes.contains(axis)).map(|axis| self.dim(axis));
            if keep { Ok(reduced) } else { reduced.reshaped(&others.collect::<Dims>()) }
        })
    }

    /// Combines the elements along `axes`, which keep size 1.
    pub(crate) fn reduce(&self, op: ReduceOp, axes: &[usize]) -> Result<Array> {
        self.check()?;
        let dtype = combined_type(op, self.dtype());
        let mut shape = Dims::from_slice(self.shape());
        axes.iter().for_each(|&axis| shape[axis] = 1);
        if axes.iter().any(|&axis| self.dim(axis) == 0) {
            let defined = matches!(op, ReduceOp::Sum | ReduceOp::Prod) || dtype == DType::Bool;
            ensure!(defined, Shape, "an empty axis has no smallest or largest element");
            return Array::primitive(Op::Literal(op.identity(dtype)), &[], &shape, dtype);
        }
        let long: Dims = (0..self.ndim()).filter(|&axis| shape[axis] != self.dim(axis)).collect();
        if long.is_empty() {
            return self.cast(dtype);
        }
        let wide = self.cast(working_type(dtype))?;
        Array::primitive(Op::Reduce(op, long), &[&wide], &shape, wide.dtype())?.cast(dtype)
    }

    pub(crate) fn scan(&self, op: ReduceOp, axis: usize) -> Result<Array> {
        let dtype = combined_type(op, self.dtype());
        let wide = self.cast(working_type(dtype))?.reshaped(&self.around(axis))?;
        Array::primitive(Op::Scan(op), &[&wide], wide.shape(), wide.dtype())?.reshaped(self.shape())?.cast(dtype)
    }

    /// The shape as three axes: all before `axis`, `axis` itself, and all after it.
    pub(crate) fn around(&self, axis: usize) -> [usize; 3] {
        let shape = self.shape();
        [shape[..axis].iter().product(), shape[axis], shape[axis + 1..].iter().product()]
    }
}

fn combined_type(op: ReduceOp, dtype: DType) -> DType {
    if dtype == DType::Bool && matches!(op, ReduceOp::Sum | ReduceOp::Prod) { DType::I32 } else { dtype }
}
