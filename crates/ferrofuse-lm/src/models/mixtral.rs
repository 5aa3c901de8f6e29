//! Mixtral: Mistral, with experts in place of the MLP.

use ferrofuse::{Array, DType};

use super::llama;
use crate::Result;
use crate::architecture::{Decoder, Export, Family, Transformer};
use crate::blocks::{Attention, Block, Experts, FeedForward, MixtureOfExperts, Sizes};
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
    prepare,
    sanitize,
    // To llama.cpp it is a Llama.
    gguf: llama::FAMILY.gguf,
    export: Export { tensor: exported, ..Export::PLAIN },
    ..Family::new("mixtral", build)
};

fn build(config: &Config, dtype: DType) -> Result<Decoder> {
    let sizes = &Sizes::read(config, dtype)?;
    let attention = Attention { window: config.optional_size("sliding_window")?, ..Attention::new(sizes, false) };
    let experts = FeedForward::Sparse(MixtureOfExperts::new(config, sizes, true)?);
    Ok(Transformer::new(sizes, |_| Ok(Block::new(sizes, attention.clone(), experts.clone())))?.into())
}

fn prepare(config: &mut Config) -> Result<()> {
    config.set_default("rms_norm_eps", 1e-5);
    config.set("moe_intermediate_size", config.size("intermediate_size")?);
    config.set_default_base(1e6)
}

fn sanitize(tensors: &mut Tensors, _: &Config) -> Result<()> {
    tensors.rename(|name| Experts::from_numbered(name).replace(STORED, ".mlp."));
    Ok(())
}

fn exported(name: String, array: Array, _: &Config) -> Vec<(String, Array)> {
    vec![(Experts::to_numbered(&name).replace(".mlp.", STORED), array)]
}
