//! Reductions along axes, and the normalisations that are made of them.

use ferrofuse_ir::{Dims, ReduceOp};

use super::helpers::example;
use super::promote::{as_float, literal, working_type};
use crate::error::ensure;
use crate::graph::Op;
use crate::{Array, Axes, DType, Result, shape, r#where};

/// The settings of [`Array::var_with`] and [`Array::std_with`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct VarOptions {
    ddof: usize,
    keepdims: bool,
}

impl VarOptions {
    /// Divides by the count, and drops the reduced axes.
    pub fn new() -> VarOptions {
        VarOptions::default()
    }

    /// Divides by the count minus `ddof`. With 1, that is the unbiased variance of a sample.
    pub fn ddof(self, ddof: usize) -> VarOptions {
        VarOptions { ddof, ..self }
    }

    /// Whether each reduced axis stays, at size 1.
    pub fn keepdims(self, keepdims: bool) -> VarOptions {
        VarOptions { keepdims, ..self }
    }
}

/// Each entry ends with an example: a matrix, and the type and values of the results for its rows.
macro_rules! reductions {
    ($(
        $(#[$doc:meta])* $name:ident, $keepdims:ident => $reduce:expr, $input:literal gives $type:ident $result:literal;
    )+) => {$(
        $(#[$doc])*
        #[doc = example!(
            concat!("let x = Array::from(", $input, ");"),
            concat!("assert_eq!(x.", stringify!($name), "(-1).to_vec::<", stringify!($type), ">()?, ", $result, ");"),
        )]
        #[track_caller]
        pub fn $name(&self, axes: impl Axes) -> Array {
            self.reduction(stringify!($name), &axes, false, &$reduce)
        }

        #[doc = concat!("[`Array::", stringify!($name), "`], with each reduced axis kept at size 1.")]
        #[doc = example!(
            "let x = Array::ones(&[2, 3, 4], DType::F32);",
            concat!("assert_eq!(x.", stringify!($keepdims), "([0, 2]).shape(), [1, 3, 1]);"),
        )]
        #[track_caller]
        pub fn $keepdims(&self, axes: impl Axes) -> Array {
            self.reduction(stringify!($keepdims), &axes, true, &$reduce)
        }
    )+};
}

impl Array {
    reductions! {
        /// The sum. Half types accumulate in `f32`. Bools and integers of under 32 bits give 32-bit integers.
        sum, sum_keepdims => |x, axes| x.reduce(ReduceOp::Sum, axes),
            "[[1, 2], [3, 4]]" gives i32 "[3, 7]";
        /// The product, of the type that [`Array::sum`] gives.
        prod, prod_keepdims => |x, axes| x.reduce(ReduceOp::Prod, axes),
            "[[1, 2], [3, 4]]" gives i32 "[2, 12]";
        /// The largest element; NaN if any is. The axes must not be empty.
        max, max_keepdims => |x, axes| x.reduce(ReduceOp::Max, axes),
            "[[1, 2], [4, 3]]" gives i32 "[2, 4]";
        /// The smallest element; NaN if any is. The axes must not be empty.
        min, min_keepdims => |x, axes| x.reduce(ReduceOp::Min, axes),
            "[[1, 2], [4, 3]]" gives i32 "[1, 3]";
        /// Whether any element is true or not zero.
        any, any_keepdims => |x, axes| x.cast(DType::Bool)?.reduce(ReduceOp::Max, axes),
            "[[0, 2], [0, 0]]" gives bool "[true, false]";
        /// Whether every element is true or not zero.
        all, all_keepdims => |x, axes| x.cast(DType::Bool)?.reduce(ReduceOp::Min, axes),
            "[[0, 2], [3, 4]]" gives bool "[false, true]";
        /// How many elements are true or not zero, as `i32`.
        count_nonzero, count_nonzero_keepdims => |x, axes| x.cast(DType::Bool)?.reduce(ReduceOp::Sum, axes),
            "[[0, 2], [3, 4]]" gives i32 "[1, 2]";
        /// The mean, as a float.
        mean, mean_keepdims => |x, axes| x.in_working_float(|x| mean(x, axes, 0)),
            "[[1, 2], [3, 5]]" gives f32 "[1.5, 4.0]";
        /// The variance: the mean squared distance from the mean. See also [`Array::var_with`].
        var, var_keepdims => |x, axes| x.in_working_float(|x| variance(x, axes, 0)),
            "[[1, 5], [3, 3]]" gives f32 "[4.0, 0.0]";
        /// The standard deviation: the square root of [`Array::var`].
        std, std_keepdims => |x, axes| x.in_working_float(|x| Ok(variance(x, axes, 0)?.sqrt())),
            "[[1, 5], [3, 3]]" gives f32 "[2.0, 0.0]";
        /// `ln(sum(eˣ))`, without overflow.
        logsumexp, logsumexp_keepdims => |x, axes| x.in_working_float(|x| logsumexp(x, axes)),
            "[[1000.0f32, 0.0], [5.0, f32::NEG_INFINITY]]" gives f32 "[1000.0, 5.0]";
        /// The index of the first largest element, or of the first NaN. Several axes count as one, in row-major order.
        /// It is an `i32`, or an `i64` among 2³¹ or more elements.
        argmax, argmax_keepdims => |x, axes| first_extreme(x, ReduceOp::Max, axes),
            "[[1, 2], [4, 4]]" gives i32 "[1, 0]";
        /// The index of the first smallest element, or of the first NaN, counted as in [`Array::argmax`].
        argmin, argmin_keepdims => |x, axes| first_extreme(x, ReduceOp::Min, axes),
            "[[2, 1], [4, 4]]" gives i32 "[1, 0]";
    }

