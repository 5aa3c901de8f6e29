//! One layer of Inkling 2: attention and then experts, each followed by a short convolution.

use ferrofuse::{Array, DType, s};
use ferrofuse_nn::{Linear, Module, RmsNorm};

use super::attention::Attention;
use super::files::SLIDING;
use super::stream::{MessageGate, Stream};
use super::{BLOCK, soft_cap};
use crate::blocks::{Experts, MAX_TAPS, SigmoidRouting, Sizes};
use crate::cache::{LayerCache, LayerState, Pass};
use crate::checkpoint::Config;
use crate::{Error, Result};

#[derive(Clone, Module)]
pub(super) struct Block {
    /// One for all of the attention's inputs, or one each for queries, keys and values. The first layer has none.
    #[module(name = "attention_input.query")]
    attention_query: Option<Array>,
    #[module(flatten)]
    norms: Norms,
    self_attn: Attention,
    #[module(name = "post_attention_convolution.conv1d.weight")]
    attention_filters: Array,
    #[module(name = "mlp_input.query")]
    mlp_query: Array,
    post_attention_layernorm: RmsNorm,
    mlp: Mixture,
    #[module(name = "post_mlp_convolution.conv1d.weight")]
    mlp_filters: Array,
    #[module(flatten)]
    gates: Option<Gates>,
    #[module(setting)]
    opens_block: bool,
}

#[derive(Clone, Module)]
enum Norms {
    Shared { input_layernorm: RmsNorm },
    Apart { q_input_layernorm: RmsNorm, k_input_layernorm: RmsNorm, v_input_layernorm: RmsNorm },
}

#[derive(Clone, Module)]
struct Gates {
    q_message_gate: MessageGate,
    k_message_gate: MessageGate,
    v_message_gate: MessageGate,
    mlp_message_gate: MessageGate,
}

#[derive(Clone, Module)]
struct Mixture {
    /// In `f32`, whatever the model's type.
    gate: Linear,
    #[module(name = "gate.e_score_correction_bias")]
    bias: Array,
    experts: Experts,
    #[module(setting)]
    routing: SigmoidRouting,
    /// The soft caps of the gate and of what it multiplies.
    #[module(setting)]
    caps: [f32; 2],
}

impl Block {
    /// A visit keeps three states: that of the attention, and those of the two convolutions after it.
    pub const STATES: usize = 3;

    pub fn new(config: &Config, sizes: &Sizes, layer: usize, repeats: bool) -> Result<Block> {
        let slides = match config.required::<Vec<String>>("layer_types")?.get(layer) {
            Some(kind) => kind == SLIDING,
            None => return Err(Error::config("layer_types", "has fewer entries than there are layers")),
        };
        let (width, norm) = (sizes.width, || sizes.norm(sizes.width));
        let filters = Array::zeros(&[width, 1, config.size_up_to("conv_kernel_size", MAX_TAPS)?], DType::F32);
        let rank = repeats.then(|| config.size("loop_gate_rank")).transpose()?;
        Ok(Block {
            attention_query: (layer > 0)
                .then(|| Array::zeros(if slides { vec![width] } else { vec![3, width] }, DType::F32)),
            norms: match slides {
                true => Norms::Shared { input_layernorm: norm() },
                false => {
                    Norms::Apart { q_input_layernorm: norm(), k_input_layernorm: norm(), v_input_layernorm: norm() }
                }
            },
            self_attn: Attention::new(config, sizes, slides)?,
            attention_filters: filters.clone(),
            mlp_query: Array::zeros(&[width], DType::F32),
            post_attention_layernorm: norm(),
            mlp: Mixture::new(config, sizes)?,
            mlp_filters: filters,
            gates: rank.map(|rank| MessageGate::new(sizes, rank)).map(|gate| Gates {
                q_message_gate: gate.clone(),
                k_message_gate: gate.clone(),
                v_message_gate: gate.clone(),
                mlp_message_gate: gate,
            }),
            opens_block: layer.is_multiple_of(config.size(BLOCK)?),
        })
    }

