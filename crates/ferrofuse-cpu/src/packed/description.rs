//! Formats as types, so that the loops for each are built from its description at compile time.

use ferrofuse_ir::{Bits, Block, Encoding, Factor, Field, Format, Term};

use crate::simd::bytes::{ByteDot, Fields, QUAD, UNIT};

/// The unpacked code that stands for 0 in a format with a grid.
pub(super) const GRID_ZERO: i32 = 64;

pub(super) trait Description {
    const BLOCK: Block;
    /// Parts of the block as scalars, so that a loop does not copy the whole description to read one.
    const VALUES: usize = Self::BLOCK.values;
    const BYTES: usize = Self::BLOCK.bytes;
    const GROUPS: usize = Self::BLOCK.groups();
    /// The units of a block.
    const UNITS: usize = Self::VALUES / UNIT;
    /// The unpacked code that stands for 0.
    const ZERO: i32 = zero(Self::BLOCK.codes);
    /// The bits of an unpacked code.
    const BITS: usize = match Self::BLOCK.codes.encoding {
        Encoding::ZeroPoint(_) => Self::BLOCK.codes.width(),
        _ => Self::ZERO.ilog2() as usize + 1,
    };
    /// Whether the scale and the bias of each group are in external arrays.
    const EXTERNAL_SCALES: bool = matches!(Self::BLOCK.scale.factor, Factor::External | Factor::ExternalE8M0);
    /// Whether a group may be larger than the block's.
    const GROUP_VARIES: bool = false;
    /// Each entry of the codebook as an unpacked code.
    const CODEBOOK: [i8; 16] = unpacked_codebook(Self::BLOCK.codes);
    /// The low bits of the codes, and the high ones. Those have a width of 0 if there are none.
    const CODE_BITS: [CodeBits; 2] = {
        let Field { low, high, .. } = Self::BLOCK.codes;
        [CodeBits::new(low), CodeBits::new(if let Some(high) = high { high } else { Bits { width: 0, ..low } })]
    };
    /// How to read the scales and the biases, if their factors are `f16`.
    const TERMS: [F16Term; 2] =
        [F16Term::new(Some(Self::BLOCK.scale), Self::BYTES), F16Term::new(Self::BLOCK.bias, Self::BYTES)];
}

/// Something that is built for each description. [`specialize`] picks the one for a format.
pub(super) trait Specialize {
    fn of<D: Description>() -> Self;
}

/// Where some bits of each code of a block are.
#[derive(Clone, Copy)]
pub(super) struct CodeBits {
    pub width: usize,
    pub arrangement: Arrangement,
    /// The position in bits of every sixteenth code.
    pub positions: [usize; 16],
}

/// How the bits of consecutive codes follow each other.
#[derive(Clone, Copy)]
pub(super) enum Arrangement {
    /// Eight bytes hold eight codes in their low nibbles, and the next eight in their high ones.
    SplitNibbles,
    /// At the same place in consecutive bytes.
    Layers,
    /// One after another, without gaps.
    Stream,
}

/// How to read a scale or a bias whose factor is an `f16` in the block.
pub(super) struct F16Term {
    pub factor_byte: usize,
    /// XORed into the factor.
    pub sign_bit: u16,
    /// The first of the 16 bytes that hold the multipliers, and how to extract each eight of those.
    pub window: usize,
    pub eights: [Fields; 2],
    /// Whether the multipliers are signed, and their zero point once they are made unsigned.
    pub signed: bool,
    pub zero: i32,
}

/// The codes of an affine format are one stream, whatever its groups are.
pub(super) struct Affine<const BITS: usize>;

impl<const BITS: usize> Description for Affine<BITS> {
    const BLOCK: Block = Block::of(Format::Affine { bits: BITS, group: UNIT });
    const GROUP_VARIES: bool = true;
}

/// What a format with a grid is once it is unpacked. Sharing these loops keeps the build short.
struct FromGrid<const GROUP: usize>;

impl<const GROUP: usize> Description for FromGrid<GROUP> {
    const BLOCK: Block = {
        let bytes = Affine::<8>::BLOCK;
        Block {
            group: GROUP,
            codes: Field { encoding: Encoding::ZeroPoint(GRID_ZERO), ..bytes.codes },
            bias: None,
            ..bytes
        }
    };
    const BITS: usize = 7;
}

/// Declares a type that describes a format.
macro_rules! named {
    ($type:ident = $format:ident) => {
        struct $type;
        impl Description for $type {
            const BLOCK: ferrofuse_ir::Block = ferrofuse_ir::Block::of(Format::$format);
        }
    };
}
pub(super) use named;

