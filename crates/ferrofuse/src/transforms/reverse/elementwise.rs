//! Derivatives of the element-wise primitives. Those of several steps work in `f32` for half types and round once.

use std::f64::consts::FRAC_2_SQRT_PI;

use ferrofuse_ir::{BinaryOp, UnaryOp};

use super::TapeNode;
use crate::error::bail;
use crate::graph::Op;
use crate::ops::working_type;
use crate::transforms::tape::zeros_for;
use crate::{Array, Result, r#where};

/// The cotangent of `x`, where `y = op(x)` has the cotangent `g`.
pub(super) fn unary(op: UnaryOp, x: &Array, y: &Array, g: &Array) -> Result<Array> {
    let dtype = g.dtype();
    let [x, y, g] = &[x, y, g].map(|array| array.astype(working_type(dtype)));
    let pulled = match op {
        UnaryOp::Neg => -g,
        UnaryOp::Abs => r#where(&x.greater(0), g, r#where(&x.less(0), -g, 0)),
        UnaryOp::Sqrt => g / (y + y),
        UnaryOp::Rsqrt => g * (y * y * y * -0.5),
        UnaryOp::Exp => g * y,
        UnaryOp::Expm1 => g * x.exp(),
        UnaryOp::Log => g / x,
        UnaryOp::Log1p => g / (x + 1),
        UnaryOp::Sin => g * x.cos(),
        UnaryOp::Cos => -g * x.sin(),
        UnaryOp::Tanh => g * (1.0 - y * y),
        UnaryOp::Sigmoid => g * (y * (1.0 - y)),
        UnaryOp::Erf => g * ((-(x * x)).exp() * FRAC_2_SQRT_PI),
        UnaryOp::Not | UnaryOp::Floor | UnaryOp::Ceil | UnaryOp::Round => bail!(Transform, "{op:?} has no derivative"),
    };
    pulled.cast(dtype)
}

/// The cotangent of the operand with this index. Equal operands of a minimum or maximum get half each.
pub(super) fn binary(op: BinaryOp, node: TapeNode, index: usize, g: &Array) -> Result<Array> {
    let (own, other) = (node.input(index), node.input(1 - index));
    match (op, index) {
        (BinaryOp::Add, _) | (BinaryOp::Sub | BinaryOp::Rem, 0) => Ok(g.clone()),
        (BinaryOp::Sub, _) => Ok(-g),
        (BinaryOp::Mul, _) => Ok(g * other),
        (BinaryOp::Div, 0) => Ok(g / other),
        (BinaryOp::Min, _) => Ok(r#where(&other.less(own), 0, r#where(&own.equal(other), g * 0.5, g))),
        (BinaryOp::Max, _) => Ok(r#where(&own.less(other), 0, r#where(&own.equal(other), g * 0.5, g))),
        _ => {
            let wide = |array: &Array| array.astype(working_type(g.dtype()));
            let partial =
                partial_derivative(op, index, &wide(node.input(0)), &wide(node.input(1)), &wide(node.array()))?;
            (wide(g) * partial).cast(g.dtype())
        }
    }
}

/// The derivative of `y = op(a, b)` by one operand.
fn partial_derivative(op: BinaryOp, index: usize, a: &Array, b: &Array, y: &Array) -> Result<Array> {
    Ok(match (op, index) {
        (BinaryOp::Div, _) => -(y / b),
        (BinaryOp::Rem, _) => Array::primitive(Op::Unary(UnaryOp::Round), &[&((y - a) / b)], y.shape(), y.dtype())?,
        (BinaryOp::Pow, 0) => {
            // The derivative of a⁰ is 0 at a = 0 too, where a⁻¹ would make it NaN.
            let lower = r#where(&(a.equal(0) & b.equal(0)), b, b - 1);
            b * Array::primitive(Op::Binary(BinaryOp::Pow), &[a, &lower], y.shape(), y.dtype())?
        }
        (BinaryOp::Pow, _) => y * r#where(&a.equal(0), 1, a).log(),
        (BinaryOp::Atan2, 0) => b / (a * a + b * b),
        (BinaryOp::Atan2, _) => -a / (a * a + b * b),
        _ => bail!(Transform, "{op:?} has no derivative"),
    })
}

pub(super) fn select(condition: &Array, index: usize, g: &Array) -> Result<Array> {
    let zeros = zeros_for(g)?;
    Ok(if index == 1 { r#where(condition, g, zeros) } else { r#where(condition, zeros, g) })
}
