//! LFM's configs and tensors, in folders and in GGUF files.

use ferrofuse::{Array, shape};
use serde_json::{Value, json};

use super::layer::LFM2_ATTENTION_NAMES;
use super::{CONV, FULL, SLIDING};
use crate::Result;
use crate::blocks::{Experts, Mlp};
use crate::checkpoint::{Config, MAX_LAYERS};
use crate::gguf::{GgufFile, GgufLayout};
use crate::tensors::Tensors;

pub(super) const GGUF: GgufLayout = GgufLayout {
    architecture: "lfm2",
    config: lfm2_gguf_config,
    names: &[
        ("token_embd_norm", "model.norm"),
        ("attn_norm", "operator_norm"),
        ("post_attention_norm", "post_operator_norm"),
        ("ffn_norm", "ffn_norm"),
        ("post_ffw_norm", "post_ffn_norm"),
        ("attn_gate", "self_attn.g_proj"),
        ("shortconv", "conv"),
        ("exp_probs_b.bias", "feed_forward.expert_bias"),
    ],
    sanitize: sanitize_lfm2_gguf,
};

/// What LFM2, LFM2-MoE and LFM3 have in common.
pub(super) fn prepare_config(config: &mut Config) -> Result<()> {
    config.set("rms_norm_eps", config.positive("norm_eps")?.unwrap_or(1e-5));
    config.remove("hidden_act");
    if let Some(tied) = config.optional::<bool>("tie_embedding")? {
        config.set("tie_word_embeddings", tied);
    }
    config.set_default("tie_word_embeddings", true);
    config.set_default_rope_theta(1e6)
}

pub(super) fn prepare_lfm2(config: &mut Config) -> Result<()> {
    let listed: Option<Vec<usize>> = config.optional("full_attn_idxs")?;
    let kind = |layer| if listed.as_ref().is_none_or(|listed| listed.contains(&layer)) { FULL } else { CONV };
    config.set_default("layer_types", layer_types(config, kind)?);

    let mut intermediate_size =
        config.optional_size("block_ff_dim")?.map_or_else(|| config.size("intermediate_size"), Ok)?;
    if config.optional("block_auto_adjust_ff_dim")?.unwrap_or(true) {
        intermediate_size = 2 * intermediate_size / 3;
        if let Some(multiplier) = config.optional::<f64>("block_ffn_dim_multiplier")? {
            let scaled = (multiplier * intermediate_size as f64) as u32 as usize;
            intermediate_size = scaled.next_multiple_of(config.size("block_multiple_of")?);
        }
    }
    config.set("intermediate_size", intermediate_size);
    prepare_config(config)
}

pub(super) fn prepare_lfm3(config: &mut Config) -> Result<()> {
    let kind = |layer| match layer % 4 {
        2 => FULL,
        0 if layer > 0 => SLIDING,
        _ => CONV,
    };
    config.set_default("layer_types", layer_types(config, kind)?);
    let full = json!({"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5});
    config.set_default("rope_parameters", json!({SLIDING: {"rope_theta": 1e4}, FULL: full}));
    config.set_default("norm_eps", config.positive("rms_norm_eps")?);
    prepare_config(config)
}

fn layer_types(config: &Config, kind: impl Fn(usize) -> &'static str) -> Result<Vec<&'static str>> {
    Ok((0..config.size_up_to("num_hidden_layers", MAX_LAYERS)?).map(kind).collect())
}

pub(super) fn sanitize(tensors: &mut Tensors, _: &Config) -> Result<()> {
    tensors.rename(|name| {
        let name = name.replace("embedding_norm.", "model.norm.").replace("model.model.", "model.");
        let name = Experts::from_numbered(&name).replace(".self_attn.gate_proj.", ".self_attn.g_proj.");
        with_names(name, "feed_forward", Mlp::NUMBERED)
    });
    // mlx-lm has the taps before the axis of size 1, and llama.cpp lacks that axis.
    tensors.update(
        |name| name.ends_with(".conv.conv.weight"),
        |conv_weight| conv_weight.dense().reshape(shape![conv_weight.dense().dim(0), 1, -1]),
    );
    Ok(())
}

/// A tensor's name, with other names for the fields of one module.
fn with_names(mut name: String, module: &str, names: &[(&str, &str)]) -> String {
    for (old, new) in names {
        name = name.replace(&format!(".{module}.{old}."), &format!(".{module}.{new}."));
    }
    name
}

pub(super) fn export_tensor(name: String, array: Array, _: &Config) -> Vec<(String, Array)> {
    let name = Experts::to_numbered(&name).replace("model.norm.", "model.embedding_norm.");
    vec![(name.replace(".g_proj.", ".gate_proj."), array)]
}

fn gguf_config(file: &GgufFile) -> Result<Config> {
    let mut config = file.standard_config(false)?;
    config.extend(
        file.fields(&[("shortconv.l_cache", "conv_L_cache"), ("attention.layer_norm_rms_epsilon", "norm_eps")])?,
    );
    let is_sliding = file.integers("attention.sliding_window_pattern").unwrap_or_default();
    let kind = |layer| match is_sliding.get(layer) {
        _ if file.has_tensor(&format!("blk.{layer}.shortconv.conv.weight")) => CONV,
        Some(&flag) if flag != 0 => SLIDING,
        _ => FULL,
    };
    config.set("layer_types", layer_types(&config, kind)?);
    Ok(config)
}

fn lfm2_gguf_config(file: &GgufFile) -> Result<Config> {
    if file.integer("attention.sliding_window").is_some_and(|window| window > 0) {
        return Err(file.error("attention.sliding_window", "is set, and LFM2 with a window is not supported"));
    }
    let mut config = gguf_config(file)?;
    config.set("block_auto_adjust_ff_dim", false);
    Ok(config)
}

pub(super) fn moe_gguf_config(file: &GgufFile) -> Result<Config> {
    file.check_sigmoid_routing()?;
    let mut config = lfm2_gguf_config(file)?;
    config.set("num_dense_layers", file.integer("leading_dense_block_count").unwrap_or(0));
    let scale = file.number("expert_weights_scale").filter(|&scale| scale != 0.0);
    config.set("routed_scaling_factor", scale.unwrap_or(1.0));
    Ok(config)
}

pub(super) fn lfm3_gguf_config(file: &GgufFile) -> Result<Config> {
    let mut config = gguf_config(file)?;
    config.extend(file.fields(&[("attention.sliding_window", "sliding_window")])?);
    config.set("use_sandwich_norm", file.has_tensor("blk.0.post_ffw_norm.weight"));
    let base = file.number("rope.freq_base_swa").ok_or_else(|| file.error("rope.freq_base_swa", "is missing"))?;
    let (sliding, full) = (json!({"rope_type": "default", "rope_theta": base}), config.nested("rope_parameters")?);
    config.set("rope_parameters", json!({SLIDING: sliding, FULL: Value::from(full)}));
    for field in ["rope_scaling", "rope_theta", "partial_rotary_factor"] {
        config.remove(field);
    }
    Ok(config)
}

fn sanitize_lfm2_gguf(tensors: &mut Tensors, config: &Config) -> Result<()> {
    tensors.rename(|name| with_names(name.to_owned(), "self_attn", LFM2_ATTENTION_NAMES));
    sanitize_lfm3_gguf(tensors, config)
}

pub(super) fn sanitize_lfm3_gguf(tensors: &mut Tensors, config: &Config) -> Result<()> {
    tensors.split_qkv(config)?;
    tensors.rename(|name| name.replace(".mlp.", ".feed_forward."));
    sanitize(tensors, config)
}
