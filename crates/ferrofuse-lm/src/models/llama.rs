//! Llama: a pre-norm decoder with rotary, grouped-query attention and a gated MLP.

use ferrofuse::DType;
use ferrofuse_nn::Weight;

use crate::Result;
use crate::architecture::{Decoder, Family, Transformer};
use crate::blocks::{Attention, DecoderLayer, Mlp, ModelArgs};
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
    gguf: Some(GgufLayout { config: gguf_config, sanitize: sanitize_gguf, ..GgufLayout::new("llama") }),
    ..Family::new("llama", build)
};

fn build(config: &Config, dtype: DType) -> Result<Decoder> {
    let args = &ModelArgs::from_config(config, dtype)?;
    let attention = Attention::new(args, config.flag("attention_bias")?);
    let mlp = Mlp::new(args, config.size("intermediate_size")?, config.flag("mlp_bias")?);
    Ok(Transformer::new(args, |_| Ok(DecoderLayer::new(args, attention.clone(), mlp.clone())))?.into())
}

fn gguf_config(file: &GgufFile) -> Result<Config> {
    let mut config = file.standard_config(false)?;
    if let Some(count) = file.integer("expert_count").filter(|&count| count > 0) {
        config.set("model_type", "mixtral");
        config.set("num_local_experts", count);
    }
    Ok(config)
}

pub(super) fn sanitize_gguf(tensors: &mut Tensors, config: &Config) -> Result<()> {
    let was_fused = tensors.names().any(|name| name.contains(".qkv_proj."));
    tensors.split_qkv(config)?;
    let (heads, kv_heads) = (config.size("num_attention_heads")?, config.size("num_key_value_heads")?);
    tensors.update(|name| name.contains(".q_proj."), |tensor| unpermute(tensor, heads));
    tensors.update(|name| name.contains(".k_proj."), |tensor| unpermute(tensor, kv_heads));
    // A view would keep the whole fused tensor in memory, as well as the reordered queries and keys.
    tensors.update(|name| was_fused && name.contains(".v_proj."), |tensor| take_rows(tensor, 0..tensor.shape()[0]));
    Ok(())
}

/// llama.cpp's converter permutes queries and keys, so that the two rows of each RoPE pair are adjacent. This undoes
/// that.
///
/// Moving these few rows once, rather than using interleaved RoPE, lets adapters and `convert` see the usual model.
fn unpermute(tensor: &Weight, heads: usize) -> Weight {
    let count = tensor.shape().first().copied().unwrap_or(0);
    if !count.is_multiple_of(2 * heads) {
        return tensor.clone();
    }
    let (head_dim, pairs) = (count / heads, count / heads / 2);
    let stored = |row: usize| {
        let (head, channel) = (row / head_dim, row % head_dim);
        let (half, pair) = (channel / pairs, channel % pairs);
        head * head_dim + 2 * pair + half
    };
    take_rows(tensor, (0..count).map(stored))
}
