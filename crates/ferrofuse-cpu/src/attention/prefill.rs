//! Attention for many rows (flash attention): each task takes a tile of rows through the keys, block by block.
//!
//! Each row has one lane throughout. So the softmax needs no horizontal sums, and keys are read in place.

use std::array::from_fn;
use std::ops::Range;

use super::kv_cache::KvCache;
use super::problem::{KvHead, Problem};
use super::softmax::{ROWS, RowStates, ScoreBlock};
use crate::dense::{Panels, TILE_ROWS, Tile};
use crate::memory::{Address, Scratch};
use crate::pool;
use crate::simd::MAX_LANES;

/// The keys of a block: whole tiles, and whole words.
const KEYS: usize = 96;

/// One tile of rows, and its scratch memory.
struct Task<'a> {
    head: &'a KvHead<'a>,
    rows: Range<usize>,
    /// The packed queries, a block's scores or weights, and the weighted sums of values.
    queries: *mut f32,
    scores: *mut f32,
    sums: *mut f32,
    /// The words of a block's keys or values.
    buffer: *mut f32,
    /// Their elements, if they have to be dequantised.
    dequantized: *mut f32,
}

pub(super) fn run(problem: &Problem) {
    let heads = problem.heads();
    let (tiles, key_size, value_size) = (problem.rows().div_ceil(ROWS), problem.k.length(), problem.v.length());
    pool::for_each(heads.len() * tiles, problem.cost, &|task| {
        // The last rows see the most keys, so they go first.
        let first = (tiles - 1 - task % tiles) * ROWS;
        let buffer = KEYS * key_size.max(value_size + TILE_ROWS).next_multiple_of(MAX_LANES);
        let dequantized = problem.k.scratch_words(KEYS).max(problem.v.scratch_words(KEYS));
        let (_scratch, [queries, scores, sums, buffer, dequantized]) = Scratch::with_parts([
            key_size * ROWS,
            (KEYS + 1) * ROWS,
            (value_size + TILE_ROWS) * ROWS,
            buffer,
            dequantized,
        ]);
        let rows = first..problem.rows().min(first + ROWS);
        // SAFETY: the scratch memory has room for each use, and the results of these rows belong to this task.
        unsafe { Task { head: &heads[task / tiles], rows, queries, scores, sums, buffer, dequantized }.run() }
    });
}

