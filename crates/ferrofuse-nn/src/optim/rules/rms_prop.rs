//! RMSprop.

use ferrofuse::{Array, Result};

use super::{Progress, Rule, add_scaled, check_range, check_weight_decay, moving_average};

/// Divides the gradient by the root of its running mean square.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct RmsProp {
    alpha: f64,
    eps: f64,
    momentum: f64,
    centered: bool,
    weight_decay: f64,
}

impl RmsProp {
    /// With an `alpha` of 0.99 and an `eps` of 1e-8, and without momentum or weight decay.
    pub fn new() -> RmsProp {
        RmsProp { alpha: 0.99, eps: 1e-8, momentum: 0.0, centered: false, weight_decay: 0.0 }
    }

    /// The decay rate of the running mean square.
    pub fn alpha(self, alpha: f64) -> RmsProp {
        RmsProp { alpha, ..self }
    }

    /// What is added to the root before dividing by it.
    pub fn eps(self, eps: f64) -> RmsProp {
        RmsProp { eps, ..self }
    }

    /// The momentum factor.
    pub fn momentum(self, momentum: f64) -> RmsProp {
        RmsProp { momentum, ..self }
    }

    /// Divides by the root of the gradient's variance instead.
    pub fn centered(self) -> RmsProp {
        RmsProp { centered: true, ..self }
    }

    /// Adds this multiple of each parameter to its gradient.
    pub fn weight_decay(self, weight_decay: f64) -> RmsProp {
        RmsProp { weight_decay, ..self }
    }
}

impl Default for RmsProp {
    fn default() -> RmsProp {
        RmsProp::new()
    }
}

impl Rule for RmsProp {
    /// The mean square, then the mean if it is centered, then the velocity if it has momentum.
    fn moments(&self) -> usize {
        1 + usize::from(self.centered) + usize::from(self.momentum != 0.0)
    }

    fn apply(&self, parameter: &Array, gradient: &Array, moments: &mut [Array], progress: &Progress) -> Array {
        let gradient = add_scaled(gradient, parameter, self.weight_decay);
        moments[0] = moving_average(&moments[0], &gradient.square(), self.alpha);
        let mut variance = moments[0].clone();
        if self.centered {
            moments[1] = moving_average(&moments[1], &gradient, self.alpha);
            // Rounding takes the difference below zero when the gradient stays the same.
            variance = (variance - moments[1].square()).maximum(0);
        }
        let mut direction = gradient / (variance.sqrt() + self.eps);
        if let [velocity] = &mut moments[1 + usize::from(self.centered)..] {
            direction = add_scaled(&direction, velocity, self.momentum);
            *velocity = direction.clone();
        }
        parameter - direction * &progress.learning_rate
    }

    fn check(&self) -> Result<()> {
        check_range("alpha", self.alpha, 1.0)?;
        check_range("eps", self.eps, f64::INFINITY)?;
        check_range("the momentum", self.momentum, 1.0)?;
        check_weight_decay(self.weight_decay)
    }
}
