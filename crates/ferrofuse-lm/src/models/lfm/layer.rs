//! One layer of LFM2 or LFM3.

use ferrofuse::{Array, DType, s};
use ferrofuse_nn::{Linear, Module, RmsNorm};

use super::{CONV, SLIDING};
use crate::Result;
use crate::blocks::{Attention, Experts, Layer, MAX_TAPS, Mlp, ModelArgs, Renamed, SigmoidRouting};
use crate::cache::{LayerCache, LayerState};
use crate::checkpoint::Config;

pub(super) const LFM2_ATTENTION_NAMES: &[(&str, &str)] =
    &[("o_proj", "out_proj"), ("q_norm", "q_layernorm"), ("k_norm", "k_layernorm")];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Variant {
    Lfm2,
    Lfm2Moe,
    Lfm3,
}

#[derive(Clone, Module)]
pub(super) struct DecoderLayer {
    operator_norm: RmsNorm,
    #[module(flatten)]
    operator: Operator,
    post_operator_norm: Option<RmsNorm>,
    ffn_norm: RmsNorm,
    feed_forward: FeedForward,
    post_ffn_norm: Option<RmsNorm>,
}

#[derive(Clone, Module)]
#[allow(clippy::large_enum_variant, reason = "there is one for each layer")]
enum Operator {
    Attention(#[module(name = "self_attn")] Renamed<Attention>),
    Convolution(#[module(name = "conv")] ShortConvolution),
}

#[derive(Clone, Module)]
#[allow(clippy::large_enum_variant, reason = "there is one for each layer")]
enum FeedForward {
    Dense(Renamed<Mlp>),
    Sparse(Moe),
}

/// A causal convolution with a gate before it and another after it.
#[derive(Clone, Module)]
struct ShortConvolution {
    in_proj: Linear,
    /// `[channels, 1, taps]`.
    #[module(name = "conv.weight")]
    conv_weight: Array,
    #[module(name = "conv.bias")]
    bias: Option<Array>,
    out_proj: Linear,
}

#[derive(Clone, Module)]
struct Moe {
    gate: Linear,
    expert_bias: Option<Array>,
    experts: Experts,
    #[module(setting)]
    routing: SigmoidRouting,
}

impl DecoderLayer {
    pub fn new(config: &Config, args: &ModelArgs, variant: Variant, layer: usize, kind: &str) -> Result<DecoderLayer> {
        let lfm3_has = |field| config.optional(field).map(|has| variant == Variant::Lfm3 && has != Some(false));
        let operator = if kind == CONV {
            Operator::Convolution(ShortConvolution::new(config, args)?)
        } else if variant == Variant::Lfm3 {
            let attention = Attention {
                g_proj: lfm3_has("use_attention_gate")?
                    .then(|| args.linear(args.hidden_size, args.num_attention_heads)),
                sliding_window: (kind == SLIDING).then(|| config.size("sliding_window")).transpose()?,
                ..Attention::new(args, config.flag("attention_bias")?).with_qk_norm()
            };
            Operator::Attention(Renamed::new(attention, &[]))
        } else {
            Operator::Attention(Renamed::new(Attention::new(args, false).with_qk_norm(), LFM2_ATTENTION_NAMES))
        };
        let feed_forward = if variant == Variant::Lfm2Moe && layer >= config.required("num_dense_layers")? {
            FeedForward::Sparse(Moe::new(config, args)?)
        } else {
            let mlp = Mlp::new(args, config.size("intermediate_size")?, false);
            FeedForward::Dense(Renamed::new(mlp, Mlp::NUMBERED))
        };
        let norm = args.norm(args.hidden_size);
        let after = lfm3_has("use_sandwich_norm")?.then(|| norm.clone());
        Ok(DecoderLayer {
            operator_norm: norm.clone(),
            operator,
            post_operator_norm: after.clone(),
            ffn_norm: norm,
            feed_forward,
            post_ffn_norm: after,
        })
    }
}

impl Layer for DecoderLayer {
    fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let after = |norm: &Option<RmsNorm>, x: Array| norm.as_ref().map_or(x.clone(), |norm| norm.forward(&x));
        let input = self.operator_norm.forward(x);
        let mixed = match &self.operator {
            Operator::Attention(attention) => attention.forward(&input, cache),
            Operator::Convolution(convolution) => convolution.forward(&input, cache),
        };
        let x = x + after(&self.post_operator_norm, mixed);
        cache.finish(&x, |x| {
            let input = self.ffn_norm.forward(x);
            let output = match &self.feed_forward {
                FeedForward::Dense(mlp) => mlp.forward(&input),
                FeedForward::Sparse(Moe { gate, expert_bias, experts, routing }) => {
                    let (indices, weights) = routing.route(&gate.forward(&input), expert_bias.as_ref());
                    experts.forward(&input, &indices, &weights)
                }
            };
            x + after(&self.post_ffn_norm, output)
        })
    }

    fn state(&self) -> LayerState {
        match &self.operator {
            Operator::Attention(attention) => attention.state(),
            Operator::Convolution(ShortConvolution { conv_weight, .. }) => {
                LayerState::default().convolution(conv_weight.dim(2), conv_weight.dim(0))
            }
        }
    }
}

impl ShortConvolution {
    fn new(config: &Config, &ModelArgs { hidden_size, dtype, .. }: &ModelArgs) -> Result<ShortConvolution> {
        let bias = config.flag("conv_bias")?;
        Ok(ShortConvolution {
            in_proj: Linear::zeros(hidden_size, 3 * hidden_size, bias, dtype),
            conv_weight: Array::zeros(&[hidden_size, 1, config.size_up_to("conv_L_cache", MAX_TAPS)?], dtype),
            bias: bias.then(|| Array::zeros(&[hidden_size], dtype)),
            out_proj: Linear::zeros(hidden_size, hidden_size, bias, dtype),
        })
    }

    fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let (projected, hidden_size) = (self.in_proj.forward(x), x.dim(2));
        let chunk = |index: usize| projected.slice(s![.., .., index * hidden_size..(index + 1) * hidden_size]);
        let (input_gate, output_gate, x) = (chunk(0), chunk(1), chunk(2));
        let mut convolved = cache.convolve(&(input_gate * x), &self.conv_weight.squeeze(1));
        if let Some(bias) = &self.bias {
            convolved += bias;
        }
        self.out_proj.forward(&(output_gate * convolved))
    }
}

impl Moe {
    fn new(config: &Config, args: &ModelArgs) -> Result<Moe> {
        let experts = Experts::new(config, args, "num_experts_per_tok")?;
        let has_bias = config.optional("use_expert_bias")?.unwrap_or(true);
        Ok(Moe {
            gate: args.linear(args.hidden_size, experts.num_experts()),
            expert_bias: has_bias.then(|| Array::zeros(&[experts.num_experts()], DType::F32)),
            routing: SigmoidRouting::from_config(config, 1e-6)?,
            experts,
        })
    }
}
