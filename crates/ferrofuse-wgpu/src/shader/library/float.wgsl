// The IR's basic operations on floats, for each type $T and the unsigned type $U of its size.
//
// Shader compilers may fuse and regroup arithmetic, and assume that no NaN occurs; wgpu cannot tell them otherwise.
// So every result passes through `exact`, and special values are found by their bits.

fn decode_$T(bits: $U) -> $T { return bitcast<$T>(bits); }
fn encode_$T(x: $T) -> $U { return bitcast<$U>(x); }

// A float that the compiler knows nothing about, since it cannot know that `args.zero` is zero.
fn opaque_$T(bits: $U) -> $T { return decode_$T(bits ^ $U(args.zero)); }
fn exact_$T(x: $T) -> $T { return opaque_$T(encode_$T(x)); }

fn infinity_$T() -> $T { return opaque_$T(INFINITY_$T); }
fn nan_$T() -> $T { return opaque_$T(INFINITY_$T | ($U(1) << (MANTISSA_$T - 1u))); }

fn magnitude_$T(x: $T) -> $U { return encode_$T(x) & ~SIGN_$T; }
fn has_sign_$T(x: $T) -> bool { return encode_$T(x) >= SIGN_$T; }
fn is_zero_$T(x: $T) -> bool { return magnitude_$T(x) == $U(0); }
fn is_nan_$T(x: $T) -> bool { return magnitude_$T(x) > INFINITY_$T; }
fn is_finite_$T(x: $T) -> bool { return magnitude_$T(x) < INFINITY_$T; }
fn is_normal_$T(x: $T) -> bool { return is_finite_$T(x) && (magnitude_$T(x) >> MANTISSA_$T) != $U(0); }
fn negate_if_$T(x: $T, negate: bool) -> $T { return decode_$T(encode_$T(x) ^ select($U(0), SIGN_$T, negate)); }

// A finite `|x|` is `mantissa · 2^exponent`, with both whole numbers.
fn mantissa_$T(x: $T) -> $U {
    let one = $U(1) << MANTISSA_$T;
    return (encode_$T(x) & (one - $U(1))) | select($U(0), one, is_normal_$T(x));
}
fn exponent_$T(x: $T) -> i32 { return max(i32(u32(magnitude_$T(x) >> MANTISSA_$T)), 1) - BIAS_$T - i32(MANTISSA_$T); }

// `2^n` for a normal result, and `x · 2^n` for twice that range.
fn two_to_$T(n: i32) -> $T { return decode_$T($U(u32(n + BIAS_$T)) << MANTISSA_$T); }
fn scale_$T(x: $T, n: i32) -> $T { return mul_$T(mul_$T(x, two_to_$T(n >> 1u)), two_to_$T(n - (n >> 1u))); }

// An integer that rises with a float that is no NaN. Both zeros have the same.
fn rank_$T(x: $T) -> $U { return select(SIGN_$T + magnitude_$T(x), SIGN_$T - magnitude_$T(x), has_sign_$T(x)); }
fn are_ordered_$T(a: $T, b: $T) -> bool { return !is_nan_$T(a) && !is_nan_$T(b); }

fn eq_$T(a: $T, b: $T) -> bool { return are_ordered_$T(a, b) && rank_$T(a) == rank_$T(b); }
fn ne_$T(a: $T, b: $T) -> bool { return !eq_$T(a, b); }
fn lt_$T(a: $T, b: $T) -> bool { return are_ordered_$T(a, b) && rank_$T(a) < rank_$T(b); }
fn le_$T(a: $T, b: $T) -> bool { return are_ordered_$T(a, b) && rank_$T(a) <= rank_$T(b); }
fn precedes_$T(a: $T, b: $T) -> bool { return !is_nan_$T(a) && (is_nan_$T(b) || rank_$T(a) < rank_$T(b)); }
fn min_$T(a: $T, b: $T) -> $T { return select(a, b, is_nan_$T(b) || lt_$T(b, a)); }
fn max_$T(a: $T, b: $T) -> $T { return select(a, b, is_nan_$T(b) || lt_$T(a, b)); }

