//! Muon, by Jordan et al. (2024), in PyTorch's form.

use ferrofuse::{Array, ErrorKind, Result};

use super::{Progress, Rule, check_range, check_weight_decay, moving_average};
use crate::numbers::require;

/// `a`, `b` and `c` of the polynomial `a·s + b·s³ + c·s⁵`, which each Newton-Schulz step applies to the singular values.
const COEFFICIENTS: [f64; 3] = [3.4445, -4.7750, 2.0315];
const NEWTON_SCHULZ_STEPS: usize = 5;

/// Steps by the momentum of a matrix, orthogonalised so that its singular values are near 1.
///
/// It is for the weights of hidden layers: give it those with [`rule_for`](crate::optim::Optimizer::rule_for), and the
/// rest to AdamW. A weight of more axes counts as a matrix with a row for each output. The Newton-Schulz iteration runs
/// in at least `f32`, where PyTorch takes `bf16`.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Muon {
    momentum: f64,
    nesterov: bool,
    matches_adamw: bool,
    weight_decay: f64,
}

impl Muon {
    /// With a Nesterov momentum of 0.95 and a weight decay of 0.1.
    pub fn new() -> Muon {
        Muon { momentum: 0.95, nesterov: true, matches_adamw: false, weight_decay: 0.1 }
    }

    /// The decay rate of the momentum.
    pub fn momentum(self, momentum: f64) -> Muon {
        Muon { momentum, ..self }
    }

    /// Whether to use Nesterov momentum.
    pub fn nesterov(self, nesterov: bool) -> Muon {
        Muon { nesterov, ..self }
    }

    /// Scales each update to the RMS of an AdamW update, so that both can share a learning rate.
    pub fn match_adamw(self) -> Muon {
        Muon { matches_adamw: true, ..self }
    }

    /// The coefficient of the decoupled weight decay, as in AdamW.
    pub fn weight_decay(self, weight_decay: f64) -> Muon {
        Muon { weight_decay, ..self }
    }
}

impl Default for Muon {
    fn default() -> Muon {
        Muon::new()
    }
}

impl Rule for Muon {
    fn moments(&self) -> usize {
        1
    }

    fn apply(&self, parameter: &Array, gradient: &Array, moments: &mut [Array], progress: &Progress) -> Array {
        Array::op("Muon", &[parameter, gradient], || {
            require(parameter.ndim() >= 2, ErrorKind::Shape, || {
                format!("Muon takes matrices, not {:?}: choose them with `Optimizer::rule_for`", parameter.shape())
            })?;
            moments[0] = moving_average(&moments[0], gradient, self.momentum);
            let ahead =
                if self.nesterov { moving_average(&moments[0], gradient, self.momentum) } else { moments[0].clone() };
            let matrix = ahead.flatten_axes(1, -1);
            let rows = matrix.dim(0) as f64;
            let columns = matrix.dim(1) as f64;
            let scale =
                if self.matches_adamw { 0.2 * rows.max(columns).sqrt() } else { (rows / columns).max(1.0).sqrt() };
            let direction = if rows > columns { orthogonalized(&matrix.t()).t() } else { orthogonalized(&matrix) };
            let step = direction.reshape(parameter.shape()) * scale + parameter * self.weight_decay;
            Ok(parameter - step * &progress.learning_rate)
        })
    }

    fn check(&self) -> Result<()> {
        check_range("the momentum", self.momentum, 1.0).and(check_weight_decay(self.weight_decay))
    }
}

/// A matrix that is no taller than wide, with the same singular vectors and singular values near 1.
fn orthogonalized(matrix: &Array) -> Array {
    let [a, b, c] = COEFFICIENTS;
    let mut x = matrix / matrix.square().sum(..).sqrt().maximum(1e-7);
    for _ in 0..NEWTON_SCHULZ_STEPS {
        let gram = x.matmul(&x.t());
        x = &x * a + (&gram * b + gram.matmul(&gram) * c).matmul(&x);
    }
    x
}
