//! LFM2, with or without experts, and LFM3: mostly gated short convolutions, with attention in some layers.

mod checkpoint;
mod layer;

use ferrofuse::DType;

use self::layer::{DecoderLayer, Variant};
use crate::architecture::{Decoder, Export, Family, Transformer};
use crate::blocks::ModelArgs;
use crate::checkpoint::{Config, MAX_LAYERS};
use crate::gguf::GgufLayout;
use crate::{Error, Result};

const CONV: &str = "conv";
const FULL: &str = "full_attention";
const SLIDING: &str = "sliding_attention";

pub(super) const LFM2: Family = Family {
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
    prepare_config: checkpoint::prepare_lfm2,
    sanitize: checkpoint::sanitize,
    gguf: Some(checkpoint::GGUF),
    export: Export { nests_adapters: true, tensor: checkpoint::export_tensor, ..Export::DEFAULT },
    ..Family::new("lfm2", |config, dtype| build(config, dtype, Variant::Lfm2))
};

pub(super) const MOE: Family = Family {
    model_type: "lfm2_moe",
    build: |config, dtype| build(config, dtype, Variant::Lfm2Moe),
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
    prepare_config: checkpoint::prepare_config,
    gguf: Some(GgufLayout { architecture: "lfm2moe", config: checkpoint::moe_gguf_config, ..checkpoint::GGUF }),
    ..LFM2
};

pub(super) const LFM3: Family = Family {
    model_type: "lfm3",
    build: |config, dtype| build(config, dtype, Variant::Lfm3),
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
    prepare_config: checkpoint::prepare_lfm3,
    gguf: Some(GgufLayout {
        architecture: "lfm3",
        config: checkpoint::lfm3_gguf_config,
        sanitize: checkpoint::sanitize_lfm3_gguf,
        ..checkpoint::GGUF
    }),
    ..LFM2
};

fn build(config: &Config, dtype: DType, variant: Variant) -> Result<Decoder> {
    let kinds: Vec<String> = config.required("layer_types")?;
    if kinds.len() < config.size_up_to("num_hidden_layers", MAX_LAYERS)? {
        return Err(Error::config("layer_types", "has fewer entries than there are layers"));
    }
    let args_of_kind = |kind: &str| {
        let mut own = config.clone();
        if variant == Variant::Lfm3 {
            // A convolution has no RoPE, so any parameters serve.
            let rope_by_kind = config.nested("rope_parameters")?;
            let rope_config =
                if kind == CONV { Some(Config::default().into()) } else { rope_by_kind.get(kind).cloned() };
            let lacking = || Error::config("rope_parameters", format!("lacks `{kind}`"));
            own.set("rope_parameters", rope_config.ok_or_else(lacking)?);
        }
        ModelArgs::from_config(&own, dtype)
    };
    let network = Transformer::new(&args_of_kind(CONV)?, |layer| {
        let kind = kinds[layer].as_str();
        if kind != CONV && kind != FULL && (kind, variant) != (SLIDING, Variant::Lfm3) {
            return Err(Error::config("layer_types", format!("holds `{kind}`, which this family does not have")));
        }
        DecoderLayer::new(config, &args_of_kind(kind)?, variant, layer, kind)
    });
    Ok(network?.into())
}
