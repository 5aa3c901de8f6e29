//! The online softmax: the loops that turn blocks of scores into unnormalised weights.

use crate::simd::math::exp_nonpositive;
use crate::simd::{InstructionSet, Vector, vectorized, with_vector};

/// The rows that the prefill path takes at a time. Each has one lane of the scores, the weights and the sums.
pub(super) const ROWS: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Softmax {
    /// Replaces scores, in whole vectors, by `e^(scale · score - max)`.
    pub exponentiate_row: fn(scores: &mut [f32], scale: f32) -> SoftmaxState,
    pub exponentiate_block: unsafe fn(&ScoreBlock, &mut RowStates),
}

/// The state of one row's online softmax.
#[derive(Clone, Copy)]
pub(super) struct SoftmaxState {
    /// The highest score so far.
    pub max: f32,
    /// The sum of `e^(score - max)`.
    pub total: f32,
}

impl SoftmaxState {
    pub fn total_relative_to(&self, max: f32) -> f32 {
        self.total * (self.max - max).exp()
    }
}

/// The scores of some keys, to be replaced by the words of their weights.
pub(super) struct ScoreBlock {
    /// [`ROWS`] lanes for each key, and for one more.
    pub scores: *mut f32,
    pub keys: usize,
    pub rows: usize,
    pub scale: f32,
    /// Whether causality or the window masks some keys for some rows.
    pub partly_masked: bool,
    pub per_word: usize,
    /// [`ROWS`] lanes for each element of a value: the weighted sums so far, which are rescaled when a maximum rises.
    pub sums: *mut f32,
    pub value_size: usize,
}

/// The visible keys and the [`SoftmaxState`] of each row.
pub(super) struct RowStates {
    /// The keys that it sees, counted from the start of the block.
    pub start: [f32; ROWS],
    pub end: [f32; ROWS],
    /// Its highest score so far, and the sum of its weights relative to that.
    pub max: [f32; ROWS],
    pub total: [f32; ROWS],
}

impl Softmax {
    pub fn new(set: InstructionSet) -> Softmax {
        with_vector!(set, V => Softmax {
            exponentiate_row: exponentiate_row::<V>,
            exponentiate_block: exponentiate_block::<V>,
        })
    }
}

fn exponentiate_row<V: Vector>(scores: &mut [f32], scale: f32) -> SoftmaxState {
    vectorized!(V, {
        let (mut maxima, mut totals) = (V::splat(f32::MIN), V::zero());
        for vector in scores.chunks_exact(V::LANES) {
            // SAFETY: the chunk is one vector.
            maxima = maxima.at_least(unsafe { V::load(vector.as_ptr()) } * V::splat(scale));
        }
        let max = maxima.to_array().into_iter().take(V::LANES).fold(f32::MIN, f32::max);
        for vector in scores.chunks_exact_mut(V::LANES) {
            // SAFETY: the chunk is one vector.
            unsafe {
                let weights = exp_nonpositive(V::load(vector.as_ptr()) * V::splat(scale) - V::splat(max));
                weights.store(vector.as_mut_ptr());
                totals = totals + weights;
            }
        }
        SoftmaxState { max, total: totals.fold_to_four().into_iter().sum() }
    })
}

unsafe fn exponentiate_block<V: Vector>(block: &ScoreBlock, states: &mut RowStates) {
    vectorized!(V, {
        for lane in (0..block.rows).step_by(V::LANES) {
            // SAFETY: the state has these lanes, and the caller vouches for the block.
            unsafe {
                let (maxima, totals) = (states.max.as_mut_ptr().add(lane), states.total.as_mut_ptr().add(lane));
                let before = V::load(maxima);
                let max = scale_scores::<V>(block, states, lane).at_least(before);
                let rescale = exp_nonpositive(before - max);
                max.store(maxima);
                V::load(totals).mul_add(rescale, exponentiate_scores(block, lane, max)).store(totals);
                if !V::all(max.eq(before)) {
                    for element in 0..block.value_size {
                        let sums = block.sums.add(element * ROWS + lane);
                        (V::load(sums) * rescale).store(sums);
                    }
                }
            }
        }
    })
}

/// Scales one vector of rows' scores, masks those that are not visible, and returns the highest.
#[inline(always)]
unsafe fn scale_scores<V: Vector>(block: &ScoreBlock, states: &RowStates, lane: usize) -> V {
    let ScoreBlock { scores, keys, partly_masked, .. } = *block;
    let (masked, scale) = (V::splat(f32::NEG_INFINITY), V::splat(block.scale));
    let (mut max, mut key) = (V::splat(f32::MIN), V::zero());
    // SAFETY: the state has these lanes, and the caller vouches for the block.
    unsafe {
        let (start, end) = (V::load(states.start.as_ptr().add(lane)), V::load(states.end.as_ptr().add(lane)));
        for i in 0..keys {
            let at = scores.add(i * ROWS + lane);
            let mut score = V::load(at) * scale;
            if partly_masked {
                score = V::select(start.le(key), V::select(key.lt(end), score, masked), masked);
                key = key + V::splat(1.0);
            }
            score.store(at);
            max = max.at_least(score);
        }
        masked.store(scores.add(keys * ROWS + lane));
    }
    max
}

/// Replaces one vector of rows' scores by the words of their weights, and returns the sum of those.
#[inline(always)]
unsafe fn exponentiate_scores<V: Vector>(block: &ScoreBlock, lane: usize, max: V) -> V {
    let (scores, paired) = (block.scores.wrapping_add(lane), block.per_word == 2);
    let mut total = V::zero();
    for pair in 0..block.keys.div_ceil(2) {
        // SAFETY: the caller vouches for the block, whose extra key is masked.
        unsafe {
            let (first, second) = (scores.add(2 * pair * ROWS), scores.add((2 * pair + 1) * ROWS));
            let (a, b) = (exp_nonpositive(V::load(first) - max), exp_nonpositive(V::load(second) - max));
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
