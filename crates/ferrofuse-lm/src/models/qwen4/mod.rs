//! The text models of Qwen4 and Qwen3.8-Flash-Next: Qwen3.5's mixers between several gated residual streams, with
//! attention only to the blocks of tokens that an indexer chooses. Those with experts may have a table of n-grams.

mod files;
mod indexer;
mod ngrams;
mod streams;

use ferrofuse::fast::AttentionOptions;
use ferrofuse::{Array, DType, shape};
use ferrofuse_nn::{Embedding, Linear, Module};

use self::indexer::Indexer;
use self::ngrams::{History, PerLayerEmbedding};
use self::streams::{Connection, Reader, added};
use super::{qwen3, qwen3_5, qwen3_vision};
use crate::architecture::{Architecture, Decoder, Export, Family};
use crate::blocks::{Attention, DeltaNet, FeedForward, MAX_TAPS, MixtureOfExperts, Rotated, Sizes};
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
    prepare: |config| prepare_with_indexer(config, 16),
    // The multi-token prediction head.
    ignored_modules: &["mtp"],
    tower: Some(qwen3_vision::TOWER),
    ..Family::new("qwen4", build_dense)
};

/// Its config must give the indexer's sizes.
pub(super) const FLASH_NEXT: Family = Family {
    model_type: "qwen4_exp",
    build: build_with_experts,
    prepare: |config| {
        *config = config.with_defaults(WITH_EXPERTS);
        files::prepare(config)
    },
    sanitize: files::check_tables,
    gguf: Some(files::GGUF),
    export: Export { config: files::export_config, ..Export::PLAIN },
    ..DENSE
};

