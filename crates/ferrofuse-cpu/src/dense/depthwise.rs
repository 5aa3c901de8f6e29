//! The inner loop of depthwise convolutions.

use super::pack::store_up_to;
use crate::element::Float;
use crate::memory::Address;
use crate::simd::{Vector, prefetch, unrolled, vectorized};

/// The windows that share each load of a filter.
const WINDOWS: usize = 4;

/// `to[window][i] = Σ image[window · step + offset[0] + i] · filter[offset[1] + i]`, in the order of the offsets.
pub(crate) struct Windows<'a> {
    pub image: Address,
    pub filter: Address,
    pub step: i64,
    pub offsets: &'a [[i64; 2]],
    pub length: usize,
    pub to: &'a [Address],
}

pub(super) unsafe fn all_windows<V: Vector, E: Float>(args: &Windows) {
    vectorized!(V, {
        let mut window = 0;
        // SAFETY: the caller's promise covers each window.
        unsafe {
            if const { !V::IS_PORTABLE } {
                while window + WINDOWS <= args.to.len() {
                    sum_windows::<V, E, E, WINDOWS>(args, window);
                    window += WINDOWS;
                }
            }
            for window in window..args.to.len() {
                sum_windows::<V, E, E, 1>(args, window);
            }
        }
    })
}

pub(super) unsafe fn first_window<V: Vector, E: Float>(args: &Windows) {
    // SAFETY: the caller's promise.
    vectorized!(V, unsafe { sum_windows::<V, E, f32, 1>(args, 0) })
}

/// The sums of `M` windows from `window` on. The operands are of `E`, and the results of `R`.
#[inline(always)]
unsafe fn sum_windows<V: Vector, E: Float, R: Float, const M: usize>(args: &Windows, window: usize) {
    let mut first = 0;
    // SAFETY: the caller's promise covers `length` elements at each offset.
    unsafe {
        while first + 2 * V::LANES <= args.length {
            sum_vectors::<V, E, R, M, 2>(args, window, first, V::LANES);
            first += 2 * V::LANES;
        }
        while first < args.length {
            sum_vectors::<V, E, R, M, 1>(args, window, first, args.length - first);
            first += V::LANES;
        }
    }
}

/// The sums of `M` windows and `N` vectors from `first` on, each of up to `count` elements.
#[inline(always)]
unsafe fn sum_vectors<V: Vector, E: Float, R: Float, const M: usize, const N: usize>(
    args: &Windows,
    window: usize,
    first: usize,
    count: usize,
) {
    let (mut sums, step) = ([[V::zero(); N]; M], args.step as isize);
    let image = args.image.at::<E>(window as i64 * args.step + first as i64);
    let filter = args.filter.at::<E>(first as i64);
    // SAFETY: the caller vouches for the operands and the results.
    unsafe {
        for &[in_image, in_filter] in args.offsets {
            let (image, filter) =
                (image.wrapping_offset(in_image as isize), filter.wrapping_offset(in_filter as isize));
            unrolled!(n < N, max 2, {
                let factor: V = E::load_up_to(filter.add(n * V::LANES), count);
                unrolled!(m < M, max 4, {
                    let from = image.wrapping_offset(m as isize * step).add(n * V::LANES);
                    sums[m][n] = factor.mul_add(E::load_up_to(from, count), sums[m][n]);
                });
            });
        }
        // The last tap reads what no earlier window has.
        let prefetch_from = image.wrapping_offset(if let [.., last] = args.offsets { last[0] as isize } else { 0 });
        let to = &args.to[window..][..M];
        unrolled!(m < M, max 4, {
            let (ahead, to) = (prefetch_from.wrapping_offset((m + 2 * M) as isize * step), to[m].at::<R>(first as i64));
            unrolled!(n < N, max 2, {
                prefetch(ahead.wrapping_add(n * V::LANES));
                store_up_to::<V, R>(sums[m][n], count, to.add(n * V::LANES));
            });
        });
    }
}