    /// [`Array::var`] with settings.
    #[doc = example!("assert_eq!(Array::from([1, 5]).var_with(.., VarOptions::new().ddof(1)).item::<f32>()?, 8.0);")]
    #[track_caller]
    pub fn var_with(&self, axes: impl Axes, options: VarOptions) -> Array {
        let reduce = |x: &Array, axes: &[usize]| x.in_working_float(|x| variance(x, axes, options.ddof));
        self.reduction("var_with", &axes, options.keepdims, &reduce)
    }

    /// [`Array::std`] with settings.
    #[doc = example!("assert_eq!(Array::from([1, 3, 5]).std_with(0, VarOptions::new().ddof(1)).item::<f32>()?, 2.0);")]
    #[track_caller]
    pub fn std_with(&self, axes: impl Axes, options: VarOptions) -> Array {
        let reduce = |x: &Array, axes: &[usize]| x.in_working_float(|x| Ok(variance(x, axes, options.ddof)?.sqrt()));
        self.reduction("std_with", &axes, options.keepdims, &reduce)
    }

    /// `eˣ` scaled to sum to 1 along the axes.
    #[doc = example!("assert_eq!(Array::from([900.0f32, 900.0]).softmax(-1).to_vec::<f32>()?, [0.5, 0.5]);")]
    #[track_caller]
    pub fn softmax(&self, axes: impl Axes) -> Array {
        self.reduction("softmax", &axes, true, &|x, axes| {
            x.in_working_float(|x| {
                let exponentials = (x - max_for_shift(x, axes)?).exp();
                Ok(&exponentials * (literal(1) / exponentials.reduce(ReduceOp::Sum, axes)?))
            })
        })
    }

    /// The logarithm of [`Array::softmax`], accurate where that is tiny.
    #[doc = example!("assert_eq!(Array::from([0.0f32, 900.0]).log_softmax(-1).to_vec::<f32>()?, [-900.0, 0.0]);")]
    #[track_caller]
    pub fn log_softmax(&self, axes: impl Axes) -> Array {
        self.reduction("log_softmax", &axes, true, &|x, axes| {
            x.in_working_float(|x| {
                let shifted = x - max_for_shift(x, axes)?;
                Ok(&shifted - shifted.exp().reduce(ReduceOp::Sum, axes)?.log())
            })
        })
    }

    /// Runs `reduce`, which keeps the axes, and then drops them unless `keep` is set.
    #[track_caller]
    #[inline(never)]
    fn reduction(&self, name: &'static str, axes: &dyn Axes, keep: bool, reduce: &Reduction<'_>) -> Array {
        Array::op(name, &[self], || {
            let axes = shape::axes(axes, self.ndim())?;
            let reduced = reduce(self, &axes)?;
            if keep { Ok(reduced) } else { reduced.reshaped(&self.shape_without(&axes)) }
        })
    }

