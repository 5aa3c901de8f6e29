//! Qwen2 and Qwen2.5: Llama, with biases on queries, keys and values, and a sliding window in the later layers.

use ferrofuse::DType;

use crate::Result;
use crate::architecture::{Decoder, Family, Transformer};
use crate::blocks::{Attention, DecoderLayer, Mlp, ModelArgs, is_layer_type};
use crate::checkpoint::Config;
use crate::gguf::GgufLayout;

/// transformers' default for `max_window_layers`: the first layers, which have no sliding window.
const DEFAULT_FULL_LAYERS: usize = 28;

pub(super) const FAMILY: Family = Family {
    defaults: &[
        ("vocab_size", 151_936),
        ("hidden_size", 4096),
        ("intermediate_size", 22_016),
        ("num_hidden_layers", 32),
        ("num_attention_heads", 32),
        ("num_key_value_heads", 32),
        ("max_position_embeddings", 32_768),
        ("sliding_window", 4096),
    ],
    gguf: Some(GgufLayout::new("qwen2")),
    ..Family::new("qwen2", build)
};

fn build(config: &Config, dtype: DType) -> Result<Decoder> {
    let args = &ModelArgs::from_config(config, dtype)?;
    let intermediate_size = config.size("intermediate_size")?;
    let network = Transformer::new(args, |layer| {
        let attention = Attention {
            o_proj: args.linear(args.num_attention_heads * args.head_dim, args.hidden_size),
            sliding_window: layer_window(config, layer)?,
            ..Attention::new(args, true)
        };
        Ok(DecoderLayer::new(args, attention, Mlp::new(args, intermediate_size, false)))
    });
    Ok(network?.into())
}

/// The model's sliding window, if it uses one.
pub(super) fn window(config: &Config) -> Result<Option<usize>> {
    if config.flag("use_sliding_window")? { config.optional_size("sliding_window") } else { Ok(None) }
}

/// The sliding window of one layer, if it has one.
pub(super) fn layer_window(config: &Config, layer: usize) -> Result<Option<usize>> {
    let is_sliding = match is_layer_type(config, layer, "sliding_attention")? {
        Some(is_sliding) => is_sliding,
        None => layer >= config.optional("max_window_layers")?.unwrap_or(DEFAULT_FULL_LAYERS),
    };
    Ok(window(config)?.filter(|_| is_sliding))
}
