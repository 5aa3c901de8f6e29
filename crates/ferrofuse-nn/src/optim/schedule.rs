//! Learning rates that change over training. They are computed on the device, inside the step.

use std::f64::consts::PI;

use ferrofuse::{Array, DType, Result, r#where};

use super::rules::check_range;
use crate::closure::Closure;

/// A learning rate for each step, counted from 0, with the curves of Hugging Face's transformers.
///
/// ```
/// # use ferrofuse::Array;
/// # use ferrofuse_nn::optim::Schedule;
/// let schedule = Schedule::linear(1.0, 6).warm_up(2);
/// assert_eq!(schedule.at(&Array::arange(8)).to_vec::<f32>()?, [0.0, 0.5, 1.0, 0.75, 0.5, 0.25, 0.0, 0.0]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq)]
#[must_use]
pub struct Schedule {
    peak: f64,
    end: f64,
    warm_up: usize,
    decay: Decay,
}

/// The decay curve, with the step at which it ends.
#[derive(Clone, Debug, PartialEq)]
enum Decay {
    None,
    Linear(usize),
    Cosine(usize),
    Custom(Closure),
}

impl Schedule {
    /// A constant rate.
    pub fn constant(rate: f64) -> Schedule {
        Schedule { peak: rate, end: 0.0, warm_up: 0, decay: Decay::None }
    }

    /// A straight line from `peak` down to 0 at step `steps`.
    pub fn linear(peak: f64, steps: usize) -> Schedule {
        Schedule { decay: Decay::Linear(steps), ..Schedule::constant(peak) }
    }

    /// Half a cosine from `peak` down to 0 at step `steps`.
    pub fn cosine(peak: f64, steps: usize) -> Schedule {
        Schedule { decay: Decay::Cosine(steps), ..Schedule::constant(peak) }
    }

    /// A curve of your own, from an `f32` array of steps to their rates. It runs on the device, inside the step.
    ///
    /// An update whose rate is negative or not finite is skipped. A warm-up rises to the curve's rate at its last step.
    ///
    /// ```
    /// # use ferrofuse::Array;
    /// # use ferrofuse_nn::optim::Schedule;
    /// let inverse = Schedule::from_fn(|step| 1.0 / (step + 1.0));
    /// assert_eq!(inverse.at(&Array::from([0, 3])).to_vec::<f32>()?, [1.0, 0.25]);
    /// # Ok::<(), ferrofuse::Error>(())
    /// ```
    pub fn from_fn(rate: impl Fn(&Array) -> Array + Send + Sync + 'static) -> Schedule {
        Schedule { decay: Decay::Custom(Closure::new(rate)), ..Schedule::constant(1.0) }
    }

    /// Spends the first `steps` on a straight line from 0 up to the peak. The decay takes the steps that are left.
    pub fn warm_up(self, steps: usize) -> Schedule {
        Schedule { warm_up: steps, ..self }
    }

    /// Ends a linear or cosine decay at this rate instead of 0.
    pub fn end(self, rate: f64) -> Schedule {
        Schedule { end: rate, ..self }
    }

    /// The `f32` rate at each step of an array.
    pub fn at(&self, step: &Array) -> Array {
        let step = step.astype(DType::F32);
        let done = |last: usize| ((&step - self.warm_up) / last.saturating_sub(self.warm_up).max(1)).clip(0, 1);
        let between = |left: Array| left * (self.peak - self.end) + self.end;
        let mut rising = &step * (self.peak / self.warm_up.max(1) as f64);
        let decayed = match self.decay {
            Decay::None => &step * 0.0 + self.peak,
            Decay::Linear(last) => between(1.0 - done(last)),
            Decay::Cosine(last) => between((done(last) * PI).cos() * 0.5 + 0.5),
            Decay::Custom(ref curve) => {
                let rate = curve.call(&step.maximum(self.warm_up)).astype(DType::F32).broadcast_to(step.shape());
                rising *= &rate;
                rate
            }
        };
        r#where(&step.less(self.warm_up), rising, decayed)
    }

    pub(super) fn check(&self) -> Result<()> {
        [self.peak, self.end].into_iter().try_for_each(|rate| check_range("a learning rate", rate, f64::INFINITY))
    }
}

impl From<f64> for Schedule {
    fn from(rate: f64) -> Schedule {
        Schedule::constant(rate)
    }
}
