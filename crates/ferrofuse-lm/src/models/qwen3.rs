//! Qwen3: Llama, with each head's query and key normalised. Its sparse models have experts in place of the MLP.

use super::llama::{self, Block};
use super::{Attention, Decoder, Family, FeedForward, MixtureOfExperts, Mlp, Sizes, qwen2};
use crate::Result;
use crate::checkpoint::Config;

pub(super) const DENSE: Family = Family {
    build,
    defaults: &[
        ("vocab_size", 151_936),
        ("hidden_size", 4096),
        ("intermediate_size", 22_016),
        ("num_hidden_layers", 32),
        ("num_attention_heads", 32),
        ("num_key_value_heads", 32),
        ("max_position_embeddings", 32_768),
        ("head_dim", 128),
        ("sliding_window", 4096),
    ],
    ..llama::FAMILY
};

pub(super) const SPARSE: Family = Family {
    build: build_with_experts,
    defaults: &[
        ("vocab_size", 151_936),
        ("hidden_size", 2048),
        ("intermediate_size", 6144),
        ("num_hidden_layers", 24),
        ("num_attention_heads", 32),
        ("num_key_value_heads", 4),
        ("max_position_embeddings", 32_768),
        ("sliding_window", 4096),
        ("moe_intermediate_size", 768),
        ("num_experts", 128),
        ("num_experts_per_tok", 8),
    ],
    ..llama::FAMILY
};

fn build(config: &Config, sizes: &Sizes) -> Result<Decoder> {
    Decoder::new(sizes, |layer| {
        let attention = Attention { window: qwen2::layer_window(config, layer)?, ..attention(config, sizes)? };
        Ok(Block::new(sizes, attention, mlp(config, sizes)?))
    })
}

fn build_with_experts(config: &Config, sizes: &Sizes) -> Result<Decoder> {
    let dense_layers: Vec<usize> = config.optional("mlp_only_layers")?.unwrap_or_default();
    let sparse_step = config.optional_size("decoder_sparse_step")?.unwrap_or(1);
    Decoder::new(sizes, |layer| {
        let attention = Attention { window: qwen2::window(config)?, ..attention(config, sizes)? };
        if dense_layers.contains(&layer) || !(layer + 1).is_multiple_of(sparse_step) {
            return Ok(Block::new(sizes, attention, mlp(config, sizes)?));
        }
        let experts = MixtureOfExperts::new(config, sizes, config.flag("norm_topk_prob")?)?;
        Ok(Block::new(sizes, attention, FeedForward::Sparse(experts)))
    })
}

pub(super) fn attention(config: &Config, sizes: &Sizes) -> Result<Attention> {
    Ok(Attention {
        q_norm: Some(sizes.norm(sizes.head_size)),
        k_norm: Some(sizes.norm(sizes.head_size)),
        ..Attention::new(sizes, config.flag("attention_bias")?)
    })
}

pub(super) fn mlp(config: &Config, sizes: &Sizes) -> Result<Mlp> {
    Ok(Mlp::new(sizes, config.size("intermediate_size")?, false))
}
