//! Takes blocks of any format apart. The loop for each format is built from its description, at compile time.

use ferrofuse_ir::{Bits, Block, Factor, Field, Format, Meaning, Term};

use crate::memory::Address;
use crate::simd::bytes::{Codes, UNIT, spread_codes};
use crate::simd::{CACHE_LINE, prefetch};

/// How far ahead of its use memory is asked for, in bytes.
pub(super) const AHEAD: usize = 3 << 10;

/// Numbers in one form for all formats: each is `scale · (code - zero) + bias`, with the terms of its group.
#[derive(Clone, Copy)]
pub(crate) struct Unpacked {
    pub codes: *mut u8,
    pub scales: *mut f32,
    pub biases: *mut f32,
}

/// Unpacks the blocks that hold so many numbers. It writes only the terms that lie in them.
pub(super) type Unpack = unsafe fn(from: Address, values: usize, to: Unpacked);

/// Where each sixteenth code of a block lies, or each multiplier of a term: the low bits, and the high ones.
#[derive(Clone, Copy)]
struct Positions {
    low: [usize; 16],
    high: [usize; 16],
}

trait Description {
    const BLOCK: Block;
    const CODES: Positions = Positions::new(Some(Self::BLOCK.codes), 16);
    const SCALES: Positions = Positions::new(Self::BLOCK.scale.multiplier, 1);
    const BIASES: Positions = Positions::new(if let Some(bias) = Self::BLOCK.bias { bias.multiplier } else { None }, 1);
}

/// The codes of an affine format are one stream, whatever its groups are.
struct Affine<const BITS: usize>;

impl<const BITS: usize> Description for Affine<BITS> {
    const BLOCK: Block = Format::Affine { bits: BITS, group: UNIT }.block();
}

/// The loop for a format, if there is one.
pub(super) fn unpacker<C: Codes>(format: Format) -> Option<Unpack> {
    macro_rules! choose {
        ($($bits:literal)+; $($name:ident)+) => {
            match format {
                $(Format::Affine { bits: $bits, .. } => Some(unpack::<C, Affine<$bits>> as Unpack),)+
                $(Format::$name => {
                    struct Named;
                    impl Description for Named {
                        const BLOCK: Block = Format::$name.block();
                    }
                    Some(unpack::<C, Named> as Unpack)
                })+
                _ => None,
            }
        };
    }
    choose!(2 3 4 5 6 8; Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS)
}

