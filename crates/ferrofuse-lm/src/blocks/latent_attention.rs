//! Multi-head latent attention (MLA), whose KV cache holds one compressed vector for each token.

use ferrofuse::fast::AttentionOptions;
use ferrofuse::{Array, s, shape, r#where};
use ferrofuse_nn::{Linear, Module, RmsNorm};

use super::{Rope, Sharder, Sizes, join_heads, split_heads};
use crate::Result;
use crate::cache::{LayerCache, LayerState};
use crate::checkpoint::Config;

/// transformers does not give these norms the config's epsilon.
const EPS: f32 = 1e-6;

/// Attention whose keys and values are linear in one latent vector, with a rotated key that all heads share.
///
/// They are never expanded. Each query is taken into the latent space instead, and each head's output out of it.
#[derive(Clone, Module)]
pub struct LatentAttention {
    #[module(flatten)]
    queries: Queries,
    kv_a_proj_with_mqa: Linear,
    kv_a_layernorm: RmsNorm,
    /// `[heads × (key size + value size), rank]`. It stays dense, since its keys' half is used transposed.
    #[module(name = "kv_b_proj.weight")]
    expansion: Array,
    o_proj: Linear,
    rope: Rope,
    #[module(setting)]
    heads: usize,
    /// The channels of a key that come from the latent vector.
    #[module(setting)]
    key_size: usize,
    #[module(setting)]
    scale: f32,
}

#[derive(Clone, Module)]
#[allow(clippy::large_enum_variant, reason = "there is one for each layer")]
enum Queries {
    Direct { q_proj: Linear },
    LowRank { q_a_proj: Linear, q_a_layernorm: RmsNorm, q_b_proj: Linear },
}

impl LatentAttention {
    /// The layer that a config describes. `sizes.head_size` is the size of the rotated key.
    pub fn new(config: &Config, sizes: &Sizes) -> Result<LatentAttention> {
        let &Sizes { width, heads, head_size: rotated, dtype, .. } = sizes;
        let (key_size, value_size) = (config.size("qk_nope_head_dim")?, config.size("v_head_dim")?);
        let (rank, bias) = (config.size("kv_lora_rank")?, config.flag("attention_bias")?);
        let queries = match config.optional_size("q_lora_rank")? {
            None => Queries::Direct { q_proj: sizes.linear(width, heads * (key_size + rotated)) },
            Some(rank) => Queries::LowRank {
                q_a_proj: Linear::zeros(width, rank, bias, dtype),
                q_a_layernorm: RmsNorm::new(rank, EPS, dtype),
                q_b_proj: sizes.linear(rank, heads * (key_size + rotated)),
            },
        };
        let (rope, is_interleaved) = (sizes.rope.0.clone(), config.optional("rope_interleave")?.unwrap_or(true));
        Ok(LatentAttention {
            queries,
            kv_a_proj_with_mqa: Linear::zeros(width, rank + rotated, bias, dtype),
            kv_a_layernorm: RmsNorm::new(rank, EPS, dtype),
            expansion: Array::zeros(&[heads * (key_size + value_size), rank], dtype),
            o_proj: Linear::zeros(heads * value_size, width, bias, dtype),
            rope: Rope(if is_interleaved { rope.adjacent_pairs() } else { rope }),
            heads,
            key_size,
            scale: magnitude(config)?.powi(2) / ((key_size + rotated) as f32).sqrt(),
        })
    }

    /// From `[batch, tokens, width]` to the same.
    pub fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let (key_size, rank) = (self.key_size, self.expansion.dim(1));
        let expansion = self.expansion.reshape(shape![self.heads, -1, rank]);
        let cut = |x: &Array, at: usize| (x.slice(s![.., .., .., ..at]), x.slice(s![.., .., .., at..]));

        let queries = match &self.queries {
            Queries::Direct { q_proj } => q_proj.forward(x),
            Queries::LowRank { q_a_proj, q_a_layernorm, q_b_proj } => {
                q_b_proj.forward(&q_a_layernorm.forward(&q_a_proj.forward(x)))
            }
        };
        let (plain, rest) = cut(&split_heads(&queries, key_size + self.rope.0.dims()), key_size);
        let q = self.with_rotated(&by_head(&plain, &expansion.slice(s![.., ..key_size])), &rest, cache);
        let (latent, rest) = cut(&self.kv_a_proj_with_mqa.forward(x).expand_dims(1), rank);
        let k = self.with_rotated(&self.kv_a_layernorm.forward(&latent), &rest, cache);

        let mixed = cache.attend(&q, &k, &cut(&k, rank).0, &AttentionOptions::new().causal().scale(self.scale));
        self.o_proj.forward(&join_heads(&by_head(&mixed, &expansion.slice(s![.., key_size..]).swapaxes(1, 2))))
    }

    /// A latent vector, followed by the rotated `rest` from its last channel to its first.
    ///
    /// Queries and keys agree on that order, and it lets one kernel join the parts and rotate: the whole is built
    /// backward, so that the channels to rotate come first.
    fn with_rotated(&self, latent: &Array, rest: &Array, cache: &LayerCache) -> Array {
        let (rank, rotated) = (latent.dim(3), rest.dim(3));
        let channels = latent.device().scope(|| Array::arange(rotated + rank));
        let from_rest = rest.take(&channels.minimum(rotated - 1), 3);
        let from_latent = latent.flip(3).take(&(&channels - rotated).maximum(0), 3);
        self.rope.forward(&r#where(&channels.less(rotated), from_rest, from_latent), cache).flip(3)
    }

    /// Keeps one rank's heads. Each rank has the whole KV cache, since all heads share it.
    pub fn shard(&mut self, sharder: &mut Sharder) {
        let value_size = self.o_proj.shape()[1] / self.heads;
        let (heads, _) = sharder.heads(self.heads, 1, value_size, self.o_proj.input_alignment());
        let (Queries::Direct { q_proj } | Queries::LowRank { q_b_proj: q_proj, .. }) = &mut self.queries;
        heads.keep_outputs(q_proj);
        heads.keep_rows(&mut self.expansion);
        heads.keep_inputs(&mut self.o_proj);
        self.heads = heads.count();
    }

    /// Its compressed KV cache.
    pub fn state(&self) -> LayerState {
        let rank = self.expansion.dim(1);
        LayerState::default().attention(1, rank + self.rope.0.dims(), rank, None).keys_as_values()
    }
}

/// `[batch, heads, tokens, inputs]` by `[heads, inputs, outputs]`, so that a batch reads each matrix once.
fn by_head(x: &Array, matrices: &Array) -> Array {
    let (batch, heads, tokens) = (x.dim(0), x.dim(1), x.dim(2));
    let rows = x.swapaxes(0, 1).reshape(shape![heads, batch * tokens, x.dim(3)]);
    rows.matmul(matrices).reshape(shape![heads, batch, tokens, matrices.dim(2)]).swapaxes(0, 1)
}

/// What a scaled rotation's `mscale_all_dim` makes of both queries and keys.
fn magnitude(config: &Config) -> Result<f32> {
    let rotation = config.rotation()?;
    let is_scaled = rotation.get("rope_type").or(rotation.get("type")).is_some_and(|kind| kind != "default");
    Ok(match rotation.optional::<f32>("mscale_all_dim")?.filter(|_| is_scaled) {
        Some(all_dim) => 1.0 + 0.1 * all_dim * rotation.required::<f32>("factor")?.ln().max(0.0),
        None => 1.0,
    })
}
