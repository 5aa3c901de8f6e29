//! Products of a few rows with the lines of a packed matrix.

use std::ops::Range;
use std::sync::OnceLock;

use super::dots::{Dots, scales_stride};
use super::matrix::{Matrix, Workspace};
use super::quantize::QuantizedRow;
use super::unpack::PackedLine;
use crate::dense::Rows;
use crate::memory::{Address, Scratch};
use crate::simd::{MAX_LANES, STREAMS};

/// A few rows, ready to multiply packed lines. Each form is made when a matrix first needs it.
pub(crate) struct Input {
    rows: Vec<Address>,
    floats: OnceLock<Rows>,
    quantized: OnceLock<Vec<QuantizedRow>>,
}

/// Where the sums of a few rows with some lines go: `start[row · stride + line]`.
#[derive(Clone, Copy)]
struct Sums {
    start: *mut f32,
    stride: usize,
}

impl Matrix {
    /// Prepares rows for this matrix and others with lines of the same length. The rows must outlive the result.
    pub unsafe fn input(&self, rows: Vec<Address>) -> Input {
        let input = Input { rows, floats: OnceLock::new(), quantized: OnceLock::new() };
        // SAFETY: the caller's promise.
        unsafe {
            if self.quantizes() {
                self.quantized_rows(&input);
            } else {
                self.float_rows(&input);
            }
        }
        input
    }

    unsafe fn quantized_rows<'a>(&self, input: &'a Input) -> &'a [QuantizedRow] {
        // SAFETY: the caller vouches for the rows.
        input.quantized.get_or_init(|| unsafe { self.quantize_rows(&input.rows) })
    }

    unsafe fn float_rows<'a>(&self, input: &'a Input) -> &'a Rows {
        input.floats.get_or_init(|| {
            let (_scratch, [floats]) = Scratch::with_parts([self.length]);
            // SAFETY: the caller vouches for the rows. Each is copied before the next is widened.
            unsafe {
                Rows::new(self.words, input.rows.len(), self.length, &|row| {
                    (self.dense.widen)(input.rows[row], self.length, floats);
                    Address(floats.cast())
                })
            }
        })
    }

    /// Writes each row's products with some lines, rounded to elements, to the address that `out` gives for it.
    pub unsafe fn multiply(
        &self,
        params: &[Address],
        input: &Input,
        lines: Range<usize>,
        out: &dyn Fn(usize) -> Address,
    ) {
        let (rows, stride) = (input.rows.len(), lines.len().next_multiple_of(MAX_LANES));
        let (_scratch, [start]) = Scratch::with_parts([rows * stride]);
        let sums = Sums { start, stride };
        // SAFETY: the caller vouches for the lines and the results, and the scratch memory has room.
        unsafe {
            if self.quantizes() {
                self.integer_dots(params, self.quantized_rows(input), lines.clone(), sums);
            } else {
                self.float_dots(params, self.float_rows(input), lines.clone(), sums);
            }
            for row in 0..rows {
                (self.dense.narrow)(start.add(row * stride), lines.len(), out(row));
            }
        }
    }

    /// Dequantises a few lines at a time into the L1 cache, for the dense loops.
    unsafe fn float_dots(&self, params: &[Address], rows: &Rows, lines: Range<usize>, sums: Sums) {
        let (length, workspace) = (self.length, self.workspace(self.length));
        let (_scratch, [floats]) = Scratch::with_parts([STREAMS * length]);
        for first in lines.clone().step_by(STREAMS) {
            let count = STREAMS.min(lines.end - first);
            // SAFETY: the caller vouches for the lines and the sums, and the scratch memory has room.
            unsafe {
                for line in 0..count {
                    self.dequantize_floats(params, first + line, 0..length, &workspace, floats.add(line * length));
                }
                rows.dots(
                    Address(floats.cast()),
                    length as i64,
                    count,
                    sums.start.add(first - lines.start),
                    sums.stride,
                );
            }
        }
    }

    /// Multiplies the lines in place or, if the loops need that, after unpacking a few at a time into the L1 cache.
    unsafe fn integer_dots(&self, params: &[Address], rows: &[QuantizedRow], lines: Range<usize>, sums: Sums) {
        let Matrix { length, block, loops, .. } = *self;
        let groups = length / block.group;
        let stream_scales = STREAMS * scales_stride(groups);
        let workspace = match (loops.dots_unpacked, loops.unpack_scales) {
            (true, _) => Workspace::new(STREAMS * length, STREAMS * groups),
            (false, Some(_)) => Workspace::new(0, stream_scales),
            (false, None) => Workspace::new(0, lines.len() * groups),
        };
        let (unpacked, (_scratch, [combined_scales])) =
            (workspace.unpacked, Scratch::with_parts([stream_scales + MAX_LANES]));
        let mut dots = Dots {
            rows,
            first: PackedLine {
                blocks: self.line(params, lines.start).0,
                scales: unpacked.scales,
                biases: unpacked.biases,
            },
            lines: lines.len(),
            line_bytes: self.line_bytes(),
            length,
            group: block.group,
            has_bias: block.bias.is_some(),
            excess: f32::from(loops.offset) - self.zero,
            unpack_scales: loops.unpack_scales,
            block_dots: loops.block_dots,
            combined_scales,
            sums: sums.start,
            sums_stride: sums.stride,
        };
        // SAFETY: the caller vouches for the lines and the sums, and the workspace has room.
        unsafe {
            if loops.dots_unpacked {
                (dots.first.blocks, dots.line_bytes, dots.unpack_scales) = (unpacked.codes, length, None);
                for first in lines.clone().step_by(STREAMS) {
                    (dots.lines, dots.sums) = (STREAMS.min(lines.end - first), sums.start.add(first - lines.start));
                    self.unpack_blocks(params, first, 0..dots.lines * length, unpacked);
                    (loops.dots)(&dots);
                }
            } else {
                self.read_external_terms(params, lines.start, 0..lines.len() * length, unpacked);
                (loops.dots)(&dots);
            }
            for (index, line) in lines.enumerate() {
                let Some(factor) = self.line_factor(params, line) else { break };
                for row in 0..rows.len() {
                    *sums.start.add(row * sums.stride + index) *= factor;
                }
            }
        }
    }
}
