//! A few input rows, prepared to multiply the lines of a matrix.

use super::dots::Dots;
use super::loops::DenseLoops;
use super::totals::add_to_totals;
use crate::memory::{Address, Scratch};
use crate::simd::{MAX_LANES, STREAMS};

/// With more rows than this, the tiles of a matrix product are quicker.
pub(crate) const MAX_ROWS: usize = 8;

/// The most vectors of a line that are added up in `f32`, whose rounding error grows with their number. The sums of
/// such parts are added in `f64`.
const PART_VECTORS: usize = 512;

/// Rows that are converted to words, and padded with zeros to whole vectors.
pub(crate) struct Rows {
    loops: &'static DenseLoops,
    words: Scratch,
    count: usize,
    length: usize,
}

impl Rows {
    /// `row` gives the address of each of `count` rows, which must hold `length` elements.
    pub unsafe fn new(loops: &'static DenseLoops, count: usize, length: usize, row: &dyn Fn(usize) -> Address) -> Rows {
        let stride = loops.padded_words(length);
        let words = Scratch::new(count * stride * size_of::<f32>());
        for i in 0..count {
            // SAFETY: the caller's promise, and the scratch memory has room.
            unsafe { (loops.to_words)(row(i), length, words.start().at((i * stride) as i64)) };
        }
        Rows { loops, words, count, length }
    }

    /// Writes each row's products with `lines` lines of a matrix, `matrix_stride` elements apart, to `sums`.
    pub unsafe fn dots(&self, matrix: Address, matrix_stride: i64, lines: usize, sums: *mut f32, sums_stride: usize) {
        let Rows { loops, count: rows, length, .. } = *self;
        let (input, input_stride) = (self.words.start().at(0), loops.padded_words(length));
        let dots = Dots { input, input_stride, rows, matrix, matrix_stride, lines, length, sums, sums_stride };
        let part = PART_VECTORS * loops.lanes * loops.per_word;
        // SAFETY: the caller vouches for the matrix and the sums.
        unsafe { if length > part { self.dots_in_parts(&dots, part) } else { (loops.dots)(&dots) } }
    }

    /// Takes long lines `part` elements at a time. It finishes one line of each stream before it starts the next, so
    /// that memory is read in the same order as for short lines.
    unsafe fn dots_in_parts(&self, dots: &Dots, part: usize) {
        let loops = self.loops;
        let per_stream = dots.lines.div_ceil(STREAMS);
        let (_scratch, [sums]) = Scratch::with_parts([dots.rows * STREAMS]);
        let mut totals = vec![0f64; dots.rows * STREAMS];
        for first_line in 0..per_stream {
            let lines = (dots.lines - first_line).div_ceil(per_stream);
            let totals = &mut totals[..dots.rows * lines];
            totals.fill(0.0);
            // SAFETY: the caller vouches for these lines and their sums, and the scratch memory has room.
            unsafe {
                for first in (0..dots.length).step_by(part) {
                    (loops.dots)(&Dots {
                        input: dots.input.add(first / loops.per_word),
                        matrix: dots.matrix.element(first_line as i64 * dots.matrix_stride + first as i64, loops.size),
                        matrix_stride: per_stream as i64 * dots.matrix_stride,
                        lines,
                        length: part.min(dots.length - first),
                        sums,
                        sums_stride: lines,
                        ..*dots
                    });
                    add_to_totals(sums, 0, totals.len(), totals);
                }
                for i in 0..totals.len() {
                    let (row, line) = (i / lines, first_line + i % lines * per_stream);
                    *dots.sums.add(row * dots.sums_stride + line) = *sums.add(i);
                }
            }
        }
    }

    /// [`Rows::dots`], rounded to elements. `out` gives the address of each row's results.
    pub unsafe fn multiply(&self, matrix: Address, stride: i64, lines: usize, out: &dyn Fn(usize) -> Address) {
        let padded = lines.next_multiple_of(MAX_LANES);
        let (_scratch, [sums]) = Scratch::with_parts([self.count * padded]);
        // SAFETY: the caller vouches for the matrix and the results, and the scratch memory has room.
        unsafe {
            self.dots(matrix, stride, lines, sums, padded);
            for row in 0..self.count {
                (self.loops.narrow)(sums.add(row * padded), lines, out(row));
            }
        }
    }
}
