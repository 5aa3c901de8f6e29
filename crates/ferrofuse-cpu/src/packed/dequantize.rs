//! Turns unpacked codes into `f32`, for the dense loops.

use ferrofuse_ir::Encoding;

use super::unpack::Unpacked;
use crate::simd::{InstructionSet, MAX_LANES, Vector, vectorized, with_vector};

/// The ratio of an E4M3 float to the `f16` with the same sign, exponent and mantissa bits.
const E4M3_OVER_F16: f32 = 256.0;

/// The loop for codes with this encoding.
pub(super) fn dequantizer(encoding: Encoding, set: InstructionSet) -> unsafe fn(&Dequantize) {
    with_vector!(set, V => if let Encoding::E4M3 = encoding { fp8::<V> } else { integers::<V> })
}

/// Whole groups of unpacked values, and where they go as `f32`.
pub(super) struct Dequantize {
    pub from: Unpacked,
    pub values: usize,
    pub group: usize,
    pub zero: f32,
    pub to: *mut f32,
}

unsafe fn integers<V: Vector>(args: &Dequantize) {
    vectorized!(V, {
        let Dequantize { from, values, group, zero, to } = *args;
        let shift = group.trailing_zeros();
        for first in (0..values).step_by(MAX_LANES) {
            // SAFETY: the caller vouches for both sides, and no group is smaller than the widest vector.
            unsafe {
                let (scale, bias) = (*from.scales.add(first >> shift), *from.biases.add(first >> shift));
                for at in (0..MAX_LANES / V::LANES).map(|vector| first + vector * V::LANES) {
                    let numbers =
                        (V::load_u8(from.codes.add(at)) - V::splat(zero)).mul_add(V::splat(scale), V::splat(bias));
                    numbers.store(to.add(at));
                }
            }
        }
    })
}

/// 8-bit floats have too wide a range to be multiplied as integers. They have no bias.
unsafe fn fp8<V: Vector>(args: &Dequantize) {
    vectorized!(V, {
        let Dequantize { from, values, group, to, .. } = *args;
        for number in 0..values / group {
            // SAFETY: the caller vouches for both sides, and no group is smaller than the widest vector.
            unsafe {
                let scale = V::splat(*from.scales.add(number) * E4M3_OVER_F16);
                for first in (0..group / MAX_LANES).map(|part| number * group + part * MAX_LANES) {
                    let codes: [i8; MAX_LANES] = *from.codes.add(first).cast();
                    let mut halves = [0; MAX_LANES];
                    for (half, code) in halves.iter_mut().zip(codes) {
                        // The sign fills the top two bits, and the second of those belongs to the exponent.
                        *half = (code as u16) << 7 & 0xbfff;
                    }
                    for lane in (0..MAX_LANES / V::LANES).map(|vector| vector * V::LANES) {
                        (V::load_f16(halves.as_ptr().add(lane)) * scale).store(to.add(first + lane));
                    }
                }
            }
        }
    })
}
