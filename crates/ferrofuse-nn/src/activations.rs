//! Activation functions, with PyTorch's definitions. Half types are computed in `f32` and rounded once.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use ferrofuse::{Array, r#where};

use crate::numbers::op_in_full_precision;

/// `max(x, 0)`, with a slope of 0 at 0.
#[track_caller]
pub fn relu(x: &Array) -> Array {
    r#where(&x.less_equal(0), 0, x)
}

/// [`relu`], cut off at 6.
#[track_caller]
pub fn relu6(x: &Array) -> Array {
    r#where(&x.greater_equal(6), 6, relu(x))
}

/// `x` above 0, and `slope · x` elsewhere.
#[track_caller]
pub fn leaky_relu(x: &Array, slope: f64) -> Array {
    r#where(&x.greater(0), x, x * slope)
}

/// `x` above 0, and `alpha · (eˣ - 1)` elsewhere.
#[track_caller]
pub fn elu(x: &Array, alpha: f64) -> Array {
    // The branch that is not taken must not overflow, or its gradient would be 0 times infinity.
    op_in_full_precision("elu", x, |x| r#where(&x.greater(0), x, r#where(&x.greater(0), 0, x).expm1() * alpha))
}

/// `x · Φ(x)`, with the distribution function of the standard normal.
#[track_caller]
pub fn gelu(x: &Array) -> Array {
    op_in_full_precision("gelu", x, |x| x * 0.5 * (1.0 + (x * FRAC_1_SQRT_2).erf()))
}

/// The approximation of [`gelu`] by a hyperbolic tangent.
#[track_caller]
pub fn gelu_tanh(x: &Array) -> Array {
    op_in_full_precision("gelu_tanh", x, |x| x * 0.5 * (1.0 + ((x + x * x * x * 0.044715) * FRAC_2_PI.sqrt()).tanh()))
}

/// `x · sigmoid(x)`.
#[track_caller]
pub fn silu(x: &Array) -> Array {
    op_in_full_precision("silu", x, |x| x * x.sigmoid())
}

/// `ln(1 + eˣ)`.
#[track_caller]
pub fn softplus(x: &Array) -> Array {
    x.logaddexp(0)
}

/// `x · tanh(softplus(x))`.
#[track_caller]
pub fn mish(x: &Array) -> Array {
    op_in_full_precision("mish", x, |x| x * softplus(x).tanh())
}

/// `x · relu6(x + 3) / 6`.
#[track_caller]
pub fn hardswish(x: &Array) -> Array {
    op_in_full_precision("hardswish", x, |x| x * relu6(&(x + 3.0)) / 6.0)
}

/// The first half of the last axis, times the sigmoid of the second.
#[track_caller]
pub fn glu(x: &Array) -> Array {
    op_in_full_precision("glu", x, |x| {
        let [value, gate] = x.split(-1);
        value * gate.sigmoid()
    })
}
