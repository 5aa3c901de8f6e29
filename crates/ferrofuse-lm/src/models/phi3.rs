//! Phi-3 and Phi-4: Llama with joined projections, and with a rotation that may cover a part of each head.

use ferrofuse::fast::AttentionOptions;
use ferrofuse::{Array, DType, s};
use ferrofuse_nn::{Linear, Module, RmsNorm};

use crate::Result;
use crate::architecture::{Decoder, Family, Transformer};
use crate::blocks::{Layer, Rope, Rotated, Sharder, Sizes, join_heads, split_heads};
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
    prepare,
    gguf: Some(GgufLayout {
        architecture: "phi3",
        config: gguf_config,
        names: &[("ffn_up", "mlp.gate_up_proj")],
        restore: |_, _| Ok(()),
    }),
    shard: |decoder, sharder| decoder.shard_each(sharder, Block::shard),
    ..Family::new("phi3", build)
};

/// The projections stay joined, because adapters have their factors for the joined ones.
#[derive(Clone, Module)]
struct Block {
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
    window: Option<usize>,
    #[module(setting)]
    sizes: Sizes,
}

fn build(config: &Config, dtype: DType) -> Result<Decoder> {
    let sizes = &Sizes::read_rotating(config, dtype, Rotated::Share(1.0))?;
    let hidden = config.size("intermediate_size")?;
    let block = Block {
        input_layernorm: sizes.norm(sizes.width),
        qkv_proj: sizes.linear(sizes.width, (sizes.heads + 2 * sizes.kv_heads) * sizes.head_size),
        o_proj: sizes.linear(sizes.heads * sizes.head_size, sizes.width),
        rope: sizes.rope.clone(),
        post_attention_layernorm: sizes.norm(sizes.width),
        gate_up_proj: sizes.linear(sizes.width, 2 * hidden),
        down_proj: sizes.linear(hidden, sizes.width),
        window: config.optional_size("sliding_window")?,
        sizes: sizes.clone(),
    };
    Ok(Transformer::new(sizes, |_| Ok(block.clone()))?.into())
}

impl Block {
    fn shard(&mut self, sharder: &mut Sharder) {
        let Sizes { heads, kv_heads, head_size, .. } = self.sizes;
        let (queries, keys) = sharder.heads(heads, kv_heads, head_size, self.o_proj.input_alignment());
        let [k, v] = [heads, heads + kv_heads].map(|first| keys.places(first * head_size, head_size));
        self.qkv_proj.keep_outputs([queries.places(0, head_size), k, v]);
        queries.keep_inputs(&mut self.o_proj);
        (self.sizes.heads, self.sizes.kv_heads) = (queries.count(), keys.count());

        let (hidden, channels) = (self.down_proj.shape()[1], sharder.channels(&self.down_proj));
        self.gate_up_proj.keep_outputs([0, hidden].map(|first| channels.places(first, 1)));
        channels.keep_inputs(&mut self.down_proj);
    }
}

impl Layer for Block {
    fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let Sizes { heads, kv_heads, head_size, activation, .. } = self.sizes;
        let qkv = self.qkv_proj.forward(&self.input_layernorm.forward(x));
        let part = |first: usize, count: usize| {
            split_heads(&qkv.slice(s![.., .., first * head_size..(first + count) * head_size]), head_size)
        };
        let [q, k] = [part(0, heads), part(heads, kv_heads)].map(|x| self.rope.forward(&x, cache));
        let v = part(heads + kv_heads, kv_heads);
        let mixed = cache.attend(&q, &k, &v, &AttentionOptions::new().causal().window(self.window));
        let x = x + self.o_proj.forward(&join_heads(&mixed));

        let both = self.gate_up_proj.forward(&self.post_attention_layernorm.forward(&x));
        let hidden = both.dim(2) / 2;
        let (gate, up) = (both.slice(s![.., .., ..hidden]), both.slice(s![.., .., hidden..]));
        x + self.down_proj.forward(&(activation.apply(&gate) * up))
    }

    fn state(&self) -> LayerState {
        LayerState::default().attention(self.sizes.kv_heads, self.sizes.head_size, self.sizes.head_size, self.window)
    }
}

fn prepare(config: &mut Config) -> Result<()> {
    config.set_default("rms_norm_eps", 1e-5);
    for section in ["rope_scaling", "rope_parameters"] {
        // The first checkpoints had these names for LongRoPE.
        let mut rotation = config.nested(section)?;
        if rotation.get("rope_type").or(rotation.get("type")).is_some_and(|kind| kind == "su" || kind == "yarn") {
            rotation.set("rope_type", "longrope");
            config.set(section, rotation);
        }
    }
    Ok(())
}

fn gguf_config(file: &GgufFile) -> Result<Config> {
    let mut config = file.usual_config(true)?;
    config.extend(file.fields(&[("context_length", TRAINED), ("rope.scaling.original_context_length", TRAINED)])?);
    config.set("sliding_window", file.integer("attention.sliding_window").filter(|&window| window > 0));
    // transformers would otherwise take an id that a smaller vocabulary lacks.
    config.set("pad_token_id", None::<u32>);
    Ok(config)
}
