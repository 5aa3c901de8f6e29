//! Unpacks the codes, scales and biases of any format without a grid.

use ferrofuse_ir::{Encoding, Factor};

use super::description::{Arrangement, Description};
use crate::simd::bytes::{Codes, UNIT, spread_codes};
use crate::simd::{CACHE_LINE, prefetch, unrolled};

/// The prefetch distance, in bytes.
pub(super) const AHEAD: usize = 3 << 10;
const LOW_NIBBLES: u64 = 0x0f0f_0f0f_0f0f_0f0f;

/// Values in one form for all formats: each is `scale · (code - zero) + bias`, with the scale and the bias of its
/// group.
#[derive(Clone, Copy)]
pub(super) struct Unpacked {
    pub codes: *mut u8,
    pub scales: *mut f32,
    pub biases: *mut f32,
}

/// The blocks of a line, and the scale and the bias of each of its groups.
#[derive(Clone, Copy)]
pub(super) struct PackedLine {
    pub blocks: *const u8,
    pub scales: *mut f32,
    pub biases: *mut f32,
}

/// Writes the codes of the blocks that hold `values` values.
pub(super) type UnpackCodes = unsafe fn(blocks: *const u8, values: usize, to: *mut u8);

/// Writes the scales and biases that are stored in the blocks of the first `values` values of each line.
pub(super) type UnpackScales = unsafe fn(lines: &[PackedLine], values: usize);

impl Unpacked {
    /// The same memory, advanced by `codes` codes and `terms` scales and biases.
    #[inline(always)]
    pub fn after(self, codes: usize, terms: usize) -> Unpacked {
        Unpacked {
            codes: self.codes.wrapping_add(codes),
            scales: self.scales.wrapping_add(terms),
            biases: self.biases.wrapping_add(terms),
        }
    }
}

pub(super) unsafe fn unpack_codes<C: Codes, D: Description>(blocks: *const u8, values: usize, to: *mut u8) {
    C::with_features(
        #[inline(always)]
        move || {
            for block in 0..values / D::VALUES {
                // SAFETY: the caller vouches for the blocks, and for room for their codes.
                unsafe {
                    let (from, to) = (blocks.add(block * D::BYTES), to.add(block * D::VALUES).cast::<[u8; UNIT]>());
                    prefetch_block::<D>(from.wrapping_add(AHEAD));
                    unrolled!(unit < D::UNITS, max 8, *to.add(unit) = codes::<C, D>(from, unit).to_bytes());
                }
            }
        },
    )
}

#[inline(always)]
pub(super) fn prefetch_block<D: Description>(block: *const u8) {
    unrolled!(i < D::BYTES.div_ceil(CACHE_LINE), max 4, prefetch(block.wrapping_add(i * CACHE_LINE)));
}

/// One unit of a block's codes. `unit` should be a constant.
///
/// This is inlined hundreds of times, so it branches with `if const`: the branches not taken are then never compiled.
#[inline(always)]
pub(super) unsafe fn codes<C: Codes, D: Description>(block: *const u8, unit: usize) -> C {
    // SAFETY: the caller vouches for the block.
    let mut codes = unsafe { read_bits::<C, D, 0>(block, unit) };
    if const { D::CODE_BITS[1].width > 0 } {
        // SAFETY: as above.
        codes = codes.with_high_bits(unsafe { read_bits::<C, D, 1>(block, unit) }, const { D::CODE_BITS[0].width });
    }
    if const { matches!(D::BLOCK.codes.encoding, Encoding::Codebook(_)) } {
        codes.lookup(&D::CODEBOOK)
    } else if const { matches!(D::BLOCK.codes.encoding, Encoding::Signed) } {
        codes.flip_top_bit()
    } else {
        codes
    }
}

/// The low bits of a unit's codes if `PART` is 0, and the high ones if it is 1.
#[inline(always)]
unsafe fn read_bits<C: Codes, D: Description, const PART: usize>(block: *const u8, unit: usize) -> C {
    let (width, positions) = (const { D::CODE_BITS[PART].width }, const { &D::CODE_BITS[PART].positions });
    let (first, second) = (positions[2 * unit % 16], positions[(2 * unit + 1) % 16]);
    // SAFETY: the caller vouches for the block, which holds these bits.
    unsafe {
        let start = block.add(first / 8);
        if const { matches!(D::CODE_BITS[PART].arrangement, Arrangement::SplitNibbles) } {
            let (a, b) = (u64::from_le_bytes(*start.cast()), u64::from_le_bytes(*block.add(second / 8).cast()));
            C::from_words([a & LOW_NIBBLES, a >> 4 & LOW_NIBBLES, b & LOW_NIBBLES, b >> 4 & LOW_NIBBLES])
        } else if const { matches!(D::CODE_BITS[PART].arrangement, Arrangement::Layers) } {
            C::from_layers([start, block.add(second / 8)], [first % 8, second % 8], width)
        } else if const { D::CODE_BITS[PART].width == 4 } {
            C::from_nibbles(start)
        } else if const { D::CODE_BITS[PART].width == 1 } {
            C::from_bits(u32::from_le_bytes(*start.cast()))
        } else {
            C::from_words([
                eight_of_stream(start, width, 0),
                eight_of_stream(start, width, 1),
                eight_of_stream(start, width, 2),
                eight_of_stream(start, width, 3),
            ])
        }
    }
}

