//! Lion, by Chen et al. (2023).

use ferrofuse::{Array, Result};

use super::{Progress, Rule, add_scaled, check_range, check_weight_decay, moving_average};

/// Steps by the sign of the momentum. It keeps one moment, and needs a smaller rate than AdamW.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Lion {
    betas: (f64, f64),
    weight_decay: f64,
}

impl Lion {
    /// With betas of 0.9 and 0.99, and no weight decay.
    pub fn new() -> Lion {
        Lion { betas: (0.9, 0.99), weight_decay: 0.0 }
    }

    /// The weight of the momentum in a step's direction, and the momentum's decay rate.
    pub fn betas(self, first: f64, second: f64) -> Lion {
        Lion { betas: (first, second), ..self }
    }

    /// The coefficient of the decoupled weight decay, as in AdamW.
    pub fn weight_decay(self, weight_decay: f64) -> Lion {
        Lion { weight_decay, ..self }
    }
}

impl Default for Lion {
    fn default() -> Lion {
        Lion::new()
    }
}

impl Rule for Lion {
    fn moments(&self) -> usize {
        1
    }

    fn apply(&self, parameter: &Array, gradient: &Array, moments: &mut [Array], progress: &Progress) -> Array {
        let direction = moving_average(&moments[0], gradient, self.betas.0).sign();
        moments[0] = moving_average(&moments[0], gradient, self.betas.1);
        parameter - add_scaled(&direction, parameter, self.weight_decay) * &progress.learning_rate
    }

    fn check(&self) -> Result<()> {
        [self.betas.0, self.betas.1].into_iter().try_for_each(|beta| check_range("a beta", beta, 1.0))?;
        check_weight_decay(self.weight_decay)
    }
}
