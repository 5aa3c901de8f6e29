//! Formats as types, so that the loops for each are built from its description at compile time.

use ferrofuse_ir::{Block, Factor, Field, Format, Meaning};

use crate::simd::bytes::{ByteDot, UNIT};

pub(super) trait Description {
    const BLOCK: Block;
    /// The units of a block.
    const UNITS: usize = Self::BLOCK.values / UNIT;
    /// The bits of an unpacked code.
    const BITS: usize = if let Meaning::Less(_) = Self::BLOCK.codes.meaning { Self::BLOCK.codes.width() } else { 8 };
    /// Whether the terms lie in arrays of their own. The size of a group then varies, from a unit up.
    const BESIDE: bool = matches!(Self::BLOCK.scale.factor, Factor::Beside);
    const CODES: Positions = Positions::new(Some(Self::BLOCK.codes), 16);
    const SCALES: Window = Window::new(Self::BLOCK.scale.multiplier, Self::BLOCK.bytes);
    const BIASES: Window =
        Window::new(if let Some(bias) = Self::BLOCK.bias { bias.multiplier } else { None }, Self::BLOCK.bytes);
}

/// Something to make from a description.
pub(super) trait Specialize {
    fn of<D: Description>() -> Self;
}

/// Where each sixteenth code of a block lies, or each multiplier of a term: the low bits, and the high ones.
#[derive(Clone, Copy)]
pub(super) struct Positions {
    pub low: [usize; 16],
    pub high: [usize; 16],
}

/// The 16 bytes of a block that hold the multipliers of a term, and their positions in those.
pub(super) struct Window {
    pub start: usize,
    pub positions: Positions,
}

/// The codes of an affine format are one stream, whatever its groups are.
struct Affine<const BITS: usize>;

impl<const BITS: usize> Description for Affine<BITS> {
    const BLOCK: Block = Format::Affine { bits: BITS, group: UNIT }.block();
}

/// `None` for a format that has no description here.
pub(super) fn specialize<S: Specialize>(format: Format) -> Option<S> {
    macro_rules! choose {
        ($($bits:literal)+; $($name:ident)+) => {
            match format {
                $(Format::Affine { bits: $bits, .. } => Some(S::of::<Affine<$bits>>()),)+
                $(Format::$name => {
                    struct Named;
                    impl Description for Named {
                        const BLOCK: Block = Format::$name.block();
                    }
                    Some(S::of::<Named>())
                })+
                _ => None,
            }
        };
    }
    choose!(2 3 4 5 6 8; Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS)
}

/// The unpacked code that stands for the integer 0.
#[inline(always)]
pub(super) fn zero(codes: Field) -> i32 {
    match codes.meaning {
        Meaning::Less(zero) => zero,
        Meaning::Signed | Meaning::Book(_) => 128,
    }
}

/// What must be taken from each unpacked code before a vector multiplies it: nothing, or its top bit.
pub(super) const fn offset<V: ByteDot, D: Description>() -> u8 {
    if V::SIGNED && D::BITS == 8 { 128 } else { 0 }
}

impl Positions {
    const fn new(field: Option<Field>, step: usize) -> Positions {
        let mut positions = Positions { low: [0; 16], high: [0; 16] };
        let Some(field) = field else { return positions };
        let mut i = 0;
        while i * step < field.low.count() {
            positions.low[i] = field.low.position(i * step);
            if let Some(high) = field.high {
                positions.high[i] = high.position(i * step);
            }
            i += 1;
        }
        positions
    }
}

impl Window {
    const fn new(field: Option<Field>, block_bytes: usize) -> Window {
        let mut positions = Positions::new(field, 1);
        let Some(field) = field else { return Window { start: 0, positions } };
        let mut start = block_bytes - 16;
        if positions.low[0] / 8 < start {
            start = positions.low[0] / 8;
        }
        if field.high.is_some() && positions.high[0] / 8 < start {
            start = positions.high[0] / 8;
        }
        let mut i = 0;
        while i < field.low.count() {
            positions.low[i] -= 8 * start;
            positions.high[i] = positions.high[i].saturating_sub(8 * start);
            assert!(positions.low[i] < 128 && positions.high[i] < 128);
            i += 1;
        }
        Window { start, positions }
    }
}
