//! Products of a few rows with a matrix that is stored as `[in, out]`, which is read once, in place.

use crate::dense::{DenseLoops, WeightedSum, add_to_totals};
use crate::memory::{Address, Scratch};
use crate::pool;
use crate::simd::MAX_LANES;

/// The rows of the matrix that are read concurrently. They lie far apart, so that each stream runs on through memory.
const STREAMS: usize = 8;
/// The prefetch distance in a stream without gaps, in bytes.
const AHEAD: isize = 384;
/// The most of its rows whose products are added up in `f32`. The sums of such runs are added in `f64`.
const RUN: usize = 4096;
/// The fewest and the most bytes that a task reads of each. Memory is slow in shorter runs, and sums must stay in
/// cache.
const MIN_TASK_BYTES: usize = 1 << 10;
const MAX_TASK_BYTES: usize = 16 << 10;

/// Some neighbouring columns of a matrix.
pub(super) struct Columns {
    pub start: Address,
    /// The distance between the matrix's rows, in elements.
    pub stride: i64,
    pub count: usize,
    pub depth: usize,
}

/// The columns of each task, for `columns` columns of elements of `size` bytes.
pub(super) fn columns_per_task(columns: usize, size: usize) -> usize {
    let (fewest, most) = (MIN_TASK_BYTES / size, MAX_TASK_BYTES / size);
    let tasks = pool::wanted_tasks().min(columns / fewest).max(columns.div_ceil(most));
    columns.div_ceil(tasks).next_multiple_of(4 * MAX_LANES)
}

/// Each of `rows` must hold the columns' depth, and each of `out` have room for their count.
pub(super) unsafe fn multiply(loops: &DenseLoops, rows: &[Address], columns: &Columns, out: &[Address]) {
    let Columns { start, stride, count, depth } = *columns;
    let [input_stride, sums_stride] = [depth.min(RUN), count].map(|length| length.next_multiple_of(MAX_LANES));
    let all_sums = rows.len() * sums_stride;
    let (_scratch, [input, sums]) = Scratch::with_parts([rows.len() * input_stride, all_sums]);
    let mut totals = vec![0f64; if depth > RUN { all_sums } else { 0 }];
    let ahead = if stride == count as i64 { AHEAD } else { stride as isize * loops.size as isize };
    // SAFETY: the caller's promise, and the scratch memory has room.
    unsafe {
        for first in (0..depth).step_by(RUN) {
            let length = RUN.min(depth - first);
            for (number, row) in rows.iter().enumerate() {
                (loops.widen)(row.element(first as i64, loops.size), length, input.add(number * input_stride));
            }
            sums.write_bytes(0, all_sums);
            let apart = length.div_ceil(STREAMS);
            for line in 0..apart {
                (loops.weighted_sum)(&WeightedSum {
                    weights: input.add(line),
                    weights_stride: input_stride,
                    weights_step: apart,
                    rows: rows.len(),
                    matrix: start.element((first + line) as i64 * stride, loops.size),
                    matrix_stride: stride * apart as i64,
                    lines: (length - line).div_ceil(apart),
                    length: count,
                    ahead,
                    sums,
                    sums_stride,
                });
            }
            add_to_totals(sums, sums_stride, sums_stride, &mut totals);
        }
        for (number, &to) in out.iter().enumerate() {
            (loops.narrow)(sums.add(number * sums_stride), count, to);
        }
    }
}
