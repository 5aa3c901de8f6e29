//! Qwen4's dense text model: Qwen3.5's mixers between several gated residual streams, with attention only to the blocks
//! of tokens that an indexer chooses.

use ferrofuse::fast::{self, AttentionOptions};
use ferrofuse::{Array, DType, s, shape};
use ferrofuse_nn::{Embedding, Linear, Module, RmsNorm};

use super::{qwen3, qwen3_5};
use crate::architecture::{Architecture, Decoder, Family};
use crate::blocks::{Activation, Attention, DeltaNet, MAX_TAPS, Mlp, Rope, Rotated, Sizes, split_heads};
use crate::cache::{LayerCache, LayerState, Pass};
use crate::checkpoint::{Config, MAX_HEAD_SIZE, MAX_LAYERS};
use crate::{Error, Result};

const LINEAR: &str = "linear_attention";
const MAX_STREAMS: usize = 64;

pub(super) const FAMILY: Family = Family {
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
        ("indexer_n_heads", 16),
        ("indexer_kv_heads", 1),
        ("indexer_head_dim", 256),
        ("indexer_budget", 2048),
        ("indexer_compress_ratio", 4),
    ],
    prepare,
    // The multi-token prediction head.
    ignored_modules: &["mtp"],
    ..Family::new("qwen4", build)
};

#[derive(Clone, Module)]
struct Qwen4 {
    #[module(name = "model.embed_tokens")]
    embed_tokens: Embedding,
    #[module(name = "model.layers")]
    layers: Vec<Block>,
    #[module(name = "model.hyper_connection_mixer")]
    mixer: Reader,
    lm_head: Option<Linear>,
}

#[derive(Clone, Module)]
struct Block {
    attn_hyper_connection: Connection,
    #[module(flatten)]
    mixer: Mixer,
    mlp_hyper_connection: Connection,
    mlp: Mlp,
}

