//! Multi-head latent attention (MLA), whose KV cache holds one compressed vector for each token.

use ferrofuse::fast::AttentionOptions;
use ferrofuse::{Array, s, shape, r#where};
use ferrofuse_nn::{Linear, Module, RmsNorm};

use super::{ModelArgs, Rope, Sharder, merge_heads, split_heads};
use crate::Result;
use crate::cache::{LayerCache, LayerState};
use crate::checkpoint::Config;

/// transformers does not give these norms the config's epsilon.
const EPS: f32 = 1e-6;

/// Attention whose keys and values are projections of one latent vector, with a RoPE key that all heads share.
///
/// It uses weight absorption, so keys and values are never expanded: each query is projected into the latent space
/// instead, and each head's output out of it.
#[derive(Clone, Module)]
pub struct LatentAttention {
    #[module(flatten)]
    queries: Queries,
    kv_a_proj_with_mqa: Linear,
    kv_a_layernorm: RmsNorm,
    /// `[heads × (qk_nope_head_dim + v_head_dim), kv_lora_rank]`. It stays dense, since its keys' half is used
    /// transposed.
    #[module(name = "kv_b_proj.weight")]
    kv_b_weight: Array,
    o_proj: Linear,
    rope: Rope,
    #[module(setting)]
    heads: usize,
    /// The channels of a key that come from the latent vector.
    #[module(setting)]
    qk_nope_head_dim: usize,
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
    /// The layer that a config describes. `args.head_dim` must be its `qk_rope_head_dim`.
    pub fn new(config: &Config, args: &ModelArgs) -> Result<LatentAttention> {
        let &ModelArgs { hidden_size, num_attention_heads: heads, head_dim: rope_dim, dtype, .. } = args;
        let (qk_nope_head_dim, v_head_dim) = (config.size("qk_nope_head_dim")?, config.size("v_head_dim")?);
        let (rank, bias) = (config.size("kv_lora_rank")?, config.flag("attention_bias")?);
        let queries = match config.optional_size("q_lora_rank")? {
            None => Queries::Direct { q_proj: args.linear(hidden_size, heads * (qk_nope_head_dim + rope_dim)) },
            Some(rank) => Queries::LowRank {
                q_a_proj: Linear::zeros(hidden_size, rank, bias, dtype),
                q_a_layernorm: RmsNorm::new(rank, EPS, dtype),
                q_b_proj: args.linear(rank, heads * (qk_nope_head_dim + rope_dim)),
            },
        };
        let (rope, is_interleaved) = (args.rope.0.clone(), config.optional("rope_interleave")?.unwrap_or(true));
        Ok(LatentAttention {
            queries,
            kv_a_proj_with_mqa: Linear::zeros(hidden_size, rank + rope_dim, bias, dtype),
            kv_a_layernorm: RmsNorm::new(rank, EPS, dtype),
            kv_b_weight: Array::zeros(&[heads * (qk_nope_head_dim + v_head_dim), rank], dtype),
            o_proj: Linear::zeros(heads * v_head_dim, hidden_size, bias, dtype),
            rope: Rope(if is_interleaved { rope.adjacent_pairs() } else { rope }),
            heads,
            qk_nope_head_dim,
            scale: yarn_mscale(config)?.powi(2) / ((qk_nope_head_dim + rope_dim) as f32).sqrt(),
        })
    }

    /// From `[batch, tokens, hidden_size]` to the same.
    pub fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let (qk_nope_head_dim, rank) = (self.qk_nope_head_dim, self.kv_b_weight.dim(1));
        let kv_b_weight = self.kv_b_weight.reshape(shape![self.heads, -1, rank]);
        let cut = |x: &Array, at: usize| (x.slice(s![.., .., .., ..at]), x.slice(s![.., .., .., at..]));

        let queries = match &self.queries {
            Queries::Direct { q_proj } => q_proj.forward(x),
            Queries::LowRank { q_a_proj, q_a_layernorm, q_b_proj } => {
                q_b_proj.forward(&q_a_layernorm.forward(&q_a_proj.forward(x)))
            }
        };
        let (q_nope, rope_part) = cut(&split_heads(&queries, qk_nope_head_dim + self.rope.0.dims()), qk_nope_head_dim);
        let q_latent = matmul_per_head(&q_nope, &kv_b_weight.slice(s![.., ..qk_nope_head_dim]));
        let q = self.concat_with_rope(&q_latent, &rope_part, cache);
        let (latent, rope_part) = cut(&self.kv_a_proj_with_mqa.forward(x).expand_dims(1), rank);
        let k = self.concat_with_rope(&self.kv_a_layernorm.forward(&latent), &rope_part, cache);

        let attended = cache.attend(&q, &k, &cut(&k, rank).0, &AttentionOptions::new().causal().scale(self.scale));
        let outputs = matmul_per_head(&attended, &kv_b_weight.slice(s![.., qk_nope_head_dim..]).swapaxes(1, 2));
        self.o_proj.forward(&merge_heads(&outputs))
    }

    /// Concatenates a latent vector and the RoPE of `rope_part`, whose channels come in reverse order.
    ///
    /// Queries and keys agree on that order, and it lets one kernel concatenate and rotate: the whole is built
    /// reversed, so that the channels to rotate come first, and is then flipped.
    fn concat_with_rope(&self, latent: &Array, rope_part: &Array, cache: &LayerCache) -> Array {
        let (rank, rope_dim) = (latent.dim(3), rope_part.dim(3));
        let channels = latent.device().scope(|| Array::arange(rope_dim + rank));
        let from_rope_part = rope_part.take(&channels.minimum(rope_dim - 1), 3);
        let from_latent = latent.flip(3).take(&(&channels - rope_dim).maximum(0), 3);
        self.rope.forward(&r#where(&channels.less(rope_dim), from_rope_part, from_latent), cache).flip(3)
    }

    /// Keeps this rank's heads. Each rank has the whole KV cache, since all heads share it.
    pub fn shard(&mut self, sharder: &mut Sharder) {
        let v_head_dim = self.o_proj.shape()[1] / self.heads;
        let (heads, _) = sharder.heads(self.heads, 1, v_head_dim, self.o_proj.input_alignment());
        let (Queries::Direct { q_proj } | Queries::LowRank { q_b_proj: q_proj, .. }) = &mut self.queries;
        heads.keep_outputs(q_proj);
        heads.keep_rows(&mut self.kv_b_weight);
        heads.keep_inputs(&mut self.o_proj);
        self.heads = heads.count();
    }

    /// Its compressed KV cache.
    pub fn state(&self) -> LayerState {
        let rank = self.kv_b_weight.dim(1);
        LayerState::default().attention(1, rank + self.rope.0.dims(), rank, None).keys_as_values()
    }
}

/// `[batch, heads, tokens, inputs]` by `[heads, inputs, outputs]`, so that a batch reads each matrix once.
fn matmul_per_head(x: &Array, matrices: &Array) -> Array {
    let (batch, heads, tokens) = (x.dim(0), x.dim(1), x.dim(2));
    let rows = x.swapaxes(0, 1).reshape(shape![heads, batch * tokens, x.dim(3)]);
    rows.matmul(matrices).reshape(shape![heads, batch, tokens, matrices.dim(2)]).swapaxes(0, 1)
}

/// YaRN's `mscale_all_dim` factor, which applies to both queries and keys.
fn yarn_mscale(config: &Config) -> Result<f32> {
    let rope_config = config.rope_parameters()?;
    let is_scaled = rope_config.get("rope_type").or(rope_config.get("type")).is_some_and(|kind| kind != "default");
    Ok(match rope_config.optional::<f32>("mscale_all_dim")?.filter(|_| is_scaled) {
        Some(all_dim) => 1.0 + 0.1 * all_dim * rope_config.required::<f32>("factor")?.ln().max(0.0),
        None => 1.0,
    })
}
