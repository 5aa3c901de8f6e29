//! The choices that make a training run.

use ferrofuse_nn::optim::Schedule;
use serde::Serialize;

use crate::{Error, Result};

const MAX_RANK: usize = 4096;
const MAX_BATCH: usize = 4096;

/// How to train. A run can only be resumed with the settings that it began with.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub struct Settings {
    /// The rank of the factors; by default 8. A model that was loaded with an adapter goes on training that one.
    pub rank: usize,
    /// Their product is multiplied by `alpha / rank`; by default by 2.
    pub alpha: Option<f64>,
    /// AdamW's learning rate; by default 0.0002.
    pub learning_rate: f64,
    /// The steps over which the learning rate rises from 0; by default none.
    pub warm_up: usize,
    /// How it falls afterwards; by default it does not.
    pub decay: Option<Decay>,
    /// The examples of a step, on each rank; by default 4.
    pub batch: usize,
    /// The share of the examples that is only measured, rounded down and at most 256 of them; by default 0.05.
    pub held_out: f64,
    /// Decides the first factors, the held-out examples and the order of the others.
    pub seed: u64,
    /// Keeps one array a layer for the backward pass, which computes the rest again.
    pub recompute: bool,
}

/// How the learning rate falls to 0, and the step at which it gets there.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Decay {
    /// Along a straight line.
    Linear(usize),
    /// Along half a cosine.
    Cosine(usize),
}

impl Default for Settings {
    fn default() -> Settings {
        Settings {
            rank: 8,
            alpha: None,
            learning_rate: 2e-4,
            warm_up: 0,
            decay: None,
            batch: 4,
            held_out: 0.05,
            seed: 0,
            recompute: false,
        }
    }
}

impl Settings {
    /// Names the first setting that is out of its range.
    pub fn check(&self) -> Result<()> {
        let is_positive = |x: f64| x.is_finite() && x > 0.0;
        let rules = [
            ((1..=MAX_RANK).contains(&self.rank), format!("the rank must be from 1 to {MAX_RANK}")),
            ((1..=MAX_BATCH).contains(&self.batch), format!("the batch must be from 1 to {MAX_BATCH}")),
            (is_positive(self.learning_rate), "the learning rate must be finite and above 0".to_owned()),
            (is_positive(self.scale()), "alpha must be finite and above 0".to_owned()),
            ((0.0..1.0).contains(&self.held_out), "the held-out share must be at least 0 and below 1".to_owned()),
        ];
        rules.into_iter().try_for_each(|(holds, rule)| if holds { Ok(()) } else { Err(Error::Invalid(rule)) })
    }

    pub(super) fn scale(&self) -> f64 {
        self.alpha.map_or(2.0, |alpha| alpha / self.rank as f64)
    }

    pub(super) fn schedule(&self) -> Schedule {
        let schedule = match self.decay {
            None => Schedule::constant(self.learning_rate),
            Some(Decay::Linear(steps)) => Schedule::linear(self.learning_rate, steps),
            Some(Decay::Cosine(steps)) => Schedule::cosine(self.learning_rate, steps),
        };
        schedule.warm_up(self.warm_up)
    }
}
