//! Normalisation layers.

use ferrofuse::{Array, DType, fast};

use crate::Module;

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
