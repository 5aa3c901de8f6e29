//! One task of a large product in integers: its rows are quantised into panels, which are multiplied by one strip of
//! unpacked lines after another.

use std::ops::Range;

use super::matrix::{Matrix, Workspace};
use super::tile::{CODES_STRIDE, DEPTH, Panel, TERMS_STRIDE, Tiles, VECTORS};
use super::unpack::Unpacked;
use crate::dense::{Panels, STRIP};
use crate::memory::{Address, Scratch};
use crate::simd::MAX_LANES;
use crate::simd::bytes::{QUAD, UNIT};

/// Whole rows, in panels.
struct QuantizedRows {
    _scratch: Scratch,
    first: Panel,
    /// The lanes of a panel, the values in a row, and the values in each of its sums.
    width: usize,
    length: usize,
    step: usize,
}

impl QuantizedRows {
    /// Each of `rows` must be as long as a line.
    unsafe fn new(matrix: &Matrix, rows: &[Address]) -> QuantizedRows {
        let (width, length, step) = (matrix.loops.panel, matrix.length, matrix.block.group.min(UNIT));
        let padded = rows.len().next_multiple_of(width) * length;
        let (_scratch, [bytes, scales, sums]) = Scratch::with_parts([padded / QUAD, padded / UNIT, padded / step]);
        let panels = QuantizedRows { _scratch, first: Panel { bytes, scales, sums }, width, length, step };
        for (number, rows) in rows.chunks(width).enumerate() {
            // SAFETY: the caller vouches for the rows.
            let (rows, to) = (unsafe { matrix.quantize_rows(rows) }, panels.panel(number, 0));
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
        panels
    }

    /// A panel, from one value of its rows on.
    fn panel(&self, panel: usize, number: usize) -> Panel {
        let at =
            |start: *mut f32, numbers: usize| start.wrapping_add((panel * self.length + number) / numbers * self.width);
        let Panel { bytes, scales, sums } = self.first;
        Panel { bytes: at(bytes, QUAD), scales: at(scales, UNIT), sums: at(sums, self.step) }
    }
}

impl Matrix {
    /// Writes the products of many rows with some lines, rounded to elements.
    ///
    /// `out` has the address of each row's results, which is advanced past them.
    pub unsafe fn multiply_in_panels(
        &self,
        params: &[Address],
        rows: &[Address],
        lines: Range<usize>,
        out: &mut [Address],
    ) {
        let Matrix { length, block, loops, dense, .. } = self;
        let depth = length.div_ceil(length.div_ceil(DEPTH)).next_multiple_of(block.values);
        let stride = rows.len().next_multiple_of(loops.panel);
        let workspace = Workspace::new(STRIP * CODES_STRIDE, STRIP * TERMS_STRIDE);
        let (_scratch, [sums, biases]) = Scratch::with_parts([STRIP * stride, STRIP * TERMS_STRIDE]);
        let (unpacked, excess) = (workspace.unpacked, f32::from(loops.offset) - self.zero);
        // SAFETY: the caller vouches for the rows, the lines and the results, and the scratch memory has room.
        unsafe {
            let panels = QuantizedRows::new(self, rows);
            for strip in lines.clone().step_by(STRIP).map(|line| line..lines.end.min(line + STRIP)) {
                sums.write_bytes(0, STRIP * stride);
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
                    for panel in 0..stride / loops.panel {
                        (loops.tiles)(&Tiles {
                            lines: Unpacked { biases, ..unpacked },
                            count: strip.len(),
                            length: part.len(),
                            group: block.group,
                            panel: panels.panel(panel, part.start),
                            sums: sums.add(panel * loops.panel),
                            stride,
                        });
                    }
                }
                (dense.narrow_columns)(sums, stride, strip.len(), out);
                out.iter_mut().for_each(|row| *row = row.element(strip.len() as i64, dense.size));
            }
        }
    }
}
