//! The description of each format.
//!
//! Above each is the layout of its block: `| byte: count part × bits | ...` gives the byte at which each part starts,
//! how many items it has, and the bits of each. `d` is the factor of the scale, and `m` that of the bias; both are
//! `f16` unless the layout says otherwise.

use super::{Bits, Block, Encoding, Factor, Field, Format, Grid, Run, Signs, Term};

const UNSIGNED: Encoding = Encoding::ZeroPoint(0);
/// The numbers that the codes of `IQ4_NL` and `IQ4_XS` stand for.
const IQ4: Encoding = Encoding::Codebook(&[-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]);
/// Twice the values of a 4-bit float, so a scale that goes with it has one fraction bit.
const E2M1: Encoding = Encoding::Codebook(&[0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]);

impl Block {
    /// The layout and the decoding of one block of a format.
    pub const fn of(format: Format) -> Block {
        use Encoding::{E4M3, Signed, UE4M3, ZeroPoint};
        use Signs::{Each, EvenParity, Offset};
        match format {
            // | 0: codes |, with an external d and m
            Format::Affine { bits, group } => {
                let external = term(Factor::External);
                block(group * bits / 8, whole(stream(0, bits, group), UNSIGNED), external, Some(external))
            }
            // | 0: 32 codes × 4 |, with an external E8M0 d
            Format::Mxfp4Planar => {
                block(16, whole(stream(0, 4, 32), E2M1), fraction(1, term(Factor::ExternalE8M0)), None)
            }
            // | 0: 32 codes × 8 |, with an external E8M0 d
            Format::Mxfp8 => block(32, whole(stream(0, 8, 32), E4M3), term(Factor::ExternalE8M0), None),
            // | 0: codes × 8 |, with an external d
            Format::Fp8 { group } => block(group, whole(stream(0, 8, group), E4M3), term(Factor::External), None),

            // | 0: d | 2: 32 codes × 4 |
            Format::Q4_0 => block(18, whole(layers(2, 4, 1, 16), ZeroPoint(8)), half(0), None),
            // | 0: d | 2: m | 4: 32 codes × 4 |
            Format::Q4_1 => block(20, whole(layers(4, 4, 1, 16), UNSIGNED), half(0), Some(half(2))),
            // | 0: d | 2: 32 high bits | 6: 32 codes × 4 |
            Format::Q5_0 => block(22, split(layers(6, 4, 1, 16), stream(2, 1, 32), ZeroPoint(16)), half(0), None),
            // | 0: d | 2: m | 4: 32 high bits | 8: 32 codes × 4 |
            Format::Q5_1 => block(24, split(layers(8, 4, 1, 16), stream(4, 1, 32), UNSIGNED), half(0), Some(half(2))),
            // | 0: d | 2: 32 codes × 8 |
            Format::Q8_0 => block(34, whole(stream(2, 8, 32), Signed), half(0), None),

            // | 0: 16 × (scale × 4, minimum × 4) | 16: 256 codes × 2 | 80: d | 82: m |
            Format::Q2_K => {
                let (scales, minima) = (whole(spaced(0, 4, 16, 8), UNSIGNED), whole(spaced(4, 4, 16, 8), UNSIGNED));
                block(84, whole(layers(16, 2, 2, 32), UNSIGNED), times(80, scales), Some(minus(82, minima)))
            }
            // | 0: 256 high bits | 32: 256 codes × 2 | 96: 16 scales × 4 | 104: their high bits × 2 | 108: d |
            Format::Q3_K => {
                let scales = split(layers(96, 4, 1, 8), layers(104, 2, 1, 4), ZeroPoint(32));
                block(110, split(layers(32, 2, 2, 32), layers(0, 1, 1, 32), ZeroPoint(4)), times(108, scales), None)
            }
            // | 0: d | 2: m | 4: 8 scales and 8 minima × 6 | 16: 256 codes × 4 |
            Format::Q4_K => with_six_bit_terms(144, whole(layers(16, 4, 4, 32), UNSIGNED)),
            // | 0: d | 2: m | 4: 8 scales and 8 minima × 6 | 16: 256 high bits | 48: 256 codes × 4 |
            Format::Q5_K => with_six_bit_terms(176, split(layers(48, 4, 4, 32), layers(16, 1, 1, 32), UNSIGNED)),
            // | 0: 256 codes × 4 | 128: their high bits × 2 | 192: 16 scales × 8 | 208: d |
            Format::Q6_K => {
                let codes = split(layers(0, 4, 2, 64), layers(128, 2, 2, 32), ZeroPoint(32));
                block(210, codes, times(208, whole(stream(192, 8, 16), Signed)), None)
            }

            // | 0: d | 2: 32 indices × 8 | 34: 8 × (4 high bits of indices × 3, scale × 3, offset × 1) |
            Format::IQ1_S => {
                let offsets = Offset(fours(8 * 34 + 15, 1, 8, [16, 0]));
                let codes = split(stream(2, 8, 32), fours(8 * 34, 3, 8, [16, 3]), Encoding::Grid(Grid::IQ1, offsets));
                block(50, codes, odd_scales(spaced(8 * 34 + 12, 3, 8, 16), 3), None)
            }
            // | 0: 32 indices × 8 | 32: 32 × (their high bits × 3, offset × 1) | 48: 4 × (4 scales × 3, part of d × 4) |
            Format::IQ1_M => {
                let offsets = Offset(spaced(8 * 32 + 3, 1, 32, 4));
                let codes = split(stream(0, 8, 32), spaced(8 * 32, 3, 32, 4), Encoding::Grid(Grid::IQ1, offsets));
                let factor = Factor::SplitHalf(spaced(8 * 48 + 12, 4, 4, 16));
                block(56, codes, Term { factor, ..odd_scales(fours(8 * 48, 3, 4, [16, 3]), 3) }, None)
            }
            // | 0: d | 2: 8 × (4 indices × 8, 4 signs × 7, scale × 4) |
            Format::IQ2_XXS => {
                let signs = EvenParity(fours(8 * 6, 7, 8, [64, 7]));
                let codes = whole(fours(8 * 2, 8, 8, [64, 8]), Encoding::Grid(Grid::IQ2_XXS, signs));
                block(66, codes, odd_scales(spaced(8 * 6 + 28, 4, 8, 64), 3), None)
            }
            // | 0: d | 2: 32 × (index × 9, signs × 7) | 66: 16 scales × 4 |
            Format::IQ2_XS => {
                let signs = EvenParity(spaced(8 * 2 + 9, 7, 32, 16));
                let codes = whole(spaced(8 * 2, 9, 32, 16), Encoding::Grid(Grid::IQ2_XS, signs));
                block(74, codes, odd_scales(stream(66, 4, 16), 3), None)
            }
            // | 0: d | 2: 32 indices × 8 | 34: 32 signs × 8 | 66: high bits of indices × 2 | 74: 16 scales × 4 |
            Format::IQ2_S => {
                let grid = Encoding::Grid(Grid::IQ2_S, Each(stream(34, 8, 32)));
                block(82, split(stream(2, 8, 32), stream(66, 2, 32), grid), odd_scales(stream(74, 4, 16), 3), None)
            }
            // | 0: d | 2: 64 indices × 8 | 66: 8 × (4 signs × 7, scale × 4) |
            Format::IQ3_XXS => {
                let grid = Encoding::Grid(Grid::IQ3_XXS, EvenParity(fours(8 * 66, 7, 8, [32, 7])));
                block(98, whole(stream(2, 8, 64), grid), odd_scales(spaced(8 * 66 + 28, 4, 8, 32), 2), None)
            }
            // | 0: d | 2: 64 indices × 8 | 66: their high bits | 74: 32 signs × 8 | 106: 8 scales × 4 |
            Format::IQ3_S => {
                let grid = Encoding::Grid(Grid::IQ3_S, Each(stream(74, 8, 32)));
                block(110, split(stream(2, 8, 64), stream(66, 1, 64), grid), odd_scales(stream(106, 4, 8), 0), None)
            }
            // | 0: d | 2: 32 codes × 4 |
            Format::IQ4_NL => block(18, whole(layers(2, 4, 1, 16), IQ4), half(0), None),
            // | 0: d | 2: high bits of scales × 2 | 4: 8 scales × 4 | 8: 256 codes × 4 |
            Format::IQ4_XS => {
                let scales = split(stream(4, 4, 8), stream(2, 2, 8), ZeroPoint(32));
                block(136, whole(layers(8, 4, 8, 16), IQ4), times(0, scales), None)
            }

            // | 0: E8M0 d | 1: 32 codes × 4 |
            Format::MXFP4 => block(17, whole(layers(1, 4, 1, 16), E2M1), fraction(1, term(Factor::E8M0(0))), None),
            // | 0: 4 scales × 8 | 4: 64 codes × 4 |, with an external d for each row
            Format::NVFP4 => {
                let scale = Term { multiplier: Some(whole(spaced(0, 7, 4, 8), UE4M3)), ..term(Factor::ExternalPerRow) };
                block(36, whole(layers(4, 4, 4, 8), E2M1), fraction(1, scale), None)
            }
        }
    }
}

