//! The description of each format.

use super::{Bits, Block, Factor, Field, Format, Meaning, Run, Term};

/// The numbers that the codes of `IQ4_NL` and `IQ4_XS` stand for.
const BOOK: Meaning = Meaning::Book(&[-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113]);
const UNSIGNED: Meaning = Meaning::Less(0);

impl Format {
    /// The layout and the decoding of one block.
    #[doc(hidden)]
    pub const fn block(self) -> Block {
        use Meaning::{Less, Signed};
        match self {
            Format::Affine { bits, group } => {
                let beside = Term { factor: Factor::Beside, multiplier: None, negated: false };
                block(group * bits / 8, whole(stream(0, bits, group), UNSIGNED), beside, Some(beside))
            }
            Format::Q4_0 => block(18, whole(layers(2, 4, 1, 16), Less(8)), half(0), None),
            Format::Q4_1 => block(20, whole(layers(4, 4, 1, 16), UNSIGNED), half(0), Some(half(2))),
            Format::Q5_0 => block(22, split(layers(6, 4, 1, 16), stream(2, 1, 32), Less(16)), half(0), None),
            Format::Q5_1 => block(24, split(layers(8, 4, 1, 16), stream(4, 1, 32), UNSIGNED), half(0), Some(half(2))),
            Format::Q8_0 => block(34, whole(stream(2, 8, 32), Signed), half(0), None),
            Format::Q2_K => {
                let scales = whole(bits(0, 4, [(1, 0), (1, 0), (16, 8)]), UNSIGNED);
                let minima = whole(Bits { start: 4, ..scales.low }, UNSIGNED);
                block(84, whole(layers(16, 2, 2, 32), UNSIGNED), times(80, scales), Some(minus(82, minima)))
            }
            Format::Q3_K => {
                let scales = split(layers(96, 4, 1, 8), layers(104, 2, 1, 4), Less(32));
                block(110, split(layers(32, 2, 2, 32), layers(0, 1, 1, 32), Less(4)), times(108, scales), None)
            }
            Format::Q4_K => with_six_bit_terms(144, whole(layers(16, 4, 4, 32), UNSIGNED)),
            Format::Q5_K => with_six_bit_terms(176, split(layers(48, 4, 4, 32), layers(16, 1, 1, 32), UNSIGNED)),
            Format::Q6_K => {
                let codes = split(layers(0, 4, 2, 64), layers(128, 2, 2, 32), Less(32));
                block(210, codes, times(208, whole(stream(192, 8, 16), Signed)), None)
            }
            Format::IQ4_NL => block(18, whole(layers(2, 4, 1, 16), BOOK), half(0), None),
            Format::IQ4_XS => {
                let scales = split(stream(4, 4, 8), stream(2, 2, 8), Less(32));
                block(136, whole(layers(8, 4, 8, 16), BOOK), times(0, scales), None)
            }
        }
    }
}

/// A block that starts with two factors, and then eight scales and eight minima in twelve bytes.
const fn with_six_bit_terms(bytes: usize, codes: Field) -> Block {
    let scales = split(bits(32, 4, [(1, 0), (2, 64), (4, 8)]), bits(36, 2, [(1, 0), (2, 2), (4, 8)]), UNSIGNED);
    let minima = split(bits(64, 4, [(1, 0), (2, 36), (4, 8)]), bits(68, 2, [(1, 0), (2, 2), (4, 8)]), UNSIGNED);
    block(bytes, codes, times(0, scales), Some(minus(2, minima)))
}

const fn block(bytes: usize, codes: Field, scale: Term, bias: Option<Term>) -> Block {
    let values = codes.low.count();
    let group = match scale.multiplier {
        Some(multiplier) => values / multiplier.low.count(),
        None => values,
    };
    Block { values, bytes, group, codes, scale, bias }
}

const fn half(byte: usize) -> Term {
    Term { factor: Factor::Half(byte), multiplier: None, negated: false }
}

const fn times(byte: usize, multiplier: Field) -> Term {
    Term { multiplier: Some(multiplier), ..half(byte) }
}

const fn minus(byte: usize, multiplier: Field) -> Term {
    Term { negated: true, ..times(byte, multiplier) }
}

const fn whole(low: Bits, meaning: Meaning) -> Field {
    Field { low, high: None, meaning }
}

const fn split(low: Bits, high: Bits, meaning: Meaning) -> Field {
    Field { low, high: Some(high), meaning }
}

/// `count` integers one after another, from a byte.
const fn stream(byte: usize, width: usize, count: usize) -> Bits {
    bits(8 * byte, width, [(1, 0), (1, 0), (count, width)])
}

/// `chunks` runs of `length` bytes. Each gives the lowest `width` bits of all its bytes, then the next bits, and so on.
const fn layers(byte: usize, width: usize, chunks: usize, length: usize) -> Bits {
    bits(8 * byte, width, [(chunks, 8 * length), (8 / width, width), (length, 8)])
}

const fn bits(start: usize, width: usize, [outer, middle, inner]: [(usize, usize); 3]) -> Bits {
    const fn run((count, stride): (usize, usize)) -> Run {
        Run { count, stride }
    }
    Bits { width, start, runs: [run(outer), run(middle), run(inner)] }
}
