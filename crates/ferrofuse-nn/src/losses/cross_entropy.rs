//! The cross-entropy of logits with class numbers or soft labels, whole or a few rows at a time.

use ferrofuse::{
    Array, DType, Error, ErrorKind, Result, checkpoint, custom_vjp, promote_types, s, shape, vjp, r#where,
};

use super::Reduction;
use crate::numbers::{require, widened};

/// How many logits [`cross_entropy_in_chunks`] makes at a time unless it is told otherwise.
const LOGITS_AT_ONCE: usize = 1 << 26;

/// The settings of [`cross_entropy`] and [`cross_entropy_in_chunks`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct CrossEntropyOptions {
    mask: Option<Array>,
    smoothing: f64,
    reduction: Reduction,
    chunk_rows: Option<usize>,
}

impl CrossEntropyOptions {
    /// The mean over all targets, without smoothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Bools or weights that broadcast to the rows. The mean divides by their sum, and is 0 if that is.
    pub fn mask(self, mask: &Array) -> Self {
        Self { mask: Some(mask.clone()), ..self }
    }

    /// Label smoothing: this fraction of each target is spread evenly over all classes.
    pub fn smoothing(self, smoothing: f64) -> Self {
        Self { smoothing, ..self }
    }

    /// How the losses of the individual targets are reduced.
    pub fn reduction(self, reduction: Reduction) -> Self {
        Self { reduction, ..self }
    }

    /// How many rows [`cross_entropy_in_chunks`] takes at a time. By default they make about 2²⁶ logits.
    pub fn chunk_rows(self, rows: usize) -> Self {
        Self { chunk_rows: Some(rows), ..self }
    }

    fn check(&self, rows: &Array, targets: &Array) -> Result<()> {
        let given = rows.shape();
        let wanted = targets.shape();
        let dtype = targets.dtype();
        let is_soft = dtype.is_float() && wanted.len() == given.len();
        let fits = given
            .split_last()
            .is_some_and(|(_, leading)| leading == &wanted[..wanted.len().saturating_sub(is_soft.into())]);
        require(fits, ErrorKind::Shape, || {
            format!("targets {wanted:?} do not name one class for each row of {given:?}")
        })?;
        require(dtype.is_integer() || is_soft, ErrorKind::DType, || {
            format!("class numbers must be integers, not {dtype}; soft labels have an axis of classes")
        })?;
        require(self.chunk_rows != Some(0), ErrorKind::Value, || "a chunk needs at least one row".to_owned())?;
        let smoothing = self.smoothing;
        require((0.0..=1.0).contains(&smoothing), ErrorKind::Value, || {
            format!("a smoothing of {smoothing} is not in 0..=1")
        })
    }

    /// The loss of each row. Picking the target by comparison lets it, and its gradient, be one kernel.
    fn row_losses(&self, logits: &Array, targets: &Array) -> Array {
        let (logits, classes) = (widened(logits), logits.dim(-1));
        if targets.dtype().is_float() {
            return self.soft_row_losses(&logits, targets);
        }
        let targets = targets.astype(promote_types(targets.dtype(), DType::I32));
        let is_target = targets.expand_dims(-1).equal(targets.device().scope(|| Array::arange(classes)));
        let mut expected = r#where(&is_target, &logits, 0).sum(-1);
        if self.smoothing > 0.0 {
            expected = expected * (1.0 - self.smoothing) + logits.mean(-1) * self.smoothing;
        }
        r#where(&targets.less(classes), logits.logsumexp(-1) - expected, f64::NAN)
    }