/// A block that starts with two factors, and then eight scales and eight minima in twelve bytes.
///
/// ```text
/// each of bytes  4..8:   | bits 0..6: scales 0..4             | bits 6..8: high bits of scales 4..8 |
/// each of bytes  8..12:  | bits 0..6: minima 0..4             | bits 6..8: high bits of minima 4..8 |
/// each of bytes 12..16:  | bits 0..4: low bits of scales 4..8 | bits 4..8: low bits of minima 4..8  |
/// ```
const fn with_six_bit_terms(bytes: usize, codes: Field) -> Block {
    let scales = split(fours(32, 4, 2, [64, 8]), fours(36, 2, 2, [2, 8]), UNSIGNED);
    let minima = split(fours(64, 4, 2, [36, 8]), fours(68, 2, 2, [2, 8]), UNSIGNED);
    block(bytes, codes, times(0, scales), Some(minus(2, minima)))
}

const fn block(bytes: usize, codes: Field, scale: Term, bias: Option<Term>) -> Block {
    let values = codes.count();
    let group = match scale.multiplier {
        Some(multiplier) => values / multiplier.count(),
        None => values,
    };
    Block { values, bytes, group, codes, scale, bias }
}

const fn term(factor: Factor) -> Term {
    Term { factor, multiplier: None, negated: false, fraction_bits: 0 }
}

