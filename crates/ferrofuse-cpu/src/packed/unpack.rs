//! Takes blocks of any format apart.

use ferrofuse_ir::{Bits, Encoding, Factor, Field, Term};

use super::description::{Description, Positions, Window, zero};
use crate::memory::Address;
use crate::simd::bytes::{Codes, UNIT, spread_codes};
use crate::simd::{CACHE_LINE, prefetch, unrolled};

/// How far ahead of its use memory is asked for, in bytes.
const AHEAD: usize = 3 << 10;
const LOW_NIBBLES: u64 = 0x0f0f_0f0f_0f0f_0f0f;

/// Numbers in one form for all formats: each is `scale · (code - zero) + bias`, with the terms of its group.
#[derive(Clone, Copy)]
pub(crate) struct Unpacked {
    pub codes: *mut u8,
    pub scales: *mut f32,
    pub biases: *mut f32,
}

/// Unpacks the blocks that hold so many numbers. It writes only the terms that lie in them.
pub(super) type Unpack = unsafe fn(from: Address, values: usize, to: Unpacked);

impl Unpacked {
    /// The same memory, from so many codes and terms on.
    #[inline(always)]
    pub fn after(self, codes: usize, terms: usize) -> Unpacked {
        Unpacked {
            codes: self.codes.wrapping_add(codes),
            scales: self.scales.wrapping_add(terms),
            biases: self.biases.wrapping_add(terms),
        }
    }
}

pub(super) unsafe fn unpack<C: Codes, D: Description>(from: Address, values: usize, to: Unpacked) {
    C::enter(
        #[inline(always)]
        move || {
            let blocks = values / D::BLOCK.values;
            // SAFETY: the caller vouches for the blocks, and for room for their codes and terms.
            unsafe {
                for block in 0..blocks {
                    let (from, to) = (from.0.add(block * D::BLOCK.bytes), to.codes.add(block * D::BLOCK.values));
                    fetch_ahead::<D>(from);
                    unrolled!(unit < D::UNITS, *to.add(unit * UNIT).cast() = codes::<C, D>(from, unit).to_bytes());
                }
                terms::<C, D>(from.0, blocks, to);
            }
        },
    )
}

/// Asks for the memory of a block that lies some way after this one.
#[inline(always)]
pub(super) fn fetch_ahead<D: Description>(block: *const u8) {
    for line in 0..D::BLOCK.bytes.div_ceil(CACHE_LINE) {
        prefetch(block.wrapping_add(AHEAD + line * CACHE_LINE));
    }
}

/// One unit of a block's codes. `unit` should be a constant.
#[inline(always)]
pub(super) unsafe fn codes<C: Codes, D: Description>(block: *const u8, unit: usize) -> C {
    let (field, Positions { low, high }) = (D::BLOCK.codes, &D::CODES);
    // SAFETY: the caller vouches for the block.
    unsafe {
        let mut codes: C = read_unit(block, field.low, [low[2 * unit], low[2 * unit + 1]]);
        if let Some(bits) = field.high {
            codes = codes.below(read_unit(block, bits, [high[2 * unit], high[2 * unit + 1]]), field.low.width);
        }
        if let Encoding::Codebook(_) = field.encoding { codes.look_up(&D::CODEBOOK) } else { unsigned(codes, field) }
    }
}

/// The integers that the bits of a field without a codebook stand for, plus its [`zero`].
#[inline(always)]
fn unsigned<C: Codes>(bits: C, field: Field) -> C {
    if let Encoding::Signed = field.encoding { bits.flip() } else { bits }
}

/// The bits of a unit whose halves start at these positions. They lie a byte apart, or else one after another.
#[inline(always)]
unsafe fn read_unit<C: Codes>(block: *const u8, bits: Bits, [first, second]: [usize; 2]) -> C {
    // SAFETY: the caller vouches for the block, in which these bits lie.
    unsafe {
        let start = block.add(first / 8);
        match (bits.runs[2].stride, bits.width) {
            (8, 4) if bits.runs[2].count == 8 => {
                let [a, b] = [start, block.add(second / 8)].map(|half| u64::from_le_bytes(*half.cast()));
                C::from_words([a & LOW_NIBBLES, a >> 4 & LOW_NIBBLES, b & LOW_NIBBLES, b >> 4 & LOW_NIBBLES])
            }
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

/// Writes the scales and biases that lie in some blocks.
#[inline(always)]
pub(super) unsafe fn terms<C: Codes, D: Description>(start: *const u8, blocks: usize, to: Unpacked) {
    let (in_fours, groups) = (if const { D::UNITS == 1 } { blocks / 4 * 4 } else { 0 }, const { D::BLOCK.groups() });
    // SAFETY: the caller vouches for the blocks, and for room for their terms.
    unsafe {
        for four in 0..in_fours / 4 {
            terms_of::<C, D, 4>(start.add(4 * four * D::BLOCK.bytes), to.after(0, 4 * four));
        }
        for block in in_fours..blocks {
            terms_of::<C, D, 1>(start.add(block * D::BLOCK.bytes), to.after(0, block * groups));
        }
    }
}

/// The same for `N` blocks: up to four with one group each, or else one.
#[inline(always)]
unsafe fn terms_of<C: Codes, D: Description, const N: usize>(start: *const u8, to: Unpacked) {
    // SAFETY: the caller's promise.
    unsafe {
        if const { matches!(D::BLOCK.scale.factor, Factor::E8M0(_) | Factor::ExternalPerRow) } {
            for number in 0..N {
                let block = std::slice::from_raw_parts(start.add(number * D::BLOCK.bytes), D::BLOCK.bytes);
                write_each_term::<D>(block, &D::BLOCK.scale, to.scales.add(number));
            }
            return;
        }
        write_term::<C, D, N>(start, D::BLOCK.scale, &D::SCALES, to.scales);
        if let Some(bias) = D::BLOCK.bias {
            write_term::<C, D, N>(start, bias, &D::BIASES, to.biases);
        }
    }
}

/// Writes a term of one block, group by group. A factor beside the row counts as 1.
#[inline(always)]
pub(super) unsafe fn write_each_term<D: Description>(block: &[u8], term: &Term, to: *mut f32) {
    let factor = term.factor.read(block, 1.0) * term.constant();
    unrolled!(group < D::BLOCK.groups(), {
        let multiplier = if let Some(field) = &term.multiplier { field.read(block, group) } else { 1.0 };
        // SAFETY: the caller vouches for room for the groups.
        unsafe { *to.add(group) = factor * multiplier };
    });
}

/// Writes a term whose factor is an `f16`, eight groups or four blocks at a time.
#[inline(always)]
unsafe fn write_term<C: Codes, D: Description, const N: usize>(
    start: *const u8,
    term: Term,
    window: &Window,
    to: *mut f32,
) {
    let Factor::Half(at) = term.factor else { return };
    let mut bits = [0; 4];
    // SAFETY: the caller vouches for the blocks, and for room for their groups.
    unsafe {
        for (block, bits) in bits.iter_mut().enumerate().take(N) {
            *bits = u16::from_le_bytes(*start.add(block * D::BLOCK.bytes + at).cast()) ^ u16::from(term.negated) << 15;
        }
        let Some(field) = term.multiplier else { return to.copy_from_nonoverlapping(C::halves(bits).as_ptr(), N) };
        for (eight, &fields) in window.eights.iter().enumerate().take(D::BLOCK.groups() / 8) {
            let multipliers = unsigned(C::from_fields(start.add(window.start), fields), field);
            *to.add(8 * eight).cast() = multipliers.multiples(zero(field), bits[0]);
        }
    }
}
