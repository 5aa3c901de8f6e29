// Exponentials, logarithms and angles, for each float type $T and the unsigned type $U of its size.
//
// The built-in functions are loose, fail for large arguments, and do not exist for f64. These reduce the argument and
// sum a series. A *pair* is a value held as the sum of two floats, the second of them far smaller.

// ln 2 in two parts. The first is so short that its product with any exponent is exact.
const LN2_HEAD_$T = $T(0.693145751953125);
const LN2_TAIL_$T = $T(1.42860682030941723212e-6);
const PI_$T = $T(3.14159265358979323846);

fn pair_sum_$T(a: $T, b: $T) -> vec2<$T> {
    let sum = add_$T(a, b);
    let from_b = sub_$T(sum, a);
    return vec2(sum, add_$T(sub_$T(a, sub_$T(sum, from_b)), sub_$T(b, from_b)));
}

// Two parts whose products with other such parts are exact.
fn halves_$T(x: $T) -> vec2<$T> {
    let low_bits = MANTISSA_$T / 2u + 1u;
    let head = decode_$T((encode_$T(x) >> low_bits) << low_bits);
    return vec2(head, sub_$T(x, head));
}

fn pair_product_$T(a: $T, b: $T) -> vec2<$T> {
    let product = mul_$T(a, b);
    let p = halves_$T(a);
    let q = halves_$T(b);
    let lost = add_$T(add_$T(sub_$T(p.x * q.x, product), p.x * q.y), p.y * q.x);
    return vec2(product, add_$T(lost, p.y * q.y));
}

// The whole number nearest to `x / ln 2`, and `(e^r - 1 - r) / r²` for the `r` that this leaves.
fn twos_in_$T(x: $T) -> $T { return nearest_$T(x * $T(1.44269504088896340736)); }
fn exp_series_$T(r: $T) -> $T {
    var series = $T(1);
    for (var k = EXP_TERMS_$T; k > 2u; k--) {
        series = $T(1) + series * r * ($T(1) / $T(k));
    }
    return $T(0.5) * series;
}

// Writes the exponential as `2^y · (1 + x)`. The argument is no NaN.
fn exp_parts_$T(power: $T) -> vec2<$T> {
    let held = clamp(power, -EXP_LIMIT_$T, EXP_LIMIT_$T);
    let twos = twos_in_$T(held);
    let rest = sub_$T(sub_$T(held, twos * LN2_HEAD_$T), twos * LN2_TAIL_$T);
    return vec2(exact_$T(rest + rest * rest * exp_series_$T(rest)), twos);
}

fn exp_$T(x: $T) -> $T {
    let parts = exp_parts_$T(x);
    return select(scale_$T(add_$T($T(1), parts.x), i32(parts.y)), x, is_nan_$T(x));
}

// This rounds only once, so that a power that the type holds comes out exactly.
fn exp_of_pair_$T(power: vec2<$T>) -> $T {
    let head = clamp(power.x, -EXP_LIMIT_$T, EXP_LIMIT_$T);
    let tail = select($T(0), power.y, encode_$T(head) == encode_$T(power.x));
    let twos = twos_in_$T(head);
    let rest = pair_sum_$T(sub_$T(head, twos * LN2_HEAD_$T), sub_$T(tail, twos * LN2_TAIL_$T));
    let small = exact_$T(rest.y + rest.x * (rest.y + rest.x * exp_series_$T(rest.x)));
    let sum = pair_sum_$T(exact_$T($T(1)), rest.x);
    return scale_$T(add_$T(sum.x, add_$T(sum.y, small)), i32(twos));
}

// Whether `x²` vanishes beside `x`.
fn is_tiny_$T(x: $T) -> bool { return magnitude_$T(x) < encode_$T(two_to_$T(-60)); }

fn expm1_$T(x: $T) -> $T {
    if is_tiny_$T(x) || is_nan_$T(x) {
        return x;
    }
    if lt_$T($T(50), x) {
        return exp_$T(x);
    }
    let parts = exp_parts_$T(max(x, $T(-50)));
    let power = two_to_$T(i32(parts.y));
    return add_$T(sub_$T(power, $T(1)), power * parts.x);
}

fn tanh_$T(x: $T) -> $T {
    let grown = expm1_$T($T(2) * min_$T(abs_$T(x), $T(20)));
    return select(with_sign_of_$T(div_$T(grown, add_$T(grown, $T(2))), x), x, is_tiny_$T(x) || is_nan_$T(x));
}

