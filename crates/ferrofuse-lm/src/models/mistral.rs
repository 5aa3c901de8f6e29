//! Mistral: Llama, with attention that may be limited to a sliding window, in every layer or in those that are listed.

use super::llama::{self, Block};
use super::sizes::layer_type;
use super::{Attention, Decoder, Family, Mlp, Sizes};
use crate::Result;
use crate::checkpoint::Config;

pub(super) const FAMILY: Family = Family {
    build,
    defaults: &[
        ("vocab_size", 32_000),
        ("hidden_size", 4096),
        ("intermediate_size", 14_336),
        ("num_hidden_layers", 32),
        ("num_attention_heads", 32),
        ("num_key_value_heads", 8),
        ("max_position_embeddings", 131_072),
        ("sliding_window", 4096),
    ],
    ..llama::FAMILY
};

fn build(config: &Config, sizes: &Sizes) -> Result<Decoder> {
    let window = config.optional_size("sliding_window")?;
    let hidden = config.size("intermediate_size")?;
    Decoder::new(sizes, |layer| {
        let slides = layer_type(config, layer, "sliding_attention")?.unwrap_or(true);
        let attention = Attention { window: window.filter(|_| slides), ..Attention::new(sizes, false) };
        Ok(Block::new(sizes, attention, Mlp::new(sizes, hidden, false)))
    })
}