    fn soft_row_losses(&self, logits: &Array, targets: &Array) -> Array {
        let given = targets.dim(-1);
        let classes = logits.dim(-1);
        if given != classes {
            let message = format!("the soft labels have {given} classes, but the logits {classes}");
            return Array::failed(Error::new(ErrorKind::Shape, message));
        }
        let probabilities = widened(targets) * (1.0 - self.smoothing) + self.smoothing / classes as f64;
        let logarithms = logits.log_softmax(-1);
        // A class that the logits rule out costs nothing if the label does so too.
        let is_ruled_out = probabilities.equal(0) & logarithms.equal(f64::NEG_INFINITY);
        -(r#where(&is_ruled_out, 0, logarithms) * probabilities).sum(-1)
    }

    fn reduce(&self, losses: &Array, targets: &Array) -> Array {
        let is_soft = targets.dtype().is_float();
        let mut weights = if is_soft { losses.ones_like() } else { targets.greater_equal(0).astype(losses.dtype()) };
        if let Some(mask) = &self.mask {
            weights *= mask.broadcast_to(losses.shape());
        }
        // A target beyond the classes makes the gradient NaN as well as the loss, so that no optimizer takes the step.
        let weights = r#where(&(losses.isnan() & weights.not_equal(0)), f64::NAN, weights);
        let losses = r#where(&weights.equal(0), 0, losses) * &weights;
        let total = weights.sum(..);
        match self.reduction {
            Reduction::Mean => losses.sum(..) / r#where(&total.equal(0), 1, total),
            Reduction::Sum => losses.sum(..),
            Reduction::None => losses,
        }
    }
}

/// The cross-entropy of `logits`, `[.., classes]`, with integer `targets`, `[..]`, or with soft labels: a probability
/// for each class, `[.., classes]`.
///
/// A negative target is not counted. One beyond the classes gives NaN in the loss and its gradient, unless it is masked.
///
/// ```
/// # use ferrofuse::{Array, DType};
/// # use ferrofuse_nn::losses::{CrossEntropyOptions, cross_entropy};
/// let loss = cross_entropy(&Array::zeros(&[2, 4], DType::F32), &Array::from([3, -100]), &CrossEntropyOptions::new());
/// assert!((loss.item::<f32>()? - 4f32.ln()).abs() < 1e-6);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[track_caller]
pub fn cross_entropy(logits: &Array, targets: &Array, options: &CrossEntropyOptions) -> Array {
    Array::op("cross_entropy", &[logits, targets], || {
        options.check(logits, targets)?;
        Ok(options.reduce(&options.row_losses(logits, targets), targets))
    })
}

/// [`cross_entropy`] of `head(hidden)`, where only the logits of a few rows exist at a time, in the gradient too.
///
/// `head` takes `[rows, width]` to `[rows, classes]`, each row by itself. The gradient of `hidden` is finished while a
/// chunk's logits are there, so a frozen head runs once. One that is trained runs a second time for its own gradient.
#[track_caller]
pub fn cross_entropy_in_chunks(
    head: impl Fn(&Array) -> Array,
    hidden: &Array,
    targets: &Array,
    options: &CrossEntropyOptions,
) -> Array {
    in_chunks(&head, hidden, targets, options)
}

#[track_caller]
fn in_chunks(head: &dyn Fn(&Array) -> Array, hidden: &Array, targets: &Array, options: &CrossEntropyOptions) -> Array {
    let rows = Array::op("cross_entropy_in_chunks", &[hidden, targets], || {
        options.check(hidden, targets)?;
        Ok(hidden.reshape(shape![hidden.shape()[..hidden.ndim() - 1].iter().product::<usize>(), hidden.dim(-1)]))
    });
    // This is the caller's code, so an error in it keeps its own line.
    let sample = head(&rows.slice(s![..1]));
    Array::op("cross_entropy_in_chunks", &[hidden, targets], || {
        rows.check().and(sample.check())?;
        let count = rows.dim(0);
        let (leading, classes) = targets.shape().split_at(hidden.ndim() - 1);
        let flat = targets.reshape(&[&[count], classes].concat()[..]);
        let size = options.chunk_rows.unwrap_or(1 << (LOGITS_AT_ONCE / sample.dim(-1).max(1)).max(1).ilog2());
        let mut losses = rows.device().scope(|| Array::zeros(&[count], widened(&sample).dtype()));
        for start in (0..count).step_by(size) {
            let part = s![start..count.min(start.saturating_add(size))];
            let row_losses = |rows: &Array| options.row_losses(&head(rows), &flat.slice(part));
            losses = losses.slice_update(part, with_early_gradient(row_losses, &rows.slice(part)));
        }
        Ok(options.reduce(&losses.reshape(leading), targets))
    })
}

/// `losses(rows)`, a number for each row, whose gradient is computed in the forward pass if it is needed at all.
fn with_early_gradient(losses: impl Fn(&Array) -> Array, rows: &Array) -> Array {
    let (_, gradients) = vjp(&losses, rows, &rows.device().scope(|| Array::ones(&[rows.dim(0)], DType::F32)));
    let kept = gradients.clone();
    custom_vjp(checkpoint(losses), move |_, cotangent: &Array, _| &kept * cotangent.expand_dims(-1))(rows)
        .depends(&gradients)
}
