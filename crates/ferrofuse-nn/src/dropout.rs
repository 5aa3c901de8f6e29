//! Dropout.

use ferrofuse::{Array, ErrorKind, random, r#where};

use crate::Module;
use crate::numbers::{in_full_precision, require};

/// While training, sets random elements to zero and scales up the others, so that the mean stays.
#[derive(Clone, Copy, Debug, Module)]
pub struct Dropout {
    #[module(setting)]
    probability: f64,
}

impl Dropout {
    /// Drops each element with this probability.
    pub fn new(probability: f64) -> Dropout {
        Dropout { probability }
    }

    /// With a random key, which should be new at each step, it drops elements. With `None` it returns `x`.
    #[track_caller]
    pub fn forward<'a>(&self, x: &Array, key: impl Into<Option<&'a Array>>) -> Array {
        Array::op("Dropout::forward", &[x], || {
            let dropped = self.probability;
            let message = || format!("dropout needs a probability of at least 0 and below 1, not {dropped}");
            require((0.0..1.0).contains(&dropped), ErrorKind::Value, message)?;
            let Some(key) = key.into().filter(|_| dropped > 0.0) else { return Ok(x.clone()) };
            let is_dropped = random::bernoulli(key, x.shape(), dropped);
            Ok(in_full_precision(x, |x| r#where(&is_dropped, 0, x * (1.0 - dropped).recip())))
        })
    }
}