    /// Runs `formula` on the elements as floats of at least 32 bits, and rounds its result once.
    pub(crate) fn in_working_float(&self, formula: impl FnOnce(&Array) -> Result<Array>) -> Result<Array> {
        self.round_like(formula(&self.cast(working_type(as_float(self.dtype())))?))
    }

    /// A result that was computed in `f32`, rounded to this array's type if that is a half type.
    fn round_like(&self, result: Result<Array>) -> Result<Array> {
        if self.dtype().is_half() { result?.cast(self.dtype()) } else { result }
    }

    /// Combines the elements along `axes`, which keep size 1.
    pub(crate) fn reduce(&self, op: ReduceOp, axes: &[usize]) -> Result<Array> {
        self.check()?;
        let dtype = combined_type(op, self.dtype());
        let mut shape = Dims::from_slice(self.shape());
        for &axis in axes {
            shape[axis] = 1;
        }
        if count(self, axes) == 0 {
            let defined = matches!(op, ReduceOp::Sum | ReduceOp::Prod) || dtype == DType::Bool;
            ensure!(defined, Shape, "{NO_EXTREME}");
            return Array::primitive(Op::Literal(op.identity(dtype)), &[], &shape, dtype);
        }
        let reduced_axes: Dims = (0..self.ndim()).filter(|&axis| shape[axis] != self.dim(axis)).collect();
        if reduced_axes.is_empty() {
            return self.cast(dtype);
        }
        let wide = self.cast(working_type(dtype))?;
        Array::primitive(Op::Reduce(op, reduced_axes), &[&wide], &shape, wide.dtype())?.cast(dtype)
    }
}

type Reduction<'a> = dyn Fn(&Array, &[usize]) -> Result<Array> + 'a;

const NO_EXTREME: &str = "an empty axis has no smallest or largest element";

/// The type of a reduction over elements of `dtype`.
pub(super) fn combined_type(op: ReduceOp, dtype: DType) -> DType {
    match (op, dtype) {
        (ReduceOp::Sum | ReduceOp::Prod, DType::Bool | DType::I8 | DType::I16) => DType::I32,
        (ReduceOp::Sum | ReduceOp::Prod, DType::U8 | DType::U16) => DType::U32,
        _ => dtype,
    }
}

/// How many elements are reduced into each result.
fn count(x: &Array, axes: &[usize]) -> usize {
    axes.iter().map(|&axis| x.dim(axis)).product()
}

/// The sum over the count minus `ddof`.
fn mean(x: &Array, axes: &[usize], ddof: usize) -> Result<Array> {
    Ok(x.reduce(ReduceOp::Sum, axes)? / literal(count(x, axes).saturating_sub(ddof) as f64))
}

fn variance(x: &Array, axes: &[usize], ddof: usize) -> Result<Array> {
    mean(&(x - mean(x, axes, 0)?).abs_squared(), axes, ddof)
}

/// The largest element, for a shift that keeps exponentials in range. It cancels out, so it has no derivative.
fn max_for_shift(x: &Array, axes: &[usize]) -> Result<Array> {
    let op = if count(x, axes) == 0 { ReduceOp::Sum } else { ReduceOp::Max };
    Ok(x.reduce(op, axes)?.stop_gradient())
}

fn logsumexp(x: &Array, axes: &[usize]) -> Result<Array> {
    let max = max_for_shift(x, axes)?;
    let shift = r#where(&max.isfinite(), &max, literal(0));
    Ok((x - &shift).exp().reduce(ReduceOp::Sum, axes)?.log() + shift)
}

fn first_extreme(x: &Array, op: ReduceOp, axes: &[usize]) -> Result<Array> {
    ensure!(count(x, axes) > 0, Shape, "{NO_EXTREME}");
    let searched: Dims = (0..x.ndim()).map(|axis| if axes.contains(&axis) { x.dim(axis) } else { 1 }).collect();
    let mut found = x.equal(x.reduce(op, axes)?);
    if x.dtype().is_float() {
        found |= x.isnan();
    }
    r#where(&found, Array::positions(&searched)?, literal(f64::INFINITY)).reduce(ReduceOp::Min, axes)
}
