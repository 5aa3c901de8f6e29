//! Ministral 3's text model: Mistral, with Llama 4's scaling of queries by their position beyond the trained length.

use ferrofuse::DType;
use serde_json::json;

use super::{gemma3, llama};
use crate::Result;
use crate::architecture::{Decoder, Export, Family, Transformer};
use crate::blocks::{Attention, DecoderLayer, Mlp, ModelArgs, QueryScaling};
use crate::checkpoint::Config;
use crate::gguf::{GgufFile, GgufLayout};

const SCALING_BETA: &str = "llama_4_scaling_beta";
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
    prepare_config,
    gguf: Some(GgufLayout { config: gguf_config, sanitize: llama::sanitize_gguf, ..GgufLayout::new("mistral3") }),
    export: Export { nests_adapters: true, tensor: gemma3::export_tensor, ..Export::DEFAULT },
    ..Family::new("ministral3", build)
};

fn build(config: &Config, dtype: DType) -> Result<Decoder> {
    let args = &ModelArgs::from_config(config, dtype)?;
    let rope_config = config.rope_parameters()?;
    let query_scaling = match rope_config.required::<f32>(SCALING_BETA)? {
        0.0 => None,
        beta => Some(QueryScaling { beta, original_max_position_embeddings: rope_config.size(TRAINED)? }),
    };
    let attention = Attention {
        sliding_window: config.optional_size("sliding_window")?,
        query_scaling,
        ..Attention::new(args, false)
    };
    let mlp = Mlp::new(args, config.size("intermediate_size")?, false);
    Ok(Transformer::new(args, |_| Ok(DecoderLayer::new(args, attention.clone(), mlp.clone())))?.into())
}

fn prepare_config(config: &mut Config) -> Result<()> {
    config.set_default("rms_norm_eps", 1e-5);
    if config.get("rope_scaling").is_none() {
        let yarn = json!({
            "rope_type": "yarn", "rope_theta": 1e6, "factor": 16.0, "mscale": 1.0, "mscale_all_dim": 1.0,
            TRAINED: 16_384, SCALING_BETA: 0.1,
        });
        config.set_default("rope_parameters", yarn);
    }
    Ok(())
}

fn gguf_config(file: &GgufFile) -> Result<Config> {
    let mut config = file.standard_config(false)?;
    let mut rope_config = config.nested("rope_parameters")?;
    rope_config.set(SCALING_BETA, file.number("attention.temperature_scale").unwrap_or(0.0));
    rope_config.set_default(TRAINED, config.size("max_position_embeddings")?);
    if rope_config.get("rope_type").is_some_and(|kind| kind == "yarn") {
        let betas = [("rope.scaling.yarn_beta_fast", "beta_fast"), ("rope.scaling.yarn_beta_slow", "beta_slow")];
        rope_config.extend(file.fields(&betas)?);
        let (factor, magnitude): (f64, f64) =
            (rope_config.required("factor")?, rope_config.required("attention_factor")?);
        let all_dim = file.number("rope.scaling.yarn_log_multiplier").unwrap_or(0.0);
        rope_config.set("attention_factor", magnitude / (1.0 + 0.1 * all_dim * factor.ln().max(0.0)));
    }
    config.set("rope_scaling", rope_config.clone());
    config.set("rope_parameters", rope_config);
    Ok(config)
}
