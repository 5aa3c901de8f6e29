//! Mixtral: Mistral, with experts in place of the MLP.

use ferrofuse::{Array, DType};

use super::llama;
use crate::Result;
use crate::architecture::{Decoder, Export, Family, Transformer};
use crate::blocks::{Attention, DecoderLayer, Experts, FeedForward, ModelArgs, SparseMoeBlock};
use crate::checkpoint::Config;
use crate::tensors::Tensors;

/// What files call the module that transformers' model calls `mlp`.
const STORED: &str = ".block_sparse_moe.";

pub(super) const FAMILY: Family = Family {
    defaults: &[
        ("vocab_size", 32_000),
        ("hidden_size", 4096),
        ("intermediate_size", 14_336),
        ("num_hidden_layers", 32),
        ("num_attention_heads", 32),
        ("num_key_value_heads", 8),
        ("max_position_embeddings", 131_072),
        ("num_experts", 8),
        ("num_experts_per_tok", 2),
    ],
    prepare_config,
    sanitize,
    // To llama.cpp it is a Llama.
    gguf: llama::FAMILY.gguf,
    export: Export { tensor: export_tensor, ..Export::DEFAULT },
    ..Family::new("mixtral", build)
};

fn build(config: &Config, dtype: DType) -> Result<Decoder> {
    let args = &ModelArgs::from_config(config, dtype)?;
    let attention =
        Attention { sliding_window: config.optional_size("sliding_window")?, ..Attention::new(args, false) };
    let experts = FeedForward::Sparse(SparseMoeBlock::new(config, args, true)?);
    Ok(Transformer::new(args, |_| Ok(DecoderLayer::new(args, attention.clone(), experts.clone())))?.into())
}

fn prepare_config(config: &mut Config) -> Result<()> {
    config.set_default("rms_norm_eps", 1e-5);
    config.set("moe_intermediate_size", config.size("intermediate_size")?);
    if let Some(count) = config.optional_size("num_local_experts")? {
        config.set("num_experts", count);
    }
    config.set_default_rope_theta(1e6)
}

fn sanitize(tensors: &mut Tensors, _: &Config) -> Result<()> {
    tensors.rename(|name| Experts::from_numbered(name).replace(STORED, ".mlp."));
    Ok(())
}

fn export_tensor(name: String, array: Array, _: &Config) -> Vec<(String, Array)> {
    vec![(Experts::to_numbered(&name).replace(".mlp.", STORED), array)]
}