fn sigmoid_$T(x: $T) -> $T {
    let small = exp_$T(neg_$T(abs_$T(x)));
    return div_$T(select($T(1), small, has_sign_$T(x)), add_$T($T(1), small));
}

// The logarithm of a finite `|x|` above 0, as a pair: `ln m = 2 artanh((m - 1) / (m + 1))` for `m` near 1.
fn log_pair_$T(x: $T) -> vec2<$T> {
    // The mantissa as a float is normal even where `x` is not.
    let whole = $T(mantissa_$T(x));
    let from_one = near_one_$T(whole);
    let is_high = from_one > $T(1.4142135);
    let m = select(from_one, from_one * $T(0.5), is_high);
    let twos = $T(exponent_$T(x) + exponent_$T(whole) + i32(MANTISSA_$T) + i32(is_high));

    let above = sub_$T(m, $T(1));
    let below = pair_sum_$T(m, exact_$T($T(1)));
    let ratio = exact_$T(above / below.x);
    let back = pair_product_$T(ratio, below.x);
    let ratio_tail = sub_$T(sub_$T(sub_$T(above, back.x), back.y), ratio * below.y) / below.x;

    let square = ratio * ratio;
    var series = $T(0);
    for (var k = LOG_TERMS_$T; k > 0u; k--) {
        series = square * (series + $T(1) / $T(2u * k + 1u));
    }
    let head = pair_sum_$T(twos * LN2_HEAD_$T, $T(2) * ratio);
    let tail = twos * LN2_TAIL_$T + $T(2) * (ratio_tail * ($T(1) + square) + ratio * series);
    return pair_sum_$T(head.x, add_$T(head.y, exact_$T(tail)));
}

fn log_$T(x: $T) -> $T {
    let positive = select(x, log_pair_$T(x).x, is_finite_$T(x));
    return select(select(positive, nan_$T(), has_sign_$T(x)), neg_$T(infinity_$T()), is_zero_$T(x));
}

fn log1p_$T(x: $T) -> $T {
    let sum = pair_sum_$T(exact_$T($T(1)), x);
    let rough = log_$T(sum.x);
    return select(select(rough, add_$T(rough, div_$T(sum.y, sum.x)), is_finite_$T(rough)), x, is_tiny_$T(x));
}

fn pow_$T(a: $T, b: $T) -> $T {
    if is_zero_$T(b) || eq_$T(a, $T(1)) {
        return $T(1);
    }
    // Any larger exponent is an even number, and gives what this one does.
    let power = with_sign_of_$T(min_$T(abs_$T(b), two_to_$T(70)), b);
    let is_whole = eq_$T(floor(power), power);
    let is_odd = is_whole && ne_$T(floor(power * $T(0.5)), power * $T(0.5));
    if is_zero_$T(a) || magnitude_$T(a) == INFINITY_$T {
        let extreme = select($T(0), infinity_$T(), is_zero_$T(a) == has_sign_$T(b));
        return select(negate_if_$T(extreme, has_sign_$T(a) && is_odd), b, is_nan_$T(b));
    }
    if !are_ordered_$T(a, b) || (has_sign_$T(a) && !is_whole) {
        return nan_$T();
    }
    let logarithm = log_pair_$T(a);
    let product = pair_product_$T(logarithm.x, power);
    let magnitude = exp_of_pair_$T(vec2(product.x, add_$T(product.y, logarithm.y * power)));
    return negate_if_$T(magnitude, has_sign_$T(a) && is_odd);
}

// The fraction of a turn in a finite `|x|` of at least 1/2, in fixed point, highest word first. Only those bits of
// 1/2π take part whose product with `x` is not a whole number.
fn turns_$T(x: $T) -> array<u32, TURN_WORDS_$T> {
    let first = u32(exponent_$T(x) + 64);
    var turns = array<u32, TURN_WORDS_$T>();
    var mantissa = mantissa_$T(x);
    for (var shift = 0u; shift <= MANTISSA_$T / 32u; shift++) {
        var carry = 0u;
        for (var end = TURN_WORDS_$T; end > shift; end--) {
            let at = first / 32u + end;
            let bits = (TURN_BITS_$T[at - 1u] << (first % 32u)) | ((TURN_BITS_$T[at] >> 1u) >> (31u - first % 32u));
            let product = multiply_wide(u32(mantissa), bits);
            let low = product.x + carry;
            turns[end - 1u - shift] += low;
            carry = product.y + u32(low < carry) + u32(turns[end - 1u - shift] < low);
        }
        mantissa = (mantissa >> 16u) >> 16u;
    }
    return turns;
}

