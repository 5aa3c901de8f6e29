//! The look-up table from ids to vectors.

use ferrofuse::{Array, DType};

use crate::{Module, Weight};

/// One vector for each id, in a weight of shape `[count, width]`.
#[derive(Clone, Debug, Module)]
pub struct Embedding {
    #[module(flatten)]
    weight: Weight,
}

impl Embedding {
    /// A table with these vectors.
    pub fn new(weight: impl Into<Weight>) -> Embedding {
        Embedding { weight: weight.into() }
    }

    /// A table to load vectors into. Its zeros take no memory unless they are evaluated.
    pub fn zeros(count: usize, width: usize, dtype: DType) -> Embedding {
        Embedding::new(Array::zeros(&[count, width], dtype))
    }

    /// From integer ids of any shape to `[.., width]`.
    #[track_caller]
    pub fn forward(&self, ids: &Array) -> Array {
        self.weight.rows(ids)
    }

    /// From `[.., width]` to a score for each id, `[.., count]`: the output layer of a model with tied weights.
    #[track_caller]
    pub fn as_linear(&self, x: &Array) -> Array {
        self.weight.multiply(x)
    }
}
