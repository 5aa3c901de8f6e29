//! Formats as types, so that the loops for each are built from its description at compile time.

use ferrofuse_ir::{Bits, Block, Encoding, Factor, Field, Format};

use crate::simd::bytes::{ByteDot, Fields, QUAD, UNIT};

/// The unpacked code that stands for 0 in a format with a grid.
pub(super) const GRID_ZERO: i32 = 64;

pub(super) trait Description {
    const BLOCK: Block;
    /// The units of a block.
    const UNITS: usize = Self::BLOCK.values / UNIT;
    /// The unpacked code that stands for 0.
    const ZERO: i32 = zero(Self::BLOCK.codes);
    /// The bits of an unpacked code.
    const BITS: usize = match Self::BLOCK.codes.encoding {
        Encoding::ZeroPoint(_) => Self::BLOCK.codes.width(),
        _ => Self::ZERO.ilog2() as usize + 1,
    };
    /// Whether the terms of each group lie in arrays of their own.
    const BESIDE: bool = matches!(Self::BLOCK.scale.factor, Factor::External | Factor::ExternalE8M0);
    /// Whether a group may be larger than the block's.
    const GROUP_VARIES: bool = false;
    /// Each entry of the codebook as an unpacked code.
    const CODEBOOK: [i8; 16] = unpacked_codebook(Self::BLOCK.codes);
    const CODES: Positions = Positions::new(Self::BLOCK.codes);
    const SCALES: Window = Window::new(Self::BLOCK.scale.multiplier, Self::BLOCK.bytes);
    const BIASES: Window =
        Window::new(if let Some(bias) = Self::BLOCK.bias { bias.multiplier } else { None }, Self::BLOCK.bytes);
}

/// Something to make from a description.
pub(super) trait Specialize {
    fn of<D: Description>() -> Self;
}

/// Where each sixteenth code of a block lies: the low bits, and the high ones.
#[derive(Clone, Copy)]
pub(super) struct Positions {
    pub low: [usize; 16],
    pub high: [usize; 16],
}

/// The 16 bytes of a block that hold the multipliers of a term, and how to read each eight of them.
pub(super) struct Window {
    pub start: usize,
    pub eights: [Fields; 2],
}

/// The codes of an affine format are one stream, whatever its groups are.
struct Affine<const BITS: usize>;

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

/// What must be taken from each unpacked code before a vector multiplies it: nothing, or its top bit.
pub(super) const fn offset<V: ByteDot, D: Description>() -> u8 {
    if V::SIGNED && D::BITS == 8 { 128 } else { 0 }
}

impl Positions {
    const fn new(field: Field) -> Positions {
        let mut positions = Positions { low: [0; 16], high: [0; 16] };
        let mut i = 0;
        while 16 * i < field.low.count() {
            positions.low[i] = field.low.position(16 * i);
            if let Some(high) = field.high {
                positions.high[i] = high.position(16 * i);
            }
            i += 1;
        }
        positions
    }
}

impl Window {
    const fn new(field: Option<Field>, block_bytes: usize) -> Window {
        let none = Fields { bytes: [0; UNIT], masks: [0; UNIT], multipliers: [0; UNIT], shifts: [0; UNIT] };
        let Some(Field { low, high, encoding: Encoding::ZeroPoint(_) | Encoding::Signed }) = field else {
            return Window { start: 0, eights: [none; 2] };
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
                // Whichever part lies too low for the other is moved up.
                let lift = (above % 8).saturating_sub(below % 8 + low.width);
                fields.multipliers[at] <<= lift;
                fields.multipliers[at + 1] = 1 << (below % 8 + lift + low.width - above % 8);
                fields.shifts[at] += lift as u8;
                assert!(fields.multipliers[at] < 128 && fields.multipliers[at + 1] < 128);
            }
            code += 1;
        }
        Window { start, eights }
    }
}

/// So many bits from a position on, within their byte.
const fn mask(width: usize, position: usize) -> u8 {
    u8::MAX >> (8 - width) << (position % 8)
}

const fn min(a: usize, b: usize) -> usize {
    if a < b { a } else { b }
}
