//! BERT: a bidirectional encoder with learned positions and post-norm layers.

use ferrofuse::fast::AttentionOptions;
use ferrofuse::{Array, DType};
use ferrofuse_nn::{Embedding, LayerNorm, Linear, Module};

use crate::architecture::{Architecture, Decoder, Family};
use crate::blocks::{Activation, LearnedPositions, merge_heads, split_heads};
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
        sanitize: sanitize_gguf,
    }),
    ..Family::new("bert", build)
};

#[derive(Clone, Module)]
struct Bert {
    embeddings: Embeddings,
    #[module(name = "encoder.layer")]
    layers: Vec<EncoderLayer>,
    #[module(setting)]
    hidden_size: usize,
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
struct EncoderLayer {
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
    head_dim: usize,
    #[module(setting)]
    activation: Activation,
}

/// The output projection, residual connection and norm that end each sublayer.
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
    let (hidden_size, intermediate_size) = (config.size("hidden_size")?, config.size("intermediate_size")?);
    let norm = LayerNorm::new(hidden_size, config.positive("layer_norm_eps")?.unwrap_or(1e-12), dtype);
    let linear = |inputs, outputs| Linear::zeros(inputs, outputs, true, dtype);
    let layer = EncoderLayer {
        q_proj: linear(hidden_size, hidden_size),
        k_proj: linear(hidden_size, hidden_size),
        v_proj: linear(hidden_size, hidden_size),
        attention_output: Output { dense: linear(hidden_size, hidden_size), norm: norm.clone() },
        up_proj: linear(hidden_size, intermediate_size),
        output: Output { dense: linear(intermediate_size, hidden_size), norm: norm.clone() },
        head_dim: hidden_size / config.divisor("num_attention_heads", "hidden_size")?,
        activation: Activation::from_config(config, "hidden_act")?.unwrap_or(Activation::Gelu),
    };
    let embeddings = Embeddings {
        word_embeddings: Embedding::zeros(config.size("vocab_size")?, hidden_size, dtype),
        position_embeddings: LearnedPositions::new(config.size("max_position_embeddings")?, hidden_size, dtype),
        token_type_embeddings: Embedding::zeros(config.size("type_vocab_size")?, hidden_size, dtype),
        norm,
    };
    let layers = vec![layer; config.size_up_to("num_hidden_layers", MAX_LAYERS)?];
    Ok(Bert { embeddings, layers, hidden_size }.into())
}

impl Architecture for Bert {
    fn hidden_size(&self) -> usize {
        self.hidden_size
    }

    fn states(&self) -> Vec<LayerState> {
        vec![LayerState::default(); self.layers.len()]
    }

    fn forward(&self, tokens: &Array, pass: &mut Pass) -> Array {
        let Embeddings { word_embeddings, position_embeddings, token_type_embeddings, norm } = &self.embeddings;
        // A single text is all of the first type.
        let first_type = token_type_embeddings.forward(&tokens.zeros_like());
        let mut x = norm.forward(&(word_embeddings.forward(tokens) + first_type + position_embeddings.forward(pass)));
        for (index, layer) in self.layers.iter().enumerate() {
            x = pass.layer(index, &x, |x, cache| layer.forward(x, cache));
        }
        x
    }

    fn final_norm(&self, hidden: &Array) -> Array {
        hidden.clone()
    }

    fn lm_head(&self, _: &Array) -> Option<Array> {
        None
    }
}

impl EncoderLayer {
    fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let heads = |projection: &Linear| split_heads(&projection.forward(x), self.head_dim);
        let [q, k, v] = [&self.q_proj, &self.k_proj, &self.v_proj].map(heads);
        let attended = merge_heads(&cache.attend(&q, &k, &v, &AttentionOptions::new()));
        let x = self.attention_output.forward(&attended, x);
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

fn sanitize_gguf(tensors: &mut Tensors, config: &Config) -> Result<()> {
    tensors.rename(|name| name.replace("model.layers.", "encoder.layer.").replace("self_attn.", "attention.self."));
    tensors.split("qkv_proj", &["query", "key", "value"], |_| config.size("hidden_size"))
}