fn neg_$T(x: $T) -> $T { return negate_if_$T(x, true); }
fn abs_$T(x: $T) -> $T { return decode_$T(magnitude_$T(x)); }
fn with_sign_of_$T(x: $T, like: $T) -> $T { return negate_if_$T(abs_$T(x), has_sign_$T(like)); }

fn floor_$T(x: $T) -> $T { return with_sign_of_$T(floor(x), x); }
fn ceil_$T(x: $T) -> $T { return with_sign_of_$T(ceil(x), x); }
fn round_$T(x: $T) -> $T { return with_sign_of_$T(nearest_$T(x), x); }

fn add_$T(a: $T, b: $T) -> $T { return exact_$T(a + b); }
fn sub_$T(a: $T, b: $T) -> $T { return exact_$T(a - b); }
fn mul_$T(a: $T, b: $T) -> $T { return exact_$T(a * b); }

// A GPU's f32 division and root are a few units off, and one correction rounds them right. It works on numbers near 1,
// since elsewhere a reciprocal or a residual may vanish.
const CORRECTS_$T = APPROXIMATE_DIVISION && MANTISSA_$T == 23u;

// The sign and the mantissa of a normal float, between 1 and 2.
fn near_one_$T(x: $T) -> $T { return decode_$T((encode_$T(x) & ~INFINITY_$T) | encode_$T($T(1))); }

fn div_$T(a: $T, b: $T) -> $T {
    if !CORRECTS_$T || !is_normal_$T(a) || !is_normal_$T(b) {
        return exact_$T(a / select(b, near_one_$T(b), CORRECTS_$T && is_normal_$T(b) && !is_finite_$T(a)));
    }
    let reciprocal = exact_$T($T(1) / near_one_$T(b));
    let rough = mul_$T(near_one_$T(a), reciprocal);
    let residual = exact_$T(fma(-rough, near_one_$T(b), near_one_$T(a)));
    return scale_$T(exact_$T(fma(residual, reciprocal, rough)), exponent_$T(a) - exponent_$T(b));
}

fn sqrt_$T(x: $T) -> $T {
    if !CORRECTS_$T || !is_normal_$T(x) || has_sign_$T(x) {
        let root = select(exact_$T(sqrt(x)), nan_$T(), has_sign_$T(x));
        return select(root, x, is_zero_$T(x) || encode_$T(x) == INFINITY_$T);
    }
    let twos = exponent_$T(x) + i32(MANTISSA_$T);
    let square = mul_$T(near_one_$T(x), two_to_$T(twos & 1));
    let rough = exact_$T(sqrt(square));
    let residual = exact_$T(fma(-rough, rough, square));
    return mul_$T(exact_$T(fma(residual, $T(0.5) / rough, rough)), two_to_$T(twos >> 1u));
}

fn rsqrt_$T(x: $T) -> $T { return div_$T(exact_$T($T(1)), sqrt_$T(x)); }

// `|a| mod |b|` without rounding, by long division of the mantissas.
fn magnitude_remainder_$T(a: $T, b: $T) -> $T {
    if magnitude_$T(a) < magnitude_$T(b) {
        return abs_$T(a);
    }
    let divisor = mantissa_$T(b);
    var rest = mantissa_$T(a) % divisor;
    for (var places = exponent_$T(a) - exponent_$T(b); places > 0; places -= 8) {
        rest = (rest << u32(min(places, 8))) % divisor;
    }
    return scale_$T($T(rest), exponent_$T(b));
}

fn rem_$T(a: $T, b: $T) -> $T {
    if !is_finite_$T(a) || is_nan_$T(b) || is_zero_$T(b) {
        return nan_$T();
    }
    let rest = magnitude_remainder_$T(a, b);
    let wraps = !is_zero_$T(rest) && has_sign_$T(a) != has_sign_$T(b);
    return with_sign_of_$T(select(rest, sub_$T(abs_$T(b), rest), wraps), b);
}
