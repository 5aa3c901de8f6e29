//! Mistral: Llama, with attention that may be limited to a sliding window, in every layer or in those that are listed.

use super::llama::Block;
use super::sizes::layer_type;
use super::{Attention, Decoder, Mlp, Sizes};
use crate::Result;
use crate::checkpoint::Config;

const DEFAULT_WINDOW: usize = 4096;

pub(super) fn build(config: &Config, sizes: &Sizes) -> Result<Decoder> {
    let window = config.with_default("sliding_window", DEFAULT_WINDOW).optional_size("sliding_window")?;
    let hidden = config.size("intermediate_size")?;
    Decoder::new(sizes, |layer| {
        let slides = layer_type(config, layer, "sliding_attention")?.unwrap_or(true);
        let attention = Attention { window: window.filter(|_| slides), ..Attention::new(sizes, false) };
        Ok(Block::new(sizes, attention, Mlp::new(sizes, hidden, false)))
    })
}
