//! Inkling 2's text model. Its layers attend over the outputs of earlier blocks of layers, in place of one residual
//! stream. In a looped model the middle layers run several times, each time with a state of its own.

mod attention;
mod checkpoint;
mod gguf;
mod layer;
mod stream;

use std::ops::Range;

use ferrofuse::{Array, DType, s};
use ferrofuse_nn::{Embedding, Linear, Module, RmsNorm};

use self::layer::DecoderLayer;
use self::stream::Stream;
use crate::architecture::{Architecture, Decoder, Export, Family};
use crate::blocks::ModelArgs;
use crate::cache::{LayerState, Pass};
use crate::checkpoint::Config;
use crate::gguf::GgufLayout;
use crate::{Error, Result};

const BLOCK: &str = "n_layers_per_attn_res_block";
const MAX_ITERATIONS: usize = 16;

pub(super) const FAMILY: Family = Family {
    defaults: &[
        ("hidden_size", 4608),
        ("num_hidden_layers", 48),
        ("num_attention_heads", 48),
        ("swa_num_attention_heads", 48),
        ("log_scaling_n_floor", 128_000),
        ("moe_intermediate_size", 2304),
        ("n_routed_experts", 384),
    ],
    prepare_config: checkpoint::prepare_config,
    ignored_modules: &["mtp", "markov_head", "nextn_predict"],
    sanitize: checkpoint::sanitize,
    gguf: Some(gguf::LAYOUT),
    export: Export { fuses_experts: true, nests_adapters: true, tensor: checkpoint::export_tensor, ..Export::DEFAULT },
    ..Family::new("inkling2", |config, dtype| build(config, dtype, false))
};

pub(super) const LOOPED: Family = Family {
    model_type: "inkling2_loop",
    build: |config, dtype| build(config, dtype, true),
    defaults: &[
        ("hidden_size", 2304),
        ("num_hidden_layers", 24),
        ("num_attention_heads", 24),
        ("swa_num_attention_heads", 24),
        ("log_scaling_n_floor", 8192),
        ("moe_intermediate_size", 1152),
        ("n_routed_experts", 128),
        ("loop_layer_index_start", 6),
        ("loop_layer_index_end", 18),
        ("loop_num_passes", 3),
        ("loop_gate_rank", 64),
    ],
    gguf: Some(GgufLayout { architecture: "inkling2_loop", ..gguf::LAYOUT }),
    ..FAMILY
};

#[derive(Clone, Module)]
struct Inkling {
    #[module(name = "model.embed_tokens")]
    embed_tokens: Embedding,
    #[module(name = "model.embed_tokens.embed_norm")]
    embed_norm: RmsNorm,
    #[module(name = "model.layers")]
    layers: Vec<DecoderLayer>,
    #[module(name = "model")]
    repeated: Option<Loop>,
    #[module(name = "model.final_input.query")]
    final_query: Array,
    #[module(name = "model.norm")]
    norm: RmsNorm,
    lm_head: Linear,
    #[module(setting)]
    final_logit_softcapping: f32,
}

/// Layers that run again, with messages from what they made the time before.
#[derive(Clone, Module)]
struct Loop {
    /// `[2 × layers, hidden_size]`: for each layer, the queries that make the messages to its queries and to its
    /// experts.
    #[module(name = "middle_cycle_cross_pass_queries")]
    queries: Array,
    /// The same for its keys and its values.
    #[module(name = "middle_cycle_cross_pass_kv_queries")]
    kv_queries: Array,
    #[module(setting)]
    layers: Range<usize>,
    #[module(setting)]
    iterations: usize,
}

fn build(config: &Config, dtype: DType, is_looped: bool) -> Result<Decoder> {
    let args = &ModelArgs::from_config(config, dtype)?;
    let repeated = is_looped.then(|| Loop::new(config, args)).transpose()?;
    let repeats = |layer| repeated.as_ref().is_some_and(|repeated| repeated.layers.contains(&layer));
    let layers = (0..args.num_hidden_layers).map(|layer| DecoderLayer::new(config, args, layer, repeats(layer)));
    let network = Inkling {
        embed_tokens: Embedding::zeros(args.vocab_size, args.hidden_size, dtype),
        embed_norm: args.norm(args.hidden_size),
        layers: layers.collect::<Result<_>>()?,
        repeated,
        final_query: Array::zeros(&[args.hidden_size], DType::F32),
        norm: args.norm(args.hidden_size),
        lm_head: args.linear(args.hidden_size, args.vocab_size),
        final_logit_softcapping: config.positive("final_logit_softcapping")?.unwrap_or(30.0),
    };
    Ok(network.into())
}

