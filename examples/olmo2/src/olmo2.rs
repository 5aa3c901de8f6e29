//! OLMo 2: Llama, with the norms after each sublayer, and with queries and keys normalised across all heads.

use ferrofuse::fast::AttentionOptions;
use ferrofuse::{Array, DType};
use ferrofuse_lm::blocks::{Layer, Mlp, Rope, Sizes, join_heads, split_heads};
use ferrofuse_lm::{Config, Decoder, Family, LayerCache, LayerState, Result, Transformer};
use ferrofuse_nn::{Linear, Module, RmsNorm};

pub const FAMILY: Family = Family { prepare, ..Family::new("olmo2", build) };

/// The fields have the names of the checkpoint's tensors, which is all that loading needs.
#[derive(Clone, Module)]
struct Block {
    self_attn: Attention,
    post_attention_layernorm: RmsNorm,
    mlp: Mlp,
    post_feedforward_layernorm: RmsNorm,
}

#[derive(Clone, Module)]
struct Attention {
    q_proj: Linear,
    k_proj: Linear,
    v_proj: Linear,
    o_proj: Linear,
    q_norm: RmsNorm,
    k_norm: RmsNorm,
    rope: Rope,
    #[module(setting)]
    sizes: Sizes,
}

fn prepare(config: &mut Config) -> Result<()> {
    config.set_default("rms_norm_eps", 1e-5);
    Ok(())
}

fn build(config: &Config, dtype: DType) -> Result<Decoder> {
    let sizes = &Sizes::read(config, dtype)?;
    let (queries, keys) = (sizes.heads * sizes.head_size, sizes.kv_heads * sizes.head_size);
    let block = Block {
        self_attn: Attention {
            q_proj: sizes.linear(sizes.width, queries),
            k_proj: sizes.linear(sizes.width, keys),
            v_proj: sizes.linear(sizes.width, keys),
            o_proj: sizes.linear(queries, sizes.width),
            q_norm: sizes.norm(queries),
            k_norm: sizes.norm(keys),
            rope: sizes.rope.clone(),
            sizes: sizes.clone(),
        },
        post_attention_layernorm: sizes.norm(sizes.width),
        mlp: Mlp::new(sizes, config.size("intermediate_size")?, false),
        post_feedforward_layernorm: sizes.norm(sizes.width),
    };
    Ok(Transformer::new(sizes, |_| Ok(block.clone()))?.into())
}

impl Layer for Block {
    fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let x = x + self.post_attention_layernorm.forward(&self.self_attn.forward(x, cache));
        &x + self.post_feedforward_layernorm.forward(&self.mlp.forward(&x))
    }

    fn state(&self) -> LayerState {
        let Sizes { kv_heads, head_size, .. } = self.self_attn.sizes;
        LayerState::default().attention(kv_heads, head_size, head_size, None)
    }
}

impl Attention {
    fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let heads = |x: Array| split_heads(&x, self.sizes.head_size);
        let q = self.rope.forward(&heads(self.q_norm.forward(&self.q_proj.forward(x))), cache);
        let k = self.rope.forward(&heads(self.k_norm.forward(&self.k_proj.forward(x))), cache);
        let mixed = cache.attend(&q, &k, &heads(self.v_proj.forward(x)), &AttentionOptions::new().causal());
        self.o_proj.forward(&join_heads(&mixed))
    }
}
