//! Attention for many rows: each task takes a tile of rows through the keys, block by block.
//!
//! Rows are lanes throughout. So the softmax needs no sums across a vector, and keys are read where they lie.

use std::array::from_fn;
use std::ops::Range;

use super::cache::Cache;
use super::softmax::{Block, ROWS, Running};
use super::{Head, Problem};
use crate::memory::{Address, Scratch};
use crate::pool;
use crate::product::{Panels, TILE_ROWS, Tile};
use crate::simd::MAX_LANES;

/// The keys of a block: whole tiles, and whole words.
const KEYS: usize = 96;

/// One tile of rows, and its scratch memory.
struct Task<'a> {
    head: &'a Head<'a>,
    rows: Range<usize>,
    /// The words of the rows' queries, a block's scores or weights, and the weighted sums.
    queries: *mut f32,
    scores: *mut f32,
    sums: *mut f32,
    /// The words of a block's keys or values.
    spare: *mut f32,
    /// Their elements, if they have to be dequantised.
    dequantized: *mut f32,
}

pub(super) fn run(problem: &Problem) {
    let heads: Vec<Head> = problem.heads().collect();
    let (tiles, key_size, value_size) = (problem.rows().div_ceil(ROWS), problem.k.length(), problem.v.length());
    pool::for_each(heads.len() * tiles, problem.cost, &|task| {
        // The last rows see the most keys, so they go first.
        let first = (tiles - 1 - task % tiles) * ROWS;
        let spare = KEYS * key_size.max(value_size + TILE_ROWS).next_multiple_of(MAX_LANES);
        let dequantized = problem.k.spare_words(KEYS).max(problem.v.spare_words(KEYS));
        let (_scratch, [queries, scores, sums, spare, dequantized]) = Scratch::with_parts([
            key_size * ROWS,
            (KEYS + 1) * ROWS,
            (value_size + TILE_ROWS) * ROWS,
            spare,
            dequantized,
        ]);
        let rows = first..problem.rows().min(first + ROWS);
        // SAFETY: the scratch memory has room for each use, and the results of these rows belong to this task.
        unsafe { Task { head: &heads[task / tiles], rows, queries, scores, sums, spare, dequantized }.run() }
    });
}

