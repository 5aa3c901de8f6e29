//! Large products in integers: the rows are quantised into panels, and a task multiplies some of those by one strip of
//! unpacked lines after another.

use std::ops::Range;

use super::matrix::{Matrix, Workspace};
use super::tile::{CODES_STRIDE, DEPTH, MAX_TILE_LINES, Panel, TERMS_STRIDE, Tiles, VECTORS};
use super::unpack::Unpacked;
use crate::dense::{Panels, STRIP};
use crate::memory::{Address, Scratch};
use crate::pool;
use crate::simd::bytes::{QUAD, UNIT};
use crate::simd::{CACHE_LINE, MAX_LANES};

/// The values that one core quantises in a nanosecond, roughly.
const VALUES_PER_NANOSECOND: usize = 4;

/// Whole rows, in panels.
pub(crate) struct QuantizedRows {
    _scratch: Scratch,
    /// The bytes, scales and sums of the first panel.
    starts: [Address; 3],
    /// The lanes of a panel, the values in a row, and the values in each of its sums.
    width: usize,
    length: usize,
    step: usize,
}

impl QuantizedRows {
    /// Each of `rows` must be as long as a line. Outside a task, all threads share the work.
    pub unsafe fn new(matrix: &Matrix, rows: &[Address]) -> QuantizedRows {
        let (width, length, step) = (matrix.loops.panel, matrix.length, matrix.block.group.min(UNIT));
        let padded = rows.len().next_multiple_of(width) * length;
        let (_scratch, starts) = Scratch::with_parts([padded / QUAD, padded / UNIT, padded / step]);
        let panels = QuantizedRows { _scratch, starts: starts.map(|start| Address(start.cast())), width, length, step };
        pool::for_each(rows.len().div_ceil(width), padded / VALUES_PER_NANOSECOND, &|number| {
            let rows = &rows[number * width..rows.len().min((number + 1) * width)];
            // SAFETY: the caller vouches for the rows, and this panel belongs to this task.
            unsafe { panels.fill(matrix, number, rows) }
        });
        panels
    }

    unsafe fn fill(&self, matrix: &Matrix, panel: usize, rows: &[Address]) {
        let QuantizedRows { width, length, step, .. } = *self;
        // SAFETY: the caller vouches for the rows.
        let (rows, to) = (unsafe { matrix.quantize_rows(rows) }, self.panel(panel, 0));
        let [mut bytes, mut scales, mut sums] = [[Address(std::ptr::null_mut()); VECTORS * MAX_LANES]; 3];
        for lane in 0..width {
            // The unused lanes repeat the last row.
            let row = &rows[lane.min(rows.len() - 1)];
            bytes[lane] = row.bytes;
            scales[lane] = Address(row.scales_of(UNIT).cast());
            sums[lane] = Address(row.sums_of(step).cast());
        }
        // SAFETY: the scratch memory has room for the words of each part.
        unsafe {
            (matrix.words.pack_lines)(&bytes[..width], length / QUAD, Panels::one(to.bytes, width));
            (matrix.words.pack_lines)(&scales[..width], length / UNIT, Panels::one(to.scales, width));
            (matrix.words.pack_lines)(&sums[..width], length / step, Panels::one(to.sums, width));
        }
    }

    /// A panel, from one value of its rows on.
    fn panel(&self, panel: usize, number: usize) -> Panel {
        let at =
            |start: Address, numbers: usize| start.at(((panel * self.length + number) / numbers * self.width) as i64);
        let [bytes, scales, sums] = self.starts;
        Panel { bytes: at(bytes, QUAD), scales: at(scales, UNIT), sums: at(sums, self.step) }
    }
}

impl Matrix {
    /// Writes the products of many rows with some lines, rounded to elements.
    ///
    /// `out` has the address of the results of each row from `first_row` on, which must start a panel. The addresses
    /// are advanced past the results.
    pub unsafe fn multiply_in_panels(
        &self,
        params: &[Address],
        rows: &QuantizedRows,
        first_row: usize,
        lines: Range<usize>,
        out: &mut [Address],
    ) {
        let Matrix { length, block, loops, dense, .. } = self;
        let depth = length.div_ceil(length.div_ceil(DEPTH)).next_multiple_of(block.values);
        let stride = out.len().next_multiple_of(loops.panel);
        let (first_panel, panels) = (first_row / loops.panel, stride / loops.panel);
        // The steps of one strip's tiles together prefetch the next strip.
        let steps = panels * STRIP / MAX_TILE_LINES * length / rows.step;
        let pace = (STRIP * self.line_bytes()).div_ceil(steps).min(CACHE_LINE);
        let workspace = Workspace::new(STRIP * CODES_STRIDE, STRIP * TERMS_STRIDE);
        let (_scratch, [sums, biases]) = Scratch::with_parts([STRIP * stride, STRIP * TERMS_STRIDE]);
        let (unpacked, excess) = (workspace.unpacked, f32::from(loops.offset) - self.zero);
        // SAFETY: the caller vouches for the rows, the lines and the results, and the scratch memory has room.
        unsafe {
            for strip in lines.clone().step_by(STRIP).map(|line| line..lines.end.min(line + STRIP)) {
                sums.write_bytes(0, STRIP * stride);
                let mut prefetch_from = self.line(params, strip.end).0.cast_const();
                for part in (0..*length).step_by(depth).map(|first| first..(first + depth).min(*length)) {
                    for (number, line) in strip.clone().enumerate() {
                        self.unpack(
                            params,
                            line,
                            part.clone(),
                            unpacked.after(number * CODES_STRIDE, number * TERMS_STRIDE),
                        );
                    }
                    if loops.offset != 0 {
                        let codes = std::slice::from_raw_parts_mut(unpacked.codes, strip.len() * CODES_STRIDE);
                        codes.iter_mut().for_each(|code| *code = code.wrapping_sub(loops.offset));
                    }
                    for at in 0..STRIP * TERMS_STRIDE {
                        *biases.add(at) = *unpacked.biases.add(at) + excess * *unpacked.scales.add(at);
                    }
                    for panel in 0..panels {
                        prefetch_from = (loops.tiles)(&Tiles {
                            lines: Unpacked { biases, ..unpacked },
                            count: strip.len(),
                            length: part.len(),
                            group: block.group,
                            panel: rows.panel(first_panel + panel, part.start),
                            sums: sums.add(panel * loops.panel),
                            stride,
                            prefetch_from,
                            pace,
                        });
                    }
                }
                (dense.narrow_columns)(sums, stride, strip.len(), out);
                out.iter_mut().for_each(|row| *row = row.element(strip.len() as i64, dense.size));
            }
        }
    }
}
