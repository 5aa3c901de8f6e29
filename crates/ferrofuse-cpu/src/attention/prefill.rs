//! Attention for many rows: each task takes a tile of rows through the keys, block by block.
//!
//! Rows are lanes throughout. So the softmax needs no sums across a vector, and keys are read where they lie.

use std::array::from_fn;
use std::ops::Range;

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
}

pub(super) fn run(problem: &Problem) {
    let heads: Vec<Head> = problem.heads().collect();
    let (tiles, key_size, value_size) = (problem.rows().div_ceil(ROWS), problem.k.dims[3], problem.v.dims[3]);
    pool::for_each(heads.len() * tiles, problem.cost, &|task| {
        // The last rows see the most keys, so they go first.
        let first = (tiles - 1 - task % tiles) * ROWS;
        let spare = KEYS * key_size.max(value_size + TILE_ROWS).next_multiple_of(MAX_LANES);
        let (_scratch, [queries, scores, sums, spare]) =
            Scratch::with_parts([key_size * ROWS, (KEYS + 1) * ROWS, (value_size + TILE_ROWS) * ROWS, spare]);
        let rows = first..problem.rows().min(first + ROWS);
        // SAFETY: the scratch memory has room for each use, and the results of these rows belong to this task.
        unsafe { Task { head: &heads[task / tiles], rows, queries, scores, sums, spare }.run() }
    });
}

impl Task<'_> {
    unsafe fn run(&self) {
        let Task { head, ref rows, .. } = *self;
        let Problem { products, k, v, .. } = head.problem;
        let row = |lane: usize| (rows.start + lane).min(rows.end - 1);
        let keys = head.visible_to_any(rows);
        let seen: [Range<usize>; ROWS] = from_fn(|lane| head.visible(row(lane)));
        let mut running = Running { start: [0.0; ROWS], end: [0.0; ROWS], peak: [f32::MIN; ROWS], total: [0.0; ROWS] };
        // SAFETY: the queries and results are those of real rows, and the scratch memory has room.
        unsafe {
            let queries: [Address; ROWS] = from_fn(|lane| head.query(row(lane)));
            (products.pack_lines)(&queries[..rows.len()], k.dims[3], Panels::one(self.queries, ROWS));
            let sums = std::slice::from_raw_parts_mut(self.sums, (v.dims[3] + TILE_ROWS) * ROWS);
            sums.fill(0.0);
            for first in keys.clone().step_by(KEYS) {
                self.add_block(first..keys.end.min(first + KEYS), &seen, &mut running);
            }
            let shares = running.total.map(|total| if total == 0.0 { 0.0 } else { 1.0 / total });
            for sums in std::slice::from_raw_parts_mut(self.sums.cast::<[f32; ROWS]>(), v.dims[3]) {
                sums.iter_mut()
                    .zip(shares)
                    .for_each(|(sum, share)| *sum = if share == 0.0 { 0.0 } else { *sum * share });
            }
            let results: [Address; ROWS] = from_fn(|lane| head.out(row(lane)));
            (products.narrow_columns)(self.sums, ROWS, v.dims[3], &results[..rows.len()]);
        }
    }

    unsafe fn add_block(&self, keys: Range<usize>, seen: &[Range<usize>; ROWS], running: &mut Running) {
        let Problem { products, softmax, k, v, mask, scale, .. } = *self.head.problem;
        let (mut key_lines, mut value_lines) =
            ([Address(std::ptr::null_mut()); KEYS], [Address(std::ptr::null_mut()); KEYS]);
        for span in self.head.spans(keys.clone()) {
            for (i, key) in span.keys.enumerate() {
                key_lines[key - keys.start] = span.k.element(i as i64 * k.strides[2], products.size);
                value_lines[key - keys.start] = span.v.element(i as i64 * v.strides[2], products.size);
            }
        }
        let clipped = seen[ROWS - 1].start > keys.start || seen[0].end < keys.end;
        if clipped {
            running.start = from_fn(|lane| seen[lane].start.saturating_sub(keys.start) as f32);
            running.end = from_fn(|lane| seen[lane].end.saturating_sub(keys.start) as f32);
        }
        let block = Block {
            scores: self.scores,
            keys: keys.len(),
            rows: self.rows.len(),
            scale: if mask.is_some() { 1.0 } else { scale },
            clipped,
            per_word: products.per_word,
            sums: self.sums,
            value_size: v.dims[3],
        };
        // SAFETY: these keys lie within the sequence's length, and the scratch memory has room.
        unsafe {
            self.score(&key_lines[..keys.len()]);
            if mask.is_some() {
                for (lane, row) in self.rows.clone().enumerate() {
                    self.head.mask(row, keys.clone(), self.scores.add(lane), ROWS);
                }
            }
            (softmax.weigh_block)(&block, running);
            self.add_values(&value_lines[..keys.len()]);
        }
    }

    unsafe fn score(&self, keys: &[Address]) {
        let Problem { products, k, .. } = self.head.problem;
        let (panels, lanes, words) = (Panels::one(self.queries, ROWS), self.rows.len(), products.words(k.dims[3]));
        let key = |i: usize| keys[i.min(keys.len() - 1)];
        for first in (0..keys.len()).step_by(TILE_ROWS) {
            // SAFETY: the caller vouches for the keys, and the scratch memory has room.
            unsafe {
                let rows = products.tile_rows(from_fn(|i| key(first + i)), k.dims[3], self.spare);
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
        let step = (v.dims[3] + TILE_ROWS).next_multiple_of(MAX_LANES);
        // SAFETY: the caller vouches for the values, and the scratch memory has room.
        unsafe {
            (products.pack_steps)(values, v.dims[3], Panels::one(self.spare, step));
            for first in (0..v.dims[3]).step_by(TILE_ROWS) {
                let (rows, sums) = (from_fn(|i| self.spare.add(first + i).cast_const()), self.sums.add(first * ROWS));
                let upcoming = sums.cast();
                (products.tile)(&Tile { rows, step, panels, lanes, words, sums, stride: ROWS, add: true, upcoming });
            }
        }
    }
}
