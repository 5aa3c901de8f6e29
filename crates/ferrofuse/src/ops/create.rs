//! Creation ops: constants, ranges and grids.

use ferrofuse_ir::Scalar;

use super::helpers::example;
use super::promote::{AsTerm, Operand, Term, arrays_among, literal, working_type};
use crate::error::ensure;
use crate::graph::Op;
use crate::{Array, DType, Element, Result, Shape, element, shape, r#where};

impl Array {
    /// An array of zeros. Like every op, it takes memory only once it is evaluated.
    #[doc = example!("assert_eq!(Array::zeros(&[2], DType::F32).to_vec::<f32>()?, [0.0, 0.0]);")]
    #[track_caller]
    pub fn zeros(shape: impl Shape, dtype: DType) -> Array {
        filled_with_literal("zeros", 0, &shape, dtype)
    }

    /// An array of ones.
    #[doc = example!("assert_eq!(Array::ones(&[2], DType::U8).to_vec::<u8>()?, [1, 1]);")]
    #[track_caller]
    pub fn ones(shape: impl Shape, dtype: DType) -> Array {
        filled_with_literal("ones", 1, &shape, dtype)
    }

    /// An array with one value everywhere, of that value's type.
    #[doc = example!("assert_eq!(Array::full(&[2], 7.0f32).to_vec::<f32>()?, [7.0, 7.0]);")]
    #[track_caller]
    pub fn full<T: Element>(shape: impl Shape, value: T) -> Array {
        filled_with_constant("full", element::scalar(value), &shape)
    }

    /// An array with no axes.
    #[doc = example!("assert_eq!(Array::scalar(7).item::<i32>()?, 7);")]
    #[track_caller]
    pub fn scalar<T: Element>(value: T) -> Array {
        filled_with_constant("scalar", element::scalar(value), &&[0usize; 0])
    }

    /// The integers from 0 up to, but excluding, `count`: as `i32`, or as `i64` if there are 2³¹ or more.
    #[doc = example!("assert_eq!(Array::arange(3).to_vec::<i32>()?, [0, 1, 2]);")]
    #[track_caller]
    pub fn arange(count: usize) -> Array {
        Array::op("arange", &[], || Array::indices_along(&[count], 0))
    }

    /// The numbers from `start` up to, but excluding, `stop`, `step` apart.
    #[doc = example!("assert_eq!(Array::arange_step(5, 0, -2).to_vec::<i32>()?, [5, 3, 1]);")]
    #[track_caller]
    pub fn arange_step<T: Element>(start: T, stop: T, step: T) -> Array {
        Array::op("arange_step", &[], || range(element::scalar(start), element::scalar(stop), element::scalar(step)))
    }

    /// `count` evenly spaced floats from `start` to `stop`, both included.
    #[doc = example!("assert_eq!(Array::linspace(0.0, 1.0, 3, DType::F32).to_vec::<f32>()?, [0.0, 0.5, 1.0]);")]
    #[track_caller]
    pub fn linspace(start: f64, stop: f64, count: usize, dtype: DType) -> Array {
        Array::op("linspace", &[], || {
            ensure!(dtype.is_float(), DType, "the type must be a float, not {dtype}");
            let (positions, last) = (Array::positions(&[count])?, count.max(2) - 1);
            let step = (stop - start) / last as f64;
            let from = |end: f64, steps: &Array| steps.astype(working_type(dtype)) * step + end;
            // Each half counts from its own end, so that both ends are exact.
            r#where(&positions.less_equal(last / 2), from(start, &positions), from(stop, &(&positions - last)))
                .cast(dtype)
        })
    }

    /// Zeros with this array's shape, type and device.
    #[doc = example!("assert_eq!(Array::arange(2).zeros_like().to_vec::<i32>()?, [0, 0]);")]
    #[track_caller]
    pub fn zeros_like(&self) -> Array {
        self.filled("zeros_like", literal(0).term())
    }

    /// Ones with this array's shape, type and device.
    #[doc = example!("assert_eq!(Array::arange(2).ones_like().to_vec::<i32>()?, [1, 1]);")]
    #[track_caller]
    pub fn ones_like(&self) -> Array {
        self.filled("ones_like", literal(1).term())
    }

    /// A value converted to this array's type and broadcast to its shape, on its device.
    #[doc = example!("assert_eq!(Array::arange(2).full_like(7).to_vec::<i32>()?, [7, 7]);")]
    #[track_caller]
    pub fn full_like(&self, value: impl Operand) -> Array {
        self.filled("full_like", value.term())
    }

    #[track_caller]
    #[inline(never)]
    fn filled(&self, name: &'static str, value: Term) -> Array {
        let inputs = arrays_among(&[self.term(), value]);
        Array::op(name, &inputs, || Ok(value.spread(self.shape(), self.dtype())?.into_owned()))
    }

    /// An integer that kernels may embed in their code.
    #[inline(never)]
    pub(crate) fn literal(value: i64, shape: &[usize], dtype: DType) -> Result<Array> {
        Array::primitive(Op::Literal(Scalar::from_i128(dtype, value.into())), &[], shape, dtype)
    }

    /// Each element's row-major position, as `i32` if that holds their count and else as `i64`.
    #[inline(never)]
    pub(crate) fn positions(shape: &[usize]) -> Result<Array> {
        let count = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size));
        Array::primitive(Op::Iota, &[], shape, if count <= i32::MAX as usize { DType::I32 } else { DType::I64 })
    }

    /// Each element's index along one axis, of the type that [`Array::positions`] gives that axis.
    #[inline(never)]
    pub(crate) fn indices_along(shape: &[usize], axis: usize) -> Result<Array> {
        let mut column = vec![1; shape.len() - axis];
        column[0] = shape[axis];
        Array::positions(&column)?.spread(shape)
    }
}

