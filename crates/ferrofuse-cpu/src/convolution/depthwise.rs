//! The direct loop of depthwise convolutions, in which each lane of a vector belongs to a different group.

use std::ops::Range;

use ferrofuse_ir::Position;

use super::gather::{Bounds, Operand, positions, stretches};
use super::task::Task;
use crate::dense::{DenseLoops, Windows, add_to_totals};
use crate::memory::{Address, Scratch};
use crate::pool;
use crate::simd::MAX_LANES;

/// The most terms that are added up in `f32`. The sums of such parts are added in `f64`.
const PART: usize = 256;
/// The most groups and the most results of a task.
const TASK_GROUPS: usize = 512;
const TASK_RESULTS: usize = 64 << 10;

/// The groups, the rows and the columns of each task.
pub(super) fn task_size(groups: usize, rows: usize, columns: usize) -> [usize; 3] {
    let wanted = pool::wanted_tasks();
    let parts = wanted.div_ceil(rows).max(groups.div_ceil(TASK_GROUPS));
    let groups = groups.div_ceil(parts).next_multiple_of(MAX_LANES);
    [groups, TASK_RESULTS.div_ceil(groups * columns).min(rows.div_ceil(wanted)), columns]
}

/// Some steps along the depth of both operands.
struct Part {
    steps: Vec<[Position; 2]>,
    offsets: Vec<[i64; 2]>,
    bounds: [Bounds; 2],
}

impl Part {
    fn new(operands: &[Operand; 2], range: Range<usize>) -> Part {
        let (left, right) =
            (positions(&operands[0].addressing.depth, range.clone()), positions(&operands[1].addressing.depth, range));
        let steps: Vec<[Position; 2]> = left.iter().zip(&right).map(|(&left, &right)| [left, right]).collect();
        let offsets = steps.iter().map(|[left, right]| [left.offset, right.offset]).collect();
        Part { bounds: [Bounds::of(left.iter()), Bounds::of(right.iter())], steps, offsets }
    }

    /// The offsets of those steps from `starts` that are in the padding of neither operand. Unless that is all of them,
    /// they are collected in `buffer`.
    #[inline]
    fn inside<'a>(
        &'a self,
        operands: &[Operand; 2],
        starts: [Position; 2],
        buffer: &'a mut Vec<[i64; 2]>,
    ) -> &'a [[i64; 2]] {
        if (0..2).all(|side| operands[side].is_all_inside(starts[side], &self.bounds[side])) {
            return &self.offsets;
        }
        buffer.clear();
        for &[left, right] in &self.steps {
            if operands[0].is_inside(starts[0] + left) && operands[1].is_inside(starts[1] + right) {
                buffer.push([left.offset, right.offset]);
            }
        }
        buffer
    }
}

/// `operands` start at the task's first group, and `out` has the address of each row's results.
pub(super) unsafe fn multiply(loops: &DenseLoops, operands: &[Operand; 2], task: &Task, depth: usize, out: &[Address]) {
    // SAFETY: the caller's promise.
    unsafe {
        if task.columns.len() == 1 && depth <= PART {
            slide(loops, operands, task, depth, out)
        } else {
            in_parts(loops, operands, task, depth, out)
        }
    }
}

/// For one small filter in each group. Consecutive windows that touch no padding are computed together.
unsafe fn slide(loops: &DenseLoops, operands: &[Operand; 2], task: &Task, depth: usize, mut out: &[Address]) {
    let (part, mut buffer, [image, filter]) = (Part::new(operands, 0..depth), Vec::new(), operands);
    let (column, lines) = (filter.addressing.origin, &image.addressing.lines);
    let (step, is_whole) = (lines[lines.len() - 1].1, filter.is_all_inside(column, &part.bounds[1]));
    for (start, mut left) in stretches(lines, task.rows.clone()) {
        let mut row = image.addressing.origin + start;
        while left > 0 {
            let is_inside = |ahead: usize| is_whole && image.is_all_inside(row + step * ahead as i64, &part.bounds[0]);
            let count = if is_inside(0) { (0..left).rfind(|&ahead| is_inside(ahead)).unwrap_or(0) + 1 } else { 1 };
            let taps = Windows {
                image: image.address(row.offset),
                filter: filter.address(column.offset),
                step: step.offset,
                offsets: part.inside(operands, [row, column], &mut buffer),
                length: task.groups.len(),
                to: &out[..count],
            };
            // SAFETY: the windows between two that touch no padding touch none either, and the caller vouches for the
            // results.
            unsafe { (loops.depthwise)(&taps) };
            (row, left, out) = (row + step * count as i64, left - count, &out[count..]);
        }
    }
}

/// For any number of columns and any depth, as in the gradient of the filters.
unsafe fn in_parts(loops: &DenseLoops, operands: &[Operand; 2], task: &Task, depth: usize, out: &[Address]) {
    let (groups, stride) = (task.groups.len(), task.groups.len().next_multiple_of(MAX_LANES));
    let (rows, columns) = (operands[0].line_starts(task.rows.clone()), operands[1].line_starts(task.columns.clone()));
    let each_row = columns.len() * stride;
    let (_scratch, [sums]) = Scratch::with_parts([each_row]);
    let mut totals = vec![0f64; if depth > PART { task.rows.len() * each_row } else { 0 }];
    let mut buffer = Vec::new();
    for first in (0..depth).step_by(PART) {
        let part = Part::new(operands, first..depth.min(first + PART));
        for (number, &row) in rows.iter().enumerate() {
            // SAFETY: the steps are in their operands, the sums have room, and the caller vouches for the results.
            unsafe {
                for (index, &column) in columns.iter().enumerate() {
                    (loops.depthwise_f32)(&Windows {
                        image: operands[0].address(row.offset),
                        filter: operands[1].address(column.offset),
                        step: 0,
                        offsets: part.inside(operands, [row, column], &mut buffer),
                        length: groups,
                        to: &[Address(sums.add(index * stride).cast())],
                    });
                }
                if depth > PART {
                    add_to_totals(sums, stride, stride, &mut totals[number * each_row..][..each_row]);
                }
                if first + PART >= depth {
                    let of_group = |group: usize| out[number].element((group * columns.len()) as i64, loops.size);
                    (loops.narrow_columns)(sums, stride, columns.len(), &Vec::from_iter((0..groups).map(of_group)));
                }
            }
        }
    }
}