/// The codes `8 · eight..` of a unit that is a stream of `width` bits each, with a byte for each.
#[inline(always)]
unsafe fn eight_of_stream(unit: *const u8, width: usize, eight: usize) -> u64 {
    // The read of eight bytes must stay within the unit.
    let byte = (eight * width).min(4 * width - 8);
    // SAFETY: the caller vouches for the unit.
    let bits = u64::from_le_bytes(unsafe { *unit.add(byte).cast() });
    spread_codes(bits >> (8 * (eight * width - byte)), width)
}

/// `None` if a format has no scales in its blocks.
pub(super) const fn scales_unpacker<C: Codes, D: Description>() -> Option<UnpackScales> {
    match D::BLOCK.scale.factor {
        Factor::External | Factor::ExternalE8M0 => None,
        Factor::Half(_) => Some(unpack_f16_scales::<C, D>),
        _ => Some(unpack_each_scale::<D>),
    }
}

/// Computes the scales one by one, so it serves every instruction set. A factor for the whole row counts as 1.
pub(super) unsafe fn unpack_each_scale<D: Description>(lines: &[PackedLine], values: usize) {
    for line in lines {
        for number in 0..values / D::VALUES {
            // SAFETY: the caller vouches for the blocks, and for room for their scales.
            unsafe {
                let block = std::slice::from_raw_parts(line.blocks.add(number * D::BYTES), D::BYTES);
                let factor = const { &D::BLOCK.scale.factor }.read(block, 1.0) * const { D::BLOCK.scale.constant() };
                let to = line.scales.add(number * D::GROUPS);
                unrolled!(group < D::GROUPS, max 16, *to.add(group) = factor * multiplier::<D>(block, group));
            }
        }
    }
}

/// Not `inline(always)`, so that it is reduced to this format's case before it is copied for each group.
#[inline]
fn multiplier<D: Description>(block: &[u8], group: usize) -> f32 {
    if let Some(field) = const { &D::BLOCK.scale.multiplier } { field.read(block, group) } else { 1.0 }
}

/// For formats whose factors are `f16`. Small blocks have one group each, and are converted four at a time.
unsafe fn unpack_f16_scales<C: Codes, D: Description>(lines: &[PackedLine], values: usize) {
    C::with_features(
        #[inline(always)]
        move || {
            let blocks = values / D::VALUES;
            let fours = if const { D::UNITS == 1 } { blocks / 4 } else { 0 };
            for &line in lines {
                // SAFETY: the caller vouches for the blocks, and for room for their scales and biases.
                unsafe {
                    if const { D::UNITS == 1 } {
                        for four in 0..fours {
                            write_terms::<C, D, 4>(line, 4 * four);
                        }
                    }
                    for block in 4 * fours..blocks {
                        write_terms::<C, D, 1>(line, block);
                    }
                }
            }
        },
    )
}

/// Writes the scales and biases of `N` blocks from `block` on.
#[inline(always)]
unsafe fn write_terms<C: Codes, D: Description, const N: usize>(line: PackedLine, block: usize) {
    // SAFETY: the caller's promise.
    unsafe {
        let start = line.blocks.add(block * D::BYTES);
        write_term::<C, D, N, 0>(start, line.scales.add(block * D::GROUPS));
        if const { D::BLOCK.bias.is_some() } {
            write_term::<C, D, N, 1>(start, line.biases.add(block * D::GROUPS));
        }
    }
}

/// Writes the scales if `TERM` is 0, and the biases if it is 1.
#[inline(always)]
unsafe fn write_term<C: Codes, D: Description, const N: usize, const TERM: usize>(start: *const u8, to: *mut f32) {
    let (byte, sign) = const { (D::TERMS[TERM].factor_byte, D::TERMS[TERM].sign_bit) };
    let mut factors = [0; 4];
    // SAFETY: the caller vouches for the blocks, and for room for their groups.
    unsafe {
        unrolled!(i < N, max 4, factors[i] = u16::from_le_bytes(*start.add(i * D::BYTES + byte).cast()) ^ sign);
        if const { D::GROUPS == 1 } {
            return to.copy_from_nonoverlapping(C::convert_f16(factors).as_ptr(), N);
        }
        unrolled!(eight < D::GROUPS / 8, max 2, {
            let fields = const { &D::TERMS[TERM].eights }[eight];
            let bits = C::from_fields(start.add(const { D::TERMS[TERM].window }), fields);
            let multipliers = if const { D::TERMS[TERM].signed } { bits.flip_top_bit() } else { bits };
            *to.add(8 * eight).cast() = multipliers.dequantize(const { D::TERMS[TERM].zero }, factors[0]);
        });
    }
}
