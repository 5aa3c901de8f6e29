//! The lookup table from ids to vectors.

use ferrofuse::{Array, DType, r#where};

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

    /// From integer ids of any shape to `[.., width]`. An id outside `0..count` gives a vector of NaN.
    #[track_caller]
    pub fn forward(&self, ids: &Array) -> Array {
        Array::op("Embedding::forward", &[ids], || {
            let rows = self.weight.rows(ids);
            rows.check()?;
            // A narrow type may not hold the count.
            let ids = if ids.dtype().size() < 4 { ids.astype(DType::I32) } else { ids.clone() };
            let mut is_known = ids.greater_equal(0) & ids.less(self.weight.shape()[0]);
            for _ in ids.ndim()..rows.ndim() {
                is_known = is_known.expand_dims(-1);
            }
            Ok(r#where(&is_known, rows, f64::NAN))
        })
    }

    /// From `[.., width]` to a logit for each id, `[.., count]`: the output layer of a model with tied weights.
    #[track_caller]
    pub fn as_linear(&self, x: &Array) -> Array {
        self.weight.multiply(x)
    }
}