const fn half(byte: usize) -> Term {
    term(Factor::Half(byte))
}

const fn times(byte: usize, multiplier: Field) -> Term {
    Term { multiplier: Some(multiplier), ..half(byte) }
}

const fn minus(byte: usize, multiplier: Field) -> Term {
    Term { negated: true, ..times(byte, multiplier) }
}

const fn fraction(fraction_bits: u32, term: Term) -> Term {
    Term { fraction_bits, ..term }
}

/// The scale of a format with a grid: the `f16` that starts the block, times odd multipliers.
const fn odd_scales(multipliers: Bits, fraction_bits: u32) -> Term {
    fraction(fraction_bits, times(0, whole(multipliers, Encoding::Odd)))
}

const fn whole(low: Bits, encoding: Encoding) -> Field {
    Field { low, high: None, encoding }
}

const fn split(low: Bits, high: Bits, encoding: Encoding) -> Field {
    Field { low, high: Some(high), encoding }
}

/// `count` integers one after another, from a byte.
const fn stream(byte: usize, width: usize, count: usize) -> Bits {
    spaced(8 * byte, width, count, width)
}

/// `count` integers that are `stride` bits apart, from a bit.
const fn spaced(start: usize, width: usize, count: usize, stride: usize) -> Bits {
    bits(start, width, [(1, 0), (1, 0), (count, stride)])
}

/// `count` fours of integers, from a bit, with the strides from four to four and within one.
const fn fours(start: usize, width: usize, count: usize, [between, within]: [usize; 2]) -> Bits {
    bits(start, width, [(1, 0), (count, between), (4, within)])
}

/// `chunks` runs of `length` bytes. Each gives the lowest `width` bits of all its bytes, then the next bits, and so on.
///
/// For example, the nibbles of `Q4_0`, with a `width` of 4 and a `length` of 16:
///
/// ```text
/// byte         0    1   ..  15
/// bits 0..4    0    1   ..  15
/// bits 4..8   16   17   ..  31
/// ```
const fn layers(byte: usize, width: usize, chunks: usize, length: usize) -> Bits {
    bits(8 * byte, width, [(chunks, 8 * length), (8 / width, width), (length, 8)])
}

const fn bits(start: usize, width: usize, [outer, middle, inner]: [(usize, usize); 3]) -> Bits {
    const fn run((count, stride): (usize, usize)) -> Run {
        Run { count, stride }
    }
    Bits { width, start, runs: [run(outer), run(middle), run(inner)] }
}
