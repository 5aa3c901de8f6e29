//! Adafactor, by Shazeer and Stern (2018), in PyTorch's form.

use ferrofuse::{Array, DType, Result};

use super::{Progress, Rule, check_range, check_weight_decay};

/// Keeps the gradient's mean square only for each row and each column of the last two axes.
///
/// The learning rate is relative to a parameter's root mean square, and at most `1 / √step`. PyTorch's default is 0.01.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Adafactor {
    decay: f64,
    min_scale: f64,
    clip: f64,
    weight_decay: f64,
}

impl Adafactor {
    /// With a decay of 0.8, a minimum scale of 1e-3, updates clipped at 1, and no weight decay.
    pub fn new() -> Adafactor {
        Adafactor { decay: 0.8, min_scale: 1e-3, clip: 1.0, weight_decay: 0.0 }
    }

    /// Each gradient has the weight `step^-decay` in the running mean squares.
    pub fn decay(self, decay: f64) -> Adafactor {
        Adafactor { decay, ..self }
    }

    /// A lower bound on a parameter's root mean square, so that zeros move too: PyTorch's `eps[1]`.
    pub fn min_scale(self, min_scale: f64) -> Adafactor {
        Adafactor { min_scale, ..self }
    }

    /// Scales an update down to this root mean square.
    pub fn clip(self, clip: f64) -> Adafactor {
        Adafactor { clip, ..self }
    }

    /// The coefficient of the decoupled weight decay, as in AdamW.
    pub fn weight_decay(self, weight_decay: f64) -> Adafactor {
        Adafactor { weight_decay, ..self }
    }
}

impl Default for Adafactor {
    fn default() -> Adafactor {
        Adafactor::new()
    }
}

impl Rule for Adafactor {
    fn moments(&self) -> usize {
        1
    }

    fn moment_shapes(&self, parameter: &[usize]) -> Vec<Vec<usize>> {
        match *parameter {
            [ref stack @ .., rows, columns] => vec![[stack, &[rows, 1]].concat(), [stack, &[1, columns]].concat()],
            _ => vec![parameter.to_vec()],
        }
    }

    fn apply(&self, parameter: &Array, gradient: &Array, moments: &mut [Array], progress: &Progress) -> Array {
        let Progress { learning_rate, step } = progress;
        let eps = if parameter.dtype() == DType::F64 { f64::EPSILON } else { f32::EPSILON.into() };
        let squares = gradient.square();
        let part = (step.log() * -self.decay).exp();
        let advance = |mean: &mut Array, sample: Array| *mean = &*mean * (1.0 - &part) + sample * &part;
        let variance = if let [rows, columns] = moments {
            advance(rows, squares.mean_keepdims(-1));
            advance(columns, squares.mean_keepdims(-2));
            &*rows * &*columns / rows.mean_keepdims(-2).maximum(eps)
        } else {
            advance(&mut moments[0], squares);
            moments[0].clone()
        };
        let update = gradient * variance.maximum(eps * eps).rsqrt();
        let size = root_mean_square(parameter).maximum(self.min_scale) * learning_rate.minimum(step.rsqrt());
        let clipped = size / (root_mean_square(&update) / self.clip).maximum(1);
        parameter * (1.0 - learning_rate * self.weight_decay) - update * clipped
    }

    fn check(&self) -> Result<()> {
        check_range("the decay", self.decay, f64::INFINITY)?;
        check_range("the minimum scale", self.min_scale, f64::INFINITY)?;
        check_range("the inverse of the clipping threshold", self.clip.recip(), f64::INFINITY)?;
        check_weight_decay(self.weight_decay)
    }
}

fn root_mean_square(x: &Array) -> Array {
    x.square().mean(..).sqrt()
}
