//! The text models of Qwen4 and Qwen3.8-Flash-Next: Qwen3.5's mixers with hyper-connections (several gated residual
//! streams), with attention only to the blocks of tokens that an indexer chooses. Those with experts may have a table
//! of n-grams.

mod checkpoint;
mod indexer;
mod ngrams;
mod streams;

use ferrofuse::fast::AttentionOptions;
use ferrofuse::{Array, DType, shape};
use ferrofuse_nn::{Embedding, Linear, Module};

use self::indexer::Indexer;
use self::ngrams::{History, PerLayerEmbedding};
use self::streams::{HyperConnection, StreamMixer, inject};
use super::{qwen3, qwen3_5, qwen3_vision};
use crate::architecture::{Architecture, Decoder, Export, Family};
use crate::blocks::{Attention, FeedForward, GatedDeltaNet, MAX_TAPS, ModelArgs, SparseMoeBlock};
use crate::cache::{LayerState, Pass};
use crate::checkpoint::Config;
use crate::{Error, Result};

const LINEAR: &str = "linear_attention";
/// The tokens of a block that the indexer scores.
const DEFAULT_BLOCK: usize = 4;
const MAX_STREAMS: usize = 64;

pub(super) const DENSE: Family = Family {
    defaults: &[
        ("vocab_size", 248_320),
        ("hidden_size", 2048),
        ("intermediate_size", 12_288),
        ("num_hidden_layers", 40),
        ("num_attention_heads", 16),
        ("num_key_value_heads", 2),
        ("max_position_embeddings", 32_768),
        ("head_dim", 256),
        ("full_attention_interval", 4),
        ("linear_conv_kernel_dim", 4),
        ("linear_key_head_dim", 128),
        ("linear_value_head_dim", 128),
        ("linear_num_key_heads", 16),
        ("linear_num_value_heads", 32),
        ("hc_count", 4),
        ("hc_lowrank", 320),
    ],
    prepare_config: |config| prepare_with_indexer(config, 16),
    // The multi-token prediction head.
    ignored_modules: &["mtp"],
    vision: Some(qwen3_vision::TOWER),
    ..Family::new("qwen4", build_dense)
};

/// Its config must give the indexer's sizes.
pub(super) const FLASH_NEXT: Family = Family {
    model_type: "qwen4_exp",
    build: build_with_experts,
    prepare_config: |config| {
        *config = config.with_defaults(WITH_EXPERTS);
        checkpoint::prepare_config(config)
    },
    sanitize: checkpoint::check_tables,
    gguf: Some(checkpoint::GGUF),
    export: Export { config: checkpoint::export_config, ..Export::DEFAULT },
    ..DENSE
};

pub(super) const MOE: Family = Family {
    model_type: "qwen4_moe",
    prepare_config: |config| {
        *config = config.with_defaults(WITH_EXPERTS);
        prepare_with_indexer(config, 4)
    },
    gguf: None,
    ..FLASH_NEXT
};

/// The defaults that both kinds with experts add.
const WITH_EXPERTS: &[(&str, usize)] = &[
    ("moe_intermediate_size", 512),
    ("shared_expert_intermediate_size", 512),
    ("num_experts", 512),
    ("num_experts_per_tok", 10),
    ("ple_conv_kernel_size", 4),
    ("ngram_size", 3),
    ("heads_per_ngram", 8),
    ("split_ngram_parts", 512),
];

#[derive(Clone, Module)]
struct Qwen4 {
    #[module(name = "model.embed_tokens")]
    embed_tokens: Embedding,
    #[module(name = "model.layers")]
    layers: Vec<DecoderLayer>,
    #[module(name = "model.hyper_connection_mixer")]
    mixer: StreamMixer,
    lm_head: Option<Linear>,
    /// There is one if any layer has a table of n-grams.
    #[module(setting)]
    history: Option<History>,
    /// The tokens of a block that the indexers score.
    #[module(setting)]
    block: usize,
    #[module(setting)]
    hidden_size: usize,
}

