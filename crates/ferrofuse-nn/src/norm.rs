//! Normalisation layers.

use ferrofuse::{Array, DType, ErrorKind, Result, Tree, fast, shape, r#where};

use crate::numbers::{in_full_precision, require, widened};
use crate::{Frozen, Module};

/// Divides the last axis by its root mean square, and scales each channel.
#[derive(Clone, Debug, Module)]
pub struct RmsNorm {
    weight: Array,
    #[module(setting)]
    eps: f32,
    #[module(setting)]
    zero_centered: bool,
}

impl RmsNorm {
    /// A norm that scales by its weight, which starts as ones.
    pub fn new(width: usize, eps: f32, dtype: DType) -> RmsNorm {
        RmsNorm { weight: Array::ones(&[width], dtype), eps, zero_centered: false }
    }

    /// A norm that scales by `1 + weight`, in `f32`. The weight starts as zeros.
    pub fn zero_centered(width: usize, eps: f32, dtype: DType) -> RmsNorm {
        RmsNorm { weight: Array::zeros(&[width], dtype), eps, zero_centered: true }
    }

    /// Normalises `[.., width]`.
    #[track_caller]
    pub fn forward(&self, x: &Array) -> Array {
        let scale = if self.zero_centered { self.weight.astype(DType::F32) + 1.0 } else { self.weight.clone() };
        fast::rms_norm(x, &scale, self.eps)
    }
}

/// The scale and the shift of each channel that follow a normalisation.
#[derive(Clone, Debug, Module)]
struct Affine {
    weight: Array,
    bias: Array,
    #[module(setting)]
    eps: f32,
}

impl Affine {
    fn new(channels: usize, eps: f32, dtype: DType) -> Affine {
        Affine { weight: Array::ones(&[channels], dtype), bias: Array::zeros(&[channels], dtype), eps }
    }

    fn check(&self, x: &Array) -> Result<()> {
        let shape = x.shape();
        let channels = self.weight.size();
        let fits = x.ndim() >= 2 && x.dim(-1) == channels;
        require(fits, ErrorKind::Shape, || format!("the norm takes [batch, .., {channels}], not {shape:?}"))
    }

    fn standardize(&self, x: &Array, mean: &Array, variance: &Array) -> Array {
        (x - mean) * (variance + self.eps).rsqrt()
    }

    fn apply(&self, standardized: Array) -> Array {
        standardized * &self.weight + &self.bias
    }
}

/// Brings the last axis to a mean of 0 and a variance of 1, and scales and shifts each channel.
#[derive(Clone, Debug, Module)]
pub struct LayerNorm(Affine);

impl LayerNorm {
    /// A norm whose weight starts as ones and whose bias as zeros.
    pub fn new(width: usize, eps: f32, dtype: DType) -> LayerNorm {
        LayerNorm(Affine::new(width, eps, dtype))
    }

    /// Normalises `[.., width]`.
    #[track_caller]
    pub fn forward(&self, x: &Array) -> Array {
        fast::layer_norm(x, &self.0.weight, &self.0.bias, self.0.eps)
    }
}

/// Normalises each group of neighbouring channels of each example, over all of its positions.
#[derive(Clone, Debug, Module)]
pub struct GroupNorm {
    #[module(flatten)]
    affine: Affine,
    #[module(setting)]
    groups: usize,
}

impl GroupNorm {
    /// A norm whose weight starts as ones and whose bias as zeros. `groups` must divide `channels`.
    pub fn new(groups: usize, channels: usize, eps: f32, dtype: DType) -> GroupNorm {
        GroupNorm { affine: Affine::new(channels, eps, dtype), groups }
    }

    /// Normalises `[batch, .., channels]`.
    #[track_caller]
    pub fn forward(&self, x: &Array) -> Array {
        Array::op("GroupNorm::forward", &[x], || {
            self.affine.check(x)?;
            let groups = self.groups;
            let channels = x.dim(-1);
            let divides = groups > 0 && channels.is_multiple_of(groups);
            require(divides, ErrorKind::Value, || {
                format!("{channels} channels do not fall into {groups} equal groups")
            })?;
            let positions: usize = x.shape()[1..x.ndim() - 1].iter().product();
            Ok(in_full_precision(x, |x| {
                let grouped = x.reshape(shape![x.dim(0), positions, groups, channels / groups]);
                let mean = grouped.mean_keepdims([1, 3]);
                let variance = grouped.var_keepdims([1, 3]);
                self.affine.apply(self.affine.standardize(&grouped, &mean, &variance).reshape(x.shape()))
            }))
        })
    }
}

/// Normalises each channel of each example, over all of its positions.
#[derive(Clone, Debug, Module)]
pub struct InstanceNorm {
    #[module(flatten)]
    affine: Option<Affine>,
    #[module(setting)]
    eps: f32,
}

impl InstanceNorm {
    /// A norm without parameters, which is PyTorch's default.
    pub fn new(eps: f32) -> InstanceNorm {
        InstanceNorm { affine: None, eps }
    }

    /// A norm that also scales and shifts each channel. Its weight starts as ones and its bias as zeros.
    pub fn affine(channels: usize, eps: f32, dtype: DType) -> InstanceNorm {
        InstanceNorm { affine: Some(Affine::new(channels, eps, dtype)), eps }
    }

    /// Normalises `[batch, positions.., channels]`.
    #[track_caller]
    pub fn forward(&self, x: &Array) -> Array {
        Array::op("InstanceNorm::forward", &[x], || {
            require(x.ndim() >= 3, ErrorKind::Shape, || {
                format!("the norm takes [batch, positions.., channels], not {:?}", x.shape())
            })?;
            self.affine.iter().try_for_each(|affine| affine.check(x))?;
            let positions: Vec<usize> = (1..x.ndim() - 1).collect();
            Ok(in_full_precision(x, |x| {
                let standardized =
                    (x - x.mean_keepdims(&positions[..])) * (x.var_keepdims(&positions[..]) + self.eps).rsqrt();
                match &self.affine {
                    Some(affine) => affine.apply(standardized),
                    None => standardized,
                }
            }))
        })
    }
}

/// Normalises each channel over the batch and all positions while training, and by running statistics afterwards.
#[derive(Clone, Debug, Module)]
pub struct BatchNorm {
    #[module(flatten)]
    affine: Affine,
    running_mean: Frozen<Array>,
    running_var: Frozen<Array>,
    #[module(setting)]
    momentum: f64,
}

/// The mean and the unbiased variance of each channel in one batch, for [`BatchNorm::track`].
#[derive(Clone, Debug, Tree)]
pub struct BatchStatistics {
    mean: Array,
    variance: Array,
}

impl BatchNorm {
    /// A norm that changes nothing at first. Each batch has the weight `momentum` in its `f32` running statistics.
    pub fn new(channels: usize, eps: f32, momentum: f64, dtype: DType) -> BatchNorm {
        let mean = Array::zeros(&[channels], DType::F32);
        let variance = Array::ones(&[channels], DType::F32);
        let affine = Affine::new(channels, eps, dtype);
        BatchNorm { affine, running_mean: Frozen(mean), running_var: Frozen(variance), momentum }
    }

    /// Normalises `[batch, .., channels]` by the running statistics.
    #[track_caller]
    pub fn forward(&self, x: &Array) -> Array {
        Array::op("BatchNorm::forward", &[x], || {
            self.affine.check(x).map(|()| self.normalize(x, &self.running_mean, &self.running_var))
        })
    }

    /// Normalises `[batch, .., channels]` by its own statistics. Return those with the loss, and track them.
    #[track_caller]
    pub fn forward_training(&self, x: &Array) -> (Array, BatchStatistics) {
        let count = x.size() / x.dim(-1).max(1);
        let rows = Array::op("BatchNorm::forward_training", &[x], || {
            self.affine.check(x)?;
            require(count > 1, ErrorKind::Shape, || {
                "a batch norm needs two or more values of each channel".to_owned()
            })?;
            Ok(widened(x).reshape(shape![count, x.dim(-1)]))
        });
        let mean = rows.mean(0);
        let variance = rows.var(0);
        let normalized = Array::op("BatchNorm::forward_training", &[x], || Ok(self.normalize(x, &mean, &variance)));
        (normalized, BatchStatistics { mean, variance: variance * (count as f64 / (count as f64 - 1.0)) })
    }

    /// Updates the running statistics with those of a batch, unless those have failed or are not all finite.
    #[track_caller]
    pub fn track(&mut self, batch: &BatchStatistics) {
        if batch.mean.check().and(batch.variance.check()).is_err() {
            return;
        }
        let [mean, variance] = [&batch.mean, &batch.variance].map(|seen| seen.stop_gradient().astype(DType::F32));
        let is_finite = (mean.isfinite() & variance.isfinite()).all(..);
        for (running, seen) in [(&mut self.running_mean.0, mean), (&mut self.running_var.0, variance)] {
            *running = r#where(&is_finite, &*running * (1.0 - self.momentum) + seen * self.momentum, &*running);
        }
    }

    fn normalize(&self, x: &Array, mean: &Array, variance: &Array) -> Array {
        in_full_precision(x, |x| self.affine.apply(self.affine.standardize(x, mean, variance)))
    }
}
