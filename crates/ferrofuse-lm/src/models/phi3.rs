//! Phi-3 and Phi-4: Llama with fused projections, and with RoPE that may cover a part of each head.

use ferrofuse::fast::AttentionOptions;
use ferrofuse::{Array, DType, s};
use ferrofuse_nn::{Linear, Module, RmsNorm};

use crate::Result;
use crate::architecture::{Decoder, Family, Transformer};
use crate::blocks::{Layer, ModelArgs, Rope, Sharder, merge_heads, split_heads};
use crate::cache::{LayerCache, LayerState};
use crate::checkpoint::Config;
use crate::gguf::{GgufFile, GgufLayout};

const TRAINED: &str = "original_max_position_embeddings";

pub(super) const FAMILY: Family = Family {
    defaults: &[
        ("vocab_size", 32_064),
        ("hidden_size", 3072),
        ("intermediate_size", 8192),
        ("num_hidden_layers", 32),
        ("num_attention_heads", 32),
        ("max_position_embeddings", 4096),
        (TRAINED, 4096),
    ],
    prepare_config,
    gguf: Some(GgufLayout {
        architecture: "phi3",
        config: gguf_config,
        names: &[("ffn_up", "mlp.gate_up_proj")],
        sanitize: |_, _| Ok(()),
    }),
    shard: |decoder, sharder| decoder.shard_each(sharder, DecoderLayer::shard),
    ..Family::new("phi3", build)
};

/// The projections stay fused, because adapters have their factors for the fused ones.
#[derive(Clone, Module)]
struct DecoderLayer {
    input_layernorm: RmsNorm,
    #[module(name = "self_attn.qkv_proj")]
    qkv_proj: Linear,
    #[module(name = "self_attn.o_proj")]
    o_proj: Linear,
    rope: Rope,
    post_attention_layernorm: RmsNorm,
    #[module(name = "mlp.gate_up_proj")]
    gate_up_proj: Linear,
    #[module(name = "mlp.down_proj")]
    down_proj: Linear,
    #[module(setting)]
    sliding_window: Option<usize>,
    #[module(setting)]
    args: ModelArgs,
}

fn build(config: &Config, dtype: DType) -> Result<Decoder> {
    let args = &ModelArgs::from_config_with_partial_rope(config, dtype, 1.0)?;
    let intermediate_size = config.size("intermediate_size")?;
    let qkv_heads = args.num_attention_heads + 2 * args.num_key_value_heads;
    let layer = DecoderLayer {
        input_layernorm: args.norm(args.hidden_size),
        qkv_proj: args.linear(args.hidden_size, qkv_heads * args.head_dim),
        o_proj: args.linear(args.num_attention_heads * args.head_dim, args.hidden_size),
        rope: args.rope.clone(),
        post_attention_layernorm: args.norm(args.hidden_size),
        gate_up_proj: args.linear(args.hidden_size, 2 * intermediate_size),
        down_proj: args.linear(intermediate_size, args.hidden_size),
        sliding_window: config.optional_size("sliding_window")?,
        args: args.clone(),
    };
    Ok(Transformer::new(args, |_| Ok(layer.clone()))?.into())
}

impl DecoderLayer {
    fn shard(&mut self, sharder: &mut Sharder) {
        let ModelArgs { num_attention_heads: heads, num_key_value_heads: kv_heads, head_dim, .. } = self.args;
        let (queries, keys) = sharder.heads(heads, kv_heads, head_dim, self.o_proj.input_alignment());
        let [k, v] = [heads, heads + kv_heads].map(|first| keys.range(first * head_dim, head_dim));
        self.qkv_proj.keep_outputs([queries.range(0, head_dim), k, v]);
        queries.keep_inputs(&mut self.o_proj);
        (self.args.num_attention_heads, self.args.num_key_value_heads) = (queries.count(), keys.count());

        let (intermediate_size, channels) = (self.down_proj.shape()[1], sharder.channels(&self.down_proj));
        self.gate_up_proj.keep_outputs([0, intermediate_size].map(|first| channels.range(first, 1)));
        channels.keep_inputs(&mut self.down_proj);
    }
}

impl Layer for DecoderLayer {
    fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let ModelArgs { num_attention_heads: heads, num_key_value_heads: kv_heads, head_dim, hidden_act, .. } =
            self.args;
        let qkv = self.qkv_proj.forward(&self.input_layernorm.forward(x));
        let part = |first: usize, count: usize| {
            split_heads(&qkv.slice(s![.., .., first * head_dim..(first + count) * head_dim]), head_dim)
        };
        let [q, k] = [part(0, heads), part(heads, kv_heads)].map(|x| self.rope.forward(&x, cache));
        let v = part(heads + kv_heads, kv_heads);
        let attended = cache.attend(&q, &k, &v, &AttentionOptions::new().causal().window(self.sliding_window));
        let x = x + self.o_proj.forward(&merge_heads(&attended));

        cache.finish(&x, |x| {
            let both = self.gate_up_proj.forward(&self.post_attention_layernorm.forward(x));
            let intermediate_size = both.dim(2) / 2;
            let (gate, up) = (both.slice(s![.., .., ..intermediate_size]), both.slice(s![.., .., intermediate_size..]));
            x + self.down_proj.forward(&(hidden_act.apply(&gate) * up))
        })
    }

    fn state(&self) -> LayerState {
        let ModelArgs { num_key_value_heads, head_dim, .. } = self.args;
        LayerState::default().attention(num_key_value_heads, head_dim, head_dim, self.sliding_window)
    }
}

fn prepare_config(config: &mut Config) -> Result<()> {
    config.set_default("rms_norm_eps", 1e-5);
    for section in ["rope_scaling", "rope_parameters"] {
        // The first checkpoints had these names for LongRoPE.
        let mut rope_config = config.nested(section)?;
        if rope_config.get("rope_type").or(rope_config.get("type")).is_some_and(|kind| kind == "su" || kind == "yarn") {
            rope_config.set("rope_type", "longrope");
            config.set(section, rope_config);
        }
    }
    Ok(())
}

fn gguf_config(file: &GgufFile) -> Result<Config> {
    let mut config = file.standard_config(true)?;
    config.extend(file.fields(&[("context_length", TRAINED), ("rope.scaling.original_context_length", TRAINED)])?);
    config.set("sliding_window", file.integer("attention.sliding_window").filter(|&window| window > 0));
    // transformers would otherwise take an id that a smaller vocabulary lacks.
    config.set("pad_token_id", None::<u32>);
    Ok(config)
}
