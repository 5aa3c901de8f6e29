//! Adam and AdamW.

use ferrofuse::{Array, Result};

use super::{Progress, Rule, averaged, check_range, check_weight_decay, plus_multiple};

macro_rules! adam_variants {
    ($($(#[$doc:meta])* $name:ident { weight_decay: $decay:literal })+) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        #[must_use]
        pub struct $name(Moments);

        impl $name {
            #[doc = concat!("With betas of 0.9 and 0.999, an `eps` of 1e-8 and a weight decay of ", $decay, ".")]
            pub fn new() -> $name {
                $name(Moments { betas: (0.9, 0.999), eps: 1e-8, weight_decay: $decay })
            }

            /// The part that each step keeps of the running means of the gradient and of its square.
            pub fn betas(self, first: f64, second: f64) -> $name {
                $name(Moments { betas: (first, second), ..self.0 })
            }

            /// What is added to the root of the mean square before dividing by it.
            pub fn eps(self, eps: f64) -> $name {
                $name(Moments { eps, ..self.0 })
            }

            /// How strongly parameters are pulled toward zero.
            pub fn weight_decay(self, weight_decay: f64) -> $name {
                $name(Moments { weight_decay, ..self.0 })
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
    /// Adam, whose weight decay is part of the gradient.
    Adam { weight_decay: 0.0 }
    /// Adam with a weight decay that bypasses the running means.
    AdamW { weight_decay: 0.01 }
}

impl Adam {
    fn direction(&self, parameter: &Array, gradient: &Array, moments: &mut [Array], step: &Array) -> Array {
        self.0.direction(&plus_multiple(gradient, parameter, self.0.weight_decay), moments, step)
    }
}

impl AdamW {
    fn direction(&self, parameter: &Array, gradient: &Array, moments: &mut [Array], step: &Array) -> Array {
        plus_multiple(&self.0.direction(gradient, moments, step), parameter, self.0.weight_decay)
    }
}

/// The settings of either Adam.
#[derive(Clone, Copy, Debug)]
struct Moments {
    betas: (f64, f64),
    eps: f64,
    weight_decay: f64,
}

impl Moments {
    /// The mean gradient over the root of its mean square, each corrected for having started at zero.
    fn direction(&self, gradient: &Array, moments: &mut [Array], step: &Array) -> Array {
        let advance = |mean: &mut Array, sample: &Array, beta: f64| {
            *mean = averaged(mean, sample, beta);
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
