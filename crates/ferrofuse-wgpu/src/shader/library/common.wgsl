// Element formats, constants of the float types, and helpers that kernels share.
//
// An element lives in a register as a bool, or as an integer or a float of at least 32 bits. For each element type,
// `decode` makes that from the bits in memory, `encode` goes back, and `narrow` wraps or rounds a wider result.

fn decode_bool(bits: u32) -> bool { return bits != 0u; }
fn encode_bool(x: bool) -> u32 { return u32(x); }

fn decode_u8(bits: u32) -> u32 { return bits; }
fn encode_u8(x: u32) -> u32 { return x & 0xffu; }
fn narrow_u8(x: u32) -> u32 { return x & 0xffu; }

fn decode_u16(bits: u32) -> u32 { return bits; }
fn encode_u16(x: u32) -> u32 { return x & 0xffffu; }
fn narrow_u16(x: u32) -> u32 { return x & 0xffffu; }

fn decode_i8(bits: u32) -> i32 { return bitcast<i32>(bits << 24u) >> 24u; }
fn encode_i8(x: i32) -> u32 { return bitcast<u32>(x) & 0xffu; }
fn narrow_i8(x: i32) -> i32 { return decode_i8(bitcast<u32>(x)); }

fn decode_i16(bits: u32) -> i32 { return bitcast<i32>(bits << 16u) >> 16u; }
fn encode_i16(x: i32) -> u32 { return bitcast<u32>(x) & 0xffffu; }
fn narrow_i16(x: i32) -> i32 { return decode_i16(bitcast<u32>(x)); }

fn decode_bf16(bits: u32) -> f32 { return bitcast<f32>(bits << 16u); }
fn encode_bf16(x: f32) -> u32 { return bitcast<u32>(x) >> 16u; }
fn narrow_bf16(x: f32) -> f32 {
    let bits = bitcast<u32>(x);
    return decode_bf16(select(shift_to_even(bits, 16u), (bits >> 16u) | 0x40u, is_nan_f32(x)));
}

// Half floats are converted by hand: the built-in conversions may round toward zero and lose a NaN's bits.
fn decode_f16(bits: u32) -> f32 {
    let magnitude = bits & 0x7fffu;
    let normal = (magnitude << 13u) + select(0x38000000u, 0x70000000u, magnitude >= 0x7c00u);
    let subnormal = bitcast<u32>(f32(magnitude) * 0x1p-24f);
    return bitcast<f32>(select(normal, subnormal, magnitude < 0x400u) | ((bits & 0x8000u) << 16u));
}
fn encode_f16(x: f32) -> u32 {
    let magnitude = magnitude_f32(x);
    let normal = min(shift_to_even(magnitude - 0x38000000u, 13u), 0x7c00u);
    let subnormal = shift_to_even((magnitude & 0x7fffffu) | 0x800000u, min(126u - (magnitude >> 23u), 25u));
    let nan = 0x7c00u | max((magnitude >> 13u) & 0x3ffu, 1u);
    let finite = select(normal, subnormal, magnitude < 0x38800000u);
    return select(finite, nan, is_nan_f32(x)) | ((bitcast<u32>(x) >> 16u) & 0x8000u);
}
fn narrow_f16(x: f32) -> f32 { return decode_f16(encode_f16(x)); }

// `x / 2^places`, rounded to the nearest, ties to even.
fn shift_to_even(x: u32, places: u32) -> u32 {
    return (x + ((1u << places) >> 1u) - 1u + ((x >> places) & 1u)) >> places;
}

fn join_words(low: u32, high: u32) -> u64 { return u64(low) | (u64(high) << 32u); }

fn not_bool(x: bool) -> bool { return !x; }
fn and_bool(a: bool, b: bool) -> bool { return a && b; }
fn or_bool(a: bool, b: bool) -> bool { return a || b; }
fn xor_bool(a: bool, b: bool) -> bool { return a != b; }
fn min_bool(a: bool, b: bool) -> bool { return a && b; }
fn max_bool(a: bool, b: bool) -> bool { return a || b; }
fn eq_bool(a: bool, b: bool) -> bool { return a == b; }
fn ne_bool(a: bool, b: bool) -> bool { return a != b; }
fn lt_bool(a: bool, b: bool) -> bool { return !a && b; }
fn le_bool(a: bool, b: bool) -> bool { return !a || b; }
fn precedes_bool(a: bool, b: bool) -> bool { return !a && b; }

// Divides `*number` by `base` in place, and gives the remainder.
fn divmod(number: ptr<function, u32>, base: u32) -> u32 {
    let whole = *number;
    *number = whole / base;
    return whole - *number * base;
}

