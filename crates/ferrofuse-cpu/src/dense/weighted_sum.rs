//! The inner loop that sums the rows of a matrix with weights: attention's values, or an `[in, out]` weight matrix.

use super::dots::for_row_groups;
use crate::element::Float;
use crate::memory::Address;
use crate::simd::{Vector, prefetch, unrolled, vectorized};

/// The vectors of columns that are summed together.
const VECTORS: usize = 4;

/// `sums[row][i] += Σ weights[row][line] · matrix[line][i]`.
pub(crate) struct WeightedSum {
    pub weights: *const f32,
    /// The distances from one row of weights to the next, and from one line's weight to the next.
    pub weights_stride: usize,
    pub weights_step: usize,
    pub rows: usize,
    pub matrix: Address,
    /// The distance between lines, in elements.
    pub matrix_stride: i64,
    pub lines: usize,
    pub length: usize,
    /// The prefetch distance, in bytes.
    pub ahead: isize,
    /// Each row is padded to whole vectors.
    pub sums: *mut f32,
    pub sums_stride: usize,
}

pub(super) unsafe fn weighted_sum<V: Vector, E: Float>(args: &WeightedSum) {
    vectorized!(V, {
        let mut column = 0;
        // SAFETY: the caller's promise covers these columns and rows.
        unsafe {
            while column + VECTORS * V::LANES <= args.length {
                for_row_groups!(V, args.rows, sum_columns::<V, E, VECTORS>(args, column, V::LANES));
                column += VECTORS * V::LANES;
            }
            while column < args.length {
                for row in 0..args.rows {
                    sum_columns::<V, E, 1, 1>(args, column, args.length - column, row);
                }
                column += V::LANES;
            }
        }
    })
}

/// Sums `N` vectors from `column` on, each of up to `count` elements, for `R` rows of weights.
#[inline(always)]
unsafe fn sum_columns<V: Vector, E: Float, const N: usize, const R: usize>(
    args: &WeightedSum,
    column: usize,
    count: usize,
    first_row: usize,
) {
    let mut sums = [[V::zero(); N]; R];
    // SAFETY: the caller vouches for the weights, the matrix and the sums.
    unsafe {
        for line in 0..args.lines {
            let from: *const E = args.matrix.at(line as i64 * args.matrix_stride + column as i64);
            let (own, mut weights) = (args.weights.add(line * args.weights_step), [V::zero(); R]);
            unrolled!(row < R, max 4, {
                weights[row] = V::splat(*own.add((first_row + row) * args.weights_stride));
            });
            unrolled!(i < N, max 4, {
                prefetch(from.wrapping_add(i * V::LANES).wrapping_byte_offset(args.ahead));
                let values: V = E::load_up_to(from.add(i * V::LANES), count);
                unrolled!(row < R, max 4, sums[row][i] = weights[row].mul_add(values, sums[row][i]));
            });
        }
        unrolled!(row < R, max 4, add_to(args.sums.add((first_row + row) * args.sums_stride + column), sums[row]));
    }
}

/// Adds vectors to as many consecutive ones in memory.
#[inline(always)]
unsafe fn add_to<V: Vector, const N: usize>(to: *mut f32, sums: [V; N]) {
    // SAFETY: the caller vouches for the memory.
    unsafe { unrolled!(i < N, max 4, (sums[i] + V::load(to.add(i * V::LANES))).store(to.add(i * V::LANES))) }
}
