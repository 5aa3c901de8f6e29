//! Mistral: Llama, with attention that may be limited to a sliding window, in every layer or in those that are listed.

use ferrofuse::DType;

use crate::Result;
use crate::architecture::{Decoder, Family, Transformer};
use crate::blocks::{Attention, DecoderLayer, Mlp, ModelArgs, is_layer_type};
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
    let args = &ModelArgs::from_config(config, dtype)?;
    let window = config.optional_size("sliding_window")?;
    let intermediate_size = config.size("intermediate_size")?;
    let network = Transformer::new(args, |layer| {
        let is_sliding = is_layer_type(config, layer, "sliding_attention")?.unwrap_or(true);
        let attention = Attention { sliding_window: window.filter(|_| is_sliding), ..Attention::new(args, false) };
        Ok(DecoderLayer::new(args, attention, Mlp::new(args, intermediate_size, false)))
    });
    Ok(network?.into())
}
