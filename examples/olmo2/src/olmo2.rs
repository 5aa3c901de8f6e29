//! OLMo 2: Llama, with the norms after each sublayer, and with queries and keys normalised across all heads.

use ferrofuse::fast::AttentionOptions;
use ferrofuse::{Array, DType};
use ferrofuse_lm::blocks::{Layer, Mlp, ModelArgs, Rope, merge_heads, split_heads};
use ferrofuse_lm::{Config, Decoder, Family, LayerCache, LayerState, Result, Transformer};
use ferrofuse_nn::{Linear, Module, RmsNorm};

pub const FAMILY: Family = Family { prepare_config, ..Family::new("olmo2", build) };

/// The fields have the names of the checkpoint's tensors, which is all that loading needs.
#[derive(Clone, Module)]
struct DecoderLayer {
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
    args: ModelArgs,
}

fn prepare_config(config: &mut Config) -> Result<()> {
    config.set_default("rms_norm_eps", 1e-5);
    Ok(())
}

fn build(config: &Config, dtype: DType) -> Result<Decoder> {
    let args = &ModelArgs::from_config(config, dtype)?;
    let (queries, keys) = (args.num_attention_heads * args.head_dim, args.num_key_value_heads * args.head_dim);
    let layer = DecoderLayer {
        self_attn: Attention {
            q_proj: args.linear(args.hidden_size, queries),
            k_proj: args.linear(args.hidden_size, keys),
            v_proj: args.linear(args.hidden_size, keys),
            o_proj: args.linear(queries, args.hidden_size),
            q_norm: args.norm(queries),
            k_norm: args.norm(keys),
            rope: args.rope.clone(),
            args: args.clone(),
        },
        post_attention_layernorm: args.norm(args.hidden_size),
        mlp: Mlp::new(args, config.size("intermediate_size")?, false),
        post_feedforward_layernorm: args.norm(args.hidden_size),
    };
    Ok(Transformer::new(args, |_| Ok(layer.clone()))?.into())
}

impl Layer for DecoderLayer {
    fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let x = x + self.post_attention_layernorm.forward(&self.self_attn.forward(x, cache));
        &x + self.post_feedforward_layernorm.forward(&self.mlp.forward(&x))
    }

    fn state(&self) -> LayerState {
        let ModelArgs { num_key_value_heads, head_dim, .. } = self.self_attn.args;
        LayerState::default().attention(num_key_value_heads, head_dim, head_dim, None)
    }
}

impl Attention {
    fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let heads = |x: Array| split_heads(&x, self.args.head_dim);
        let q = self.rope.forward(&heads(self.q_norm.forward(&self.q_proj.forward(x))), cache);
        let k = self.rope.forward(&heads(self.k_norm.forward(&self.k_proj.forward(x))), cache);
        let attended = cache.attend(&q, &k, &heads(self.v_proj.forward(x)), &AttentionOptions::new().causal());
        self.o_proj.forward(&merge_heads(&attended))
    }
}
