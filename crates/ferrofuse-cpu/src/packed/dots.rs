//! Products of unpacked codes with rows that are quantised to bytes.

use super::Unpacked;
use super::quantize::{QUAD, QuantizedRow};
use crate::InstructionSet;

use crate::simd::bytes::ByteDot;
use crate::simd::portable::Portable;
use crate::simd::{self, CACHE_LINE, prefetch, sum_each};

/// The lines that are multiplied at a time.
pub(super) const LINES: usize = 4;

/// [`LINES`] lines, one after another, followed by terms of zero.
pub(super) struct Lines {
    pub unpacked: Unpacked,
    pub length: usize,
    pub group: usize,
    pub zero: f32,
    /// Memory to fetch meanwhile, at half a byte for each code, so that it is not idle between unpackings.
    pub upcoming: *const u8,
}

pub(super) type Dot = unsafe fn(&Lines, &QuantizedRow) -> [f32; LINES];

/// The loop for an instruction set, and for codes that are all below 128 or not.
pub(super) fn choose(set: InstructionSet, wide: bool) -> Dot {
    match (set, wide) {
        #[cfg(target_arch = "x86_64")]
        (InstructionSet::Avx512, _) if simd::avx512::has_byte_dots() => dot::<simd::avx512::Avx512<false>, true>,
        #[cfg(target_arch = "x86_64")]
        (InstructionSet::Avx512 | InstructionSet::Avx2, true) => dot::<simd::avx2::Avx2, true>,
        #[cfg(target_arch = "x86_64")]
        (InstructionSet::Avx512 | InstructionSet::Avx2, false) => dot::<simd::avx2::Avx2, false>,
        #[cfg(target_arch = "aarch64")]
        (InstructionSet::Neon, _) if simd::neon::has_byte_dots() => dot::<simd::neon::Neon, true>,
        _ => dot::<Portable, true>,
    }
}

unsafe fn dot<V: ByteDot, const WIDE: bool>(lines: &Lines, row: &QuantizedRow) -> [f32; LINES] {
    V::enter_dots(
        #[inline(always)]
        move || {
            let Lines { unpacked: Unpacked { codes, scales, biases }, length, group, zero, upcoming } = *lines;
            let (bytes, row_scales) = (row.bytes.at::<i8>(0), row.scales.at::<f32>(0));
            let (shift, each) = (group.trailing_zeros(), QUAD * V::LANES);
            let (groups, mut sums) = (length >> shift, [V::zero(); LINES]);
            // SAFETY: the row is padded with zeros, and the caller vouches for the lines and their padding.
            unsafe {
                for vector in 0..length.div_ceil(each) {
                    let (first, row_scale) = (vector * each, V::load(row_scales.add(vector * V::LANES)));
                    for byte in (0..LINES * each / 2).step_by(CACHE_LINE) {
                        prefetch(upcoming.wrapping_add(LINES * first / 2 + byte));
                    }
                    for (line, sum) in sums.iter_mut().enumerate() {
                        let products = V::dot_bytes::<WIDE>(codes.add(line * length + first), bytes.add(first));
                        let scale = V::spread(scales.add(line * groups + (first >> shift)), shift);
                        *sum = products.mul_add(scale * row_scale, *sum);
                    }
                }
                let (row_sums, offset) = (row.sums_of(group), V::splat(V::OFFSET - zero));
                for vector in 0..groups.div_ceil(V::LANES) {
                    let row_sum = V::load(row_sums.add(vector * V::LANES));
                    for (line, sum) in sums.iter_mut().enumerate() {
                        let at = line * groups + vector * V::LANES;
                        *sum = V::load(scales.add(at)).mul_add(offset, V::load(biases.add(at))).mul_add(row_sum, *sum);
                    }
                }
            }
            sum_each(sums)
        },
    )
}
