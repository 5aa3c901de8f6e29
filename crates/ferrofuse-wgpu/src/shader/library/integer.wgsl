// The IR's operations on integers, for each type $T and the unsigned type $U of its size.

fn decode_$T(bits: $U) -> $T { return bitcast<$T>(bits); }
fn encode_$T(x: $T) -> $U { return bitcast<$U>(x); }

fn neg_$T(x: $T) -> $T { return $T(0) - x; }
fn abs_$T(x: $T) -> $T { return select(x, neg_$T(x), x < $T(0)); }
fn not_$T(x: $T) -> $T { return ~x; }

fn add_$T(a: $T, b: $T) -> $T { return a + b; }
fn sub_$T(a: $T, b: $T) -> $T { return a - b; }
fn mul_$T(a: $T, b: $T) -> $T { return a * b; }
fn min_$T(a: $T, b: $T) -> $T { return select(a, b, b < a); }
fn max_$T(a: $T, b: $T) -> $T { return select(a, b, a < b); }
fn and_$T(a: $T, b: $T) -> $T { return a & b; }
fn or_$T(a: $T, b: $T) -> $T { return a | b; }
fn xor_$T(a: $T, b: $T) -> $T { return a ^ b; }
fn eq_$T(a: $T, b: $T) -> bool { return a == b; }
fn ne_$T(a: $T, b: $T) -> bool { return a != b; }
fn lt_$T(a: $T, b: $T) -> bool { return a < b; }
fn le_$T(a: $T, b: $T) -> bool { return a <= b; }
fn precedes_$T(a: $T, b: $T) -> bool { return a < b; }

// Dividing the magnitudes, unsigned, leaves no case that overflows.
fn div_$T(a: $T, b: $T) -> $T {
    let dividend = encode_$T(abs_$T(a));
    let divisor = max_$U(encode_$T(abs_$T(b)), $U(1));
    let quotient = dividend / divisor;
    let rounded_up = quotient + select($U(0), $U(1), quotient * divisor != dividend);
    let floored = select(decode_$T(quotient), neg_$T(decode_$T(rounded_up)), (a < $T(0)) != (b < $T(0)));
    return select(floored, $T(0), b == $T(0));
}

fn rem_$T(a: $T, b: $T) -> $T { return select(a - div_$T(a, b) * b, $T(0), b == $T(0)); }

fn pow_$T(a: $T, b: $T) -> $T {
    var power = $T(1);
    var square = a;
    for (var bits = encode_$T(abs_$T(b)); bits != $U(0); bits >>= 1u) {
        power = select(power, power * square, (bits & $U(1)) != $U(0));
        square *= square;
    }
    return select(power, $T(0), b < $T(0) && abs_$T(a) != $T(1));
}

fn shl_$T(a: $T, b: $T) -> $T {
    let shifted = decode_$T(encode_$T(a) << (u32(encode_$T(b)) % WIDTH_$U));
    return select($T(0), shifted, encode_$T(b) < $U(WIDTH_$U));
}

fn shr_$T(a: $T, b: $T) -> $T {
    let emptied = select($T(0), not_$T($T(0)), a < $T(0));
    return select(emptied, a >> (u32(encode_$T(b)) % WIDTH_$U), encode_$T(b) < $U(WIDTH_$U));
}

// Whether an index lies in `0..extent`, and the nearest one that does.
fn is_within_$T(index: $T, extent: u32) -> bool { return index >= $T(0) && encode_$T(index) < $U(extent); }
fn clamp_index_$T(index: $T, extent: u32) -> u32 {
    return u32(min_$U(encode_$T(max_$T(index, $T(0))), $U(extent - 1u)));
}
