//! Mistral: Llama, with attention that may be limited to a sliding window, in every layer or in those that are listed.

use ferrofuse::DType;

use crate::Result;
use crate::architecture::{Decoder, Family, Transformer};
use crate::blocks::{Attention, Block, Mlp, Sizes, layer_type};
use crate::checkpoint::Config;

pub(super) const FAMILY: Family = Family {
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
    ..Family::new("mistral", build)
};

fn build(config: &Config, dtype: DType) -> Result<Decoder> {
    let sizes = &Sizes::read(config, dtype)?;
    let window = config.optional_size("sliding_window")?;
    let hidden = config.size("intermediate_size")?;
    let network = Transformer::new(sizes, |layer| {
        let slides = layer_type(config, layer, "sliding_attention")?.unwrap_or(true);
        let attention = Attention { window: window.filter(|_| slides), ..Attention::new(sizes, false) };
        Ok(Block::new(sizes, attention, Mlp::new(sizes, hidden, false)))
    });
    Ok(network?.into())
}
