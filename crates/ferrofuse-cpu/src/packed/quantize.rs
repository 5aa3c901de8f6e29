//! Rows of an input as bytes, with one scale for every [`UNIT`] of them.

use crate::InstructionSet;
use crate::memory::{Address, Scratch};
use crate::product::Products;
use crate::simd::bytes::UNIT;
use crate::simd::math::ROUNDER;
use crate::simd::{MAX_LANES, Vector, vectorized, with_vector};

/// The bytes in a lane.
pub(super) const QUAD: usize = 4;
/// Groups have `1 << SMALLEST_GROUP` numbers, or twice that and so on, in `GROUP_SIZES` sizes.
const SMALLEST_GROUP: u32 = 4;
const GROUP_SIZES: usize = 4;

/// All parts are padded with zeros to whole vectors.
pub(crate) struct QuantizedRow {
    _scratch: Scratch,
    pub(super) bytes: Address,
    /// The scale of each lane.
    pub(super) scales: Address,
    /// For each size of group in turn, `stride` apart, the sum of each group's numbers.
    sums: Address,
    stride: usize,
}

impl QuantizedRow {
    /// `row` must hold `length` elements, which is a multiple of [`UNIT`].
    pub(super) unsafe fn new(products: &Products, set: InstructionSet, row: Address, length: usize) -> QuantizedRow {
        let lanes = (length / QUAD).next_multiple_of(MAX_LANES);
        let stride = (length >> SMALLEST_GROUP).next_multiple_of(MAX_LANES);
        let (_scratch, [floats, parts @ ..]) = Scratch::with_parts([length, lanes, lanes, GROUP_SIZES * stride]);
        let [bytes, scales, sums] = parts.map(|part| Address(part.cast()));
        let quantized = QuantizedRow { _scratch, bytes, scales, sums, stride };
        // SAFETY: the caller's promise. The parts have these sizes, and follow each other.
        unsafe {
            parts[0].write_bytes(0, 2 * lanes + GROUP_SIZES * stride);
            (products.widen)(row, length, floats);
            let units = std::slice::from_raw_parts(floats.cast(), length / UNIT);
            with_vector!(set, V => quantized.fill::<V>(units));
        }
        quantized
    }

    pub(super) fn sums_of(&self, group: usize) -> *const f32 {
        self.sums.at(((group.ilog2() - SMALLEST_GROUP) as usize * self.stride) as i64)
    }

    /// The parts must have room for these units.
    unsafe fn fill<V: Vector>(&self, units: &[[f32; UNIT]]) {
        vectorized!(V, {
            // SAFETY: the caller's promise.
            let sums = unsafe { std::slice::from_raw_parts_mut(self.sums.at::<f32>(0), GROUP_SIZES * self.stride) };
            for (unit, floats) in units.iter().enumerate() {
                let (scale, codes) = quantize(floats);
                // SAFETY: the caller's promise.
                unsafe { (*self.bytes.at(unit as i64), *self.scales.at(unit as i64)) = (codes, [scale; UNIT / QUAD]) };
                for (half, codes) in codes.as_chunks::<{ UNIT / 2 }>().0.iter().enumerate() {
                    sums[2 * unit + half] = scale * f32::from(codes.iter().map(|&code| i16::from(code)).sum::<i16>());
                }
            }
            for size in 1..GROUP_SIZES {
                let (smaller, larger) = sums[(size - 1) * self.stride..].split_at_mut(self.stride);
                larger.iter_mut().zip(smaller.as_chunks().0).for_each(|(sum, [a, b])| *sum = a + b);
            }
        })
    }
}

/// A scale, and the nearest multiples of it. A NaN makes the scale NaN.
#[inline(always)]
fn quantize(floats: &[f32; UNIT]) -> (f32, [i8; UNIT]) {
    let largest = f32::from_bits(floats.iter().fold(0, |most, x| most.max(x.abs().to_bits())));
    let inverse = (127.0 / largest).min(f32::MAX);
    let mut codes = [0; UNIT];
    for (code, x) in codes.iter_mut().zip(floats) {
        *code = (x * inverse + ROUNDER).to_bits() as i8;
    }
    (largest / 127.0, codes)
}
