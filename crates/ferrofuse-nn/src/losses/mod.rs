//! Loss functions, with PyTorch's definitions. They compute and answer in at least `f32`.

mod cross_entropy;

use ferrofuse::{Array, ErrorKind, r#where};

pub use self::cross_entropy::{CrossEntropyOptions, cross_entropy, cross_entropy_in_chunks};
use crate::numbers::{require, widened};

/// What becomes of the losses of the single items.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reduction {
    /// Their mean.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// They stay apart.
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
    each: fn(&Array, &Array) -> Array,
) -> Array {
    Array::op(name, &[predictions, targets], || {
        let (got, wanted) = (predictions.shape(), targets.shape());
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
