//! Mistral: Llama, with attention that may be limited to a sliding window.

use super::llama::Block;
use super::{Attention, Decoder, Mlp, Sizes};
use crate::Result;
use crate::checkpoint::Config;

const DEFAULT_WINDOW: usize = 4096;

pub(super) fn build(config: &Config, sizes: &Sizes) -> Result<Decoder> {
    let window = config.with_default("sliding_window", DEFAULT_WINDOW).optional_size("sliding_window")?;
    let hidden = config.size("intermediate_size")?;
    Decoder::new(sizes, |_| {
        let attention = Attention { window, ..Attention::new(sizes, false) };
        Ok(Block::new(sizes, attention, Mlp::new(sizes, hidden, false)))
    })
}