impl Task<'_> {
    unsafe fn run(&self) {
        let Task { head, ref rows, .. } = *self;
        let Problem { loops, k, v, .. } = head.problem;
        let keys = head.visible_to_any(rows);
        let mut states = RowStates { start: [0.0; ROWS], end: [0.0; ROWS], max: [0.0; ROWS], total: [0.0; ROWS] };
        let mut seen = [const { 0..0 }; ROWS];
        let [mut queries, mut results] = [[Address(std::ptr::null_mut()); ROWS]; 2];
        for lane in 0..ROWS {
            // The unused lanes repeat the last row.
            let row = (rows.start + lane).min(rows.end - 1);
            let initial = head.initial_state(row);
            (states.max[lane], states.total[lane]) = (initial.max, initial.total);
            (seen[lane], queries[lane], results[lane]) = (head.visible(row), head.query(row), head.out(row));
        }
        // SAFETY: the queries and results are those of real rows, and the scratch memory has room.
        unsafe {
            (loops.pack_lines)(&queries[..rows.len()], k.length(), Panels::one(self.queries, ROWS));
            let sums = std::slice::from_raw_parts_mut(self.sums, (v.length() + TILE_ROWS) * ROWS);
            sums.fill(0.0);
            for first in keys.clone().step_by(KEYS) {
                self.add_block(first..keys.end.min(first + KEYS), &seen, &mut states);
            }
            let shares = states.total.map(|total| if total == 0.0 { 0.0 } else { 1.0 / total });
            for sums in std::slice::from_raw_parts_mut(self.sums.cast::<[f32; ROWS]>(), v.length()) {
                for (sum, &share) in sums.iter_mut().zip(&shares) {
                    *sum = if share == 0.0 { 0.0 } else { *sum * share };
                }
            }
            (loops.narrow_columns)(self.sums, ROWS, v.length(), &results[..rows.len()]);
            for (lane, row) in rows.clone().enumerate() {
                head.write_log_sum_exp(row, states.max[lane], states.total[lane]);
            }
        }
    }

    unsafe fn add_block(&self, keys: Range<usize>, seen: &[Range<usize>; ROWS], states: &mut RowStates) {
        let Problem { loops, softmax, k, v, scale, .. } = *self.head.problem;
        let adjusted = self.head.problem.adjusts_scores();
        let partly_masked = seen[ROWS - 1].start > keys.start || seen[0].end < keys.end;
        if partly_masked {
            for (lane, seen) in seen.iter().enumerate() {
                states.start[lane] = seen.start.saturating_sub(keys.start) as f32;
                states.end[lane] = seen.end.saturating_sub(keys.start) as f32;
            }
        }
        let block = ScoreBlock {
            scores: self.scores,
            keys: keys.len(),
            rows: self.rows.len(),
            scale: if adjusted { 1.0 } else { scale },
            partly_masked,
            per_word: loops.per_word,
            sums: self.sums,
            value_size: v.length(),
        };
        // SAFETY: these keys are within the sequence's length, and the scratch memory has room.
        unsafe {
            self.score(&self.lines(&k, &keys)[..keys.len()]);
            if adjusted {
                for (lane, row) in self.rows.clone().enumerate() {
                    self.head.adjust(row, keys.clone(), self.scores.add(lane), ROWS);
                }
            }
            (softmax.exponentiate_block)(&block, states);
            self.add_values(&self.lines(&v, &keys)[..keys.len()]);
        }
    }

    /// Where the keys or the values of a block start. They last until the next call.
    unsafe fn lines(&self, cache: &KvCache, keys: &Range<usize>) -> [Address; KEYS] {
        let mut lines = [Address(std::ptr::null_mut()); KEYS];
        for span in self.head.spans(keys.clone(), KEYS) {
            let before = span.keys.start - keys.start;
            // SAFETY: the scratch memory has room for the lines of a block.
            let (first, stride) = unsafe { cache.lines(&span, self.dequantized.add(cache.scratch_words(before))) };
            for (i, line) in lines[before..][..span.keys.len()].iter_mut().enumerate() {
                *line = first.element(i as i64 * stride, self.head.problem.loops.size);
            }
        }
        lines
    }

    unsafe fn score(&self, keys: &[Address]) {
        let Problem { loops, k, .. } = self.head.problem;
        let (panels, lanes, words) = (Panels::one(self.queries, ROWS), self.rows.len(), loops.words(k.length()));
        let key = |i: usize| keys[i.min(keys.len() - 1)];
        for first in (0..keys.len()).step_by(TILE_ROWS) {
            // SAFETY: the caller vouches for the keys, and the scratch memory has room.
            unsafe {
                let rows = loops.tile_rows(from_fn(|i| key(first + i)), k.length(), self.buffer);
                let (sums, prefetch_from) = (self.scores.add(first * ROWS), key(first + TILE_ROWS).0);
                (loops.tile)(&Tile {
                    rows,
                    step: 1,
                    panels,
                    lanes,
                    words,
                    sums,
                    stride: ROWS,
                    add: false,
                    prefetch_from,
                });
            }
        }
    }

    unsafe fn add_values(&self, values: &[Address]) {
        let Problem { loops, v, .. } = self.head.problem;
        let (panels, lanes, words) = (Panels::one(self.scores, ROWS), self.rows.len(), loops.words(values.len()));
        let step = (v.length() + TILE_ROWS).next_multiple_of(MAX_LANES);
        // SAFETY: the caller vouches for the values, and the scratch memory has room.
        unsafe {
            (loops.pack_steps)(values, v.length(), Panels::one(self.buffer, step));
            for first in (0..v.length()).step_by(TILE_ROWS) {
                let (rows, sums) = (from_fn(|i| self.buffer.add(first + i).cast_const()), self.sums.add(first * ROWS));
                let prefetch_from = sums.cast();
                (loops.tile)(&Tile { rows, step, panels, lanes, words, sums, stride: ROWS, add: true, prefetch_from });
            }
        }
    }
}
