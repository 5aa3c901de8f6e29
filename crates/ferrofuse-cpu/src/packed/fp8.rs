//! Decodes 8-bit floats, which have too wide a range to be multiplied as integers.

use crate::product::Decode;
use crate::simd::{MAX_LANES, Vector, vectorized};

/// What an E4M3 float is larger by than the `f16` with the same sign, exponent and mantissa.
const OVER_F16: f32 = 256.0;

/// [`Products::decode`](crate::product::Products::decode) for codes that are E4M3 floats, and have no bias.
pub(super) unsafe fn decode<V: Vector>(decode: &Decode) {
    vectorized!(V, {
        let Decode { from, values, group, to, .. } = *decode;
        for number in 0..values / group {
            // SAFETY: the caller vouches for both sides, and no group is smaller than the widest vector.
            unsafe {
                let scale = V::splat(*from.scales.add(number) * OVER_F16);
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