/// The unpacked code that stands for the integer 0.
pub(super) fn zero(codes: Field) -> i32 {
    match codes.meaning {
        Meaning::Less(zero) => zero,
        Meaning::Signed | Meaning::Book(_) => 128,
    }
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

unsafe fn unpack<C: Codes, D: Description>(from: Address, values: usize, to: Unpacked) {
    C::enter(
        #[inline(always)]
        move || {
            let blocks = values / D::BLOCK.values;
            let in_fours = if const { D::BLOCK.values == UNIT } { blocks / 4 } else { 0 };
            // SAFETY: the caller vouches for the blocks, and for room for their codes and terms.
            unsafe {
                for four in 0..in_fours {
                    unpack_blocks::<C, D, 4>(from, 4 * four, to);
                }
                for block in 4 * in_fours..blocks {
                    unpack_blocks::<C, D, 1>(from, block, to);
                }
            }
        },
    )
}

/// Unpacks `N` blocks, up to four, from the one with the number `first` on.
#[inline(always)]
unsafe fn unpack_blocks<C: Codes, D: Description, const N: usize>(from: Address, first: usize, to: Unpacked) {
    let (units, groups, bytes) = const { (D::BLOCK.values / UNIT, D::BLOCK.groups(), D::BLOCK.bytes) };
    let start = from.0.wrapping_add(first * bytes).cast_const();
    for line in 0..(N * bytes).div_ceil(CACHE_LINE) {
        prefetch(start.wrapping_add(AHEAD + line * CACHE_LINE));
    }
    // SAFETY: the caller vouches for the blocks, and for room for their codes and terms.
    unsafe {
        for unit in 0..N * units {
            let codes = codes::<C, D>(start.add(unit / units * bytes), unit % units);
            *to.codes.cast::<[u8; UNIT]>().add(first * units + unit) = codes.to_bytes();
        }
        write_terms::<C, D, N>(start, D::BLOCK.scale, &D::SCALES, to.scales.add(first * groups));
        if let Some(bias) = D::BLOCK.bias {
            write_terms::<C, D, N>(start, bias, &D::BIASES, to.biases.add(first * groups));
        }
    }
}

#[inline(always)]
unsafe fn codes<C: Codes, D: Description>(block: *const u8, unit: usize) -> C {
    let (field, Positions { low, high }) = (D::BLOCK.codes, &D::CODES);
    // SAFETY: the caller vouches for the block.
    unsafe {
        let mut codes: C = read_unit(block, field.low, [low[2 * unit], low[2 * unit + 1]]);
        if let Some(bits) = field.high {
            codes = codes.below(read_unit(block, bits, [high[2 * unit], high[2 * unit + 1]]), field.low.width);
        }
        match field.meaning {
            Meaning::Less(_) => codes,
            Meaning::Signed => codes.flip(),
            Meaning::Book(book) => codes.look_up(book).flip(),
        }
    }
}

/// The bits of a unit whose halves start at these positions. They lie a byte apart, or else one after another.
#[inline(always)]
unsafe fn read_unit<C: Codes>(block: *const u8, bits: Bits, [first, second]: [usize; 2]) -> C {
    // SAFETY: the caller vouches for the block, in which these bits lie.
    unsafe {
        let start = block.add(first / 8);
        match (bits.runs[2].stride, bits.width) {
            (8, width) => C::from_layers([start, block.add(second / 8)], [first % 8, second % 8], width),
            (_, 4) => C::from_nibbles(start),
            (_, 1) => C::from_bits(u32::from_le_bytes(*start.cast())),
            (_, width) => {
                let mut words = [0; 4];
                for (i, word) in words.iter_mut().enumerate() {
                    // Each read of eight bytes stays within the unit.
                    let byte = (i * width).min(4 * width - 8);
                    *word =
                        spread_codes(u64::from_le_bytes(*start.add(byte).cast()) >> (8 * (i * width - byte)), width);
                }
                C::from_words(words)
            }
        }
    }
}

#[inline(always)]
unsafe fn write_terms<C: Codes, D: Description, const N: usize>(
    start: *const u8,
    term: Term,
    positions: &Positions,
    to: *mut f32,
) {
    let (Factor::Half(at), groups, bytes) = (term.factor, const { D::BLOCK.groups() }, D::BLOCK.bytes) else { return };
    let mut bits = [0; 4];
    // SAFETY: the caller vouches for the blocks, and for room for their groups.
    unsafe {
        for (block, bits) in bits.iter_mut().enumerate().take(N) {
            *bits = u16::from_le_bytes(*start.add(block * bytes + at).cast()) ^ u16::from(term.negated) << 15;
        }
        let factors = C::halves(bits);
        let Some(field) = term.multiplier else { return to.copy_from_nonoverlapping(factors.as_ptr(), N) };
        for (block, &factor) in factors.iter().enumerate().take(N) {
            write_multiples(start.add(block * bytes), factor, (field, positions), groups, to.add(block * groups));
        }
    }
}

/// Writes `factor` times each group's multiplier.
#[inline(always)]
unsafe fn write_multiples(
    block: *const u8,
    factor: f32,
    (field, positions): (Field, &Positions),
    groups: usize,
    to: *mut f32,
) {
    // SAFETY: the caller vouches for the block, and for room for its groups.
    unsafe {
        let mut terms = [0.0; 16];
        for (group, term) in terms.iter_mut().enumerate().take(groups) {
            let read =
                |position: usize, width: usize| *block.add(position / 8) >> (position % 8) & u8::MAX >> (8 - width);
            let high = field.high.map_or(0, |bits| read(positions.high[group], bits.width) << field.low.width);
            let bits = high | read(positions.low[group], field.low.width);
            *term = factor
                * match field.meaning {
                    Meaning::Less(zero) => (i32::from(bits) - zero) as f32,
                    Meaning::Signed => f32::from(bits as i8),
                    Meaning::Book(book) => f32::from(book[usize::from(bits)]),
                };
        }
        to.copy_from_nonoverlapping(terms.as_ptr(), groups);
    }
}
