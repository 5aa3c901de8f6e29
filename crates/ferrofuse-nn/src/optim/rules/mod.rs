//! The update rules, with PyTorch's formulas and defaults.

mod adafactor;
mod adam;
mod lion;
mod muon;
mod rms_prop;
mod sgd;

use std::fmt::Debug;

use ferrofuse::{Array, ErrorKind, Result};

pub use self::adafactor::Adafactor;
pub use self::adam::{Adam, AdamW};
pub use self::lion::Lion;
pub use self::muon::Muon;
pub use self::rms_prop::RmsProp;
pub use self::sgd::Sgd;
use crate::numbers::require;

/// An update rule: the next value of a parameter from its gradient. Its `Debug` form must show every setting.
pub trait Rule: Debug + Send + Sync + 'static {
    /// How many state arrays of the parameter's shape it keeps between steps. They start as zeros.
    fn moments(&self) -> usize;

    /// The shapes of the arrays that it keeps for a parameter, for a rule whose moments have other shapes.
    fn moment_shapes(&self, parameter: &[usize]) -> Vec<Vec<usize>> {
        vec![parameter.to_vec(); self.moments()]
    }

    /// The next value of a parameter, with its `moments` brought up to date. All are at least `f32`.
    fn apply(&self, parameter: &Array, gradient: &Array, moments: &mut [Array], progress: &Progress) -> Array;

    /// Whether the settings are valid.
    fn check(&self) -> Result<()> {
        Ok(())
    }
}

/// The learning rate and the step, as `f32` scalars.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Progress {
    /// The learning rate of this update.
    pub learning_rate: Array,
    /// The number of this update, from 1.
    pub step: Array,
}

/// `base + factor · other`.
fn add_scaled(base: &Array, other: &Array, factor: f64) -> Array {
    if factor == 0.0 { base.clone() } else { base + other * factor }
}

pub(super) fn check_range(name: &str, value: f64, limit: f64) -> Result<()> {
    let message = || format!("{name} is {value}, but must be at least 0 and below {limit}");
    require((0.0..limit).contains(&value), ErrorKind::Value, message)
}

fn check_weight_decay(weight_decay: f64) -> Result<()> {
    check_range("the weight decay", weight_decay, f64::INFINITY)
}

/// The exponential moving average after one more sample.
fn moving_average(mean: &Array, sample: &Array, beta: f64) -> Array {
    mean * beta + sample * (1.0 - beta)
}
