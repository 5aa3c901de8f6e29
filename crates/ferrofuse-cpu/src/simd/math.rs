//! Elementary functions of vectors, each within a few units in the last place. No lane affects another.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI, FRAC_2_SQRT_PI, FRAC_PI_2, LOG2_E};

use super::macros::unrolled;
use super::vector::{MANTISSA_BITS, MAX_LANES, ROUNDER, SIGN, Vector, power_of_two};

/// ln 2 in two parts, for Cody-Waite range reduction. The first has so few bits that its multiples are exact.
const LN_2: [f32; 2] = [355.0 / 512.0, -2.121_944_4e-4];
/// π/2 in three parts.
const QUARTER_TURN: [f32; 3] = [FRAC_PI_2, -4.371_139e-8, -1.715_124_5e-15];
/// Below this angle, three parts of π/2 are enough.
const LARGEST_ANGLE: f32 = 1_200_000.0;

/// Taylor series: `(eʳ - 1 - r) / r²` in `r`; `(sin r / r - 1) / r²`, `cos r` and `2 (atanh r / r - 1) / r²` in `r²`.
const EXP: [f32; 6] = [1.0 / 2.0, 1.0 / 6.0, 1.0 / 24.0, 1.0 / 120.0, 1.0 / 720.0, 1.0 / 5040.0];
const SIN: [f32; 4] = [-1.0 / 6.0, 1.0 / 120.0, -1.0 / 5040.0, 1.0 / 362_880.0];
const COS: [f32; 6] = [1.0, -1.0 / 2.0, 1.0 / 24.0, -1.0 / 720.0, 1.0 / 40_320.0, -1.0 / 3_628_800.0];
const ATANH: [f32; 4] = [2.0 / 3.0, 2.0 / 5.0, 2.0 / 7.0, 2.0 / 9.0];
/// Least-squares fits: `erf x / x` in `x²` up to 1, and `ln erfc x` in `x - 1` from 1 to 4.
const ERF: [f32; 7] =
    [FRAC_2_SQRT_PI, -0.376_126_26, 0.112_835_97, -0.026_854_329, 5.189_312e-3, -8.018_855e-4, 7.882_497e-5];
const LN_ERFC: [f32; 8] = [
    -1.849_605_6,
    -2.638_967_5,
    -0.843_107_46,
    -0.041_561_04,
    0.010_039_862,
    -2.003_509e-3,
    2.844_873_5e-4,
    -2.057_275_2e-5,
];

/// The polynomial with these coefficients, lowest power first, by Horner's rule.
#[inline(always)]
fn polynomial<V: Vector, const N: usize>(x: V, coefficients: [f32; N]) -> V {
    let mut sum = V::splat(coefficients[N - 1]);
    unrolled!(i < N - 1, max 8, sum = sum.mul_add(x, V::splat(coefficients[N - 2 - i])));
    sum
}

/// `magnitude`, which is not negative, with the sign of `x`.
#[inline(always)]
fn copy_sign<V: Vector>(x: V, magnitude: V) -> V {
    magnitude | (x & V::bits(SIGN))
}

/// Range reduction: `n` and `p` such that `eˣ = 2ⁿ (1 + p)`.
#[inline(always)]
fn reduce_exp<V: Vector>(x: V) -> (V, V) {
    let n = x.mul_add(V::splat(LOG2_E), V::splat(ROUNDER)) - V::splat(ROUNDER);
    let r = n.mul_add(V::splat(-LN_2[1]), n.mul_add(V::splat(-LN_2[0]), x));
    (n, (r * r).mul_add(polynomial(r, EXP), r))
}

#[inline(always)]
pub(crate) fn exp<V: Vector>(x: V) -> V {
    let (n, p) = reduce_exp(x.at_least(V::splat(-104.5)).at_most(V::splat(89.0)));
    (p + V::splat(1.0)).scale(n)
}

/// `eˣ` for `x` up to 0, with 0 for results too small to count in a softmax.
#[inline(always)]
pub(crate) fn exp_nonpositive<V: Vector>(x: V) -> V {
    let (n, p) = reduce_exp(x);
    let scale = power_of_two(n);
    V::select(x.lt(V::splat(-80.0)), V::zero(), p.mul_add(scale, scale))
}

#[inline(always)]
pub(crate) fn expm1<V: Vector>(x: V) -> V {
    let (n, p) = reduce_exp(x.at_least(V::splat(-30.0)).at_most(V::splat(89.0)));
    // Half of the result is computed, because 2ⁿ itself may overflow.
    let scale = power_of_two(n - V::splat(1.0));
    let half = p.mul_add(scale, scale - V::splat(0.5));
    V::select(x.abs().lt(V::splat(1e-10)), x, half + half)
}

#[inline(always)]
pub(crate) fn tanh<V: Vector>(x: V) -> V {
    let magnitude = x.abs().at_most(V::splat(10.0));
    let (n, p) = reduce_exp(magnitude + magnitude);
    let scale = power_of_two(n);
    let exp_m1 = p.mul_add(scale, scale - V::splat(1.0));
    copy_sign(x, exp_m1 / (exp_m1 + V::splat(2.0)))
}