/// `None` for a format that has no description here. 8-bit floats are unpacked as any other bytes are.
pub(super) fn specialize<S: Specialize>(format: Format) -> Option<S> {
    macro_rules! choose {
        ($($bits:literal)+; $($name:ident)+) => {
            match format {
                $(Format::Affine { bits: $bits, .. } => Some(S::of::<Affine<$bits>>()),)+
                $(Format::$name => {
                    named!(Named = $name);
                    Some(S::of::<Named>())
                })+
                _ => match (Block::of(format).codes.encoding, Block::of(format).group) {
                    (Encoding::Grid(..), 16) => Some(S::of::<FromGrid<16>>()),
                    (Encoding::Grid(..), 32) => Some(S::of::<FromGrid<32>>()),
                    (Encoding::E4M3, _) => Some(S::of::<Affine<8>>()),
                    _ => None,
                },
            }
        };
    }
    choose!(2 3 4 5 6 8; Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 NVFP4 Mxfp4Planar)
}

/// The unpacked code that stands for the integer 0. The smaller it is, the fewer bits the products need.
#[inline(always)]
pub(super) const fn zero(codes: Field) -> i32 {
    match codes.encoding {
        Encoding::ZeroPoint(zero) => zero,
        Encoding::Grid(..) => GRID_ZERO,
        Encoding::Codebook(codebook) => {
            let (mut magnitudes, mut entry) = (0, 0);
            while entry < codebook.len() {
                magnitudes |= codebook[entry].unsigned_abs();
                entry += 1;
            }
            2 << magnitudes.ilog2()
        }
        _ => 128,
    }
}

const fn unpacked_codebook(codes: Field) -> [i8; 16] {
    let Encoding::Codebook(codebook) = codes.encoding else { return [0; 16] };
    let (mut unpacked, mut entry) = (*codebook, 0);
    while entry < unpacked.len() {
        unpacked[entry] = (unpacked[entry] as i32 + zero(codes)) as i8;
        entry += 1;
    }
    unpacked
}

/// What must be subtracted from each unpacked code before a vector multiplies it: 128 if the instruction takes signed
/// bytes and the codes fill them, and else 0.
pub(super) const fn offset<V: ByteDot, D: Description>() -> u8 {
    if V::SIGNED && D::BITS == 8 { 128 } else { 0 }
}

impl CodeBits {
    const fn new(bits: Bits) -> CodeBits {
        let arrangement = match (bits.runs[2].stride, bits.runs[2].count, bits.width) {
            (8, 8, 4) => Arrangement::SplitNibbles,
            (8, ..) => Arrangement::Layers,
            _ => Arrangement::Stream,
        };
        let (mut positions, mut i) = ([0; 16], 0);
        while 16 * i < bits.count() {
            positions[i] = bits.position(16 * i);
            i += 1;
        }
        CodeBits { width: bits.width, arrangement, positions }
    }
}

impl F16Term {
    const fn new(term: Option<Term>, block_bytes: usize) -> F16Term {
        let none = Fields { bytes: [0; UNIT], masks: [0; UNIT], multipliers: [0; UNIT], shifts: [0; UNIT] };
        let unused = F16Term { factor_byte: 0, sign_bit: 0, window: 0, eights: [none; 2], signed: false, zero: 0 };
        let Some(Term { factor: Factor::Half(factor_byte), multiplier, negated, .. }) = term else { return unused };
        let factor = F16Term { factor_byte, sign_bit: (negated as u16) << 15, ..unused };
        let Some(field @ Field { low, high, encoding: Encoding::ZeroPoint(_) | Encoding::Signed }) = multiplier else {
            return factor;
        };
        let high = if let Some(high) = high { high } else { Bits { width: 0, ..low } };
        let start = min(block_bytes - 16, min(low.start, high.start) / 8);
        let (mut eights, mut code) = ([none; 2], 0);
        while code < low.count() {
            let (fields, at) = (&mut eights[code / 8], code % 8 * QUAD);
            let [below, above] = [low.position(code) - 8 * start, high.position(code) - 8 * start];
            assert!(below < 128 && above < 128);
            (fields.bytes[at], fields.masks[at]) = ((below / 8) as u8, mask(low.width, below));
            (fields.multipliers[at], fields.shifts[at]) = (1, (below % 8) as u8);
            if high.width > 0 {
                (fields.bytes[at + 1], fields.masks[at + 1]) = ((above / 8) as u8, mask(high.width, above));
                // Whichever part is too low for the other is moved up.
                let lift = (above % 8).saturating_sub(below % 8 + low.width);
                fields.multipliers[at] <<= lift;
                fields.multipliers[at + 1] = 1 << (below % 8 + lift + low.width - above % 8);
                fields.shifts[at] += lift as u8;
                assert!(fields.multipliers[at] < 128 && fields.multipliers[at + 1] < 128);
            }
            code += 1;
        }
        F16Term {
            window: start,
            eights,
            signed: matches!(field.encoding, Encoding::Signed),
            zero: zero(field),
            ..factor
        }
    }
}

/// The mask of `width` bits from a bit position on, within their byte.
const fn mask(width: usize, position: usize) -> u8 {
    u8::MAX >> (8 - width) << (position % 8)
}

const fn min(a: usize, b: usize) -> usize {
    if a < b { a } else { b }
}
