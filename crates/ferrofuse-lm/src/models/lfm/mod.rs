//! LFM2, with or without experts, and LFM3: mostly gated short convolutions, with attention in some layers.

mod files;
mod layer;

use ferrofuse::DType;

use self::layer::{Block, Generation};
use crate::architecture::{Decoder, Export, Family, Transformer};
use crate::blocks::Sizes;
use crate::checkpoint::{Config, MAX_LAYERS};
use crate::gguf::GgufLayout;
use crate::{Error, Result};

const CONV: &str = "conv";
const FULL: &str = "full_attention";
const SLIDING: &str = "sliding_attention";

pub(super) const SECOND: Family = Family {
    defaults: &[
        ("vocab_size", 65_536),
        ("hidden_size", 2560),
        ("intermediate_size", 12_288),
        ("num_hidden_layers", 32),
        ("num_attention_heads", 32),
        ("num_key_value_heads", 8),
        ("max_position_embeddings", 128_000),
        ("conv_L_cache", 3),
        ("block_multiple_of", 256),
        ("block_ffn_dim_multiplier", 1),
    ],
    prepare: files::prepare_second,
    sanitize: files::sanitize,
    gguf: Some(files::GGUF),
    export: Export { nests_adapters: true, tensor: files::exported, ..Export::PLAIN },
    ..Family::new("lfm2", |config, dtype| build(config, dtype, Generation::Second))
};

pub(super) const SPARSE: Family = Family {
    model_type: "lfm2_moe",
    build: |config, dtype| build(config, dtype, Generation::Sparse),
    defaults: &[
        ("vocab_size", 65_536),
        ("hidden_size", 2048),
        ("intermediate_size", 7168),
        ("moe_intermediate_size", 1792),
        ("num_hidden_layers", 32),
        ("num_attention_heads", 32),
        ("num_key_value_heads", 8),
        ("max_position_embeddings", 128_000),
        ("conv_L_cache", 3),
        ("num_dense_layers", 2),
        ("num_experts", 32),
        ("num_experts_per_tok", 4),
    ],
    prepare: files::prepare,
    gguf: Some(GgufLayout { architecture: "lfm2moe", config: files::sparse_gguf_config, ..files::GGUF }),
    ..SECOND
};

pub(super) const THIRD: Family = Family {
    model_type: "lfm3",
    build: |config, dtype| build(config, dtype, Generation::Third),
    defaults: &[
        ("vocab_size", 128_000),
        ("hidden_size", 2048),
        ("intermediate_size", 7680),
        ("num_hidden_layers", 24),
        ("num_attention_heads", 16),
        ("num_key_value_heads", 4),
        ("head_dim", 128),
        ("max_position_embeddings", 128_000),
        ("conv_L_cache", 7),
        ("sliding_window", 256),
    ],
    prepare: files::prepare_third,
    gguf: Some(GgufLayout {
        architecture: "lfm3",
        config: files::third_gguf_config,
        restore: files::restore_third,
        ..files::GGUF
    }),
    ..SECOND
};

fn build(config: &Config, dtype: DType, generation: Generation) -> Result<Decoder> {
    let kinds: Vec<String> = config.required("layer_types")?;
    if kinds.len() < config.size_up_to("num_hidden_layers", MAX_LAYERS)? {
        return Err(Error::config("layer_types", "has fewer entries than there are layers"));
    }
    let sizes = |kind: &str| {
        let mut own = config.clone();
        if generation == Generation::Third {
            // A convolution rotates nothing, so any entry serves it.
            let rotations = config.nested("rope_parameters")?;
            let rotation = if kind == CONV { Some(Config::default().into()) } else { rotations.get(kind).cloned() };
            let lacking = || Error::config("rope_parameters", format!("lacks `{kind}`"));
            own.set("rope_parameters", rotation.ok_or_else(lacking)?);
        }
        Sizes::read(&own, dtype)
    };
    let network = Transformer::new(&sizes(CONV)?, |layer| {
        let kind = kinds[layer].as_str();
        if kind != CONV && kind != FULL && (kind, generation) != (SLIDING, Generation::Third) {
            return Err(Error::config("layer_types", format!("holds `{kind}`, which this family does not have")));
        }
        Block::new(config, &sizes(kind)?, generation, layer, kind)
    });
    Ok(network?.into())
}
