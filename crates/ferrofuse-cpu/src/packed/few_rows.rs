//! The three ways to find the sums of a few rows with some lines: `sums[row · stride + line]`.

use std::ops::Range;

use ferrofuse_ir::Factor;

use super::dots::{self, Dots};
use super::quantize::QuantizedRow;
use super::{Matrix, Workspace};
use crate::matvec::Rows;
use crate::memory::{Address, Scratch};
use crate::simd::{MAX_LANES, STREAMS};

impl Matrix {
    /// A few lines at a time are decoded into the cache, for the dense loops.
    pub(super) unsafe fn exact_dots(
        &self,
        params: &[Address],
        rows: &Rows,
        lines: Range<usize>,
        sums: *mut f32,
        stride: usize,
    ) {
        let (length, workspace) = (self.length, self.workspace(self.length));
        let (_scratch, [decoded]) = Scratch::with_parts([STREAMS * length]);
        for first in lines.clone().step_by(STREAMS) {
            let count = STREAMS.min(lines.end - first);
            // SAFETY: the caller vouches for the lines and the sums, and the scratch memory has room.
            unsafe {
                for line in 0..count {
                    self.decode_floats(params, first + line, 0..length, &workspace, decoded.add(line * length));
                }
                rows.dots(Address(decoded.cast()), length as i64, count, sums.add(first - lines.start), stride);
            }
        }
    }

    /// A few lines at a time are unpacked into the cache, and multiplied there.
    pub(super) unsafe fn grid_dots(
        &self,
        params: &[Address],
        rows: &[QuantizedRow],
        lines: Range<usize>,
        sums: *mut f32,
        sums_stride: usize,
    ) {
        let (length, group) = (self.length, self.block.group);
        let workspace = Workspace::new(STREAMS * length, STREAMS * length / group);
        let (terms, matrix) = (workspace.unpacked, Address(workspace.unpacked.codes));
        for first in lines.clone().step_by(STREAMS) {
            let (count, spare) = (STREAMS.min(lines.end - first), terms.biases);
            // SAFETY: the caller vouches for the lines and the sums, and the workspace has room.
            unsafe {
                (self.loops.unpack)(self.line(params, first), count * length, terms);
                let sums = sums.add(first - lines.start);
                (self.loops.dots)(Dots { rows, matrix, lines: count, length, group, terms, spare, sums, sums_stride });
            }
        }
    }

    /// The lines are multiplied where they lie.
    pub(super) unsafe fn integer_dots(
        &self,
        params: &[Address],
        rows: &[QuantizedRow],
        lines: Range<usize>,
        sums: *mut f32,
        sums_stride: usize,
    ) {
        let (length, group, matrix) = (self.length, self.block.group, self.line(params, lines.start));
        let (groups, side_by_side) = (length / group, STREAMS * dots::terms_stride(length / group));
        let groups_beside =
            if matches!(self.block.scale.factor, Factor::External | Factor::ExternalE8M0) { groups } else { 0 };
        let workspace = Workspace::new(0, side_by_side.max(lines.len() * groups_beside));
        let (terms, (_scratch, [spare])) = (workspace.unpacked, Scratch::with_parts([side_by_side + MAX_LANES]));
        // SAFETY: the caller vouches for the lines and the sums, and the workspace has room for their terms.
        unsafe {
            self.read_beside(params, lines.start, 0..lines.len() * length, terms);
            (self.loops.dots)(Dots {
                rows,
                matrix,
                lines: lines.len(),
                length,
                group,
                terms,
                spare,
                sums,
                sums_stride,
            });
            for (index, factor) in lines.map_while(|line| self.line_factor(params, line)).enumerate() {
                (0..rows.len()).for_each(|row| *sums.add(row * sums_stride + index) *= factor);
            }
        }
    }
}