pub(super) const SPARSE: Family = Family {
    model_type: "qwen4_moe",
    prepare: |config| {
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
    layers: Vec<Block>,
    #[module(name = "model.hyper_connection_mixer")]
    mixer: Reader,
    lm_head: Option<Linear>,
    /// There is one if any layer has a table of n-grams.
    #[module(setting)]
    history: Option<History>,
    /// The tokens of a block that the indexers score.
    #[module(setting)]
    block: usize,
    #[module(setting)]
    width: usize,
}

#[derive(Clone, Module)]
struct Block {
    /// Only beside a Gated DeltaNet.
    ple: Option<PerLayerEmbedding>,
    attn_hyper_connection: Connection,
    #[module(flatten)]
    mixer: Mixer,
    mlp_hyper_connection: Connection,
    mlp: FeedForward,
}

#[derive(Clone, Module)]
#[allow(clippy::large_enum_variant, reason = "there is one for each layer")]
enum Mixer {
    DeltaNet(#[module(name = "linear_attn")] DeltaNet),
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
    files::prepare(config)
}

fn sizes(config: &Config, dtype: DType) -> Result<Sizes> {
    let sizes = Sizes::read_rotating(config, dtype, Rotated::Share(1.0))?;
    Ok(Sizes { zero_centered_norms: true, rope: sizes.rope.with_sections(config, qwen3_5::DEFAULT_SECTIONS)?, ..sizes })
}

fn build_dense(config: &Config, dtype: DType) -> Result<Decoder> {
    let sizes = &sizes(config, dtype)?;
    build(config, sizes, qwen3::mlp(config, sizes)?.into(), &[])
}

fn build_with_experts(config: &Config, dtype: DType) -> Result<Decoder> {
    let (sizes, shared_size) = (&sizes(config, dtype)?, config.size("shared_expert_intermediate_size")?);
    let experts = MixtureOfExperts::new(config, sizes, config.optional("norm_topk_prob")?.unwrap_or(true))?;
    let mlp = FeedForward::Sparse(experts.with_shared_expert(sizes, shared_size));
    build(config, sizes, mlp, &files::layers_with_tables(config)?)
}

fn build(config: &Config, sizes: &Sizes, mlp: FeedForward, with_tables: &[usize]) -> Result<Decoder> {
    let streams = config.size_up_to("hc_count", MAX_STREAMS)?;
    let reader = Reader::new(sizes, streams, config.size("hc_lowrank")?);
    let connection = Connection::new(sizes, reader.clone());
    let history = (!with_tables.is_empty()).then(|| History::read(config)).transpose()?;
    let kinds: Vec<String> = config.required("layer_types")?;
    let layer = |layer: usize| {
        let mixer = match kinds.get(layer).map(String::as_str) {
            Some(LINEAR) => Mixer::DeltaNet(delta_net(config, sizes)?),
            Some("indexed_attention" | "full_attention") => {
                Mixer::Indexed(qwen3_5::gated_attention(config, sizes)?, Indexer::new(config, sizes)?)
            }
            _ => return Err(Error::config("layer_types", format!("has no kind of this family for layer {layer}"))),
        };
        let history = history.filter(|_| with_tables.contains(&layer));
        Ok(Block {
            ple: history.map(|history| PerLayerEmbedding::new(config, sizes, streams, history)).transpose()?,
            attn_hyper_connection: connection.clone(),
            mixer,
            mlp_hyper_connection: connection.clone(),
            mlp: mlp.clone(),
        })
    };
    let network = Qwen4 {
        embed_tokens: Embedding::zeros(sizes.vocabulary, sizes.width, sizes.dtype),
        layers: (0..sizes.layers).map(layer).collect::<Result<_>>()?,
        mixer: reader,
        lm_head: (!sizes.tied).then(|| sizes.linear(sizes.width, sizes.vocabulary)),
        history,
        block: config.size_up_to("indexer_compress_ratio", MAX_TAPS)?,
        width: sizes.width,
    };
    Ok(network.into())
}

fn delta_net(config: &Config, sizes: &Sizes) -> Result<DeltaNet> {
    match config.optional::<String>("output_gate_type")?.as_deref() {
        None | Some("silu") => DeltaNet::new(config, sizes),
        Some("sigmoid") => Ok(DeltaNet::new(config, sizes)?.gated_by_sigmoid()),
        Some(other) => Err(Error::config("output_gate_type", format!("is `{other}`, and not `silu` or `sigmoid`"))),
    }
}

impl Architecture for Qwen4 {
    fn width(&self) -> usize {
        self.width
    }

    /// Each layer has two: its mixer's, and its indexer's or its table's. Then come the earlier positions, and the history.
    fn states(&self) -> Vec<LayerState> {
        let states = |layer: &Block| match &layer.mixer {
            Mixer::DeltaNet(delta_net) => {
                [delta_net.state(), layer.ple.as_ref().map(PerLayerEmbedding::state).unwrap_or_default()]
            }
            Mixer::Indexed(attention, indexer) => [attention.state().unquantized(), indexer.state()],
        };
        let earlier_positions = LayerState::earlier_positions(self.block - 1);
        self.layers
            .iter()
            .flat_map(states)
            .chain([earlier_positions])
            .chain(self.history.map(|history| history.state()))
            .collect()
    }

    fn forward(&self, tokens: &Array, pass: &mut Pass) -> Array {
        let last = 2 * self.layers.len();
        let block_starts = pass.layer(last, tokens, |_, cache| cache.earlier_positions(self.block - 1));
        let history = self.history.map_or_else(Vec::new, |history| {
            pass.layer(last + 1, tokens, |tokens, cache| history.forward(tokens, cache))
        });
        let embedded = pass.with_images(&self.embed_tokens.forward(tokens)).expand_dims(2);
        let copies = embedded.broadcast_to(&[tokens.dim(0), tokens.dim(1), self.mixer.streams(), self.width]);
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

    fn head(&self, normalised: &Array) -> Option<Array> {
        Some(
            self.lm_head
                .as_ref()
                .map_or_else(|| self.embed_tokens.as_linear(normalised), |head| head.forward(normalised)),
        )
    }
}

impl Block {
    fn forward(&self, streams: &Array, block_starts: &Array, pass: &mut Pass, state: usize) -> Array {
        let read = self.attn_hyper_connection.read(streams);
        let chosen = match &self.mixer {
            Mixer::DeltaNet(_) => None,
            Mixer::Indexed(_, indexer) => {
                Some(pass.layer(state + 1, &read.0, |x, cache| indexer.forward(x, block_starts, cache)))
            }
        };
        pass.layer(state, &(streams.clone(), read), |(streams, (input, shares)), cache| {
            let mixed = match (&self.mixer, &chosen) {
                (Mixer::DeltaNet(delta_net), _) => delta_net.forward(input, cache),
                (Mixer::Indexed(attention, _), None) => attention.forward(input, cache),
                (Mixer::Indexed(attention, indexer), Some(chosen)) => {
                    attention.forward_by(input, cache, |cache, qkv| {
                        cache.attend_to_blocks(qkv, chosen, indexer.block, &AttentionOptions::new())
                    })
                }
            };
            let streams = added(streams, &mixed, shares);
            let (input, shares) = self.mlp_hyper_connection.read(&streams);
            added(&streams, &self.mlp.forward(&input), &shares)
        })
    }
}