// `sin(|x| + quarters · π/2)`.
fn sine_$T(x: $T, quarters: u32) -> $T {
    if !is_finite_$T(x) {
        return nan_$T();
    }
    var angle = abs_$T(x);
    var quadrant = quarters;
    if angle > $T(0.785) {
        var turns = turns_$T(x);
        let nearest = (turns[0] + 0x20000000u) >> 30u;
        turns[0] -= nearest << 30u;
        let is_short = turns[0] >= 0x80000000u;
        var fraction = $T(0);
        for (var end = TURN_WORDS_$T; end > 0u; end--) {
            fraction = add_$T(fraction, $T(select(turns[end - 1u], ~turns[end - 1u], is_short))) * two_to_$T(-32);
        }
        angle = negate_if_$T(fraction * ($T(2) * PI_$T), is_short);
        quadrant += nearest;
    }
    let is_cosine = (quadrant & 1u) != 0u;
    var series = $T(0);
    for (var k = 2u * SINE_TERMS_$T; k > 0u; k -= 2u) {
        let step = select($T(1) / $T(k * (k + 1u)), $T(1) / $T(k * (k - 1u)), is_cosine);
        series = angle * angle * step * ($T(1) - series);
    }
    let leading = select(angle, $T(1), is_cosine);
    return negate_if_$T(sub_$T(leading, mul_$T(leading, series)), (quadrant & 2u) != 0u);
}

fn sin_$T(x: $T) -> $T { return select(negate_if_$T(sine_$T(x, 0u), has_sign_$T(x)), x, is_tiny_$T(x)); }
fn cos_$T(x: $T) -> $T { return sine_$T(x, 1u); }

// The arc tangent from 0 to 1.
fn small_atan_$T(slope: $T) -> $T {
    let is_steep = slope > $T(0.41421356);
    let t = select(slope, div_$T(slope - $T(1), slope + $T(1)), is_steep);
    var series = $T(0);
    for (var k = ATAN_TERMS_$T; k > 0u; k--) {
        series = t * t * ($T(1) / $T(2u * k + 1u) - series);
    }
    return add_$T(sub_$T(t, t * series), select($T(0), PI_$T / $T(4), is_steep));
}

fn atan2_$T(a: $T, b: $T) -> $T {
    let low = min_$T(abs_$T(a), abs_$T(b));
    let high = max_$T(abs_$T(a), abs_$T(b));
    var angle = small_atan_$T(select(select(div_$T(low, high), $T(1), eq_$T(low, high)), $T(0), is_zero_$T(low)));
    angle = select(angle, sub_$T(PI_$T / $T(2), angle), magnitude_$T(a) > magnitude_$T(b));
    angle = select(angle, sub_$T(PI_$T, angle), has_sign_$T(b));
    return select(nan_$T(), with_sign_of_$T(angle, a), are_ordered_$T(a, b));
}

// Below 1 by its power series, and from there by the continued fraction of `1 - erf`.
fn erf_$T(x: $T) -> $T {
    if is_nan_$T(x) {
        return x;
    }
    let size = min_$T(abs_$T(x), $T(7));
    let square = size * size;
    let inverse_root_pi = $T(0.56418958354775628695);
    if size < $T(1) {
        var series = $T(0);
        for (var k = ERF_TERMS_$T; k > 0u; k--) {
            series = square * ($T(1) / $T(k)) * ($T(1) / $T(2u * k + 1u) - series);
        }
        return with_sign_of_$T(mul_$T($T(2) * inverse_root_pi, sub_$T(size, size * series)), x);
    }
    var fraction = $T(ERFC_TERMS_$T);
    for (var k = ERFC_TERMS_$T; k > 0u; k--) {
        fraction = square + ($T(2u * k) - $T(1.5)) - $T(k) * ($T(k) - $T(0.5)) / fraction;
    }
    return with_sign_of_$T(sub_$T($T(1), exp_$T(-square) * size * inverse_root_pi / fraction), x);
}