impl Task<'_> {
    unsafe fn run(&self) {
        let Task { head, ref rows, .. } = *self;
        let Problem { products, k, v, .. } = head.problem;
        let row = |lane: usize| (rows.start + lane).min(rows.end - 1);
        let keys = head.visible_to_any(rows);
        let seen: [Range<usize>; ROWS] = from_fn(|lane| head.visible(row(lane)));
        let before: [(f32, f32); ROWS] = from_fn(|lane| head.before_keys(row(lane)));
        let (peak, total) = (before.map(|(peak, _)| peak), before.map(|(_, total)| total));
        let mut running = Running { start: [0.0; ROWS], end: [0.0; ROWS], peak, total };
        // SAFETY: the queries and results are those of real rows, and the scratch memory has room.
        unsafe {
            let queries: [Address; ROWS] = from_fn(|lane| head.query(row(lane)));
            (products.pack_lines)(&queries[..rows.len()], k.length(), Panels::one(self.queries, ROWS));
            let sums = std::slice::from_raw_parts_mut(self.sums, (v.length() + TILE_ROWS) * ROWS);
            sums.fill(0.0);
            for first in keys.clone().step_by(KEYS) {
                self.add_block(first..keys.end.min(first + KEYS), &seen, &mut running);
            }
            let shares = running.total.map(|total| if total == 0.0 { 0.0 } else { 1.0 / total });
            for sums in std::slice::from_raw_parts_mut(self.sums.cast::<[f32; ROWS]>(), v.length()) {
                sums.iter_mut()
                    .zip(shares)
                    .for_each(|(sum, share)| *sum = if share == 0.0 { 0.0 } else { *sum * share });
            }
            let results: [Address; ROWS] = from_fn(|lane| head.out(row(lane)));
            (products.narrow_columns)(self.sums, ROWS, v.length(), &results[..rows.len()]);
            for (lane, row) in rows.clone().enumerate() {
                head.write_log_sum_exp(row, running.peak[lane], running.total[lane]);
            }
        }
    }

    unsafe fn add_block(&self, keys: Range<usize>, seen: &[Range<usize>; ROWS], running: &mut Running) {
        let Problem { products, softmax, k, v, scale, .. } = *self.head.problem;
        let adjusted = self.head.problem.adjusts_scores();
        let clipped = seen[ROWS - 1].start > keys.start || seen[0].end < keys.end;
        if clipped {
            running.start = from_fn(|lane| seen[lane].start.saturating_sub(keys.start) as f32);
            running.end = from_fn(|lane| seen[lane].end.saturating_sub(keys.start) as f32);
        }
        let block = Block {
            scores: self.scores,
            keys: keys.len(),
            rows: self.rows.len(),
            scale: if adjusted { 1.0 } else { scale },
            clipped,
            per_word: products.per_word,
            sums: self.sums,
            value_size: v.length(),
        };
        // SAFETY: these keys lie within the sequence's length, and the scratch memory has room.
        unsafe {
            self.score(&self.lines(&k, &keys)[..keys.len()]);
            if adjusted {
                for (lane, row) in self.rows.clone().enumerate() {
                    self.head.adjust(row, keys.clone(), self.scores.add(lane), ROWS);
                }
            }
            (softmax.weigh_block)(&block, running);
            self.add_values(&self.lines(&v, &keys)[..keys.len()]);
        }
    }

    /// Where the keys or the values of a block start. They last until the next call.
    unsafe fn lines(&self, cache: &Cache, keys: &Range<usize>) -> [Address; KEYS] {
        let mut lines = [Address(std::ptr::null_mut()); KEYS];
        for span in self.head.spans(keys.clone(), KEYS) {
            let before = span.keys.start - keys.start;
            // SAFETY: the scratch memory has room for the lines of a block.
            let (first, stride) = unsafe { cache.lines(&span, self.dequantized.add(cache.spare_words(before))) };
            for (i, line) in lines[before..][..span.keys.len()].iter_mut().enumerate() {
                *line = first.element(i as i64 * stride, self.head.problem.products.size);
            }
        }
        lines
    }

    unsafe fn score(&self, keys: &[Address]) {
        let Problem { products, k, .. } = self.head.problem;
        let (panels, lanes, words) = (Panels::one(self.queries, ROWS), self.rows.len(), products.words(k.length()));
        let key = |i: usize| keys[i.min(keys.len() - 1)];
        for first in (0..keys.len()).step_by(TILE_ROWS) {
            // SAFETY: the caller vouches for the keys, and the scratch memory has room.
            unsafe {
                let rows = products.tile_rows(from_fn(|i| key(first + i)), k.length(), self.spare);
                let (sums, upcoming) = (self.scores.add(first * ROWS), key(first + TILE_ROWS).0);
                (products.tile)(&Tile {
                    rows,
                    step: 1,
                    panels,
                    lanes,
                    words,
                    sums,
                    stride: ROWS,
                    add: false,
                    upcoming,
                });
            }
        }
    }

    unsafe fn add_values(&self, values: &[Address]) {
        let Problem { products, v, .. } = self.head.problem;
        let (panels, lanes, words) = (Panels::one(self.scores, ROWS), self.rows.len(), products.words(values.len()));
        let step = (v.length() + TILE_ROWS).next_multiple_of(MAX_LANES);
        // SAFETY: the caller vouches for the values, and the scratch memory has room.
        unsafe {
            (products.pack_steps)(values, v.length(), Panels::one(self.spare, step));
            for first in (0..v.length()).step_by(TILE_ROWS) {
                let (rows, sums) = (from_fn(|i| self.spare.add(first + i).cast_const()), self.sums.add(first * ROWS));
                let upcoming = sums.cast();
                (products.tile)(&Tile { rows, step, panels, lanes, words, sums, stride: ROWS, add: true, upcoming });
            }
        }
    }
}