#[track_caller]
#[inline(never)]
fn filled_with_literal(name: &'static str, value: i64, shape: &dyn Shape, dtype: DType) -> Array {
    Array::op(name, &[], || Array::literal(value, &shape::sizes(shape)?, dtype))
}

#[track_caller]
#[inline(never)]
fn filled_with_constant(name: &'static str, value: Scalar, shape: &dyn Shape) -> Array {
    Array::op(name, &[], || Array::primitive(Op::Constant(value), &[], &shape::sizes(shape)?, value.dtype()))
}

fn range(start: Scalar, stop: Scalar, step: Scalar) -> Result<Array> {
    ensure!(start.dtype() != DType::C64, DType, "complex numbers have no order");
    let dtype = working_type(start.dtype());
    let constant = |value: Scalar| Array::primitive(Op::Constant(value.cast(dtype)), &[], &[], dtype);
    let steps = Array::positions(&[count_steps(start, stop, step)?])?.cast(dtype)?;
    (steps * constant(step)? + constant(start)?).cast(start.dtype())
}

/// How many steps from `start` stay before `stop`.
fn count_steps(start: Scalar, stop: Scalar, step: Scalar) -> Result<usize> {
    let quotient = (stop.to_f64() - start.to_f64()) / step.to_f64();
    ensure!(quotient.is_finite(), Value, "steps of {step:?} do not lead from {start:?} to {stop:?}");
    if step.dtype().is_float() {
        return Ok(quotient.ceil() as usize);
    }
    let distance = (stop.to_i128() - start.to_i128()) * step.to_i128().signum();
    Ok(usize::try_from(distance.max(0).unsigned_abs().div_ceil(step.to_i128().unsigned_abs())).unwrap_or(usize::MAX))
}

/// Views of each array, flattened, on the grid that all of them span. As in NumPy, the first runs along the
/// columns, axis 1, and the second along the rows.
#[doc = example!(
    "let [x, y] = meshgrid([&Array::arange(3), &Array::arange(2)]);",
    "assert_eq!((x + y * 10).to_vec::<i32>()?, [0, 1, 2, 10, 11, 12]);",
)]
#[track_caller]
pub fn meshgrid<const N: usize>(arrays: [&Array; N]) -> [Array; N] {
    let swap = |grid: Array| if N > 1 { grid.swapaxes(0, 1) } else { grid };
    Array::ops("meshgrid", &arrays, || Ok(meshgrid_ij(arrays).map(swap)))
}

/// [`meshgrid`] with array `i` along axis `i`: NumPy's `indexing="ij"`.
#[doc = example!(
    "let [i, j] = meshgrid_ij([&Array::arange(3), &Array::arange(2)]);",
    "assert_eq!((i + j * 10).to_vec::<i32>()?, [0, 10, 1, 11, 2, 12]);",
)]
#[track_caller]
pub fn meshgrid_ij<const N: usize>(arrays: [&Array; N]) -> [Array; N] {
    let shape = arrays.map(Array::size);
    let column = |axis: usize| [&shape[axis..=axis], &vec![1; N - 1 - axis]].concat();
    let grid = |axis: usize| arrays[axis].reshape(column(axis)).broadcast_to(&shape[..]);
    Array::ops("meshgrid_ij", &arrays, || Ok(std::array::from_fn(grid)))
}

/// A vector: `Array::from([1.0f32, 2.0])`.
impl<T: Element, const N: usize> From<[T; N]> for Array {
    #[track_caller]
    fn from(values: [T; N]) -> Array {
        Array::from_slice(&values, &[N])
    }
}

/// A matrix from its rows: `Array::from([[1, 2], [3, 4]])`.
impl<T: Element, const M: usize, const N: usize> From<[[T; N]; M]> for Array {
    #[track_caller]
    fn from(rows: [[T; N]; M]) -> Array {
        Array::from_slice(rows.as_flattened(), &[M, N])
    }
}
