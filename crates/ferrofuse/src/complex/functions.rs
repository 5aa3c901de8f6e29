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
        UnaryOp::Exp => join([b.cos() * a.exp(), times_sine(&a.exp(), b)]),
        UnaryOp::Expm1 => {
            let versine = (b * literal(0.5)).sin().square() * literal(2);
            join([a.expm1() * b.cos() - versine, times_sine(&a.exp(), b)])
        }
        UnaryOp::Log => join([hypot(a, b).log(), b.arctan2(a)]),
        UnaryOp::Log1p => {
            let shifted = a + literal(1);
            let near_zero = (a * (a + literal(2)) + b * b).log1p() * literal(0.5);
            let real = r#where(&hypot(a, b).less(literal(0.5)), near_zero, hypot(&shifted, b).log());
            join([real, b.arctan2(shifted)])
        }
        UnaryOp::Sin => join([a.sin() * b.cosh(), a.cos() * b.sinh()]),
        UnaryOp::Cos => join([a.cos() * b.cosh(), -a.sin() * b.sinh()]),
        UnaryOp::Tanh => {
            // `tanh z = -m / (m + 2)` with `m = expm1(-2z)`, in the half plane where that cannot overflow.
            let sign = r#where(&a.less(literal(0)), literal(-1), a.ones_like());
            let m = scaled(z, &(&sign * literal(-2)))?.expm1();
            scaled(&(&m / (&m + literal(2))).checked()?, &-sign)
        }
        UnaryOp::Sigmoid => {
            // `eᶻ / (1 + eᶻ)` in the left half plane and `1 / (1 + e⁻ᶻ)` in the right, so nothing overflows or cancels.
            let is_left = a.less(literal(0));
            let small = r#where(&is_left, z, -z).exp();
            (r#where(&is_left, &small, literal(1)) / (&small + literal(1))).checked()
        }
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
            let is_power_of_zero = z.equal(literal(0)) & (c.greater(literal(0)) | w.equal(literal(0)));
            let power = (w * r#where(&is_power_of_zero, literal(1), z).log()).exp();
            r#where(&is_power_of_zero, w.equal(literal(0)), power).checked()
        }
        BinaryOp::Eq => (a.equal(c) & b.equal(d)).checked(),
        BinaryOp::Ne => (a.not_equal(c) | b.not_equal(d)).checked(),
        _ => bail!(DType, "it is not defined for c64"),
    }
}

fn scaled(z: &Array, factor: &Array) -> Result<Array> {
    join([z.part(0)? * factor, z.part(1)? * factor])
}

/// `magnitude · sin b`, which on the real axis is 0 even if the magnitude has overflowed.
fn times_sine(magnitude: &Array, b: &Array) -> Array {
    r#where(&(b.equal(literal(0)) & magnitude.isinf()), literal(0), magnitude) * b.sin()
}

/// `arctan2(b, a)`, with the derivative 0 at 0.
pub(super) fn angle(a: &Array, b: &Array) -> Array {
    let is_zero = a.equal(literal(0)) & b.equal(literal(0));
    let at_zero = b.stop_gradient().arctan2(a.stop_gradient());
    r#where(&is_zero, at_zero, b.arctan2(r#where(&is_zero, literal(1), a)))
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
