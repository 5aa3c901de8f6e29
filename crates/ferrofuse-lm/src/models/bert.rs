//! BERT: an encoder, in which every token sees every other. It has learned positions, and a norm after each sum.

use ferrofuse::fast::AttentionOptions;
use ferrofuse::{Array, DType};
use ferrofuse_nn::{Embedding, LayerNorm, Linear, Module};

use crate::architecture::{Architecture, Decoder, Family};
use crate::blocks::{Activation, LearnedPositions, join_heads, split_heads};
use crate::cache::{LayerCache, LayerState, Pass};
use crate::checkpoint::{Config, MAX_LAYERS};
use crate::gguf::{GgufFile, GgufLayout};
use crate::tensors::Tensors;
use crate::{Error, Result};

pub(super) const FAMILY: Family = Family {
    defaults: &[
        ("vocab_size", 30_522),
        ("hidden_size", 768),
        ("intermediate_size", 3072),
        ("num_hidden_layers", 12),
        ("num_attention_heads", 12),
        ("max_position_embeddings", 512),
        ("type_vocab_size", 2),
    ],
    embedding: "embeddings.word_embeddings",
    // The heads of pre-training.
    ignored_modules: &["pooler", "cls"],
    sanitize,
    gguf: Some(GgufLayout {
        architecture: "bert",
        config: gguf_config,
        names: &[
            ("token_embd", "embeddings.word_embeddings"),
            ("position_embd", "embeddings.position_embeddings"),
            ("token_types", "embeddings.token_type_embeddings"),
            ("token_embd_norm", "embeddings.LayerNorm"),
            ("attn_q", "attention.self.query"),
            ("attn_k", "attention.self.key"),
            ("attn_v", "attention.self.value"),
            ("attn_output", "attention.output.dense"),
            ("attn_output_norm", "attention.output.LayerNorm"),
            ("ffn_up", "intermediate.dense"),
            ("ffn_down", "output.dense"),
            ("layer_output_norm", "output.LayerNorm"),
        ],
        restore,
    }),
    ..Family::new("bert", build)
};

#[derive(Clone, Module)]
struct Bert {
    embeddings: Embeddings,
    #[module(name = "encoder.layer")]
    layers: Vec<Block>,
    #[module(setting)]
    width: usize,
}

#[derive(Clone, Module)]
struct Embeddings {
    word_embeddings: Embedding,
    position_embeddings: LearnedPositions,
    token_type_embeddings: Embedding,
    #[module(name = "LayerNorm")]
    norm: LayerNorm,
}

#[derive(Clone, Module)]
struct Block {
    #[module(name = "attention.self.query")]
    q_proj: Linear,
    #[module(name = "attention.self.key")]
    k_proj: Linear,
    #[module(name = "attention.self.value")]
    v_proj: Linear,
    #[module(name = "attention.output")]
    attention_output: Output,
    #[module(name = "intermediate.dense")]
    up_proj: Linear,
    output: Output,
    #[module(setting)]
    head_size: usize,
    #[module(setting)]
    activation: Activation,
}

/// The end of each half of a block.
#[derive(Clone, Module)]
struct Output {
    dense: Linear,
    #[module(name = "LayerNorm")]
    norm: LayerNorm,
}

fn build(config: &Config, dtype: DType) -> Result<Decoder> {
    if config.flag("is_decoder")? {
        return Err(Error::config("is_decoder", "is true, and BERT is supported only as an encoder"));
    }
    if let Some(kind) = config.optional::<String>("position_embedding_type")?.filter(|kind| kind != "absolute") {
        return Err(Error::config("position_embedding_type", format!("is `{kind}`, and only `absolute` is supported")));
    }
    let (width, hidden) = (config.size("hidden_size")?, config.size("intermediate_size")?);
    let norm = LayerNorm::new(width, config.positive("layer_norm_eps")?.unwrap_or(1e-12), dtype);
    let linear = |inputs, outputs| Linear::zeros(inputs, outputs, true, dtype);
    let block = Block {
        q_proj: linear(width, width),
        k_proj: linear(width, width),
        v_proj: linear(width, width),
        attention_output: Output { dense: linear(width, width), norm: norm.clone() },
        up_proj: linear(width, hidden),
        output: Output { dense: linear(hidden, width), norm: norm.clone() },
        head_size: width / config.divisor("num_attention_heads", "hidden_size")?,
        activation: Activation::read(config, "hidden_act")?.unwrap_or(Activation::Gelu),
    };
    let embeddings = Embeddings {
        word_embeddings: Embedding::zeros(config.size("vocab_size")?, width, dtype),
        position_embeddings: LearnedPositions::new(config.size("max_position_embeddings")?, width, dtype),
        token_type_embeddings: Embedding::zeros(config.size("type_vocab_size")?, width, dtype),
        norm,
    };
    Ok(Bert { embeddings, layers: vec![block; config.size_up_to("num_hidden_layers", MAX_LAYERS)?], width }.into())
}

impl Architecture for Bert {
    fn width(&self) -> usize {
        self.width
    }

    fn states(&self) -> Vec<LayerState> {
        vec![LayerState::default(); self.layers.len()]
    }

    fn forward(&self, tokens: &Array, pass: &mut Pass) -> Array {
        let Embeddings { word_embeddings, position_embeddings, token_type_embeddings, norm } = &self.embeddings;
        // A single text is all of the first type.
        let first_type = token_type_embeddings.forward(&tokens.zeros_like());
        let mut x = norm.forward(&(word_embeddings.forward(tokens) + first_type + position_embeddings.forward(pass)));
        for (index, block) in self.layers.iter().enumerate() {
            x = pass.layer(index, &x, |x, cache| block.forward(x, cache));
        }
        x
    }

    fn final_norm(&self, hidden: &Array) -> Array {
        hidden.clone()
    }

    fn head(&self, _: &Array) -> Option<Array> {
        None
    }
}

impl Block {
    fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let heads = |projection: &Linear| split_heads(&projection.forward(x), self.head_size);
        let [q, k, v] = [&self.q_proj, &self.k_proj, &self.v_proj].map(heads);
        let mixed = join_heads(&cache.attend(&q, &k, &v, &AttentionOptions::new()));
        let x = self.attention_output.forward(&mixed, x);
        self.output.forward(&self.activation.apply(&self.up_proj.forward(&x)), &x)
    }
}

impl Output {
    fn forward(&self, x: &Array, residual: &Array) -> Array {
        self.norm.forward(&(self.dense.forward(x) + residual))
    }
}

/// A model that was saved with a head has a prefix, and one from TensorFlow has other names in its norms.
fn sanitize(tensors: &mut Tensors, _: &Config) -> Result<()> {
    tensors.rename(|name| name.trim_start_matches("bert.").replace(".gamma", ".weight").replace(".beta", ".bias"));
    Ok(())
}

fn gguf_config(file: &GgufFile) -> Result<Config> {
    let mut config = file.fields(&[
        ("block_count", "num_hidden_layers"),
        ("context_length", "max_position_embeddings"),
        ("embedding_length", "hidden_size"),
        ("feed_forward_length", "intermediate_size"),
        ("attention.head_count", "num_attention_heads"),
        ("attention.layer_norm_epsilon", "layer_norm_eps"),
    ])?;
    config.set("type_vocab_size", file.rows("token_types.weight")?);
    Ok(config)
}

fn restore(tensors: &mut Tensors, config: &Config) -> Result<()> {
    tensors.rename(|name| name.replace("model.layers.", "encoder.layer.").replace("self_attn.", "attention.self."));
    tensors.split("qkv_proj", &["query", "key", "value"], |_| config.size("hidden_size"))
}
