//! Adam and AdamW.

use ferrofuse::{Array, Result};

use super::{Progress, Rule, add_scaled, check_range, check_weight_decay, moving_average};

macro_rules! adam_variants {
    ($($(#[$doc:meta])* $name:ident { weight_decay: $decay:literal })+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        #[must_use]
        pub struct $name(Settings);

        impl $name {
            #[doc = concat!("With betas of 0.9 and 0.999, an `eps` of 1e-8 and a weight decay of ", $decay, ".")]
            pub fn new() -> $name {
                $name(Settings { betas: (0.9, 0.999), eps: 1e-8, weight_decay: $decay })
            }

            /// The decay rates of the first and second moments.
            pub fn betas(self, first: f64, second: f64) -> $name {
                $name(Settings { betas: (first, second), ..self.0 })
            }

            /// What is added to the denominator, the root of the second moment.
            pub fn eps(self, eps: f64) -> $name {
                $name(Settings { eps, ..self.0 })
            }

            /// The coefficient of the weight decay.
            pub fn weight_decay(self, weight_decay: f64) -> $name {
                $name(Settings { weight_decay, ..self.0 })
            }
        }

        impl Default for $name {
            fn default() -> $name {
                $name::new()
            }
        }

        impl Rule for $name {
            fn moments(&self) -> usize {
                2
            }

            fn apply(&self, parameter: &Array, gradient: &Array, moments: &mut [Array], progress: &Progress) -> Array {
                parameter - self.direction(parameter, gradient, moments, &progress.step) * &progress.learning_rate
            }

            fn check(&self) -> Result<()> {
                self.0.check()
            }
        }
    )+};
}

adam_variants! {
    /// Adam, whose weight decay is an L2 penalty that is added to the gradient.
    Adam { weight_decay: 0.0 }
    /// Adam with decoupled weight decay.
    AdamW { weight_decay: 0.01 }
}

impl Adam {
    fn direction(&self, parameter: &Array, gradient: &Array, moments: &mut [Array], step: &Array) -> Array {
        self.0.direction(&add_scaled(gradient, parameter, self.0.weight_decay), moments, step)
    }
}

impl AdamW {
    fn direction(&self, parameter: &Array, gradient: &Array, moments: &mut [Array], step: &Array) -> Array {
        add_scaled(&self.0.direction(gradient, moments, step), parameter, self.0.weight_decay)
    }
}

/// The settings of either Adam.
#[derive(Clone, Copy, Debug)]
struct Settings {
    betas: (f64, f64),
    eps: f64,
    weight_decay: f64,
}

impl Settings {
    /// Updates both moments, and returns `m / (√v + eps)` after bias correction.
    fn direction(&self, gradient: &Array, moments: &mut [Array], step: &Array) -> Array {
        let advance = |mean: &mut Array, sample: &Array, beta: f64| {
            *mean = moving_average(mean, sample, beta);
            &*mean * (-1.0 / (step * beta.ln()).expm1())
        };
        let mean = advance(&mut moments[0], gradient, self.betas.0);
        mean / (advance(&mut moments[1], &gradient.square(), self.betas.1).sqrt() + self.eps)
    }

    fn check(&self) -> Result<()> {
        [self.betas.0, self.betas.1].into_iter().try_for_each(|beta| check_range("a beta", beta, 1.0))?;
        check_range("eps", self.eps, f64::INFINITY).and(check_weight_decay(self.weight_decay))
    }
}
