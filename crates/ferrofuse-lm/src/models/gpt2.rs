//! GPT-2: learned positions, LayerNorm, a fused QKV projection, and weights stored as `[inputs, outputs]`.

use ferrofuse::fast::AttentionOptions;
use ferrofuse::{Array, DType};
use ferrofuse_nn::{Embedding, LayerNorm, Linear, Module};

use crate::architecture::{Architecture, Decoder, Export, Family};
use crate::blocks::{Activation, LearnedPositions, merge_heads, split_heads};
use crate::cache::{LayerCache, LayerState, Pass};
use crate::checkpoint::{Config, MAX_LAYERS};
use crate::tensors::Tensors;
use crate::{Error, Result};

const PREFIX: &str = "transformer.";
/// mlx-lm has this in place of [`PREFIX`], and its weights are `[outputs, inputs]`.
const MLX_PREFIX: &str = "model.";

pub(super) const FAMILY: Family = Family {
    defaults: &[("vocab_size", 50_257), ("n_positions", 1024), ("n_embd", 768), ("n_layer", 12), ("n_head", 12)],
    prepare_config,
    embedding: "transformer.wte",
    sanitize,
    export: Export { tensor: export_tensor, ..Export::DEFAULT },
    ..Family::new("gpt2", build)
};

#[derive(Clone, Module)]
struct Gpt2 {
    #[module(name = "transformer.wte")]
    tokens: Embedding,
    #[module(name = "transformer.wpe")]
    positions: LearnedPositions,
    #[module(name = "transformer.h")]
    layers: Vec<DecoderLayer>,
    #[module(name = "transformer.ln_f")]
    norm: LayerNorm,
    lm_head: Option<Linear>,
    #[module(setting)]
    heads: usize,
    #[module(setting)]
    head_dim: usize,
}

#[derive(Clone, Module)]
struct DecoderLayer {
    ln_1: LayerNorm,
    #[module(name = "attn.c_attn")]
    qkv_proj: Linear,
    #[module(name = "attn.c_proj")]
    o_proj: Linear,
    ln_2: LayerNorm,
    #[module(name = "mlp.c_fc")]
    up_proj: Linear,
    #[module(name = "mlp.c_proj")]
    down_proj: Linear,
    #[module(setting)]
    scale: f32,
    #[module(setting)]
    activation: Activation,
}

fn build(config: &Config, dtype: DType) -> Result<Decoder> {
    if config.flag("add_cross_attention")? {
        return Err(Error::config("add_cross_attention", "is true, and only self-attention is supported"));
    }
    let (vocabulary, hidden_size) = (config.size("vocab_size")?, config.size("hidden_size")?);
    let heads = config.divisor("num_attention_heads", "hidden_size")?;
    let (head_dim, intermediate_size) =
        (hidden_size / heads, config.optional_size("n_inner")?.unwrap_or(4 * hidden_size));
    let activation = Activation::from_config(config, "activation_function")?.unwrap_or(Activation::GeluTanh);
    let scale = if config.optional("scale_attn_weights")?.unwrap_or(true) { (head_dim as f32).powf(-0.5) } else { 1.0 };
    let scales_by_layer = config.flag("scale_attn_by_inverse_layer_idx")?;

    let norm = LayerNorm::new(hidden_size, config.positive("layer_norm_epsilon")?.unwrap_or(1e-5), dtype);
    let linear = |inputs, outputs| Linear::zeros(inputs, outputs, true, dtype);
    let layer = |index: usize| DecoderLayer {
        ln_1: norm.clone(),
        qkv_proj: linear(hidden_size, 3 * hidden_size),
        o_proj: linear(hidden_size, hidden_size),
        ln_2: norm.clone(),
        up_proj: linear(hidden_size, intermediate_size),
        down_proj: linear(intermediate_size, hidden_size),
        scale: if scales_by_layer { scale / (index + 1) as f32 } else { scale },
        activation,
    };
    Ok(Decoder::from(Gpt2 {
        tokens: Embedding::zeros(vocabulary, hidden_size, dtype),
        positions: LearnedPositions::new(config.size("max_position_embeddings")?, hidden_size, dtype),
        layers: (0..config.size_up_to("num_hidden_layers", MAX_LAYERS)?).map(layer).collect(),
        norm,
        lm_head: (!config.flag("tie_word_embeddings")?).then(|| Linear::zeros(hidden_size, vocabulary, false, dtype)),
        heads,
        head_dim,
    }))
}

impl Architecture for Gpt2 {
    fn hidden_size(&self) -> usize {
        self.heads * self.head_dim
    }

    fn states(&self) -> Vec<LayerState> {
        vec![LayerState::default().attention(self.heads, self.head_dim, self.head_dim, None); self.layers.len()]
    }

    fn forward(&self, tokens: &Array, pass: &mut Pass) -> Array {
        let mut x = self.tokens.forward(tokens) + self.positions.forward(pass);
        for (index, layer) in self.layers.iter().enumerate() {
            x = pass.layer(index, &x, |x, cache| layer.forward(x, self.head_dim, cache));
        }
        x
    }

    fn final_norm(&self, hidden: &Array) -> Array {
        self.norm.forward(hidden)
    }

    fn lm_head(&self, normed: &Array) -> Option<Array> {
        Some(self.lm_head.as_ref().map_or_else(|| self.tokens.as_linear(normed), |head| head.forward(normed)))
    }
}

impl DecoderLayer {
    fn forward(&self, x: &Array, head_dim: usize, cache: &mut LayerCache) -> Array {
        let [q, k, v] = split_heads(&self.qkv_proj.forward(&self.ln_1.forward(x)), head_dim).split(1);
        let attended = cache.attend(&q, &k, &v, &AttentionOptions::new().causal().scale(self.scale));
        let x = x + self.o_proj.forward(&merge_heads(&attended));
        &x + self.down_proj.forward(&self.activation.apply(&self.up_proj.forward(&self.ln_2.forward(&x))))
    }
}

fn prepare_config(config: &mut Config) -> Result<()> {
    for (usual, own) in [
        ("hidden_size", "n_embd"),
        ("num_hidden_layers", "n_layer"),
        ("num_attention_heads", "n_head"),
        ("max_position_embeddings", "n_positions"),
    ] {
        config.set_default(usual, config.size(own)?);
    }
    config.set_default("tie_word_embeddings", true);
    Ok(())
}

fn sanitize(tensors: &mut Tensors, _: &Config) -> Result<()> {
    // Older transformers saved the causal mask.
    tensors.remove_if(|name| name.ends_with(".attn.bias") || name.ends_with(".attn.masked_bias"));
    tensors.update(is_transposed, |weight| weight.dense().t().copy());
    tensors.rename(|name| {
        if name.starts_with(PREFIX) || name.starts_with("lm_head.") {
            return name.to_owned();
        }
        format!("{PREFIX}{}", name.trim_start_matches(MLX_PREFIX))
    });
    Ok(())
}

/// Dense weights go without a prefix, as they were published, which both transformers and mlx-lm read.
fn export_tensor(name: String, array: Array, config: &Config) -> Vec<(String, Array)> {
    let name = name.replacen(PREFIX, if config.get("quantization").is_some() { MLX_PREFIX } else { "" }, 1);
    let array = if is_transposed(&name) { array.t().copy() } else { array };
    vec![(name, array)]
}

fn is_transposed(stored: &str) -> bool {
    let is_projection = [".c_attn.weight", ".c_proj.weight", ".c_fc.weight"].iter().any(|end| stored.ends_with(end));
    is_projection && !stored.starts_with(MLX_PREFIX)
}
