//! Qwen2 and Qwen2.5: Llama, with biases on queries, keys and values, and a sliding window in the later layers.

use ferrofuse::DType;

use crate::Result;
use crate::architecture::{Decoder, Family, Transformer};
use crate::blocks::{Attention, Block, Mlp, Sizes, layer_type};
use crate::checkpoint::Config;
use crate::gguf::GgufLayout;

/// The layers that see everything, where a config asks for a window and does not say.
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
    let sizes = &Sizes::read(config, dtype)?;
    let hidden = config.size("intermediate_size")?;
    let network = Transformer::new(sizes, |layer| {
        let attention = Attention {
            o_proj: sizes.linear(sizes.heads * sizes.head_size, sizes.width),
            window: layer_window(config, layer)?,
            ..Attention::new(sizes, true)
        };
        Ok(Block::new(sizes, attention, Mlp::new(sizes, hidden, false)))
    });
    Ok(network?.into())
}

/// The model's sliding window, if it uses one.
pub(super) fn window(config: &Config) -> Result<Option<usize>> {
    if config.flag("use_sliding_window")? { config.optional_size("sliding_window") } else { Ok(None) }
}

/// The sliding window of one layer, if it has one.
pub(super) fn layer_window(config: &Config, layer: usize) -> Result<Option<usize>> {
    let slides = match layer_type(config, layer, "sliding_attention")? {
        Some(slides) => slides,
        None => layer >= config.optional("max_window_layers")?.unwrap_or(DEFAULT_FULL_LAYERS),
    };
    Ok(window(config)?.filter(|_| slides))
}
