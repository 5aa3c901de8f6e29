//! One layer of LFM2 or LFM3.

use ferrofuse::{Array, DType, s};
use ferrofuse_nn::{Linear, Module, RmsNorm};

use super::{CONV, SLIDING};
use crate::Result;
use crate::blocks::{Attention, Experts, Layer, MAX_TAPS, Mlp, Renamed, SigmoidRouting, Sizes};
use crate::cache::{LayerCache, LayerState};
use crate::checkpoint::Config;

pub(super) const SECOND_ATTENTION: &[(&str, &str)] =
    &[("o_proj", "out_proj"), ("q_norm", "q_layernorm"), ("k_norm", "k_layernorm")];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Generation {
    Second,
    /// The second, with experts.
    Sparse,
    Third,
}

#[derive(Clone, Module)]
pub(super) struct Block {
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
    Sparse(Mixture),
}

/// A causal convolution with a gate before it and another after it.
#[derive(Clone, Module)]
struct ShortConvolution {
    in_proj: Linear,
    /// `[channels, 1, taps]`.
    #[module(name = "conv.weight")]
    filters: Array,
    #[module(name = "conv.bias")]
    bias: Option<Array>,
    out_proj: Linear,
}

#[derive(Clone, Module)]
struct Mixture {
    gate: Linear,
    expert_bias: Option<Array>,
    experts: Experts,
    #[module(setting)]
    routing: SigmoidRouting,
}

impl Block {
    pub fn new(config: &Config, sizes: &Sizes, generation: Generation, layer: usize, kind: &str) -> Result<Block> {
        let third_has = |field| config.optional(field).map(|has| generation == Generation::Third && has != Some(false));
        let operator = if kind == CONV {
            Operator::Convolution(ShortConvolution::new(config, sizes)?)
        } else if generation == Generation::Third {
            let attention = Attention {
                g_proj: third_has("use_attention_gate")?.then(|| sizes.linear(sizes.width, sizes.heads)),
                window: (kind == SLIDING).then(|| config.size("sliding_window")).transpose()?,
                ..Attention::new(sizes, config.flag("attention_bias")?).with_head_norms()
            };
            Operator::Attention(Renamed::new(attention, &[]))
        } else {
            Operator::Attention(Renamed::new(Attention::new(sizes, false).with_head_norms(), SECOND_ATTENTION))
        };
        let feed_forward = if generation == Generation::Sparse && layer >= config.required("num_dense_layers")? {
            FeedForward::Sparse(Mixture::new(config, sizes)?)
        } else {
            let mlp = Mlp::new(sizes, config.size("intermediate_size")?, false);
            FeedForward::Dense(Renamed::new(mlp, Mlp::NUMBERED))
        };
        let norm = sizes.norm(sizes.width);
        let after = third_has("use_sandwich_norm")?.then(|| norm.clone());
        Ok(Block {
            operator_norm: norm.clone(),
            operator,
            post_operator_norm: after.clone(),
            ffn_norm: norm,
            feed_forward,
            post_ffn_norm: after,
        })
    }
}

impl Layer for Block {
    fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let after = |norm: &Option<RmsNorm>, x: Array| norm.as_ref().map_or(x.clone(), |norm| norm.forward(&x));
        let input = self.operator_norm.forward(x);
        let mixed = match &self.operator {
            Operator::Attention(attention) => attention.forward(&input, cache),
            Operator::Convolution(convolution) => convolution.forward(&input, cache),
        };
        let x = x + after(&self.post_operator_norm, mixed);
        let input = self.ffn_norm.forward(&x);
        let output = match &self.feed_forward {
            FeedForward::Dense(mlp) => mlp.forward(&input),
            FeedForward::Sparse(Mixture { gate, expert_bias, experts, routing }) => {
                let (choices, weights) = routing.route(&gate.forward(&input), expert_bias.as_ref());
                experts.forward(&input, &choices, &weights)
            }
        };
        x + after(&self.post_ffn_norm, output)
    }

    fn state(&self) -> LayerState {
        match &self.operator {
            Operator::Attention(attention) => attention.state(),
            Operator::Convolution(ShortConvolution { filters, .. }) => {
                LayerState::default().convolution(filters.dim(2), filters.dim(0))
            }
        }
    }
}

impl ShortConvolution {
    fn new(config: &Config, &Sizes { width, dtype, .. }: &Sizes) -> Result<ShortConvolution> {
        let bias = config.flag("conv_bias")?;
        Ok(ShortConvolution {
            in_proj: Linear::zeros(width, 3 * width, bias, dtype),
            filters: Array::zeros(&[width, 1, config.size_up_to("conv_L_cache", MAX_TAPS)?], dtype),
            bias: bias.then(|| Array::zeros(&[width], dtype)),
            out_proj: Linear::zeros(width, width, bias, dtype),
        })
    }

    fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let (projected, width) = (self.in_proj.forward(x), x.dim(2));
        let [before, after, x] = [0, 1, 2].map(|part| projected.slice(s![.., .., part * width..(part + 1) * width]));
        let filtered = cache.convolve(&(before * x), &self.filters.squeeze(1));
        self.out_proj.forward(&(after * self.bias.iter().fold(filtered, |sum, bias| sum + bias)))
    }
}

impl Mixture {
    fn new(config: &Config, sizes: &Sizes) -> Result<Mixture> {
        let experts = Experts::new(config, sizes, "num_experts_per_tok")?;
        let has_bias = config.optional("use_expert_bias")?.unwrap_or(true);
        Ok(Mixture {
            gate: sizes.linear(sizes.width, experts.count()),
            expert_bias: has_bias.then(|| Array::zeros(&[experts.count()], DType::F32)),
            routing: SigmoidRouting::read(config, 1e-6)?,
            experts,
        })
    }
}