    pub fn states(&self) -> [LayerState; Block::STATES] {
        let after = LayerState::default().convolution(self.mlp_filters.dim(2), self.mlp_filters.dim(0));
        [self.self_attn.state(), after, after]
    }

    /// One visit, whose states start at the index `state`. `messages` are for the queries, keys, values and experts.
    pub fn forward(&self, mut stream: Stream, messages: Option<[Array; 4]>, pass: &mut Pass, state: usize) -> Stream {
        let dtype = stream.partial.dtype();
        let prepared = |x: &Array, input: usize, norm: &RmsNorm| {
            let gated = self.gates.as_ref().zip(messages.as_ref()).map(|(gates, messages)| {
                let all =
                    [&gates.q_message_gate, &gates.k_message_gate, &gates.v_message_gate, &gates.mlp_message_gate];
                all[input].forward(x, &messages[input])
            });
            norm.forward(&gated.as_ref().unwrap_or(x).astype(dtype))
        };
        let mixed = pass.layer(state, &stream, |stream, cache| {
            let read = match &self.attention_query {
                None => vec![stream.partial.clone()],
                Some(query) if query.ndim() == 1 => vec![stream.read(query)],
                Some(queries) => (0..3).map(|input| stream.read(&queries.slice(s![input]))).collect(),
            };
            let norms = match &self.norms {
                Norms::Shared { input_layernorm } => [input_layernorm; 3],
                Norms::Apart { q_input_layernorm: q, k_input_layernorm: k, v_input_layernorm: v } => [q, k, v],
            };
            self.self_attn
                .forward([0, 1, 2].map(|input| prepared(&read[input % read.len()], input, norms[input])), cache)
        });
        let mixed = pass.layer(state + 1, &mixed, |x, cache| smoothed(x, &self.attention_filters.squeeze(1), cache));
        if self.opens_block {
            stream.blocks.push(std::mem::replace(&mut stream.partial, mixed));
        } else {
            stream.partial += mixed;
        }
        let output = pass.layer(state + 2, &stream, |stream, cache| {
            let input = prepared(&stream.read(&self.mlp_query), 3, &self.post_attention_layernorm);
            smoothed(&self.mlp.forward(&input), &self.mlp_filters.squeeze(1), cache)
        });
        stream.partial += output;
        stream
    }
}

/// An input plus its convolution, at the input's own size.
pub(super) fn smoothed(x: &Array, filters: &Array, cache: &mut LayerCache) -> Array {
    // A filter that changes with the token is the sum of two.
    let terms = filters.dim(-1) * if filters.ndim() > 2 { 2 } else { 1 } + 1;
    ((cache.convolve(x, filters).astype(DType::F32) + x) / (terms as f32).sqrt()).astype(x.dtype())
}

impl Mixture {
    fn new(config: &Config, sizes: &Sizes) -> Result<Mixture> {
        let experts = Experts::new(config, sizes, "num_experts_per_tok")?;
        let cap = |field, default| config.positive(field).map(|cap| cap.unwrap_or(default));
        Ok(Mixture {
            gate: Linear::zeros(sizes.width, experts.count(), false, DType::F32),
            bias: Array::zeros(&[experts.count()], DType::F32),
            experts,
            routing: SigmoidRouting::read(config, 1e-20)?,
            caps: [cap("mlp_gate_softcap", 4.0)?, cap("mlp_up_softcap", 25.0)?],
        })
    }

    fn forward(&self, x: &Array) -> Array {
        let (choices, weights) = self.routing.route(&self.gate.forward(&x.astype(DType::F32)), Some(&self.bias));
        self.experts.forward_gating(x, &choices, &weights, |gate, up| {
            let opening = soft_cap(&gate, self.caps[0]) * gate.astype(DType::F32).sigmoid();
            (opening * soft_cap(&up, self.caps[1])).astype(x.dtype())
        })
    }
}
