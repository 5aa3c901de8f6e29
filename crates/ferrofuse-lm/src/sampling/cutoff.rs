//! Finds the weight at which top-k or top-p cuts a row, by a search over thresholds instead of a sort.
//!
//! Weights are at most 1. The thresholds form a grid that is even in the logarithm, and so fine that only tokens whose
//! probabilities differ by less than 0.08% can share a step. Those count as tied, and are kept or cut together.

use ferrofuse::{Array, DType};

use super::at_least;

/// The grid has `2^GRID_BITS` thresholds.
const GRID_BITS: u32 = 15;
/// The grid ends this far below the likeliest token, in nats, where a million tokens together weigh under 10⁻⁴.
const MAX_DEPTH: f32 = 24.0;

/// The highest threshold that `count` weights reach. `spread` is the row's range in nats. All three are `[batch, 1]`.
pub(super) fn by_count(weights: &Array, spread: &Array, count: &Array) -> Array {
    search(weights, spread, count, |weights, thresholds| weights.greater_equal(thresholds).astype(DType::F32))
}

/// The highest threshold that keeps `share` of a row's total weight.
pub(super) fn by_share(weights: &Array, spread: &Array, share: &Array) -> Array {
    search(weights, spread, &(weights.sum_keepdims(-1) * share), at_least)
}

/// The highest threshold at which a row's sum of `measure` reaches `goal`, or else the lowest there is.
fn search(weights: &Array, spread: &Array, goal: &Array, measure: fn(&Array, &Array) -> Array) -> Array {
    // A little more than the spread, so that rounding cannot leave the lightest token below the grid.
    let step = (spread * 1.01).minimum(MAX_DEPTH) / (1 << GRID_BITS) as f32;
    let threshold = |index: &Array| (-(index * &step)).exp();

    // Bisection does the least work. A GPU tries many thresholds in the time of one, and so takes fewer rounds.
    let bits = if weights.device().is_accelerator() { 5 } else { 1 };
    let probes = weights.device().scope(|| Array::arange((1 << bits) - 1)).astype(DType::F32) + 1.0;
    let mut too_high = weights.device().scope(|| Array::zeros(goal.shape(), DType::F32));
    for round in (0..GRID_BITS / bits).rev() {
        let stride = (1 << (round * bits)) as f32;
        let thresholds = threshold(&(&too_high + &probes * stride - 1.0));
        let reached = measure(&weights.expand_dims(1), &thresholds.expand_dims(2)).sum(-1);
        too_high += reached.less(goal).astype(DType::F32).sum_keepdims(-1) * stride;
    }
    threshold(&too_high)
}
