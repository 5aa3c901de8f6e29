//! The inner loops of products with few rows, which read a matrix once, as it is stored.

use super::pack::load_words;
use crate::element::Float;
use crate::memory::Address;
use crate::simd::{STREAMS, Vector, prefetch, sum_each, vectorized};

/// How far ahead of its use memory is asked for, in bytes.
const AHEAD: usize = 1024;

/// The most vectors of a line that are added up in `f32`, whose rounding error grows with their number. The sums of
/// such runs are added in `f64`.
const RUN_VECTORS: usize = 512;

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

/// `sums[row][i] += Σ weights[row][line] · matrix[line][i]`.
pub(crate) struct Mix {
    pub weights: *const f32,
    pub weights_stride: usize,
    pub rows: usize,
    pub matrix: Address,
    /// The distance between lines, in elements.
    pub matrix_stride: i64,
    pub lines: usize,
    pub length: usize,
    /// How many bytes after each element memory is asked for.
    pub ahead: isize,
    /// Each row is padded to whole vectors.
    pub sums: *mut f32,
    pub sums_stride: usize,
}

/// The most rows that the registers hold sums for.
const fn most_rows<V: Vector>() -> usize {
    if V::REGISTERS >= 32 { 4 } else { 3 }
}

/// Calls `$function::<.., R>(.., first_row)` for groups of `R` rows that together make `$rows`.
macro_rules! for_row_groups {
    ($V:ty, $rows:expr, $function:ident::<$($generic:tt),+>($($arg:expr),+)) => {
        for row in (0..$rows).step_by(most_rows::<$V>()) {
            match $rows - row {
                1 => $function::<$($generic),+, 1>($($arg),+, row),
                2 => $function::<$($generic),+, 2>($($arg),+, row),
                4.. if const { most_rows::<$V>() == 4 } => $function::<$($generic),+, 4>($($arg),+, row),
                _ => $function::<$($generic),+, 3>($($arg),+, row),
            }
        }
    };
}

pub(super) unsafe fn dots<V: Vector, E: Float>(dots: &Dots) {
    let is_long = dots.length > RUN_VECTORS * V::LANES * V::PER_WORD;
    // SAFETY: the caller's promise.
    unsafe { if is_long { dot_lines::<V, E, true>(dots) } else { dot_lines::<V, E, false>(dots) } }
}

/// Short lines, such as attention's keys, get code of their own, in which keeping totals costs nothing.
unsafe fn dot_lines<V: Vector, E: Float, const LONG: bool>(dots: &Dots) {
    vectorized!(V, {
        let each = dots.lines.div_ceil(STREAMS);
        for first in 0..each {
            let mut lines = [0; STREAMS];
            for (stream, line) in lines.iter_mut().enumerate() {
                *line = (first + stream * each).min(dots.lines - 1);
            }
            // SAFETY: the caller's promise covers these lines and rows.
            unsafe { for_row_groups!(V, dots.rows, dot_rows::<V, E, LONG>(dots, lines)) }
        }
    })
}

#[inline(always)]
unsafe fn dot_rows<V: Vector, E: Float, const LONG: bool, const R: usize>(
    dots: &Dots,
    lines: [usize; STREAMS],
    first_row: usize,
) {
    let each = V::PER_WORD * V::LANES;
    let mut starts = [std::ptr::null::<E>(); STREAMS];
    for (start, line) in starts.iter_mut().zip(lines) {
        *start = dots.matrix.at(line as i64 * dots.matrix_stride);
    }
    let input = dots.input.wrapping_add(first_row * dots.input_stride);
    let (whole, rest) = (dots.length / each, dots.length % each);
    let mut totals = [[0f64; STREAMS]; R];
    let mut first = 0;
    // SAFETY: the caller vouches for the input, the matrix and the sums.
    unsafe {
        let last_run = loop {
            let mut sums = [[V::zero(); STREAMS]; R];
            let end = if LONG { whole.min(first + RUN_VECTORS) } else { whole };
            for vector in first..end {
                dot_vector(&mut sums, (input, dots.input_stride), starts, vector, each);
            }
            if end == whole {
                if rest > 0 {
                    dot_vector(&mut sums, (input, dots.input_stride), starts, whole, rest);
                }
                break sums;
            }
            for (totals, sums) in totals.iter_mut().zip(sums) {
                for (total, sum) in totals.iter_mut().zip(sum_each(sums)) {
                    *total += f64::from(sum);
                }
            }
            first = end;
        };
        for (row, sums) in last_run.into_iter().enumerate() {
            let mut sums = sum_each(sums);
            if LONG {
                for (sum, total) in sums.iter_mut().zip(totals[row]) {
                    *sum = (total + f64::from(*sum)) as f32;
                }
            }
            for (sum, line) in sums.into_iter().zip(lines) {
                *dots.sums.add((first_row + row) * dots.sums_stride + line) = sum;
            }
        }
    }
}

