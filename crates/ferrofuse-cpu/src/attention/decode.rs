//! Attention for a few rows (flash decoding): each task takes a fixed range of keys, and the partial results are merged
//! in order.

use std::ops::Range;

use super::problem::{KvHead, Problem};
use super::softmax::SoftmaxState;
use crate::dense::{Rows, WeightedSum};
use crate::memory::{Address, Scratch};
use crate::pool;
use crate::simd::MAX_LANES;

/// A task's keys are the least multiple of this that keeps a KV head within [`MAX_TASKS`].
const TASK_KEYS: usize = 128;
const MAX_TASKS: usize = 64;

/// The prefetch distance in the values, in bytes.
const VALUES_AHEAD: isize = 2048;

/// The keys or values that are dequantised at a time.
const DEQUANTIZED_KEYS: usize = 32;

/// The partial results of each task for each row: its weighted sum of values, and then its [`SoftmaxState`].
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
    unsafe fn row<'a>(self, task: usize, row: usize) -> (&'a mut [f32], &'a mut SoftmaxState) {
        let start = self.start.at::<f32>(((task * self.rows + row) * self.stride()) as i64);
        // SAFETY: the caller's promise, and the stride leaves room for the state.
        unsafe { (std::slice::from_raw_parts_mut(start, self.width), &mut *start.add(self.width).cast()) }
    }
}

pub(super) fn run(problem: &Problem) {
    let (heads, rows) = (problem.heads(), problem.rows());
    let mut tasks: Vec<(&KvHead, Range<usize>)> = Vec::new();
    let mut ranges = Vec::with_capacity(heads.len());
    for head in &heads {
        let (keys, before) = (head.visible_to_any(&(0..rows)), tasks.len());
        let each = keys.len().div_ceil(MAX_TASKS).max(1).next_multiple_of(TASK_KEYS);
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

unsafe fn attend(head: &KvHead, keys: &Range<usize>, partials: Partials, task: usize) {
    let Problem { op, loops, softmax, k, v, scale, .. } = *head.problem;
    let (rows, stride) = (partials.rows, keys.len().next_multiple_of(MAX_LANES));
    let longest = if op.scales.is_some() { DEQUANTIZED_KEYS } else { keys.len() };
    let (_scratch, [scores, buffer]) =
        Scratch::with_parts([rows * stride, k.scratch_words(longest).max(v.scratch_words(longest))]);
    // SAFETY: the keys are within the sequence's length, and the scores and partial results belong to this task.
    unsafe {
        let queries = Rows::new(loops, rows, k.length(), &|row| head.query(row));
        for span in head.spans(keys.clone(), longest) {
            let (lines, line_stride) = k.lines(&span, buffer);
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
            let (sum, state) = partials.row(task, row);
            *state = (softmax.exponentiate_row)(scores, if adjusted { 1.0 } else { scale });
            sum.fill(0.0);
        }
        for span in head.spans(keys.clone(), longest) {
            let (matrix, matrix_stride) = v.lines(&span, buffer);
            (loops.weighted_sum)(&WeightedSum {
                weights: scores.add(span.keys.start - keys.start),
                weights_stride: stride,
                weights_step: 1,
                rows,
                matrix,
                matrix_stride,
                lines: span.keys.len(),
                length: v.length(),
                ahead: VALUES_AHEAD,
                sums: partials.start.at((task * rows * partials.stride()) as i64),
                sums_stride: partials.stride(),
            });
        }
    }
}

unsafe fn merge(head: &KvHead, row: usize, partials: Partials, tasks: Range<usize>) {
    // SAFETY: the caller is the only user of these tasks' results.
    let partial = |task| unsafe { partials.row(task, row) };
    let initial = head.initial_state(row);
    let max = tasks.clone().map(|task| partial(task).1.max).fold(initial.max, f32::max).max(f32::MIN);
    let mut total = 0.0;
    for task in tasks.clone() {
        total += partial(task).1.total_relative_to(max);
    }
    total += initial.total_relative_to(max);
    let mut merged = [0.0; ferrofuse_ir::Attention::MAX_HEAD_SIZE];
    for task in tasks {
        let (sum, state) = partial(task);
        if state.total != 0.0 {
            let share = (state.max - max).exp() / total;
            for (merged, part) in merged.iter_mut().zip(sum) {
                *merged += share * *part;
            }
        }
    }
    // SAFETY: the merged sum is padded to whole vectors, and this row's results belong to the caller.
    unsafe {
        (head.problem.loops.narrow)(merged.as_ptr(), head.problem.v.length(), head.out(row));
        head.write_log_sum_exp(row, max, total);
    }
}
