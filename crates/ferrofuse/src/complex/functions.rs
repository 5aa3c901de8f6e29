//! Arithmetic and the elementary functions of `z = a + bi`, in terms of `a` and `b`. Branch cuts are NumPy's.

use ferrofuse_ir::{BinaryOp, UnaryOp};

use super::join;
use crate::error::bail;
use crate::ops::literal;
use crate::{Array, DType, Result, r#where};

pub(super) fn unary(op: UnaryOp, z: &Array) -> Result<Array> {
    let (a, b) = (&z.part(0)?, &z.part(1)?);
    match op {
        UnaryOp::Abs => hypot(a, b).checked(),
        UnaryOp::Sqrt => sqrt(a, b),
        UnaryOp::Rsqrt => sqrt(a, b)?.reciprocal().checked(),
        UnaryOp::Exp => join([b.cos(), b.sin()].map(|part| part * a.exp())),
        UnaryOp::Expm1 => {
            let versine = (b * literal(0.5)).sin().square() * literal(2);
            join([a.expm1() * b.cos() - versine, a.exp() * b.sin()])
        }
        UnaryOp::Log => join([hypot(a, b).log(), b.arctan2(a)]),
        UnaryOp::Log1p => {
            let (shifted, near_zero) = (a + literal(1), (a * (a + literal(2)) + b * b).log1p() * literal(0.5));
            join([r#where(&hypot(a, b).less(literal(0.5)), near_zero, hypot(&shifted, b).log()), b.arctan2(shifted)])
        }
        UnaryOp::Sin => join([a.sin() * b.cosh(), a.cos() * b.sinh()]),
        UnaryOp::Cos => join([a.cos() * b.cosh(), -a.sin() * b.sinh()]),
        UnaryOp::Tanh => {
            // In the half plane where the exponential cannot overflow.
            let sign = r#where(&a.less(literal(0)), literal(-1), a.ones_like());
            let shortfall = scaled(z, &(&sign * literal(-2)))?.expm1();
            scaled(&(&shortfall / (&shortfall + literal(2))).checked()?, &-sign)
        }
        UnaryOp::Sigmoid => (((z * 0.5).tanh() + literal(1)) * 0.5).checked(),
        _ => bail!(DType, "it is not defined for c64"),
    }
}

pub(super) fn binary(op: BinaryOp, z: &Array, w: &Array) -> Result<Array> {
    let ([a, b], [c, d]) = (&[z.part(0)?, z.part(1)?], &[w.part(0)?, w.part(1)?]);
    match op {
        BinaryOp::Mul => join([a * c - b * d, a * d + b * c]),
        BinaryOp::Div => {
            let scale = scale(c, d);
            let (c, d) = (&(c / &scale), &(d / &scale));
            join([a * c + b * d, b * c - a * d].map(|part| part / (c * c + d * d) / &scale))
        }
        BinaryOp::Pow => {
            let vanishes = z.equal(literal(0)) & (c.greater(literal(0)) | w.equal(literal(0)));
            let power = (w * r#where(&vanishes, literal(1), z).log()).exp();
            r#where(&vanishes, w.equal(literal(0)), power).checked()
        }
        BinaryOp::Eq => (a.equal(c) & b.equal(d)).checked(),
        BinaryOp::Ne => (a.not_equal(c) | b.not_equal(d)).checked(),
        _ => bail!(DType, "it is not defined for c64"),
    }
}

fn scaled(z: &Array, factor: &Array) -> Result<Array> {
    join([z.part(0)? * factor, z.part(1)? * factor])
}

/// A divisor that keeps the squares of two parts in range. It cancels out, so it has no derivative.
fn scale(a: &Array, b: &Array) -> Array {
    let larger = a.abs().maximum(b.abs()).stop_gradient();
    r#where(&(larger.equal(literal(0)) | larger.isinf()), literal(1), larger)
}

/// `√(a² + b²)` without overflow, and with the derivative 0 at 0.
fn hypot(a: &Array, b: &Array) -> Array {
    let scale = scale(a, b);
    let squares = (a / &scale).square() + (b / &scale).square();
    let is_zero = squares.equal(literal(0));
    r#where(&is_zero, literal(0), r#where(&is_zero, literal(1), squares).sqrt() * scale)
}

/// Takes the root of the larger part, and gets the other from it by division, so that nothing cancels.
fn sqrt(a: &Array, b: &Array) -> Result<Array> {
    let (is_left, is_below) = (a.less(literal(0)), b.stop_gradient().bitcast(DType::I32).less(literal(0)));
    let larger = (hypot(a, b) * literal(0.5) + r#where(&is_left, -a, a) * literal(0.5)).sqrt();
    let smaller = b / r#where(&larger.equal(literal(0)), literal(1), &larger + &larger);
    let signed = |part: &Array| r#where(&is_below, -part, part);
    join([r#where(&is_left, signed(&smaller), &larger), r#where(&is_left, signed(&larger), &smaller)])
}
