//! Attention for a few rows: each task takes a fixed range of keys, and the ranges' results are merged in order.

use std::ops::Range;

use super::{Head, Problem};
use crate::matvec::Rows;
use crate::memory::{Address, Scratch};
use crate::pool;
use crate::product::Mix;
use crate::simd::MAX_LANES;

/// The keys of a task: at least the first number, and so many that a head has at most the second number of tasks.
const TASK_KEYS: usize = 128;
const MOST_TASKS: usize = 64;

/// The keys or values that are dequantised at a time.
const DEQUANTIZED_KEYS: usize = 32;

/// The results of each task: for each row its weighted sum of values, then its peak and the total of its weights.
#[derive(Clone, Copy)]
struct Partials {
    start: Address,
    rows: usize,
    /// The words of a padded sum.
    width: usize,
}

impl Partials {
    fn stride(&self) -> usize {
        self.width + MAX_LANES
    }

    /// The caller must be the only user of this row of this task.
    unsafe fn row<'a>(self, task: usize, row: usize) -> &'a mut [f32] {
        let start = self.start.at(((task * self.rows + row) * self.stride()) as i64);
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(start, self.stride()) }
    }
}

pub(super) fn run(problem: &Problem) {
    let (heads, rows) = (problem.heads().collect::<Vec<Head>>(), problem.rows());
    let mut tasks: Vec<(&Head, Range<usize>)> = Vec::new();
    let mut ranges = Vec::with_capacity(heads.len());
    for head in &heads {
        let (keys, before) = (head.visible_to_any(&(0..rows)), tasks.len());
        let each = keys.len().div_ceil(MOST_TASKS).max(1).next_multiple_of(TASK_KEYS);
        tasks.extend(keys.clone().step_by(each).map(|first| (head, first..keys.end.min(first + each))));
        ranges.push(before..tasks.len());
    }
    let width = problem.v.length().next_multiple_of(MAX_LANES);
    let scratch = Scratch::new(tasks.len() * rows * (width + MAX_LANES) * size_of::<f32>());
    let partials = Partials { start: scratch.start(), rows, width };
    // SAFETY: each task writes its own partial results.
    pool::for_each(tasks.len(), problem.cost, &|task| unsafe { attend(tasks[task].0, &tasks[task].1, partials, task) });
    pool::for_each(heads.len(), tasks.len() * rows * width / 4, &|head| {
        // SAFETY: the tasks are done, and each head merges its own.
        (0..rows).for_each(|row| unsafe { merge(&heads[head], row, partials, ranges[head].clone()) });
    });
}

unsafe fn attend(head: &Head, keys: &Range<usize>, partials: Partials, task: usize) {
    let Problem { op, products, softmax, k, v, scale, .. } = *head.problem;
    let (rows, stride) = (partials.rows, keys.len().next_multiple_of(MAX_LANES));
    let longest = if op.scales.is_some() { DEQUANTIZED_KEYS } else { keys.len() };
    let (_scratch, [scores, spare]) =
        Scratch::with_parts([rows * stride, k.spare_words(longest).max(v.spare_words(longest))]);
    // SAFETY: the keys lie within the sequence's length, and the scores and partial results belong to this task.
    unsafe {
        let queries = Rows::new(products, (0..rows).map(|row| head.query(row)), k.length());
        for span in head.spans(keys.clone(), longest) {
            let (lines, line_stride) = k.lines(&span, spare);
            queries.dots(lines, line_stride, span.keys.len(), scores.add(span.keys.start - keys.start), stride);
        }
        for row in 0..rows {
            let seen = head.visible(row);
            let adjusted =
                head.problem.adjusts_scores() || seen.start > keys.start || seen.end < keys.end || scale <= 0.0;
            if adjusted {
                head.adjust(row, keys.clone(), scores.add(row * stride), 1);
            }
            let scores = std::slice::from_raw_parts_mut(scores.add(row * stride), stride);
            scores[keys.len()..].fill(f32::NEG_INFINITY);
            let (sum, state) = partials.row(task, row).split_at_mut(partials.width);
            (state[0], state[1]) = (softmax.weigh_row)(scores, if adjusted { 1.0 } else { scale });
            sum.fill(0.0);
        }
        for span in head.spans(keys.clone(), longest) {
            let (matrix, matrix_stride) = v.lines(&span, spare);
            (products.mix)(&Mix {
                weights: scores.add(span.keys.start - keys.start),
                weights_stride: stride,
                rows,
                matrix,
                matrix_stride,
                lines: span.keys.len(),
                length: v.length(),
                ahead: 2048,
                sums: partials.start.at((task * rows * partials.stride()) as i64),
                sums_stride: partials.stride(),
            });
        }
    }
}

unsafe fn merge(head: &Head, row: usize, partials: Partials, tasks: Range<usize>) {
    // SAFETY: the caller is the only user of these tasks' results.
    let parts = tasks.map(|task| unsafe { partials.row(task, row) }.split_at(partials.width));
    let states = parts.clone().map(|(_, state)| (state[0], state[1])).chain([head.before_keys(row)]);
    let peak = states.clone().map(|(peak, _)| peak).fold(f32::MIN, f32::max);
    let total: f32 = states.map(|(own_peak, total)| total * (own_peak - peak).exp()).sum();
    let mut merged = [0.0; ferrofuse_ir::Attention::MAX_HEAD_SIZE];
    for (sum, state) in parts.filter(|(_, state)| state[1] != 0.0) {
        let share = (state[0] - peak).exp() / total;
        merged.iter_mut().zip(sum).for_each(|(merged, part)| *merged += share * part);
    }
    // SAFETY: the merged sum is padded to whole vectors, and this row's results belong to the caller.
    unsafe {
        (head.problem.products.narrow)(merged.as_ptr(), head.problem.v.length(), head.out(row));
        head.write_log_sum_exp(row, peak, total);
    }
}
