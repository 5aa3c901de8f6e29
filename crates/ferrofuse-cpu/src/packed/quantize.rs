//! Dynamic quantisation of input rows to signed bytes, with one scale for every [`UNIT`] values.

use crate::dense::DenseLoops;
use crate::memory::{Address, Scratch};
use crate::simd::MAX_LANES;
use crate::simd::bytes::{Codes, QUAD, UNIT};

/// Sums are kept for `GROUP_SIZES` sizes of group: `1 << SMALLEST_GROUP` values, twice that, and so on.
const SMALLEST_GROUP: u32 = 4;
const GROUP_SIZES: usize = 4;

/// [`QuantizedRow::fill`] for one instruction set.
pub(super) type Quantize = unsafe fn(&QuantizedRow, &[[f32; UNIT]]);

/// All parts are padded with zeros to whole vectors.
pub(super) struct QuantizedRow {
    _scratch: Scratch,
    pub(super) bytes: Address,
    /// The scale of each half of a unit, and `stride` further that of each unit.
    scales: Address,
    /// For each size of group in turn, `stride` apart, the sum of each group's values.
    sums: Address,
    stride: usize,
}

impl QuantizedRow {
    /// `row` must hold `length` elements of the type of `dense`.
    pub(super) unsafe fn new(row: Address, length: usize, dense: &DenseLoops, quantize: Quantize) -> QuantizedRow {
        let lanes = (length / QUAD).next_multiple_of(MAX_LANES);
        let stride = (length >> SMALLEST_GROUP).next_multiple_of(MAX_LANES);
        let (_scratch, [floats, parts @ ..]) = Scratch::with_parts([length, lanes, 2 * stride, GROUP_SIZES * stride]);
        let [bytes, scales, sums] = parts.map(|part| Address(part.cast()));
        let quantized = QuantizedRow { _scratch, bytes, scales, sums, stride };
        // SAFETY: the caller's promise. The parts have these sizes, and follow each other.
        unsafe {
            parts[0].write_bytes(0, lanes + (2 + GROUP_SIZES) * stride);
            (dense.widen)(row, length, floats);
            quantize(&quantized, std::slice::from_raw_parts(floats.cast(), length / UNIT));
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

    /// Rounds each unit to multiples of its scale, which is NaN if a value is. The row's parts must have room for them.
    pub(super) unsafe fn fill<C: Codes>(&self, units: &[[f32; UNIT]]) {
        C::with_features(
            #[inline(always)]
            move || {
                // SAFETY: the caller's promise.
                let sums = unsafe { std::slice::from_raw_parts_mut(self.sums.at::<f32>(0), GROUP_SIZES * self.stride) };
                for ((unit, floats), sums) in units.iter().enumerate().zip(sums.as_chunks_mut().0) {
                    let max_abs = C::max_abs(floats);
                    let (scale, (bytes, halves)) =
                        (max_abs / 127.0, C::quantize(floats, (127.0 / max_abs).min(f32::MAX)));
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