impl Loop {
    fn new(config: &Config, args: &ModelArgs) -> Result<Loop> {
        let boundary = |field, most| match config.size_up_to(field, most)? {
            layer if layer.is_multiple_of(config.size(BLOCK)?) => Ok(layer),
            layer => Err(Error::config(field, format!("is {layer}, which is no multiple of `{BLOCK}`"))),
        };
        let end = boundary("loop_layer_index_end", args.num_hidden_layers)?;
        let layers = boundary("loop_layer_index_start", end - 1)?..end;
        let queries = Array::zeros(&[2 * layers.len(), args.hidden_size], DType::F32);
        let iterations = config.size_up_to("loop_num_passes", MAX_ITERATIONS)?;
        Ok(Loop { kv_queries: queries.clone(), queries, layers, iterations })
    }

    /// A layer's queries for the messages to its queries, keys, values and experts.
    fn queries_of(&self, layer: usize) -> [Array; 4] {
        let first = 2 * (layer - self.layers.start);
        let rows = |queries: &Array| [first, first + 1].map(|row| queries.slice(s![row]));
        let ([of_queries, of_experts], [of_keys, of_values]) = (rows(&self.queries), rows(&self.kv_queries));
        [of_queries, of_keys, of_values, of_experts]
    }
}

impl Inkling {
    /// The layers in the loop, and how often they run.
    fn schedule(&self) -> (Range<usize>, usize) {
        let count = self.layers.len();
        self.repeated.as_ref().map_or((count..count, 1), |repeated| (repeated.layers.clone(), repeated.iterations))
    }
}

impl Architecture for Inkling {
    fn hidden_size(&self) -> usize {
        self.final_query.dim(0)
    }

    fn states(&self) -> Vec<LayerState> {
        let (core, iterations) = self.schedule();
        let order =
            (0..core.start).chain((0..iterations).flat_map(|_| core.clone())).chain(core.end..self.layers.len());
        order.flat_map(|layer| self.layers[layer].states()).collect()
    }

    fn forward(&self, tokens: &Array, pass: &mut Pass) -> Array {
        let ((core, iterations), mut state) = (self.schedule(), 0);
        let mut run = |layers: Range<usize>, start: &Stream, earlier: Option<&Stream>| {
            let mut stream = start.clone();
            for layer in layers {
                let from_loop = earlier.zip(self.repeated.as_ref());
                let messages =
                    from_loop.map(|(earlier, repeated)| repeated.queries_of(layer).map(|query| earlier.read(&query)));
                stream = self.layers[layer].forward(stream, messages, pass, state);
                state += DecoderLayer::STATES;
            }
            stream
        };
        let embedded = self.embed_norm.forward(&self.embed_tokens.forward(tokens));
        let before = run(0..core.start, &Stream { blocks: Vec::new(), partial: embedded.clone() }, None);
        let mut after = run(core.clone(), &before, None);
        for _ in 1..iterations {
            // The first block that the loop closed was made before it.
            after.blocks.drain(..=before.blocks.len());
            after = run(core.clone(), &before, Some(&after));
        }
        run(core.end..self.layers.len(), &after, None).read(&self.final_query).astype(embedded.dtype())
    }

    fn final_norm(&self, hidden: &Array) -> Array {
        self.norm.forward(hidden)
    }

    fn lm_head(&self, normed: &Array) -> Option<Array> {
        Some(soft_cap(&self.lm_head.forward(normed), self.final_logit_softcapping).astype(normed.dtype()))
    }
}

/// `cap · tanh(x / cap)`, in `f32`.
fn soft_cap(x: &Array, cap: f32) -> Array {
    (x.astype(DType::F32) / cap).tanh() * cap
}

/// An RMS norm without a weight, in `f32`.
fn unweighted_norm(x: &Array, eps: f32) -> Array {
    let wide = x.astype(DType::F32);
    (wide.square().sum_keepdims(-1) / x.dim(-1) as f32 + eps).rsqrt() * wide
}