// How many of `0..end` lie at or after `start`.
fn remaining(end: u32, start: u32) -> u32 { return end - min(start, end); }

fn divide_up(a: u32, b: u32) -> u32 { return (a + b - 1u) / b; }

// Eight consecutive floats: the unit in which tuned kernels read their operands.
alias Eight = mat2x4<f32>;

fn unpack_f16(words: vec4<u32>) -> Eight {
    let low = vec4(unpack2x16float(words.x), unpack2x16float(words.y));
    return Eight(low, vec4(unpack2x16float(words.z), unpack2x16float(words.w)));
}
fn unpack_bf16(words: vec4<u32>) -> Eight {
    let even = bitcast<vec4<f32>>(words << vec4(16u));
    let odd = bitcast<vec4<f32>>(words & vec4(0xffff0000u));
    return Eight(even.x, odd.x, even.y, odd.y, even.z, odd.z, even.w, odd.w);
}

fn dot_eight(a: Eight, b: Eight) -> f32 { return dot(a[0], b[0]) + dot(a[1], b[1]); }

const MANTISSA_f32 = 23u;
const MANTISSA_f64 = 52u;
const BIAS_f32 = 127i;
const BIAS_f64 = 1023i;
const SIGN_f32 = 0x80000000u;
const SIGN_f64 = 0x8000000000000000lu;
const INFINITY_f32 = 0x7f800000u;
const INFINITY_f64 = 0x7ff0000000000000lu;

// Past this, the exponential is zero or infinite.
const EXP_LIMIT_f32 = 110.0f;
const EXP_LIMIT_f64 = 760.0lf;

// How many terms of each series give the type's precision.
const EXP_TERMS_f32 = 8u;
const EXP_TERMS_f64 = 14u;
const LOG_TERMS_f32 = 6u;
const LOG_TERMS_f64 = 12u;
const SINE_TERMS_f32 = 5u;
const SINE_TERMS_f64 = 9u;
const ATAN_TERMS_f32 = 10u;
const ATAN_TERMS_f64 = 21u;
const ERF_TERMS_f32 = 10u;
const ERF_TERMS_f64 = 18u;
const ERFC_TERMS_f32 = 20u;
const ERFC_TERMS_f64 = 96u;

// The words of an angle, as a fraction of a turn, that survive the cancellation near any multiple of π/2.
const TURN_WORDS_f32 = 3u;
const TURN_WORDS_f64 = 6u;

// The bits of 1/2π after the point, behind 64 zeros.
const TURN_BITS_f32 = array<u32, 10>(
    0x00000000u, 0x00000000u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u,
    0x7f9458eau, 0xf7aef158u,
);
const TURN_BITS_f64 = array<u32, 40>(
    0x00000000u, 0x00000000u, 0x28be60dbu, 0x9391054au, 0x7f09d5f4u, 0x7d4d3770u, 0x36d8a566u, 0x4f10e410u,
    0x7f9458eau, 0xf7aef158u, 0x6dc91b8eu, 0x909374b8u, 0x01924bbau, 0x82746487u, 0x3f877ac7u, 0x2c4a69cfu,
    0xba208d7du, 0x4baed121u, 0x3a671c09u, 0xad17df90u, 0x4e64758eu, 0x60d4ce7du, 0x272117e2u, 0xef7e4a0eu,
    0xc7fe25ffu, 0xf7816603u, 0xfbcbc462u, 0xd6829b47u, 0xdb4d9fb3u, 0xc9f2c26du, 0xd3d18fd9u, 0xa797fa8bu,
    0x5d49eeb1u, 0xfaf97c5eu, 0xcf41ce7du, 0xe294a4bau, 0x9afed7ecu, 0x47e35742u, 0x1580cc11u, 0xbf1edaeau,
);

// The nearest whole number, ties to even. Without AVX-512, llvmpipe's `round` gets f64 wrong.
fn nearest_f32(x: f32) -> f32 { return round(x); }
fn nearest_f64(x: f64) -> f64 {
    let below = floor(abs_f64(x));
    let rest = abs_f64(x) - below;
    let odd = floor(below * f64(0.5)) * f64(2) != below;
    return with_sign_of_f64(below + select(f64(0), f64(1), rest > f64(0.5) || (rest == f64(0.5) && odd)), x);
}

// The low and the high word of a product.
fn multiply_wide(a: u32, b: u32) -> vec2<u32> {
    let middle = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
    let other = (a & 0xffffu) * (b >> 16u) + (middle & 0xffffu);
    return vec2(a * b, (a >> 16u) * (b >> 16u) + (middle >> 16u) + (other >> 16u));
}

const WIDTH_u32 = 32u;
const WIDTH_u64 = 64u;
