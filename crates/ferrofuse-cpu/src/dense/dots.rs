//! The inner loop of products with few rows (GEMV), which reads a matrix once, as it is stored.

use super::pack::load_words;
use crate::element::{Float, padded};
use crate::memory::Address;
use crate::simd::{STREAMS, Vector, prefetch, sum_each, unrolled, vectorized};

/// The prefetch distance, in bytes.
const AHEAD: usize = 512;

/// `sums[row][line] = Σ input[row][i] · matrix[line][i]`.
pub(crate) struct Dots {
    /// The words of each row, padded with zeros to whole vectors.
    pub input: *const f32,
    pub input_stride: usize,
    pub rows: usize,
    pub matrix: Address,
    /// The distance between lines, in elements.
    pub matrix_stride: i64,
    pub lines: usize,
    pub length: usize,
    pub sums: *mut f32,
    pub sums_stride: usize,
}

/// The most rows that are taken together. The registers must hold their sums.
pub(super) const fn max_rows<V: Vector>() -> usize {
    match V::REGISTERS {
        _ if V::IS_PORTABLE => 2,
        32.. => 4,
        _ => 3,
    }
}

/// Calls `$function::<.., R>(.., first_row)` for groups of `R` rows that together make `$rows`.
macro_rules! for_row_groups {
    ($V:ty, $rows:expr, $function:ident::<$($generic:tt),+>($($arg:expr),+)) => {{
        use $crate::dense::dots::max_rows;
        let mut row = 0;
        while row < $rows {
            match $rows - row {
                1 => $function::<$($generic),+, 1>($($arg),+, row),
                4.. if const { max_rows::<$V>() == 4 } => $function::<$($generic),+, 4>($($arg),+, row),
                3.. if const { max_rows::<$V>() >= 3 } => $function::<$($generic),+, 3>($($arg),+, row),
                _ => $function::<$($generic),+, 2>($($arg),+, row),
            }
            row += max_rows::<$V>();
        }
    }};
}
pub(super) use for_row_groups;

/// One line of each stream.
struct Streams<E> {
    numbers: [usize; STREAMS],
    starts: [*const E; STREAMS],
    /// The whole vectors in a line.
    vectors: usize,
    /// If the lines end in part of a vector, copies of those parts that are padded with zeros.
    tails: Option<[*const E; STREAMS]>,
}

pub(super) unsafe fn dots<V: Vector, E: Float>(dots: &Dots) {
    vectorized!(V, {
        let (per_stream, per_vector) = (dots.lines.div_ceil(STREAMS), V::PER_WORD * V::LANES);
        let (vectors, rest) = (dots.length / per_vector, dots.length % per_vector);
        for first in 0..per_stream {
            let mut streams = Streams { numbers: [0; _], starts: [std::ptr::null::<E>(); _], vectors, tails: None };
            unrolled!(stream < STREAMS, max 4, {
                streams.numbers[stream] = (first + stream * per_stream).min(dots.lines - 1);
                streams.starts[stream] = dots.matrix.at(streams.numbers[stream] as i64 * dots.matrix_stride);
            });
            // SAFETY: the caller's promise covers these lines and rows.
            unsafe {
                let (a, b, c, d);
                if rest > 0 {
                    let (starts, done) = (streams.starts, dots.length - rest);
                    (a, b) = (padded(starts[0].add(done), rest), padded(starts[1].add(done), rest));
                    (c, d) = (padded(starts[2].add(done), rest), padded(starts[3].add(done), rest));
                    streams.tails = Some([a.as_ptr(), b.as_ptr(), c.as_ptr(), d.as_ptr()]);
                }
                for_row_groups!(V, dots.rows, dot_rows::<V, E>(dots, &streams));
            }
        }
    })
}

#[inline(always)]
unsafe fn dot_rows<V: Vector, E: Float, const R: usize>(dots: &Dots, streams: &Streams<E>, first_row: usize) {
    let mut sums = [[V::zero(); STREAMS]; R];
    // SAFETY: the caller vouches for the input, the matrix and the sums.
    unsafe {
        let (input, stride) = (dots.input.add(first_row * dots.input_stride), dots.input_stride);
        for vector in 0..streams.vectors {
            let first = vector * V::LANES * V::PER_WORD;
            unrolled!(stream < STREAMS, max 4, prefetch(streams.starts[stream].add(first).wrapping_byte_add(AHEAD)));
            add_products(&mut sums, input.add(vector * V::LANES), stride, streams.starts, first);
        }
        if let Some(tails) = streams.tails {
            add_products(&mut sums, input.add(streams.vectors * V::LANES), stride, tails, 0);
        }
        unrolled!(row < R, max 4, {
            let (to, totals) = (dots.sums.add((first_row + row) * dots.sums_stride), sum_each(sums[row]));
            unrolled!(stream < STREAMS, max 4, *to.add(streams.numbers[stream]) = totals[stream]);
        });
    }
}

/// Adds the products of one vector of each row, `stride` apart, with the vector at element `first` of each line.
#[inline(always)]
unsafe fn add_products<V: Vector, E: Float, const R: usize>(
    sums: &mut [[V; STREAMS]; R],
    input: *const f32,
    stride: usize,
    lines: [*const E; STREAMS],
    first: usize,
) {
    let mut inputs = [V::zero(); R];
    // SAFETY: the caller vouches for the input and the lines.
    unsafe {
        unrolled!(row < R, max 4, inputs[row] = V::load(input.add(row * stride)));
        unrolled!(stream < STREAMS, max 4, {
            let words = load_words(lines[stream].add(first));
            unrolled!(row < R, max 4, sums[row][stream] = inputs[row].dot_add(words, sums[row][stream]));
        });
    }
}
