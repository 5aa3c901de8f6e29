//! Qwen3: Llama with QK-norm. Its MoE models have experts in place of the MLP.

use ferrofuse::DType;

use super::qwen2;
use crate::Result;
use crate::architecture::{Decoder, Family, Transformer};
use crate::blocks::{Attention, DecoderLayer, FeedForward, Mlp, ModelArgs, SparseMoeBlock};
use crate::checkpoint::Config;
use crate::gguf::GgufLayout;

pub(super) const DENSE: Family = Family {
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
    gguf: Some(GgufLayout::new("qwen3")),
    ..Family::new("qwen3", build)
};

pub(super) const MOE: Family = Family {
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
    gguf: Some(GgufLayout::new("qwen3moe")),
    ..Family::new("qwen3_moe", build_with_experts)
};

fn build(config: &Config, dtype: DType) -> Result<Decoder> {
    let args = &ModelArgs::from_config(config, dtype)?;
    let network = Transformer::new(args, |layer| {
        let attention = Attention { sliding_window: qwen2::layer_window(config, layer)?, ..attention(config, args)? };
        Ok(DecoderLayer::new(args, attention, mlp(config, args)?))
    });
    Ok(network?.into())
}

fn build_with_experts(config: &Config, dtype: DType) -> Result<Decoder> {
    let args = &ModelArgs::from_config(config, dtype)?;
    let network = Transformer::new(args, |layer| {
        let attention = Attention { sliding_window: qwen2::window(config)?, ..attention(config, args)? };
        if !has_experts(config, layer)? {
            return Ok(DecoderLayer::new(args, attention, mlp(config, args)?));
        }
        let experts = SparseMoeBlock::new(config, args, config.flag("norm_topk_prob")?)?;
        Ok(DecoderLayer::new(args, attention, FeedForward::Sparse(experts)))
    });
    Ok(network?.into())
}

pub(super) fn has_experts(config: &Config, layer: usize) -> Result<bool> {
    let dense_layers: Vec<usize> = config.optional("mlp_only_layers")?.unwrap_or_default();
    let sparse_step = config.optional_size("decoder_sparse_step")?.unwrap_or(1);
    Ok(!dense_layers.contains(&layer) && (layer + 1).is_multiple_of(sparse_step))
}

pub(super) fn attention(config: &Config, args: &ModelArgs) -> Result<Attention> {
    Ok(Attention::new(args, config.flag("attention_bias")?).with_qk_norm())
}

pub(super) fn mlp(config: &Config, args: &ModelArgs) -> Result<Mlp> {
    Ok(Mlp::new(args, config.size("intermediate_size")?, false))
}
