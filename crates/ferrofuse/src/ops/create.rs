//! Arrays made from nothing.

use ferrofuse_ir::Scalar;

use crate::graph::Op;
use crate::{Array, DType, Element, Result, Shape, element, shape};

impl Array {
    /// An array of zeros. Like every op, it takes memory only once it is evaluated.
    #[track_caller]
    pub fn zeros(shape: impl Shape, dtype: DType) -> Array {
        Array::op("zeros", &[], || Array::literal(0, &shape::sizes(shape)?, dtype))
    }

    /// An array of ones.
    #[track_caller]
    pub fn ones(shape: impl Shape, dtype: DType) -> Array {
        Array::op("ones", &[], || Array::literal(1, &shape::sizes(shape)?, dtype))
    }

    /// An array with one value everywhere, of that value's type.
    #[track_caller]
    pub fn full<T: Element>(shape: impl Shape, value: T) -> Array {
        let value = element::scalar(value);
        Array::op("full", &[], || Array::primitive(Op::Constant(value), &[], &shape::sizes(shape)?, T::DTYPE))
    }

    /// An array with no axes.
    #[track_caller]
    pub fn scalar<T: Element>(value: T) -> Array {
        Array::op("scalar", &[], || Ok(Array::full(&[], value)))
    }

    /// The integers from 0 up to, but without, `count`, as `i32`.
    #[track_caller]
    pub fn arange(count: usize) -> Array {
        Array::op("arange", &[], || Array::indices_along(&[count], 0))
    }

    /// A whole number that kernels may hold in their code.
    pub(crate) fn literal(value: i64, shape: &[usize], dtype: DType) -> Result<Array> {
        Array::primitive(Op::Literal(Scalar::from_i128(dtype, value.into())), &[], shape, dtype)
    }

    /// Each element's row-major position, as `i32` if that holds their count and else as `i64`.
    pub(crate) fn positions(shape: &[usize]) -> Result<Array> {
        let count = shape.iter().fold(1usize, |count, &size| count.saturating_mul(size));
        Array::primitive(Op::Iota, &[], shape, if count <= i32::MAX as usize { DType::I32 } else { DType::I64 })
    }

    /// Each element's index along one axis, of the type that [`Array::positions`] gives that axis.
    pub(crate) fn indices_along(shape: &[usize], axis: usize) -> Result<Array> {
        let mut column = vec![1; shape.len() - axis];
        column[0] = shape[axis];
        Array::positions(&column)?.spread(shape)
    }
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
