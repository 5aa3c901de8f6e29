//! Unpacks the formats whose codes are vectors from a grid.
//!
//! The work is look-ups, which vector instructions do not speed up. So eight codes at a time are built in a `u64`, and
//! one loop for each format serves every instruction set.

use ferrofuse_ir::{Field, Format, Grid, Meaning, Signs};

use super::description::{Description, GRID_ZERO, named};
use super::unpack::{Unpack, Unpacked, fetch_ahead, write_each_term};
use crate::memory::Address;
use crate::simd::unrolled;

/// A 1 in each byte.
const ONES: u64 = u64::MAX / 0xff;

/// For each eight signs, a 1 in the byte of each code that is negated.
static NEGATED: [u64; 256] = negated(false);
/// The same for the first seven signs, where the count of all eight is even.
static NEGATED_EVEN: [u64; 256] = negated(true);

/// `None` for a format without a grid.
pub(super) fn unpacker(format: Format) -> Option<Unpack> {
    macro_rules! choose {
        ($($name:ident)+) => {
            match format {
                $(Format::$name => {
                    named!(Named = $name);
                    Some(unpack::<Named>)
                })+
                _ => None,
            }
        };
    }
    choose!(IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S)
}

unsafe fn unpack<D: Description>(from: Address, values: usize, to: Unpacked) {
    for number in 0..values / D::BLOCK.values {
        let to = to.after(number * D::BLOCK.values, number * D::BLOCK.groups());
        // SAFETY: the caller vouches for the blocks, and for room for their codes and scales.
        unsafe {
            let block = std::slice::from_raw_parts(from.0.add(number * D::BLOCK.bytes), D::BLOCK.bytes);
            fetch_ahead::<D>(block.as_ptr());
            unrolled!(unit < D::UNITS, {
                unrolled!(quarter < 4, {
                    let eight = 4 * unit + quarter;
                    *to.codes.add(8 * eight).cast() = eight_codes::<D>(block, eight).to_le_bytes();
                });
            });
            write_each_term::<D>(block, &D::BLOCK.scale, to.scales);
        }
    }
}

/// Eight codes of a block, each plus [`GRID_ZERO`], so that no byte carries into the next.
#[inline(always)]
fn eight_codes<D: Description>(block: &[u8], eight: usize) -> u64 {
    let Meaning::Grid(grid, signs) = D::BLOCK.codes.meaning else { return 0 };
    let (entries, zeros) = (entries(block, &D::BLOCK.codes, grid, eight), GRID_ZERO as u64 * ONES);
    let stored = signs.bits().read(block, eight) as usize;
    let negated = match signs {
        Signs::Each(_) => NEGATED[stored],
        Signs::EvenParity(_) => NEGATED_EVEN[stored],
        // In seven bits, adding the zero to an integer of either sign flips the highest.
        Signs::Offset(_) => return ((entries & (0x7f * ONES)) ^ zeros) + ONES - stored as u64 * 2 * ONES,
    };
    ((entries | zeros) ^ (negated * 0x7f)) + negated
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

const fn negated(even: bool) -> [u64; 256] {
    let (mut table, mut at) = ([0; 256], 0);
    while at < 8 * 256 {
        let (stored, code) = (at / 8, at % 8);
        let sign = if even && code == 7 { usize::count_ones(stored) as usize } else { stored >> code };
        table[stored] |= (sign as u64 & 1) << (8 * code);
        at += 1;
    }
    table
}
