//! Qwen3.5's text model: mostly Gated DeltaNet layers, with gated attention in every fourth. Norms scale by `1 + w`.

use ferrofuse_nn::Linear;

use super::llama::Block;
use super::sizes::layer_type;
use super::{Attention, Decoder, DeltaNet, Family, FeedForward, Mixer, MixtureOfExperts, Sizes, qwen3};
use crate::Result;
use crate::checkpoint::{Config, Rotated};

const DEFAULT_ATTENTION_INTERVAL: usize = 4;

pub(super) const DENSE: Family = Family {
    build,
    defaults: &[
        ("vocab_size", 248_320),
        ("hidden_size", 4096),
        ("intermediate_size", 12_288),
        ("num_hidden_layers", 32),
        ("num_attention_heads", 16),
        ("num_key_value_heads", 4),
        ("max_position_embeddings", 32_768),
        ("head_dim", 256),
        ("linear_conv_kernel_dim", 4),
        ("linear_key_head_dim", 128),
        ("linear_value_head_dim", 128),
        ("linear_num_key_heads", 16),
        ("linear_num_value_heads", 32),
    ],
    rotated: Rotated::Share(0.25),
    // The multi-token prediction head.
    harmless_modules: &["mtp"],
};

pub(super) const SPARSE: Family = Family {
    build: build_with_experts,
    defaults: &[
        ("vocab_size", 248_320),
        ("hidden_size", 2048),
        ("num_hidden_layers", 40),
        ("num_attention_heads", 16),
        ("num_key_value_heads", 2),
        ("max_position_embeddings", 32_768),
        ("head_dim", 256),
        ("linear_conv_kernel_dim", 4),
        ("linear_key_head_dim", 128),
        ("linear_value_head_dim", 128),
        ("linear_num_key_heads", 16),
        ("linear_num_value_heads", 32),
        ("moe_intermediate_size", 512),
        ("shared_expert_intermediate_size", 512),
        ("num_experts", 256),
        ("num_experts_per_tok", 8),
    ],
    ..DENSE
};

fn build(config: &Config, sizes: &Sizes) -> Result<Decoder> {
    hybrid(config, sizes, qwen3::mlp(config, sizes)?.into())
}

fn build_with_experts(config: &Config, sizes: &Sizes) -> Result<Decoder> {
    let shared_size = config.size("shared_expert_intermediate_size")?;
    let experts = MixtureOfExperts::new(config, sizes, true)?.with_shared_expert(sizes, shared_size);
    hybrid(config, sizes, FeedForward::Sparse(experts))
}

fn hybrid(config: &Config, sizes: &Sizes, mlp: FeedForward) -> Result<Decoder> {
    let sizes = &Sizes { zero_centered_norms: true, ..sizes.clone() };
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
