//! The hyperparameters of a training run.

use ferrofuse_nn::optim::Schedule;
use serde::Serialize;

use crate::{Error, Result};

const MAX_RANK: usize = 4096;
const MAX_BATCH: usize = 4096;

/// How to train. A run can only be resumed with the settings that it began with.
///
/// ```
/// # use ferrofuse_lm::finetune::{Decay, Settings};
/// let settings = Settings::new().rank(16).learning_rate(1e-4).warm_up(20).decay(Decay::Cosine(500));
/// ```
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub struct Settings {
    /// The LoRA rank; by default 8. A model that was loaded with an adapter goes on training that one.
    pub rank: usize,
    /// LoRA's alpha: the factors' product is scaled by `alpha / rank`, or by 2 without one.
    pub alpha: Option<f64>,
    /// AdamW's learning rate; by default 0.0002.
    pub learning_rate: f64,
    /// The steps over which the learning rate rises from 0; by default none.
    pub warm_up: usize,
    /// Its decay afterwards; by default none.
    pub decay: Option<Decay>,
    /// The batch size of each rank; by default 4.
    pub batch: usize,
    /// The fraction of the examples that is held out for validation, rounded down and at most 256 of them; by default 0.05.
    pub held_out: f64,
    /// Decides the initial factors, the held-out examples and the order of the others.
    pub seed: u64,
    /// Gradient checkpointing: keeps one array a layer for the backward pass, which recomputes the rest.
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
    /// The defaults.
    pub fn new() -> Settings {
        Settings::default()
    }

    /// Sets [`rank`](field@Settings::rank).
    #[must_use]
    pub fn rank(self, rank: usize) -> Settings {
        Settings { rank, ..self }
    }

    /// Sets [`alpha`](field@Settings::alpha).
    #[must_use]
    pub fn alpha(self, alpha: f64) -> Settings {
        Settings { alpha: Some(alpha), ..self }
    }

    /// Sets [`learning_rate`](field@Settings::learning_rate).
    #[must_use]
    pub fn learning_rate(self, learning_rate: f64) -> Settings {
        Settings { learning_rate, ..self }
    }

    /// Sets [`warm_up`](field@Settings::warm_up).
    #[must_use]
    pub fn warm_up(self, warm_up: usize) -> Settings {
        Settings { warm_up, ..self }
    }

    /// Sets [`decay`](field@Settings::decay).
    #[must_use]
    pub fn decay(self, decay: Decay) -> Settings {
        Settings { decay: Some(decay), ..self }
    }

    /// Sets [`batch`](field@Settings::batch).
    #[must_use]
    pub fn batch(self, batch: usize) -> Settings {
        Settings { batch, ..self }
    }

    /// Sets [`held_out`](field@Settings::held_out).
    #[must_use]
    pub fn held_out(self, held_out: f64) -> Settings {
        Settings { held_out, ..self }
    }

    /// Sets [`seed`](field@Settings::seed).
    #[must_use]
    pub fn seed(self, seed: u64) -> Settings {
        Settings { seed, ..self }
    }

    /// Sets [`recompute`](field@Settings::recompute).
    #[must_use]
    pub fn recompute(self, recompute: bool) -> Settings {
        Settings { recompute, ..self }
    }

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
        match rules.into_iter().find(|(holds, _)| !holds) {
            Some((_, rule)) => Err(Error::Invalid(rule)),
            None => Ok(()),
        }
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
