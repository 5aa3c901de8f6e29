//! Multi-head attention.

use ferrofuse::fast::{AttentionOptions, scaled_dot_product_attention};
use ferrofuse::{Array, DType, ErrorKind, random, shape};

use crate::numbers::{attempt, require};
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
    pub fn random(key: &Array, width: usize, heads: usize, bias: bool, dtype: DType) -> MultiHeadAttention {
        let [q_proj, k_proj, v_proj, out_proj] =
            random::split(key).map(|key| Linear::random(&key, width, width, bias, dtype));
        MultiHeadAttention { q_proj, k_proj, v_proj, out_proj, heads }
    }

    /// From `[batch, tokens, width]` each to the shape of `queries`. `options` say which keys a query sees.
    pub fn forward(&self, queries: &Array, keys: &Array, values: &Array, options: &AttentionOptions) -> Array {
        let [q, k, v] = [(&self.q_proj, queries), (&self.k_proj, keys), (&self.v_proj, values)]
            .map(|(projection, x)| self.split_heads(&projection.forward(x)));
        let attended = scaled_dot_product_attention(&q, &k, &v, options);
        self.out_proj.forward(&attended.swapaxes(1, 2).flatten_axes(2, 3))
    }

    fn split_heads(&self, x: &Array) -> Array {
        attempt(&[x], || {
            let (heads, given) = (self.heads, x.shape());
            let fits = x.ndim() == 3 && heads > 0 && x.dim(2).is_multiple_of(heads);
            require(fits, ErrorKind::Shape, || {
                format!("{given:?} is not [batch, tokens, a multiple of {heads} heads]")
            })?;
            Ok(x.reshape(shape![x.dim(0), x.dim(1), heads, x.dim(2) / heads]).swapaxes(1, 2))
        })
    }
}
