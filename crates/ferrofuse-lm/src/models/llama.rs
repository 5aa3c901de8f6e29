//! Llama: a pre-norm decoder with rotary, grouped-query attention and a gated MLP.

use ferrofuse::DType;
use ferrofuse_nn::Weight;

use crate::Result;
use crate::architecture::{Decoder, Family, Transformer};
use crate::blocks::{Attention, Block, Mlp, Sizes};
use crate::checkpoint::Config;
use crate::gguf::{GgufFile, GgufLayout};
use crate::tensors::{Tensors, take_rows};

pub(super) const FAMILY: Family = Family {
    defaults: &[
        ("vocab_size", 32_000),
        ("hidden_size", 4096),
        ("intermediate_size", 11_008),
        ("num_hidden_layers", 32),
        ("num_attention_heads", 32),
        ("max_position_embeddings", 2048),
    ],
    gguf: Some(GgufLayout { config: gguf_config, restore, ..GgufLayout::new("llama") }),
    ..Family::new("llama", build)
};

fn build(config: &Config, dtype: DType) -> Result<Decoder> {
    let sizes = &Sizes::read(config, dtype)?;
    let attention = Attention::new(sizes, config.flag("attention_bias")?);
    let mlp = Mlp::new(sizes, config.size("intermediate_size")?, config.flag("mlp_bias")?);
    Ok(Transformer::new(sizes, |_| Ok(Block::new(sizes, attention.clone(), mlp.clone())))?.into())
}

fn gguf_config(file: &GgufFile) -> Result<Config> {
    let mut config = file.usual_config(false)?;
    if let Some(count) = file.integer("expert_count").filter(|&count| count > 0) {
        config.set("model_type", "mixtral");
        config.set("num_local_experts", count);
    }
    Ok(config)
}

pub(super) fn restore(tensors: &mut Tensors, config: &Config) -> Result<()> {
    let was_joined = tensors.names().any(|name| name.contains(".qkv_proj."));
    tensors.split_qkv(config)?;
    let (heads, kv_heads) = (config.size("num_attention_heads")?, config.size("num_key_value_heads")?);
    tensors.update(|name| name.contains(".q_proj."), |tensor| unpaired(tensor, heads));
    tensors.update(|name| name.contains(".k_proj."), |tensor| unpaired(tensor, kv_heads));
    // A view would keep all of the joined tensor beside the reordered queries and keys.
    tensors.update(|name| was_joined && name.contains(".v_proj."), |tensor| take_rows(tensor, 0..tensor.shape()[0]));
    Ok(())
}

/// A GGUF file has the two rows of each rotated pair side by side. This puts them back into the halves of their head.
///
/// Moving these few rows once, rather than rotating neighbours, lets adapters and `convert` see the usual model.
fn unpaired(tensor: &Weight, heads: usize) -> Weight {
    let count = tensor.shape().first().copied().unwrap_or(0);
    if !count.is_multiple_of(2 * heads) {
        return tensor.clone();
    }
    let (size, half) = (count / heads, count / heads / 2);
    take_rows(tensor, (0..count).map(|row| row / size * size + row % half * 2 + row % size / half))
}