#[derive(Clone, Module)]
struct DecoderLayer {
    /// Only in a Gated DeltaNet layer.
    ple: Option<PerLayerEmbedding>,
    attn_hyper_connection: HyperConnection,
    #[module(flatten)]
    mixer: Mixer,
    mlp_hyper_connection: HyperConnection,
    mlp: FeedForward,
}

#[derive(Clone, Module)]
#[allow(clippy::large_enum_variant, reason = "there is one for each layer")]
enum Mixer {
    DeltaNet(#[module(name = "linear_attn")] GatedDeltaNet),
    Indexed(#[module(name = "self_attn")] Attention, #[module(name = "self_attn.indexer")] Indexer),
}

fn prepare_with_indexer(config: &mut Config, heads: usize) -> Result<()> {
    *config = config.with_defaults(&[
        ("indexer_n_heads", heads),
        ("indexer_kv_heads", 1),
        ("indexer_head_dim", 256),
        ("indexer_budget", 2048),
        ("indexer_compress_ratio", DEFAULT_BLOCK),
    ]);
    checkpoint::prepare_config(config)
}

fn model_args(config: &Config, dtype: DType) -> Result<ModelArgs> {
    let args = ModelArgs::from_config_with_partial_rope(config, dtype, 1.0)?;
    Ok(ModelArgs { zero_centered_norms: true, rope: args.rope.with_mrope(config, qwen3_5::DEFAULT_SECTIONS)?, ..args })
}

fn build_dense(config: &Config, dtype: DType) -> Result<Decoder> {
    let args = &model_args(config, dtype)?;
    build(config, args, qwen3::mlp(config, args)?.into(), &[])
}

fn build_with_experts(config: &Config, dtype: DType) -> Result<Decoder> {
    let (args, shared_size) = (&model_args(config, dtype)?, config.size("shared_expert_intermediate_size")?);
    let experts = SparseMoeBlock::new(config, args, config.optional("norm_topk_prob")?.unwrap_or(true))?;
    let mlp = FeedForward::Sparse(experts.with_shared_expert(args, shared_size));
    build(config, args, mlp, &checkpoint::layers_with_tables(config)?)
}

fn build(config: &Config, args: &ModelArgs, mlp: FeedForward, with_tables: &[usize]) -> Result<Decoder> {
    let streams = config.size_up_to("hc_count", MAX_STREAMS)?;
    let stream_mixer = StreamMixer::new(args, streams, config.size("hc_lowrank")?);
    let connection = HyperConnection::new(args, stream_mixer.clone());
    let history = (!with_tables.is_empty()).then(|| History::read(config)).transpose()?;
    let kinds: Vec<String> = config.required("layer_types")?;
    let layer = |layer: usize| {
        let mixer = match kinds.get(layer).map(String::as_str) {
            Some(LINEAR) => Mixer::DeltaNet(delta_net(config, args)?),
            Some("indexed_attention" | "full_attention") => {
                Mixer::Indexed(qwen3_5::gated_attention(config, args)?, Indexer::new(config, args)?)
            }
            _ => return Err(Error::config("layer_types", format!("has no kind of this family for layer {layer}"))),
        };
        let history = history.filter(|_| with_tables.contains(&layer));
        Ok(DecoderLayer {
            ple: history.map(|history| PerLayerEmbedding::new(config, args, streams, history)).transpose()?,
            attn_hyper_connection: connection.clone(),
            mixer,
            mlp_hyper_connection: connection.clone(),
            mlp: mlp.clone(),
        })
    };
    let network = Qwen4 {
        embed_tokens: Embedding::zeros(args.vocab_size, args.hidden_size, args.dtype),
        layers: (0..args.num_hidden_layers).map(layer).collect::<Result<_>>()?,
        mixer: stream_mixer,
        lm_head: (!args.tie_word_embeddings).then(|| args.linear(args.hidden_size, args.vocab_size)),
        history,
        block: config.size_up_to("indexer_compress_ratio", MAX_TAPS)?,
        hidden_size: args.hidden_size,
    };
    Ok(network.into())
}

fn delta_net(config: &Config, args: &ModelArgs) -> Result<GatedDeltaNet> {
    match config.optional::<String>("output_gate_type")?.as_deref() {
        None | Some("silu") => GatedDeltaNet::new(config, args),
        Some("sigmoid") => Ok(GatedDeltaNet::new(config, args)?.with_sigmoid_gate()),
        Some(other) => Err(Error::config("output_gate_type", format!("is `{other}`, and not `silu` or `sigmoid`"))),
    }
}

impl Architecture for Qwen4 {
    fn hidden_size(&self) -> usize {
        self.hidden_size
    }

    /// Each layer has two: its mixer's, and its indexer's or its table's. Then come the earlier positions, and the
    /// history.
    fn states(&self) -> Vec<LayerState> {
        let states = |layer: &DecoderLayer| match &layer.mixer {
            Mixer::DeltaNet(delta_net) => {
                [delta_net.state(), layer.ple.as_ref().map(PerLayerEmbedding::state).unwrap_or_default()]
            }
            Mixer::Indexed(attention, indexer) => [attention.state().unquantized(), indexer.state()],
        };
        let earlier_positions = LayerState::earlier_positions(self.block - 1);
        let mut all: Vec<LayerState> = self.layers.iter().flat_map(states).collect();
        all.push(earlier_positions);
        all.extend(self.history.map(|history| history.state()));
        all
    }

    fn forward(&self, tokens: &Array, pass: &mut Pass) -> Array {
        let last = 2 * self.layers.len();
        let block_starts = pass.layer(last, tokens, |_, cache| cache.earlier_positions(self.block - 1));
        let history = self.history.map_or_else(Vec::new, |history| {
            pass.layer(last + 1, tokens, |tokens, cache| history.forward(tokens, cache))
        });
        let embedded = pass.with_images(&self.embed_tokens.forward(tokens)).expand_dims(2);
        let copies = embedded.broadcast_to(&[tokens.dim(0), tokens.dim(1), self.mixer.streams(), self.hidden_size]);
        let mut streams = copies.reshape(shape![tokens.dim(0), tokens.dim(1), -1]);
        for (index, layer) in self.layers.iter().enumerate() {
            if let Some(ple) = &layer.ple {
                let inputs = (streams, ple.ple_embedding.forward(&history));
                streams = pass.layer(2 * index + 1, &inputs, |(x, embedded), cache| ple.forward(x, embedded, cache));
            }
            streams = layer.forward(&streams, &block_starts, pass, 2 * index);
        }
        self.mixer.mix(&self.mixer.hc_norm.forward(&streams))
    }

    fn final_norm(&self, hidden: &Array) -> Array {
        hidden.clone()
    }

    fn lm_head(&self, normed: &Array) -> Option<Array> {
        Some(match &self.lm_head {
            Some(head) => head.forward(normed),
            None => self.embed_tokens.as_linear(normed),
        })
    }
}

impl DecoderLayer {
    fn forward(&self, streams: &Array, block_starts: &Array, pass: &mut Pass, state: usize) -> Array {
        let (input, inject_weights) = self.attn_hyper_connection.read(streams);
        let chosen = match &self.mixer {
            Mixer::DeltaNet(_) => None,
            Mixer::Indexed(_, indexer) => {
                Some(pass.layer(state + 1, &input, |x, cache| indexer.forward(x, block_starts, cache)))
            }
        };
        pass.layer(state, &(streams.clone(), input, inject_weights), |(streams, input, inject_weights), cache| {
            let mixed = match (&self.mixer, &chosen) {
                (Mixer::DeltaNet(delta_net), _) => delta_net.forward(input, cache),
                (Mixer::Indexed(attention, _), None) => attention.forward(input, cache),
                (Mixer::Indexed(attention, indexer), Some(chosen)) => {
                    attention.forward_with(input, cache, &|cache, qkv| {
                        cache.attend_to_blocks(qkv, chosen, indexer.block, &AttentionOptions::new())
                    })
                }
            };
            let streams = inject(streams, &mixed, inject_weights);
            let (input, inject_weights) = self.mlp_hyper_connection.read(&streams);
            inject(&streams, &self.mlp.forward(&input), &inject_weights)
        })
    }
}
