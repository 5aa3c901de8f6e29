//! Loss functions, with PyTorch's definitions. They compute and return at least `f32`.

mod cross_entropy;

use ferrofuse::{Array, ErrorKind, r#where};

pub use self::cross_entropy::{CrossEntropyOptions, cross_entropy, cross_entropy_in_chunks};
use crate::activations::relu;
use crate::numbers::{require, widened};

/// How the losses of the individual items are reduced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their mean.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// No reduction.
    None,
}

/// The squared difference of each element.
#[track_caller]
pub fn mse(predictions: &Array, targets: &Array, reduction: Reduction) -> Array {
    compare("mse", predictions, targets, reduction, |x, y| (x - y).square())
}

/// The absolute difference of each element.
#[track_caller]
pub fn l1(predictions: &Array, targets: &Array, reduction: Reduction) -> Array {
    compare("l1", predictions, targets, reduction, |x, y| (x - y).abs())
}

/// Half the squared difference of each element up to a difference of `delta`, and a straight line beyond that.
#[track_caller]
pub fn huber(predictions: &Array, targets: &Array, delta: f64, reduction: Reduction) -> Array {
    Array::op("huber", &[predictions, targets], || {
        require(delta > 0.0, ErrorKind::Value, || format!("delta is {delta}, but must be above 0"))?;
        Ok(compare("huber", predictions, targets, reduction, |x, y| {
            let difference = x - y;
            let slope = difference.clip(-delta, delta);
            (difference - &slope * 0.5) * slope
        }))
    })
}

/// One minus the cosine of the angle between each pair of vectors along the last axis.
#[track_caller]
pub fn cosine(predictions: &Array, targets: &Array, reduction: Reduction) -> Array {
    compare("cosine", predictions, targets, reduction, |x, y| 1.0 - cosine_similarity(x, y))
}

/// [`cosine`] for the pairs whose label is positive, and for the others the amount by which their cosine is above
/// `margin`. `labels` holds a bool or a number, such as 1 or -1, for each pair.
#[track_caller]
pub fn cosine_embedding(first: &Array, second: &Array, labels: &Array, margin: f64, reduction: Reduction) -> Array {
    Array::op("cosine_embedding", &[first, second, labels], || {
        let given = labels.shape();
        let pairs = first.shape();
        let fits = pairs.split_last().is_some_and(|(_, leading)| leading == given);
        require(fits, ErrorKind::Shape, || format!("labels {given:?} are not one for each row of {pairs:?}"))?;
        Ok(compare("cosine_embedding", first, second, reduction, |x, y| {
            let similarity = cosine_similarity(x, y);
            r#where(&labels.greater(0), 1.0 - &similarity, relu(&(similarity - margin)))
        }))
    })
}

/// It is 0 for a vector of zeros.
fn cosine_similarity(x: &Array, y: &Array) -> Array {
    let inverse_length = |x: &Array| (x.square().sum(-1) + 1e-12).rsqrt();
    (x * y).sum(-1) * inverse_length(x) * inverse_length(y)
}

/// The cross-entropy of each `sigmoid(logit)` with a target from 0 to 1. It does not overflow for large logits.
#[track_caller]
pub fn binary_cross_entropy(logits: &Array, targets: &Array, reduction: Reduction) -> Array {
    compare("binary_cross_entropy", logits, targets, reduction, |x, y| x.logaddexp(0) - x * y)
}

/// The divergence `KL(targets ‖ predictions)` of each distribution along the last axis. Both are log-probabilities.
#[track_caller]
pub fn kl_divergence(predictions: &Array, targets: &Array, reduction: Reduction) -> Array {
    compare("kl_divergence", predictions, targets, reduction, |x, y| {
        let probability = y.exp();
        (&probability * r#where(&probability.equal(0), 0, y - x)).sum(-1)
    })
}

/// Shapes must be equal, since `[n, 1]` against `[n]` would broadcast to a loss that means nothing.
#[track_caller]
fn compare(
    name: &'static str,
    predictions: &Array,
    targets: &Array,
    reduction: Reduction,
    each: impl FnOnce(&Array, &Array) -> Array,
) -> Array {
    Array::op(name, &[predictions, targets], || {
        let got = predictions.shape();
        let wanted = targets.shape();
        require(got == wanted, ErrorKind::Shape, || {
            format!("the predictions are {got:?}, but the targets {wanted:?}")
        })?;
        let losses = each(&widened(predictions), &widened(targets));
        Ok(match reduction {
            Reduction::Mean => losses.mean(..),
            Reduction::Sum => losses.sum(..),
            Reduction::None => losses,
        })
    })
}
