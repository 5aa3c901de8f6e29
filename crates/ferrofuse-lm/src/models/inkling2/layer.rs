//! One layer of Inkling 2: attention and then experts, each followed by a short convolution.

use ferrofuse::{Array, DType, s};
use ferrofuse_nn::{Module, RmsNorm};

use super::attention::Attention;
use super::checkpoint::SLIDING;
use super::stream::{MessageGate, Stream};
use super::{BLOCK, soft_cap};
use crate::blocks::{MAX_TAPS, ModelArgs, SigmoidMoe};
use crate::cache::{LayerCache, LayerState, Pass};
use crate::checkpoint::Config;
use crate::{Error, Result};

#[derive(Clone, Module)]
pub(super) struct DecoderLayer {
    /// One for all of the attention's inputs, or one each for queries, keys and values. The first layer has none.
    #[module(name = "attention_input.query")]
    attention_query: Option<Array>,
    #[module(flatten)]
    norms: Norms,
    self_attn: Attention,
    #[module(name = "post_attention_convolution.conv1d.weight")]
    attention_conv_weight: Array,
    #[module(name = "mlp_input.query")]
    mlp_query: Array,
    post_attention_layernorm: RmsNorm,
    mlp: Moe,
    #[module(name = "post_mlp_convolution.conv1d.weight")]
    mlp_conv_weight: Array,
    #[module(flatten)]
    gates: Option<Gates>,
    #[module(setting)]
    opens_block: bool,
}

#[derive(Clone, Module)]
enum Norms {
    Shared { input_layernorm: RmsNorm },
    Separate { q_input_layernorm: RmsNorm, k_input_layernorm: RmsNorm, v_input_layernorm: RmsNorm },
}

#[derive(Clone, Module)]
struct Gates {
    q_message_gate: MessageGate,
    k_message_gate: MessageGate,
    v_message_gate: MessageGate,
    mlp_message_gate: MessageGate,
}

#[derive(Clone, Module)]
struct Moe {
    #[module(flatten)]
    routed: SigmoidMoe,
    #[module(setting)]
    gate_softcap: f32,
    #[module(setting)]
    up_softcap: f32,
}

impl DecoderLayer {
    /// Each run of a layer has three states: that of the attention, and those of the two convolutions after it.
    pub const STATES: usize = 3;

    pub fn new(config: &Config, args: &ModelArgs, layer: usize, repeats: bool) -> Result<DecoderLayer> {
        let is_sliding = match config.required::<Vec<String>>("layer_types")?.get(layer) {
            Some(kind) => kind == SLIDING,
            None => return Err(Error::config("layer_types", "has fewer entries than there are layers")),
        };
        let (hidden_size, norm) = (args.hidden_size, || args.norm(args.hidden_size));
        let conv_weight = Array::zeros(&[hidden_size, 1, config.size_up_to("conv_kernel_size", MAX_TAPS)?], DType::F32);
        let rank = repeats.then(|| config.size("loop_gate_rank")).transpose()?;
        Ok(DecoderLayer {
            attention_query: (layer > 0)
                .then(|| Array::zeros(if is_sliding { vec![hidden_size] } else { vec![3, hidden_size] }, DType::F32)),
            norms: match is_sliding {
                true => Norms::Shared { input_layernorm: norm() },
                false => {
                    Norms::Separate { q_input_layernorm: norm(), k_input_layernorm: norm(), v_input_layernorm: norm() }
                }
            },
            self_attn: Attention::new(config, args, is_sliding)?,
            attention_conv_weight: conv_weight.clone(),
            mlp_query: Array::zeros(&[hidden_size], DType::F32),
            post_attention_layernorm: norm(),
            mlp: Moe::new(config, args)?,
            mlp_conv_weight: conv_weight,
            gates: rank.map(|rank| MessageGate::new(args, rank)).map(|gate| Gates {
                q_message_gate: gate.clone(),
                k_message_gate: gate.clone(),
                v_message_gate: gate.clone(),
                mlp_message_gate: gate,
            }),
            opens_block: layer.is_multiple_of(config.size(BLOCK)?),
        })
    }

    pub fn states(&self) -> [LayerState; DecoderLayer::STATES] {
        let after = LayerState::default().convolution(self.mlp_conv_weight.dim(2), self.mlp_conv_weight.dim(0));
        [self.self_attn.state(), after, after]
    }

    /// One run of the layer, whose states start at the index `state`. `messages` are for the queries, keys, values and
    /// experts.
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
                Norms::Separate { q_input_layernorm: q, k_input_layernorm: k, v_input_layernorm: v } => [q, k, v],
            };
            // With one query, all three inputs start from the same state.
            let inputs = [0, 1, 2].map(|input| prepared(&read[input % read.len()], input, norms[input]));
            self.self_attn.forward(inputs, cache)
        });
        let mixed =
            pass.layer(state + 1, &mixed, |x, cache| residual_conv(x, &self.attention_conv_weight.squeeze(1), cache));
        if self.opens_block {
            stream.blocks.push(std::mem::replace(&mut stream.partial, mixed));
        } else {
            stream.partial += mixed;
        }
        let output = pass.layer(state + 2, &stream, |stream, cache| {
            let input = prepared(&stream.read(&self.mlp_query), 3, &self.post_attention_layernorm);
            residual_conv(&self.mlp.forward(&input), &self.mlp_conv_weight.squeeze(1), cache)
        });
        stream.partial += output;
        stream
    }
}

/// An input plus its convolution, scaled by one over the square root of the number of terms.
pub(super) fn residual_conv(x: &Array, conv_weight: &Array, cache: &mut LayerCache) -> Array {
    // A filter that changes with the token is the sum of two.
    let terms = conv_weight.dim(-1) * if conv_weight.ndim() > 2 { 2 } else { 1 } + 1;
    ((cache.convolve(x, conv_weight).astype(DType::F32) + x) / (terms as f32).sqrt()).astype(x.dtype())
}

impl Moe {
    fn new(config: &Config, args: &ModelArgs) -> Result<Moe> {
        Ok(Moe {
            routed: SigmoidMoe::new(config, args)?,
            gate_softcap: config.positive("mlp_gate_softcap")?.unwrap_or(4.0),
            up_softcap: config.positive("mlp_up_softcap")?.unwrap_or(25.0),
        })
    }

    fn forward(&self, x: &Array) -> Array {
        let (indices, weights) = self.routed.route(x);
        self.routed.experts.forward_with_gating(x, &indices, &weights, &|gate, up| {
            let activated = soft_cap(&gate, self.gate_softcap) * gate.astype(DType::F32).sigmoid();
            (activated * soft_cap(&up, self.up_softcap)).astype(x.dtype())
        })
    }
}
