//! Qwen2 and Qwen2.5: Llama, with biases on queries, keys and values, and a sliding window in the later layers.

use super::llama::Block;
use super::sizes::layer_type;
use super::{Attention, Decoder, Mlp, Sizes};
use crate::Result;
use crate::checkpoint::Config;

/// The layers that see everything, where a config asks for a window and does not say.
const DEFAULT_FULL_LAYERS: usize = 28;

pub(super) fn build(config: &Config, sizes: &Sizes) -> Result<Decoder> {
    let hidden = config.size("intermediate_size")?;
    Decoder::new(sizes, |layer| {
        let attention = Attention {
            o_proj: sizes.linear(sizes.heads * sizes.head_size, sizes.width),
            window: layer_window(config, layer)?,
            ..Attention::new(sizes, true)
        };
        Ok(Block::new(sizes, attention, Mlp::new(sizes, hidden, false)))
    })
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
