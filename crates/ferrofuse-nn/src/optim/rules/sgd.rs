//! Gradient descent, with or without momentum.

use ferrofuse::{Array, Result};

use super::{Progress, Rule, add_scaled, check_range, check_weight_decay};

/// Stochastic gradient descent.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Sgd {
    momentum: f64,
    nesterov: bool,
    weight_decay: f64,
}

impl Sgd {
    /// Without momentum or weight decay.
    pub fn new() -> Sgd {
        Sgd::default()
    }

    /// The momentum factor.
    pub fn momentum(self, momentum: f64) -> Sgd {
        Sgd { momentum, ..self }
    }

    /// Uses Nesterov momentum.
    pub fn nesterov(self) -> Sgd {
        Sgd { nesterov: true, ..self }
    }

    /// Adds this multiple of each parameter to its gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Sgd {
        Sgd { weight_decay, ..self }
    }
}

impl Rule for Sgd {
    fn moments(&self) -> usize {
        usize::from(self.momentum != 0.0)
    }

    fn apply(&self, parameter: &Array, gradient: &Array, moments: &mut [Array], progress: &Progress) -> Array {
        let mut direction = add_scaled(gradient, parameter, self.weight_decay);
        if let [velocity] = moments {
            *velocity = add_scaled(&direction, velocity, self.momentum);
            direction = if self.nesterov { add_scaled(&direction, velocity, self.momentum) } else { velocity.clone() };
        }
        parameter - direction * &progress.learning_rate
    }

    fn check(&self) -> Result<()> {
        check_range("the momentum", self.momentum, 1.0).and(check_weight_decay(self.weight_decay))
    }
}
