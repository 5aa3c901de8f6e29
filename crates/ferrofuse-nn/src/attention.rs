//! Multi-head attention.

use ferrofuse::fast::{AttentionOptions, scaled_dot_product_attention};
use ferrofuse::{Array, DType, ErrorKind, Result, random, shape};

use crate::numbers::require;
use crate::{Linear, Module};

/// Projects queries, keys and values, attends with several heads, and projects the result.
#[derive(Clone, Debug, Module)]
pub struct MultiHeadAttention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    out_proj: Linear,
    #[module(setting)]
    heads: usize,
}

impl MultiHeadAttention {
    /// A layer to train from scratch. `heads` must divide `width`.
    #[track_caller]
    pub fn random(key: &Array, width: usize, heads: usize, bias: bool, dtype: DType) -> MultiHeadAttention {
        let [for_q, for_k, for_v, for_out] = random::split(key);
        let q_proj = Linear::random(&for_q, width, width, bias, dtype);
        let k_proj = Linear::random(&for_k, width, width, bias, dtype);
        let v_proj = Linear::random(&for_v, width, width, bias, dtype);
        let out_proj = Linear::random(&for_out, width, width, bias, dtype);
        MultiHeadAttention { q_proj, k_proj, v_proj, out_proj, heads }
    }

    /// From `[batch, tokens, width]` each to the shape of `queries`. `options` hold the mask.
    #[track_caller]
    pub fn forward(&self, queries: &Array, keys: &Array, values: &Array, options: &AttentionOptions) -> Array {
        Array::op("MultiHeadAttention::forward", &[queries, keys, values], || {
            let q = self.split_heads(&self.q_proj.forward(queries))?;
            let k = self.split_heads(&self.k_proj.forward(keys))?;
            let v = self.split_heads(&self.v_proj.forward(values))?;
            let attended = scaled_dot_product_attention(&q, &k, &v, options);
            Ok(self.out_proj.forward(&attended.swapaxes(1, 2).flatten_axes(2, 3)))
        })
    }

    fn split_heads(&self, x: &Array) -> Result<Array> {
        x.check()?;
        let heads = self.heads;
        let given = x.shape();
        let fits = x.ndim() == 3 && heads > 0 && x.dim(2).is_multiple_of(heads);
        require(fits, ErrorKind::Shape, || format!("{given:?} is not [batch, tokens, a multiple of {heads} heads]"))?;
        Ok(x.reshape(shape![x.dim(0), x.dim(1), heads, x.dim(2) / heads]).swapaxes(1, 2))
    }
}
