//! Qwen3-Next: Qwen3.5's layers, with the Gated DeltaNet's projections fused and grouped by key head.

use ferrofuse::DType;

use super::{qwen3, qwen3_5};
use crate::Result;
use crate::architecture::{Decoder, Export, Family};
use crate::blocks::{FeedForward, GatedDeltaNet, SparseMoeBlock};
use crate::checkpoint::{Config, MAX_LAYERS};
use crate::gguf::{GgufFile, GgufLayout};
use crate::tensors::{Tensors, concat_rows, take_rows};

pub(super) const FAMILY: Family = Family {
    model_type: "qwen3_next",
    build,
    defaults: &[
        ("vocab_size", 151_936),
        ("hidden_size", 2048),
        ("intermediate_size", 5632),
        ("num_hidden_layers", 48),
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
        ("num_experts", 512),
        ("num_experts_per_tok", 10),
    ],
    gguf: Some(GgufLayout { architecture: "qwen3next", config: gguf_config, sanitize: sanitize_gguf, ..qwen3_5::GGUF }),
    export: Export { config: qwen3_5::add_interval, ..Export::DEFAULT },
    vision: None,
    ..qwen3_5::DENSE
};

fn build(config: &Config, dtype: DType) -> Result<Decoder> {
    let args = &qwen3_5::model_args(config, dtype)?;
    qwen3_5::hybrid(config, args, GatedDeltaNet::fused, &|layer| {
        if !qwen3::has_experts(config, layer)? {
            return Ok(qwen3::mlp(config, args)?.into());
        }
        let experts = SparseMoeBlock::new(config, args, config.optional("norm_topk_prob")?.unwrap_or(true))?;
        Ok(FeedForward::Sparse(experts.with_shared_expert(args, config.size("shared_expert_intermediate_size")?)))
    })
}

fn gguf_config(file: &GgufFile) -> Result<Config> {
    let mut config = qwen3_5::gguf_config(file)?;
    config.set("model_type", FAMILY.model_type);
    Ok(config)
}

/// Newer files have the queries, keys and values of all heads in one tensor, and the gates in another.
fn sanitize_gguf(tensors: &mut Tensors, config: &Config) -> Result<()> {
    qwen3_5::sanitize_gguf_layers(tensors, config)?;
    let keys = config.divisor("linear_num_key_heads", "linear_num_value_heads")?;
    let values = config.size("linear_num_value_heads")? / keys * config.size("linear_value_head_dim")?;
    let key_size = config.size("linear_key_head_dim")?;
    let parts = [(0, key_size), (key_size, key_size), (2 * key_size, values), (2 * key_size + values, values)];
    let of_head =
        |head: usize| parts.into_iter().flat_map(move |(before, size)| (before * keys + head * size..).take(size));
    for layer in 0..config.size_up_to("num_hidden_layers", MAX_LAYERS)? {
        let name = |part: &str| format!("model.layers.{layer}.linear_attn.in_proj_{part}.weight");
        let separate = ["qkv", "z"].map(name);
        let [Some(qkv), Some(gates)] = separate.each_ref().map(|name| tensors.get(name)) else { continue };
        let fused = concat_rows(qkv, gates);
        let fits = fused.shape().first() == Some(&(2 * keys * (key_size + values)));
        tensors.insert(name("qkvz"), if fits { take_rows(&fused, (0..keys).flat_map(of_head)) } else { fused });
        tensors.remove_if(|name| separate.iter().any(|part| part == name));
    }
    Ok(())
}
