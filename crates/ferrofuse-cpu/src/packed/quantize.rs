//! Rows of an input as bytes, with one scale for every [`UNIT`] of them.

use super::Matrix;
use crate::memory::{Address, Scratch};
use crate::simd::MAX_LANES;
use crate::simd::bytes::{Codes, QUAD, UNIT};

/// Groups have `1 << SMALLEST_GROUP` numbers, or twice that and so on, in `GROUP_SIZES` sizes.
const SMALLEST_GROUP: u32 = 4;
const GROUP_SIZES: usize = 4;

/// All parts are padded with zeros to whole vectors.
pub(crate) struct QuantizedRow {
    _scratch: Scratch,
    pub(super) bytes: Address,
    /// The scale of each half of a unit, and `stride` further that of each unit.
    scales: Address,
    /// For each size of group in turn, `stride` apart, the sum of each group's numbers.
    sums: Address,
    stride: usize,
}

impl QuantizedRow {
    /// `row` must be as long as a line of the matrix.
    pub(super) unsafe fn new(matrix: &Matrix, row: Address) -> QuantizedRow {
        let Matrix { length, products, .. } = *matrix;
        let lanes = (length / QUAD).next_multiple_of(MAX_LANES);
        let stride = (length >> SMALLEST_GROUP).next_multiple_of(MAX_LANES);
        let (_scratch, [floats, parts @ ..]) = Scratch::with_parts([length, lanes, 2 * stride, GROUP_SIZES * stride]);
        let [bytes, scales, sums] = parts.map(|part| Address(part.cast()));
        let quantized = QuantizedRow { _scratch, bytes, scales, sums, stride };
        // SAFETY: the caller's promise. The parts have these sizes, and follow each other.
        unsafe {
            parts[0].write_bytes(0, lanes + (2 + GROUP_SIZES) * stride);
            (products.widen)(row, length, floats);
            (matrix.loops.quantize)(&quantized, std::slice::from_raw_parts(floats.cast(), length / UNIT));
        }
        quantized
    }

    /// The scale of each group, which is a unit or smaller.
    #[inline(always)]
    pub(super) fn scales_of(&self, group: usize) -> *mut f32 {
        self.scales.at(self.start_of(group))
    }

    #[inline(always)]
    pub(super) fn sums_of(&self, group: usize) -> *mut f32 {
        self.sums.at(self.start_of(group))
    }

    #[inline(always)]
    fn start_of(&self, group: usize) -> i64 {
        ((group.ilog2() - SMALLEST_GROUP) as usize * self.stride) as i64
    }

    /// Each unit gets the nearest multiples of a scale, which a NaN makes NaN. The parts must have room for them.
    pub(super) unsafe fn fill<C: Codes>(&self, units: &[[f32; UNIT]]) {
        C::enter(
            #[inline(always)]
            move || {
                // SAFETY: the caller's promise.
                let sums = unsafe { std::slice::from_raw_parts_mut(self.sums.at::<f32>(0), GROUP_SIZES * self.stride) };
                for ((unit, floats), sums) in units.iter().enumerate().zip(sums.as_chunks_mut().0) {
                    let largest = C::largest(floats);
                    let (scale, (bytes, halves)) =
                        (largest / 127.0, C::rounded(floats, (127.0 / largest).min(f32::MAX)));
                    *sums = halves.map(|sum| scale * sum as f32);
                    // SAFETY: the caller's promise.
                    unsafe {
                        (*self.bytes.at(unit as i64), *self.scales.at(unit as i64)) = (bytes.to_bytes(), [scale; 2]);
                        *self.scales_of(UNIT).add(unit) = scale;
                    }
                }
                for size in 1..GROUP_SIZES {
                    let (smaller, larger) = sums[(size - 1) * self.stride..].split_at_mut(self.stride);
                    let pairs = smaller[..self.stride >> (size - 1)].as_chunks().0;
                    larger.iter_mut().zip(pairs).for_each(|(sum, [a, b])| *sum = a + b);
                }
            },
        )
    }
}