#[inline(always)]
pub(crate) fn sigmoid<V: Vector>(x: V) -> V {
    let (one, small) = (V::splat(1.0), exp(x | V::bits(SIGN)));
    V::select(x.lt(V::zero()), small, one) / (one + small)
}

#[inline(always)]
pub(crate) fn erf<V: Vector>(x: V) -> V {
    let (one, magnitude) = (V::splat(1.0), x.abs().at_most(V::splat(4.0)));
    let near = magnitude * polynomial(magnitude * magnitude, ERF);
    let far = one - exp_nonpositive(polynomial(magnitude - one, LN_ERFC));
    copy_sign(x, V::select(magnitude.lt(one), near, far))
}

#[inline(always)]
pub(crate) fn log<V: Vector>(x: V) -> V {
    let subnormal = x.lt(V::splat(f32::MIN_POSITIVE));
    let normal = V::select(subnormal, x * V::splat((1 << MANTISSA_BITS) as f32), x);
    // `normal = 2ⁿ (1 + f)`, with `1 + f` between √½ and √2.
    let lowest = FRAC_1_SQRT_2.to_bits();
    let moved = normal.add_bits(V::bits(1.0f32.to_bits() - lowest));
    let bias = V::select(subnormal, V::splat((127 + MANTISSA_BITS) as f32), V::splat(127.0));
    let n = moved.shift_right(MANTISSA_BITS).convert_bits() - bias;
    let f = (moved & V::bits((1 << MANTISSA_BITS) - 1)).add_bits(V::bits(lowest)) - V::splat(1.0);
    // `ln(1 + f) = 2 atanh r`, and `2r = f - rf`.
    let r = f / (f + V::splat(2.0));
    let small = r.mul_add(r * r * polynomial(r * r, ATANH) - f, f);
    let result = n.mul_add(V::splat(LN_2[0]), n.mul_add(V::splat(LN_2[1]), small));
    let outside = V::select(x.eq(V::zero()), V::splat(f32::NEG_INFINITY), V::splat(f32::NAN));
    V::select(V::zero().lt(x), V::select(x.eq(V::splat(f32::INFINITY)), x, result), outside)
}

#[inline(always)]
pub(crate) fn log1p<V: Vector>(x: V) -> V {
    let one = V::splat(1.0);
    let sum = one + x;
    let lost = (x - (sum - one)) / sum;
    V::select(sum.eq(one), x, log(sum) + V::select(lost.eq(lost), lost, V::zero()))
}

#[inline(always)]
pub(crate) fn sin<V: Vector>(x: V) -> V {
    V::select(x.eq(V::zero()), x, shifted_sin(x, 0, f32::sin))
}

#[inline(always)]
pub(crate) fn cos<V: Vector>(x: V) -> V {
    shifted_sin(x, 1, f32::cos)
}

/// The sine of `x` plus `quarters` times π/2. Angles too large for the range reduction go to `exact`, lane by lane.
#[inline(always)]
fn shifted_sin<V: Vector>(x: V, quarters: u32, exact: fn(f32) -> f32) -> V {
    let rounded = x.mul_add(V::splat(FRAC_2_PI), V::splat(ROUNDER));
    let back = V::splat(ROUNDER) - rounded;
    let [high, middle, low] = QUARTER_TURN;
    let r = back.mul_add(V::splat(low), back.mul_add(V::splat(middle), back.mul_add(V::splat(high), x)));
    let square = r * r;
    let (sine, cosine) = ((r * square).mul_add(polynomial(square, SIN), r), polynomial(square, COS));
    let quadrant = rounded.add_bits(V::bits(quarters));
    let even = (quadrant & V::bits(1)).convert_bits().eq(V::zero());
    let result = V::select(even, sine, cosine) ^ (quadrant.shift_left(30) & V::bits(SIGN));
    let is_fast = x.abs().lt(V::splat(if V::HAS_FMA { LARGEST_ANGLE } else { 0.0 }));
    if V::all(is_fast) {
        return result;
    }
    V::select(is_fast, result, V::from_array(each_lane([x.to_array(); 2], V::LANES, &|x, _| exact(x))))
}

/// `aᵇ`. Squares and cubes are plain products.
#[inline(always)]
pub(crate) fn pow<V: Vector>(a: V, b: V) -> V {
    let product = V::select(b.eq(V::splat(2.0)), a * a, a * a * a);
    let is_fast = (b - V::splat(2.5)).abs().eq(V::splat(0.5));
    if V::all(is_fast) {
        return product;
    }
    V::select(is_fast, product, V::from_array(each_lane([a.to_array(), b.to_array()], V::LANES, &f32::powf)))
}

#[inline(never)]
fn each_lane([mut a, b]: [[f32; MAX_LANES]; 2], lanes: usize, exact: &dyn Fn(f32, f32) -> f32) -> [f32; MAX_LANES] {
    for (a, b) in a.iter_mut().zip(b).take(lanes) {
        *a = exact(*a, b);
    }
    a
}
