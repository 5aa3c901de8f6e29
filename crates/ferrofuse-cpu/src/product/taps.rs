//! The inner loop of depthwise convolutions.

use super::pack::store_up_to;
use crate::element::Float;
use crate::memory::Address;
use crate::simd::{Vector, prefetch, vectorized};

/// The windows that share each load of a filter.
const WINDOWS: usize = 4;

/// `to[window][i] = Σ starts[0][window · step + offset[0] + i] · starts[1][offset[1] + i]`, in the order of the offsets.
pub(crate) struct Taps<'a> {
    pub starts: [Address; 2],
    pub step: i64,
    pub offsets: &'a [[i64; 2]],
    pub length: usize,
    pub to: &'a [Address],
}

/// The operands are of `E`, and the results of `R`.
pub(super) unsafe fn taps<V: Vector, E: Float, R: Float>(taps: &Taps) {
    vectorized!(V, {
        let whole = taps.to.len() - taps.to.len() % WINDOWS;
        // SAFETY: the caller's promise covers each window.
        unsafe {
            for window in (0..whole).step_by(WINDOWS) {
                windows::<V, E, R, WINDOWS>(taps, window);
            }
            for window in whole..taps.to.len() {
                windows::<V, E, R, 1>(taps, window);
            }
        }
    })
}

#[inline(always)]
unsafe fn windows<V: Vector, E: Float, R: Float, const M: usize>(taps: &Taps, window: usize) {
    let mut first = 0;
    // SAFETY: the caller's promise covers `length` elements at each offset.
    unsafe {
        while first + 2 * V::LANES <= taps.length {
            vectors::<V, E, R, M, 2>(taps, window, first, V::LANES);
            first += 2 * V::LANES;
        }
        for first in (first..taps.length).step_by(V::LANES) {
            vectors::<V, E, R, M, 1>(taps, window, first, taps.length - first);
        }
    }
}

/// The sums of `M` windows and `N` vectors from `first` on, each of up to `count` elements.
#[inline(always)]
unsafe fn vectors<V: Vector, E: Float, R: Float, const M: usize, const N: usize>(
    taps: &Taps,
    window: usize,
    first: usize,
    count: usize,
) {
    let (mut sums, step) = ([[V::zero(); N]; M], taps.step as isize);
    let image = taps.starts[0].at::<E>(window as i64 * taps.step + first as i64);
    let filter = taps.starts[1].at::<E>(first as i64);
    // SAFETY: the caller vouches for the operands and the results.
    unsafe {
        for &[left, right] in taps.offsets {
            for n in 0..N {
                let factor: V = E::load_up_to(filter.wrapping_offset(right as isize).add(n * V::LANES), count);
                for (m, sums) in sums.iter_mut().enumerate() {
                    let from = image.wrapping_offset(left as isize + m as isize * step).add(n * V::LANES);
                    sums[n] = factor.mul_add(E::load_up_to(from, count), sums[n]);
                }
            }
        }
        // The last tap reads what no earlier window has.
        let upcoming = image.wrapping_offset(taps.offsets.last().map_or(0, |last| last[0] as isize));
        for (m, sums) in sums.iter().enumerate() {
            for (n, &sum) in sums.iter().enumerate() {
                prefetch(upcoming.wrapping_offset((m + 2 * M) as isize * step).wrapping_add(n * V::LANES));
                store_up_to::<V, R>(sum, count, taps.to[window + m].at((first + n * V::LANES) as i64));
            }
        }
    }
}