#[derive(Clone, Module)]
#[allow(clippy::large_enum_variant, reason = "there is one for each layer")]
enum Mixer {
    DeltaNet(#[module(name = "linear_attn")] DeltaNet),
    Indexed(#[module(name = "self_attn")] Attention, #[module(name = "self_attn.indexer")] Indexer),
}

/// Makes one input of the streams, `[batch, tokens, streams × width]`: their mean, normalised and gated by channel.
#[derive(Clone, Module)]
struct Reader {
    #[module(name = "hc_norm.weight")]
    norm: Array,
    input_mix_weight_down: Linear,
    input_mix_weight_up: Linear,
    #[module(setting)]
    streams: usize,
    #[module(setting)]
    eps: f32,
}

/// How a sublayer reads the streams, and how much of its output each of them gets.
#[derive(Clone, Module)]
struct Connection {
    #[module(flatten)]
    reader: Reader,
    block_inject_weight: Linear,
}

/// Scores blocks of tokens by the mean of their keys.
#[derive(Clone, Module)]
struct Indexer {
    index_qk_proj: Linear,
    q_layernorm: RmsNorm,
    k_layernorm: RmsNorm,
    rope: Rope,
    #[module(setting)]
    size: usize,
    /// The tokens in a block.
    #[module(setting)]
    block: usize,
    /// How many blocks a query gets.
    #[module(setting)]
    count: usize,
}

fn prepare(config: &mut Config) -> Result<()> {
    let (layers, interval) =
        (config.size_up_to("num_hidden_layers", MAX_LAYERS)?, config.size("full_attention_interval")?);
    let kind = |number: usize| if number.is_multiple_of(interval) { "indexed_attention" } else { LINEAR };
    config.set_default("layer_types", Vec::from_iter((1..=layers).map(kind)));
    Ok(())
}

fn build(config: &Config, dtype: DType) -> Result<Decoder> {
    let sizes = &Sizes { zero_centered_norms: true, ..Sizes::read_rotating(config, dtype, Rotated::Share(1.0))? };
    let (streams, rank) = (config.size_up_to("hc_count", MAX_STREAMS)?, config.size("hc_lowrank")?);
    let reader = Reader {
        norm: Array::zeros(&[streams * sizes.width], dtype),
        input_mix_weight_down: sizes.linear(streams * sizes.width, rank),
        input_mix_weight_up: sizes.linear(rank, streams * sizes.width),
        streams,
        eps: sizes.eps,
    };
    let connection =
        Connection { reader: reader.clone(), block_inject_weight: sizes.linear(streams * sizes.width, streams) };
    let kinds: Vec<String> = config.required("layer_types")?;
    let layer = |layer: usize| {
        let mixer = match kinds.get(layer).map(String::as_str) {
            Some(LINEAR) => Mixer::DeltaNet(delta_net(config, sizes)?),
            Some("indexed_attention" | "full_attention") => {
                Mixer::Indexed(qwen3_5::gated_attention(config, sizes)?, Indexer::new(config, sizes)?)
            }
            _ => return Err(Error::config("layer_types", format!("has no kind of this family for layer {layer}"))),
        };
        let mlp = qwen3::mlp(config, sizes)?;
        Ok(Block { attn_hyper_connection: connection.clone(), mixer, mlp_hyper_connection: connection.clone(), mlp })
    };
    let network = Qwen4 {
        embed_tokens: Embedding::zeros(sizes.vocabulary, sizes.width, dtype),
        layers: (0..sizes.layers).map(layer).collect::<Result<_>>()?,
        mixer: reader,
        lm_head: (!sizes.tied).then(|| sizes.linear(sizes.width, sizes.vocabulary)),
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
        self.mixer.norm.dim(0) / self.mixer.streams
    }

    /// Each layer has two: its mixer's, and its indexer's.
    fn states(&self) -> Vec<LayerState> {
        let states = |layer: &Block| match &layer.mixer {
            Mixer::DeltaNet(delta_net) => [delta_net.state(), LayerState::default()],
            Mixer::Indexed(attention, indexer) => [attention.state().unquantized(), indexer.state()],
        };
        self.layers.iter().flat_map(states).collect()
    }

    fn forward(&self, tokens: &Array, pass: &mut Pass) -> Array {
        let embedded = self.embed_tokens.forward(tokens).expand_dims(2);
        let copies = embedded.broadcast_to(&[tokens.dim(0), tokens.dim(1), self.mixer.streams, self.width()]);
        let first = copies.reshape(shape![tokens.dim(0), tokens.dim(1), -1]);
        let last = self.layers.iter().enumerate().fold(first, |x, (index, layer)| layer.forward(&x, pass, 2 * index));
        self.mixer.mix(&self.mixer.normalise(&last))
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
    fn forward(&self, streams: &Array, pass: &mut Pass, state: usize) -> Array {
        let read = self.attn_hyper_connection.read(streams);
        let chosen = match &self.mixer {
            Mixer::DeltaNet(_) => None,
            Mixer::Indexed(_, indexer) => Some(pass.layer(state + 1, &read.0, |x, cache| indexer.forward(x, cache))),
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

/// The streams, each with its share of an output.
fn added(streams: &Array, output: &Array, shares: &Array) -> Array {
    streams + (output.expand_dims(2) * shares.expand_dims(3)).reshape(streams.shape())
}

impl Reader {
    fn apart(&self, x: &Array) -> Array {
        x.reshape(shape![x.dim(0), x.dim(1), self.streams, -1])
    }

    /// Each stream by itself.
    fn normalise(&self, streams: &Array) -> Array {
        let wide = self.apart(streams).astype(DType::F32);
        let unit = (wide.square().sum_keepdims(-1) / wide.dim(3) as f32 + self.eps).rsqrt() * wide;
        (unit.reshape(streams.shape()) * (self.norm.astype(DType::F32) + 1.0)).astype(streams.dtype())
    }

    fn mix(&self, normalised: &Array) -> Array {
        let count = self.streams as f32;
        let hidden = Activation::Silu.apply(&(self.input_mix_weight_down.forward(normalised) / count));
        self.apart(&(self.input_mix_weight_up.forward(&hidden).sigmoid() * normalised)).sum(2) / count
    }
}

impl Connection {
    /// The sublayer's input, and each stream's share of its output.
    fn read(&self, streams: &Array) -> (Array, Array) {
        let normalised = self.reader.normalise(streams);
        let shares = (self.block_inject_weight.forward(&normalised) / self.reader.streams as f32).sigmoid() * 2.0;
        (self.reader.mix(&normalised), shares)
    }
}

impl Indexer {
    fn new(config: &Config, sizes: &Sizes) -> Result<Indexer> {
        let (size, block) = (
            config.size_up_to("indexer_head_dim", MAX_HEAD_SIZE)?,
            config.size_up_to("indexer_compress_ratio", MAX_TAPS)?,
        );
        if size < sizes.rope.0.dims() {
            return Err(Error::config("indexer_head_dim", "is less than the channels that are rotated"));
        }
        if sizes.rope.0.length_class(i32::MAX as usize) > 0 {
            return Err(Error::config(
                "rope_type",
                "changes with the length, which this family's indexer cannot follow",
            ));
        }
        let heads = config.size("indexer_n_heads")? + config.size_up_to("indexer_kv_heads", 1)?;
        Ok(Indexer {
            index_qk_proj: sizes.linear(sizes.width, heads * size),
            q_layernorm: sizes.norm(size),
            k_layernorm: sizes.norm(size),
            rope: sizes.rope.clone(),
            size,
            block,
            count: config.size("indexer_budget")? / config.divisor("indexer_compress_ratio", "indexer_budget")?,
        })
    }

    /// Each token keeps the key of the block that would end with it, rotated by that block's first position.
    fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let projected = self.index_qk_proj.forward(x);
        let queries = projected.dim(2) - self.size;
        let q = self.q_layernorm.forward(&split_heads(&projected.slice(s![.., .., ..queries]), self.size));
        let mean = x.device().scope(|| Array::ones(&[self.size, self.block], DType::F32)) / self.block as f32;
        let k = self.k_layernorm.forward(&cache.convolve(&projected.slice(s![.., .., queries..]), &mean));
        let k = fast::rope(&k.expand_dims(1), (cache.positions() + 1 - self.block).maximum(0), &self.rope.0);
        let q = self.rope.forward(&q, cache);
        cache.choose_blocks(&q, &k, self.block, self.count)
    }

    fn state(&self) -> LayerState {
        LayerState::default()
            .attention(1, self.size, self.size, None)
            .keys_as_values()
            .unquantized()
            .convolution(self.block, self.size)
    }
}
