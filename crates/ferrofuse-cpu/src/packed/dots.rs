//! Products of unpacked codes with rows that are quantised to bytes.

use super::Unpacked;
use crate::InstructionSet;
use crate::memory::{Address, Scratch};
use crate::product::Products;
use crate::simd::bytes::{ByteDot, UNIT};
use crate::simd::portable::Portable;
use crate::simd::{self, MAX_LANES, sum_each};

/// The lines that are multiplied at a time.
pub(super) const LINES: usize = 4;
/// The bytes in a lane.
const QUAD: usize = 4;
/// Groups have `1 << SMALLEST_GROUP` numbers, or twice that and so on, in `GROUP_SIZES` sizes.
const SMALLEST_GROUP: u32 = 4;
const GROUP_SIZES: usize = 4;

/// A row as bytes, with one scale for every [`UNIT`] of them. All parts are padded with zeros to whole vectors.
pub(crate) struct QuantizedRow {
    bytes: Vec<i8>,
    /// The scale of each lane.
    scales: Vec<f32>,
    /// For each size of group in turn, the sum of each group's numbers.
    sums: Vec<f32>,
}

/// [`LINES`] lines, one after another, followed by terms of zero.
pub(super) struct Lines {
    pub unpacked: Unpacked,
    pub length: usize,
    pub group: usize,
    pub zero: f32,
}

pub(super) type Dot = unsafe fn(&Lines, &QuantizedRow) -> [f32; LINES];

impl QuantizedRow {
    /// `row` must hold `length` elements, which is a multiple of [`UNIT`].
    pub unsafe fn new(products: &Products, row: Address, length: usize) -> QuantizedRow {
        let (_scratch, [floats]) = Scratch::with_parts([length]);
        // SAFETY: the caller's promise, and the scratch memory has room.
        let floats = unsafe {
            (products.widen)(row, length, floats);
            std::slice::from_raw_parts(floats, length)
        };
        let padded = length.next_multiple_of(QUAD * MAX_LANES);
        let stride = (length >> SMALLEST_GROUP).next_multiple_of(MAX_LANES);
        let (mut bytes, mut scales, mut sums) =
            (vec![0; padded], vec![0.0; padded / QUAD], vec![0.0; GROUP_SIZES * stride]);
        for (unit, floats) in floats.as_chunks::<UNIT>().0.iter().enumerate() {
            let (scale, codes) = quantize(floats);
            bytes[unit * UNIT..][..UNIT].copy_from_slice(&codes);
            scales[unit * UNIT / QUAD..][..UNIT / QUAD].fill(scale);
            for (half, codes) in codes.as_chunks::<{ UNIT / 2 }>().0.iter().enumerate() {
                sums[2 * unit + half] = scale * f32::from(codes.iter().map(|&code| i16::from(code)).sum::<i16>());
            }
        }
        for size in 1..GROUP_SIZES {
            let (smaller, larger) = sums[(size - 1) * stride..].split_at_mut(stride);
            larger.iter_mut().zip(smaller.as_chunks().0).for_each(|(sum, [a, b])| *sum = a + b);
        }
        QuantizedRow { bytes, scales, sums }
    }

    fn sums_of(&self, group: usize) -> &[f32] {
        &self.sums[(group.ilog2() - SMALLEST_GROUP) as usize * (self.sums.len() / GROUP_SIZES)..]
    }
}

/// A scale, and the nearest multiples of it. A NaN makes the scale NaN.
fn quantize(floats: &[f32; UNIT]) -> (f32, [i8; UNIT]) {
    let largest = f32::from_bits(floats.iter().fold(0, |most, x| most.max(x.abs().to_bits() as i32)) as u32);
    let inverse = (127.0 / largest).min(f32::MAX);
    (largest / 127.0, floats.map(|x| (x * inverse + simd::math::ROUNDER).to_bits() as i8))
}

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
            let Lines { unpacked: Unpacked { codes, scales, biases }, length, group, zero } = *lines;
            let (shift, each) = (group.trailing_zeros(), QUAD * V::LANES);
            let (groups, mut sums) = (length >> shift, [V::zero(); LINES]);
            // SAFETY: the row is padded with zeros, and the caller vouches for the lines and their padding.
            unsafe {
                for vector in 0..length.div_ceil(each) {
                    let (first, row_scale) = (vector * each, V::load(row.scales.as_ptr().add(vector * V::LANES)));
                    for (line, sum) in sums.iter_mut().enumerate() {
                        let products =
                            V::dot_bytes::<WIDE>(codes.add(line * length + first), row.bytes.as_ptr().add(first));
                        let scale = V::spread(scales.add(line * groups + (first >> shift)), shift);
                        *sum = products.mul_add(scale * row_scale, *sum);
                    }
                }
                let (row_sums, offset) = (row.sums_of(group).as_ptr(), V::splat(V::OFFSET - zero));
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
