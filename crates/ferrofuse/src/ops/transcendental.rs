//! Roots, and the exponential, trigonometric and hyperbolic families. Integers and bools give `f32`.

use std::f64::consts::{FRAC_1_SQRT_2, LN_2, LN_10, LOG2_E, PI};

use ferrofuse_ir::{BinaryOp, Scalar, UnaryOp};

use super::elementwise::{binary, float_formula, same};
use super::erfinv::erfinv;
use super::helpers::example;
use super::promote::{AsTerm, Operand, as_float, literal};
use crate::{Array, DType, r#where};

/// Each entry is a primitive, or a formula that is computed in at least `f32`, and then one argument with its result.
macro_rules! float_functions {
    ($($(#[$doc:meta])* $name:ident => $kind:ident($how:expr), $input:literal gives $result:literal;)+) => {$(
        $(#[$doc])*
        #[doc = example!(
            concat!("let y = Array::scalar(", stringify!($input), "f32).", stringify!($name), "();"),
            concat!("assert!(y.allclose(", stringify!($result), ").item::<bool>()?);"),
        )]
        #[track_caller]
        pub fn $name(&self) -> Array {
            $kind(stringify!($name), self, $how)
        }
    )+};
}

#[track_caller]
#[inline(never)]
fn primitive(name: &'static str, x: &Array, op: UnaryOp) -> Array {
    Array::op(name, &[x], || x.as_floats()?.unary(op))
}

#[track_caller]
#[inline(never)]
fn formula(name: &'static str, x: &Array, formula: fn(&Array) -> Array) -> Array {
    Array::op(name, &[x], || x.in_working_float(|x| Ok(formula(x))))
}

impl Array {
    float_functions! {
        /// The square root.
        sqrt => primitive(UnaryOp::Sqrt), 9.0 gives 3.0;
        /// One over the square root.
        rsqrt => primitive(UnaryOp::Rsqrt), 4.0 gives 0.5;
        /// `eˣ`.
        exp => primitive(UnaryOp::Exp), 2.0 gives 7.389056;
        /// `2ˣ`.
        exp2 => formula(|x| binary("exp2", BinaryOp::Pow, [literal(2).term(), x.term()], same)), 3.0 gives 8.0;
        /// `eˣ - 1`, accurate near 0.
        expm1 => primitive(UnaryOp::Expm1), 0.001 gives 0.0010005;
        /// The natural logarithm.
        log => primitive(UnaryOp::Log), 3.0 gives 1.098612;
        /// The logarithm to base 2, exact for powers of 2.
        log2 => formula(log2), 8.0 gives 3.0;
        /// The logarithm to base 10.
        log10 => formula(|x| x.log() / literal(LN_10)), 100.0 gives 2.0;
        /// `ln(1 + x)`, accurate near 0.
        log1p => primitive(UnaryOp::Log1p), 0.001 gives 0.0009995;
        /// `1 / (1 + e⁻ˣ)`.
        sigmoid => primitive(UnaryOp::Sigmoid), 1.0 gives 0.731059;
        /// The error function.
        erf => primitive(UnaryOp::Erf), 1.0 gives 0.842701;
        /// The inverse of [`Array::erf`].
        erfinv => formula(erfinv), 0.5 gives 0.476936;

        /// The sine of an angle in radians.
        sin => primitive(UnaryOp::Sin), 1.0 gives 0.841471;
        /// The cosine of an angle in radians.
        cos => primitive(UnaryOp::Cos), 1.0 gives 0.540302;
        /// The tangent of an angle in radians.
        tan => formula(|x| x.sin() / x.cos()), 1.0 gives 1.557408;
        /// The inverse sine, from `-π/2` to `π/2`.
        arcsin => formula(|x| x.arctan2(sqrt_one_minus_square(x))), 0.6 gives 0.643501;
        /// The inverse cosine, from 0 to `π`.
        arccos => formula(|x| sqrt_one_minus_square(x).arctan2(x)), 0.6 gives 0.927295;
        /// The inverse tangent, from `-π/2` to `π/2`.
        arctan => formula(|x| x.arctan2(literal(1))), 2.0 gives 1.107149;
        /// Radians as degrees.
        degrees => formula(|x| x * literal(180.0 / PI)), 1.0 gives 57.29578;
        /// Degrees as radians.
        radians => formula(|x| x * literal(PI / 180.0)), 120.0 gives 2.094395;

        /// The hyperbolic sine.
        sinh => formula(sinh), 1.0 gives 1.175201;
        /// The hyperbolic cosine.
        cosh => formula(cosh), 1.0 gives 1.543081;
        /// The hyperbolic tangent.
        tanh => primitive(UnaryOp::Tanh), 1.0 gives 0.761594;
        /// The inverse hyperbolic sine.
        arcsinh => formula(arcsinh), 1.0 gives 0.881374;
        /// The inverse hyperbolic cosine.
        arccosh => formula(|x| arcsinh(&half(&(x - literal(1))).sqrt()) * literal(2)), 2.0 gives 1.316958;
        /// The inverse hyperbolic tangent.
        arctanh => formula(|x| half(&(x.log1p() - (-x).log1p()))), 0.5 gives 0.549306;
    }

    /// The angle of each point `(x, self)`, from `-π` to `π`.
    #[doc = example!("assert!(Array::scalar(1.0f32).arctan2(-1.0).degrees().allclose(135.0).item::<bool>()?);")]
    #[track_caller]
    pub fn arctan2(&self, x: impl Operand) -> Array {
        binary("arctan2", BinaryOp::Atan2, [self.term(), x.term()], as_float)
    }

    /// `ln(eᵃ + eᵇ)` of each pair, without overflow.
    #[doc = example!("assert!(Array::scalar(900.0f32).logaddexp(900.0).allclose(900.6931).item::<bool>()?);")]
    #[track_caller]
    pub fn logaddexp(&self, other: impl Operand) -> Array {
        float_formula("logaddexp", [self.term(), other.term()], logaddexp)
    }
}

fn half(x: &Array) -> Array {
    x * literal(0.5)
}

/// `√(1 - x²)`, accurate near 1 and -1.
fn sqrt_one_minus_square(x: &Array) -> Array {
    ((literal(1) - x) * (literal(1) + x)).sqrt()
}

/// Extracts the nearest power of 2 from the exponent bits first, so that powers of 2 are exact.
fn log2(x: &Array) -> Array {
    if x.is_complex() {
        return x.log() * literal(LOG2_E);
    }
    let (integer, fraction_bits, bias) =
        if x.dtype() == DType::F64 { (DType::I64, 52, 1023) } else { (DType::I32, 23, 127) };
    let lowest = Scalar::from_f64(x.dtype(), FRAC_1_SQRT_2).bits() as f64;
    let exponent = (x.stop_gradient().abs().bitcast(integer) - literal(lowest)) >> literal(fraction_bits);
    let exponent = exponent.clip(literal(1 - bias), literal(bias - 1));
    let inverse_power = ((literal(bias) - &exponent) << literal(fraction_bits)).bitcast(x.dtype());
    (x * inverse_power).log() * literal(LOG2_E) + exponent
}

/// `2 sinh(x/2) cosh(x/2)`, which is accurate near 0 and overflows no sooner than the result.
fn sinh(x: &Array) -> Array {
    let (up, down) = (half(x).expm1(), (-half(x)).expm1());
    (&up - &down) * (half(&(up + down)) + literal(1))
}

/// `1 + 2 sinh²(x/2)`.
fn cosh(x: &Array) -> Array {
    let difference = half(x).expm1() - (-half(x)).expm1();
    half(&difference) * difference + literal(1)
}

fn arcsinh(x: &Array) -> Array {
    // Unlike `abs`, multiplying by a sign keeps the derivative at 0.
    let sign = r#where(&x.less(literal(0)), literal(-1), x.ones_like());
    let magnitude = x * &sign;
    // Where the square would overflow, the result is ln(2 |x|).
    let huge = magnitude.greater(literal(1e18));
    let square = r#where(&huge, literal(0), &magnitude).square();
    let result = (magnitude + &square / ((&square + literal(1)).sqrt() + literal(1))).log1p();
    r#where(&huge, &result + literal(LN_2), &result) * sign
}

/// Orders each pair with `where`, which unlike `maximum` and `abs` leaves all derivatives right at a tie.
fn logaddexp(a: &Array, b: &Array) -> Array {
    let first = a.greater(b);
    let (high, low) = (r#where(&first, a, b), r#where(&first, b, a));
    let gap = r#where(&(a.equal(b) & a.isinf()), literal(0), low - &high);
    high + gap.exp().log1p()
}
