//! Unpacks the formats whose codes are vectors from a grid.
//!
//! The work is look-ups, which vector instructions do not speed up. So eight codes at a time are built in a `u64`, and
//! one loop for each format serves every instruction set.

use ferrofuse_ir::{Encoding, Field, Format, Grid, Signs};

use super::description::{Description, GRID_ZERO, named};
use super::unpack::{AHEAD, UnpackCodes, UnpackScales, prefetch_block, unpack_each_scale};
use crate::simd::unrolled;

/// A 1 in each byte.
const ONES: u64 = u64::MAX / 0xff;
const ZEROS: u64 = GRID_ZERO as u64 * ONES;

/// Applies signs to eight integers of a grid, and adds [`GRID_ZERO`] to each: `(bytes ^ flip) + add`.
///
/// The results have seven bits, so no byte carries into the next.
#[derive(Clone, Copy)]
struct SignChange {
    flip: u64,
    add: u64,
}

/// The change for each eight signs.
static SIGNS: [SignChange; 256] = negations(false);
/// The same for seven stored signs, where the eighth makes the number of negative ones even.
static EVEN_SIGNS: [SignChange; 256] = negations(true);
/// The changes that add 1 and -1 to integers of either sign, whose lowest seven bits are given.
static OFFSETS: [SignChange; 2] =
    [SignChange { flip: ZEROS, add: ONES }, SignChange { flip: ZEROS, add: ONES.wrapping_neg() }];

/// `None` for a format without a grid.
pub(super) fn unpackers(format: Format) -> Option<(UnpackCodes, UnpackScales)> {
    macro_rules! choose {
        ($($name:ident)+) => {
            match format {
                $(Format::$name => {
                    named!(Named = $name);
                    Some((unpack_codes::<Named>, unpack_each_scale::<Named>))
                })+
                _ => None,
            }
        };
    }
    choose!(IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S)
}

unsafe fn unpack_codes<D: Description>(blocks: *const u8, values: usize, to: *mut u8) {
    for number in 0..values / D::VALUES {
        // SAFETY: the caller vouches for the blocks, and for room for their codes.
        unsafe {
            let block = std::slice::from_raw_parts(blocks.add(number * D::BYTES), D::BYTES);
            let to = to.add(number * D::VALUES).cast::<[u8; 8]>();
            prefetch_block::<D>(block.as_ptr().wrapping_add(AHEAD));
            for unit in 0..D::UNITS {
                unrolled!(i < 4, max 4, *to.add(4 * unit + i) = eight_codes::<D>(block, 4 * unit + i).to_le_bytes());
            }
        }
    }
}

/// Eight codes of a block, each plus [`GRID_ZERO`].
#[inline(always)]
fn eight_codes<D: Description>(block: &[u8], eight: usize) -> u64 {
    let Encoding::Grid(grid, signs) = D::BLOCK.codes.encoding else { return 0 };
    let (entries, stored) = (entries(block, &D::BLOCK.codes, grid, eight), signs.bits().read(block, eight) as usize);
    let (entries, SignChange { flip, add }) = match signs {
        Signs::Each(_) => (entries, SIGNS[stored]),
        Signs::EvenParity(_) => (entries, EVEN_SIGNS[stored]),
        Signs::Offset(_) => (entries & (0x7f * ONES), OFFSETS[stored]),
    };
    (entries ^ flip).wrapping_add(add)
}

/// The bytes of the grid for eight codes: one vector, or two.
#[inline(always)]
fn entries(block: &[u8], codes: &Field, grid: Grid, eight: usize) -> u64 {
    if grid.length == 8 {
        return u64::from_le_bytes(grid.bytes.as_chunks().0[codes.bits(block, eight) as usize]);
    }
    let (first, second) = (codes.bits(block, 2 * eight), codes.bits(block, 2 * eight + 1));
    let vector = |index: u32| u64::from(u32::from_le_bytes(grid.bytes.as_chunks().0[index as usize]));
    vector(first) | vector(second) << 32
}

/// An integer is negated as in two's complement: its seven bits are flipped, and 1 is added.
const fn negations(even: bool) -> [SignChange; 256] {
    let (mut table, mut at) = ([SignChange { flip: ZEROS, add: 0 }; 256], 0);
    while at < 8 * 256 {
        let (stored, code) = (at / 8, at % 8);
        let sign = if even && code == 7 { usize::count_ones(stored) as usize } else { stored >> code };
        let one = (sign as u64 & 1) << (8 * code);
        table[stored].flip ^= one * 0x7f;
        table[stored].add |= one;
        at += 1;
    }
    table
}
