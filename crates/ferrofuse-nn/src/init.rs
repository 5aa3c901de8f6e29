//! Random initialisation of parameters.

use ferrofuse::{Array, DType, random};

use crate::{Embedding, Linear};

/// A distribution to draw a weight from.
///
/// A weight is `[outputs, kernel.., inputs]`. Its *fan-in* is the product of all sizes but the first, and its *fan-out*
/// that of all but the last.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Init {
    /// Uniform between minus and plus this bound.
    Uniform(f64),
    /// Normal, with this standard deviation.
    Normal(f64),
    /// Uniform within `1 / √fan_in`, which layers use by default, as in PyTorch.
    FanIn,
    /// Uniform, with a variance of `2 / (fan_in + fan_out)`.
    GlorotUniform,
    /// Normal, with a variance of `2 / (fan_in + fan_out)`.
    GlorotNormal,
    /// Uniform, with a variance of `2 / fan_in`.
    HeUniform,
    /// Normal, with a variance of `2 / fan_in`.
    HeNormal,
}

impl Init {
    /// A weight from this distribution. One key gives the same weight in every type, but for its rounding.
    #[track_caller]
    pub fn sample(self, key: &Array, shape: &[usize], dtype: DType) -> Array {
        let fan = |sizes: Option<&[usize]>| sizes.into_iter().flatten().map(|&size| size as f64).product::<f64>();
        let fan_in = fan(shape.get(1..));
        let fan_out = fan(shape.split_last().map(|(_, sizes)| sizes));
        let (is_normal, scale) = match self {
            Init::Uniform(bound) => (false, bound),
            Init::Normal(deviation) => (true, deviation),
            Init::FanIn => (false, fan_in.sqrt().recip()),
            Init::GlorotUniform => (false, (6.0 / (fan_in + fan_out)).sqrt()),
            Init::GlorotNormal => (true, (2.0 / (fan_in + fan_out)).sqrt()),
            Init::HeUniform => (false, (6.0 / fan_in).sqrt()),
            Init::HeNormal => (true, (2.0 / fan_in).sqrt()),
        };
        let unit = match is_normal {
            true => random::normal(key, shape, DType::F32),
            false => random::uniform(key, shape, DType::F32) * 2.0 - 1.0,
        };
        (unit * scale).astype(dtype)
    }
}

/// A weight by [`Init::FanIn`], and a bias within the same bound.
#[track_caller]
pub(crate) fn weight_and_bias(key: &Array, shape: &[usize], bias: bool, dtype: DType) -> (Array, Option<Array>) {
    let [for_weight, for_bias] = random::split(key);
    let bound = shape[1..].iter().map(|&size| size.max(1) as f64).product::<f64>().sqrt().recip();
    let bias = bias.then(|| Init::Uniform(bound).sample(&for_bias, &shape[..1], dtype));
    (Init::FanIn.sample(&for_weight, shape, dtype), bias)
}

impl Linear {
    /// A layer to train from scratch, drawn by [`Init::FanIn`].
    #[track_caller]
    pub fn random(key: &Array, inputs: usize, outputs: usize, bias: bool, dtype: DType) -> Linear {
        let (weight, bias) = weight_and_bias(key, &[outputs, inputs], bias, dtype);
        Linear::new(weight, bias)
    }
}

impl Embedding {
    /// A table to train from scratch, whose vectors are normal with a norm of about 1.
    #[track_caller]
    pub fn random(key: &Array, count: usize, width: usize, dtype: DType) -> Embedding {
        Embedding::new(Init::Normal((width as f64).sqrt().recip()).sample(key, &[count, width], dtype))
    }
}
