//! The loops that turn blocks of scores into weights.

use crate::InstructionSet;
use crate::simd::math::exp_of_score;
use crate::simd::{Vector, vectorized, with_vector};

/// The rows that the prefill path takes at a time. Each has one lane of the scores, the weights and the sums.
pub(super) const ROWS: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Softmax {
    /// Replaces scores, in whole vectors, by `e^(scale · score - peak)`. Returns the peak and their sum.
    pub weigh_row: fn(scores: &mut [f32], scale: f32) -> (f32, f32),
    pub weigh_block: unsafe fn(&Block, &mut Running),
}

/// The scores of some keys, to be replaced by the words of their weights.
pub(super) struct Block {
    /// [`ROWS`] lanes for each key, and for one more.
    pub scores: *mut f32,
    pub keys: usize,
    pub rows: usize,
    pub scale: f32,
    /// Whether some rows do not see some keys.
    pub clipped: bool,
    pub per_word: usize,
    /// [`ROWS`] lanes for each element of a value: the weighted sums so far, which follow the peaks.
    pub sums: *mut f32,
    pub value_size: usize,
}

/// The state of each row.
pub(super) struct Running {
    /// The keys that it sees, counted from the start of the block.
    pub start: [f32; ROWS],
    pub end: [f32; ROWS],
    /// Its highest score so far, and the sum of its weights relative to that.
    pub peak: [f32; ROWS],
    pub total: [f32; ROWS],
}

impl Softmax {
    pub fn new(set: InstructionSet) -> Softmax {
        with_vector!(set, V => Softmax { weigh_row: weigh_row::<V>, weigh_block: weigh_block::<V> })
    }
}

fn weigh_row<V: Vector>(scores: &mut [f32], scale: f32) -> (f32, f32) {
    vectorized!(V, {
        let (mut peaks, mut totals) = (V::splat(f32::MIN), V::zero());
        for vector in scores.chunks_exact(V::LANES) {
            // SAFETY: the chunk is one vector.
            peaks = peaks.at_least(unsafe { V::load(vector.as_ptr()) } * V::splat(scale));
        }
        let peak = peaks.to_array().into_iter().take(V::LANES).fold(f32::MIN, f32::max);
        for vector in scores.chunks_exact_mut(V::LANES) {
            // SAFETY: the chunk is one vector.
            unsafe {
                let weights = exp_of_score(V::load(vector.as_ptr()) * V::splat(scale) - V::splat(peak));
                weights.store(vector.as_mut_ptr());
                totals = totals + weights;
            }
        }
        (peak, totals.fold_to_four().into_iter().sum())
    })
}

unsafe fn weigh_block<V: Vector>(block: &Block, running: &mut Running) {
    vectorized!(V, {
        for lane in (0..block.rows).step_by(V::LANES) {
            // SAFETY: the state has these lanes, and the caller vouches for the block.
            unsafe {
                let (peaks, totals) = (running.peak.as_mut_ptr().add(lane), running.total.as_mut_ptr().add(lane));
                let before = V::load(peaks);
                let peak = scale_scores::<V>(block, running, lane).at_least(before);
                let kept = exp_of_score(before - peak);
                peak.store(peaks);
                V::load(totals).mul_add(kept, weigh_scores(block, lane, peak)).store(totals);
                if !V::all(peak.eq(before)) {
                    for element in 0..block.value_size {
                        let sums = block.sums.add(element * ROWS + lane);
                        (V::load(sums) * kept).store(sums);
                    }
                }
            }
        }
    })
}

/// Scales one vector of rows' scores, hides those that are not seen, and returns the highest.
#[inline(always)]
unsafe fn scale_scores<V: Vector>(block: &Block, running: &Running, lane: usize) -> V {
    let Block { scores, keys, clipped, .. } = *block;
    let (hidden, scale) = (V::splat(f32::NEG_INFINITY), V::splat(block.scale));
    let (mut peak, mut key) = (V::splat(f32::MIN), V::zero());
    // SAFETY: the state has these lanes, and the caller vouches for the block.
    unsafe {
        let (start, end) = (V::load(running.start.as_ptr().add(lane)), V::load(running.end.as_ptr().add(lane)));
        for i in 0..keys {
            let at = scores.add(i * ROWS + lane);
            let mut score = V::load(at) * scale;
            if clipped {
                score = V::select(start.le(key), V::select(key.lt(end), score, hidden), hidden);
                key = key + V::splat(1.0);
            }
            score.store(at);
            peak = peak.at_least(score);
        }
        hidden.store(scores.add(keys * ROWS + lane));
    }
    peak
}

/// Replaces one vector of rows' scores by the words of their weights, and returns the sum of those.
#[inline(always)]
unsafe fn weigh_scores<V: Vector>(block: &Block, lane: usize, peak: V) -> V {
    let (scores, paired) = (block.scores.wrapping_add(lane), block.per_word == 2);
    let mut total = V::zero();
    for pair in 0..block.keys.div_ceil(2) {
        // SAFETY: the caller vouches for the block, whose spare key is hidden.
        unsafe {
            let (first, second) = (scores.add(2 * pair * ROWS), scores.add((2 * pair + 1) * ROWS));
            let (a, b) = (exp_of_score(V::load(first) - peak), exp_of_score(V::load(second) - peak));
            total = total + (a + b);
            if paired {
                let (low, high) = (a.add_bits(V::bits(0x8000)), b.add_bits(V::bits(0x8000)));
                (low.shift_right(16) | (high & V::bits(0xffff_0000))).store(scores.add(pair * ROWS));
            } else {
                a.store(first);
                b.store(second);
            }
        }
    }
    total
}
