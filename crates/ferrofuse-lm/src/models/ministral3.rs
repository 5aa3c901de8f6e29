//! Ministral 3's text model: Mistral, with queries that grow with their position beyond the trained length.

use ferrofuse::DType;
use serde_json::json;

use super::{gemma3, llama};
use crate::Result;
use crate::architecture::{Decoder, Export, Family, Transformer};
use crate::blocks::{Attention, Block, Mlp, Sizes};
use crate::checkpoint::Config;
use crate::gguf::{GgufFile, GgufLayout};

const GROWTH: &str = "llama_4_scaling_beta";
const TRAINED: &str = "original_max_position_embeddings";

pub(super) const FAMILY: Family = Family {
    defaults: &[
        ("vocab_size", 131_072),
        ("hidden_size", 4096),
        ("intermediate_size", 14_336),
        ("num_hidden_layers", 34),
        ("num_attention_heads", 32),
        ("num_key_value_heads", 8),
        ("head_dim", 128),
        ("max_position_embeddings", 262_144),
    ],
    prepare,
    gguf: Some(GgufLayout { config: gguf_config, restore: llama::restore, ..GgufLayout::new("mistral3") }),
    export: Export { nests_adapters: true, tensor: gemma3::exported, ..Export::PLAIN },
    ..Family::new("ministral3", build)
};

fn build(config: &Config, dtype: DType) -> Result<Decoder> {
    let sizes = &Sizes::read(config, dtype)?;
    let rotation = config.rotation()?;
    let growth = Some(rotation.required::<f32>(GROWTH)?).filter(|&growth| growth != 0.0);
    let attention = Attention {
        window: config.optional_size("sliding_window")?,
        query_growth: growth.map(|growth| rotation.size(TRAINED).map(|period| (growth, period))).transpose()?,
        ..Attention::new(sizes, false)
    };
    let mlp = Mlp::new(sizes, config.size("intermediate_size")?, false);
    Ok(Transformer::new(sizes, |_| Ok(Block::new(sizes, attention.clone(), mlp.clone())))?.into())
}

fn prepare(config: &mut Config) -> Result<()> {
    config.set_default("rms_norm_eps", 1e-5);
    if config.get("rope_scaling").is_none() {
        let yarn = json!({
            "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0,
            TRAINED: 16_384, GROWTH: 0.1,
        });
        config.set_default("rope_parameters", yarn);
    }
    Ok(())
}

fn gguf_config(file: &GgufFile) -> Result<Config> {
    let mut config = file.usual_config(false)?;
    let mut rotation = config.nested("rope_parameters")?;
    rotation.set(GROWTH, file.number("attention.temperature_scale").unwrap_or(0.0));
    rotation.set_default(TRAINED, config.size("max_position_embeddings")?);
    if rotation.get("rope_type").is_some_and(|kind| kind == "yarn") {
        let turns = [("rope.scaling.yarn_beta_fast", "beta_fast"), ("rope.scaling.yarn_beta_slow", "beta_slow")];
        rotation.extend(file.fields(&turns)?);
        let (factor, magnitude): (f64, f64) = (rotation.required("factor")?, rotation.required("attention_factor")?);
        let all_dim = file.number("rope.scaling.yarn_log_multiplier").unwrap_or(0.0);
        rotation.set("attention_factor", magnitude / (1.0 + 0.1 * all_dim * factor.ln().max(0.0)));
    }
    config.set("rope_scaling", rotation.clone());
    config.set("rope_parameters", rotation);
    Ok(config)
}
