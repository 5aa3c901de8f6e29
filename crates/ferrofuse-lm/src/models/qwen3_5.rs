//! Qwen3.5's text model: mostly Gated DeltaNet layers, with gated attention in every fourth. Norms scale by `1 + w`.

use ferrofuse_nn::Linear;

use super::llama::Block;
use super::sizes::layer_type;
use super::{Attention, Decoder, DeltaNet, FeedForward, Mixer, MixtureOfExperts, Sizes, qwen3};
use crate::Result;
use crate::checkpoint::{Config, read_rope};

const DEFAULT_ATTENTION_INTERVAL: usize = 4;
const DEFAULT_ROTATED_SHARE: f64 = 0.25;

pub(super) fn build(config: &Config, sizes: &Sizes) -> Result<Decoder> {
    hybrid(config, sizes, qwen3::mlp(config, sizes)?.into())
}

pub(super) fn build_with_experts(config: &Config, sizes: &Sizes) -> Result<Decoder> {
    let shared_size = config.size("shared_expert_intermediate_size")?;
    let experts = MixtureOfExperts::new(config, sizes, true)?.with_shared_expert(sizes, shared_size);
    hybrid(config, sizes, FeedForward::Sparse(experts))
}

fn hybrid(config: &Config, sizes: &Sizes, mlp: FeedForward) -> Result<Decoder> {
    let rope = read_rope(&config.with_default("partial_rotary_factor", DEFAULT_ROTATED_SHARE), sizes.head_size)?;
    let sizes = &Sizes { rope, zero_centered_norms: true, ..sizes.clone() };
    let interval = config.optional_size("full_attention_interval")?.unwrap_or(DEFAULT_ATTENTION_INTERVAL);
    Decoder::new(sizes, |layer| {
        let is_recurrent = layer_type(config, layer, "linear_attention")?;
        let mixer = if is_recurrent.unwrap_or(!(layer + 1).is_multiple_of(interval)) {
            Mixer::DeltaNet { linear_attn: DeltaNet::new(config, sizes)? }
        } else {
            gated_attention(config, sizes)?.into()
        };
        Ok(Block::new(sizes, mixer, mlp.clone()))
    })
}

fn gated_attention(config: &Config, sizes: &Sizes) -> Result<Attention> {
    let (outputs, bias) = (2 * sizes.heads * sizes.head_size, config.flag("attention_bias")?);
    let q_proj = Linear::zeros(sizes.width, outputs, bias, sizes.dtype);
    Ok(Attention { q_proj, gated: true, ..qwen3::attention(config, sizes)? })
}