/// Adds the products of one vector of words, of which the lines have `length` elements.
#[inline(always)]
unsafe fn dot_vector<V: Vector, E: Float, const R: usize>(
    sums: &mut [[V; STREAMS]; R],
    (input, stride): (*const f32, usize),
    lines: [*const E; STREAMS],
    vector: usize,
    length: usize,
) {
    let mut inputs = [V::zero(); R];
    // SAFETY: the caller vouches for the input and the lines.
    unsafe {
        for (row, words) in inputs.iter_mut().enumerate() {
            *words = V::load(input.add(row * stride + vector * V::LANES));
        }
        for (stream, line) in lines.into_iter().enumerate() {
            let at = line.add(vector * V::LANES * V::PER_WORD);
            prefetch(at.wrapping_byte_add(AHEAD));
            let words: V = load_words(at, length);
            for (sums, input) in sums.iter_mut().zip(inputs) {
                sums[stream] = input.dot_add(words, sums[stream]);
            }
        }
    }
}

pub(super) unsafe fn mix<V: Vector, E: Float>(mix: &Mix) {
    vectorized!(V, {
        let wide = mix.length - mix.length % (4 * V::LANES);
        // SAFETY: the caller's promise covers these columns and rows.
        unsafe {
            for column in (0..wide).step_by(4 * V::LANES) {
                for_row_groups!(V, mix.rows, mix_rows::<V, E, 4>(mix, column, V::LANES));
            }
            for column in (wide..mix.length).step_by(V::LANES) {
                (0..mix.rows).for_each(
                    #[inline(always)]
                    |row| mix_rows::<V, E, 1, 1>(mix, column, mix.length - column, row),
                );
            }
        }
    })
}

/// Mixes `N` vectors from `column` on, each of up to `count` elements.
#[inline(always)]
unsafe fn mix_rows<V: Vector, E: Float, const N: usize, const R: usize>(
    mix: &Mix,
    column: usize,
    count: usize,
    first_row: usize,
) {
    let mut sums = [[V::zero(); R]; N];
    // SAFETY: the caller vouches for the weights, the matrix and the sums.
    unsafe {
        for line in 0..mix.lines {
            let from: *const E = mix.matrix.at(line as i64 * mix.matrix_stride + column as i64);
            let mut weights = [V::zero(); R];
            for (row, weight) in weights.iter_mut().enumerate() {
                *weight = V::splat(*mix.weights.add((first_row + row) * mix.weights_stride + line));
            }
            for (i, sums) in sums.iter_mut().enumerate() {
                prefetch(from.wrapping_add(i * V::LANES).wrapping_byte_offset(mix.ahead));
                let values: V = E::load_up_to(from.add(i * V::LANES), count);
                for (sum, weight) in sums.iter_mut().zip(weights) {
                    *sum = weight.mul_add(values, *sum);
                }
            }
        }
        for (i, sums) in sums.into_iter().enumerate() {
            for (row, sum) in sums.into_iter().enumerate() {
                let to = mix.sums.add((first_row + row) * mix.sums_stride + column + i * V::LANES);
                (sum + V::load(to)).store(to);
            }
        }
    }
}
