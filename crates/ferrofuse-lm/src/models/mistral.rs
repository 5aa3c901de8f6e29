//! Mistral: Llama, with attention that may be limited to a sliding window.

use super::llama::Block;
use super::{Attention, Decoder, Mlp, Sizes};
use crate::Result;
use crate::checkpoint::Config;

pub(super) fn build(config: &Config, sizes: &Sizes) -> Result<Decoder> {
    let (window, hidden) = (config.optional_size("sliding_window")?, config.size("intermediate_size")?);
    Decoder::new(sizes, |_| {
        let attention = Attention { window, ..Attention::new(sizes, false) };
        Ok(Block::new(sizes, attention, Mlp::new(sizes, hidden, false)))
    })
}
