//! The arithmetic of the IR. Each variant's doc is its meaning on every back end.
//!
//! Half-precision operands are widened to `f32`, and each result is rounded back to its own type. Integers wrap. A
//! multiply and an add are never contracted into one rounding, so that fusing two ops changes no bit. Which NaN an
//! operation gives is unspecified, and so is which of two zeros is the smaller.

use crate::{DType, Kind, Scalar};

/// An operation on one value, whose result has the same type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum UnaryOp {
    /// `-x`, for numbers.
    Neg,
    /// `|x|`, for numbers.
    Abs,
    /// Logical for bools, bitwise for integers.
    Not,
    /// The largest whole number not above a float. This and all later variants take floats only.
    Floor,
    /// The smallest whole number not below.
    Ceil,
    /// The nearest whole number, ties to even.
    Round,
    /// `√x`.
    Sqrt,
    /// `1 / √x`.
    Rsqrt,
    /// `eˣ`.
    Exp,
    /// `eˣ - 1`, accurate near 0.
    Expm1,
    /// The natural logarithm.
    Log,
    /// `ln(1 + x)`, accurate near 0.
    Log1p,
    /// The sine, accurate for large arguments too.
    Sin,
    /// The cosine, accurate for large arguments too.
    Cos,
    /// The hyperbolic tangent.
    Tanh,
    /// `1 / (1 + e⁻ˣ)`.
    Sigmoid,
    /// The error function.
    Erf,
}

/// An operation on two values of one type. Comparisons give a bool, the others that same type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum BinaryOp {
    /// `a + b`, for numbers.
    Add,
    /// `a - b`, for numbers.
    Sub,
    /// `a · b`, for numbers.
    Mul,
    /// `a / b`. Integers round toward minus infinity; by zero gives 0, and `MIN / -1` gives `MIN`.
    Div,
    /// The remainder with the sign of `b`, as in NumPy. For integers, by zero gives 0.
    Rem,
    /// `aᵇ`, as C's `pow` for floats. An integer to a negative power is 0, unless it is 1 or -1.
    Pow,
    /// The angle of the point `(b, a)`, for floats.
    Atan2,
    /// The smaller, for any type; NaN if either is.
    Min,
    /// The larger, for any type; NaN if either is.
    Max,
    /// Logical for bools, bitwise for integers.
    And,
    /// Logical for bools, bitwise for integers.
    Or,
    /// Logical for bools, bitwise for integers.
    Xor,
    /// `a << b`, for integers; 0 when `b` is negative or not below the width.
    Shl,
    /// `a >> b`, for integers, keeping the sign; all bits leave when `b` is negative or not below the width.
    Shr,
    /// `a == b`, for any type.
    Eq,
    /// `a != b`, for any type.
    Ne,
    /// `a < b`, for any type.
    Lt,
    /// `a <= b`, for any type.
    Le,
}

/// A way to combine many values into one. The order is the back end's choice, but the same in every run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ReduceOp {
    /// The sum, for numbers.
    Sum,
    /// The product, for numbers.
    Prod,
    /// The smallest; NaN if any is. On bools: all.
    Min,
    /// The largest; NaN if any is. On bools: any.
    Max,
}

impl UnaryOp {
    /// Whether the operation is defined for `dtype`.
    pub fn accepts(self, dtype: DType) -> bool {
        match self {
            UnaryOp::Neg | UnaryOp::Abs => dtype != DType::Bool,
            UnaryOp::Not => !dtype.is_float(),
            _ => dtype.is_float(),
        }
    }
}

impl BinaryOp {
    /// Whether the operation is defined for operands of `dtype`.
    pub fn accepts(self, dtype: DType) -> bool {
        use BinaryOp::*;
        match self {
            Add | Sub | Mul | Div | Rem | Pow => dtype != DType::Bool,
            Atan2 => dtype.is_float(),
            And | Or | Xor => !dtype.is_float(),
            Shl | Shr => dtype.is_integer(),
            Min | Max | Eq | Ne | Lt | Le => true,
        }
    }

    /// Whether the result is a bool whatever the operands are.
    pub fn is_comparison(self) -> bool {
        matches!(self, BinaryOp::Eq | BinaryOp::Ne | BinaryOp::Lt | BinaryOp::Le)
    }
}

impl ReduceOp {
    /// The operation that combines two values.
    pub fn binary(self) -> BinaryOp {
        match self {
            ReduceOp::Sum => BinaryOp::Add,
            ReduceOp::Prod => BinaryOp::Mul,
            ReduceOp::Min => BinaryOp::Min,
            ReduceOp::Max => BinaryOp::Max,
        }
    }

    /// The value that combining leaves unchanged.
    pub fn identity(self, dtype: DType) -> Scalar {
        let value = match self {
            ReduceOp::Sum => 0.0,
            ReduceOp::Max if Kind::of(dtype) == Kind::Bool => 0.0,
            ReduceOp::Prod => 1.0,
            ReduceOp::Min => f64::INFINITY,
            ReduceOp::Max => f64::NEG_INFINITY,
        };
        Scalar::from_f64(dtype, value)
    }
}
