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

    /// Each element's index along one axis, as `i32` if that holds them all and else as `i64`.
    pub(crate) fn indices_along(shape: &[usize], axis: usize) -> Result<Array> {
        let dtype = if shape[axis] <= i32::MAX as usize { DType::I32 } else { DType::I64 };
        let mut column = vec![1; shape.len() - axis];
        column[0] = shape[axis];
        Array::primitive(Op::Iota, &[], &column, dtype)?.spread(shape)
    }
}
