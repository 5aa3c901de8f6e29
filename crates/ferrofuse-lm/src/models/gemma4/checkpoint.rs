//! Gemma 4's config and tensors, as transformers, mlx-lm and llama.cpp store them.

use ferrofuse::{Array, DType};
use serde_json::{Value, json};

use super::{build, kv_sources};
use crate::architecture::{Export, Family};
use crate::checkpoint::files::Object;
use crate::checkpoint::{Config, MAX_HEAD_DIM, MAX_LAYERS, layer_index};
use crate::gguf::{GgufFile, GgufLayout};
use crate::models::gemma3::{self, FULL, LOCAL_BASE, PATTERN, SLIDING};
use crate::tensors::Tensors;
use crate::{Error, Result};

const OVERRIDES: &str = "per_layer_config";
/// The fields in which layers may differ.
const OVERRIDDEN: [&str; 2] = ["head_dim", "num_key_value_heads"];
/// What mlx-lm calls `.experts.`.
const MLX_EXPERTS: &str = ".experts.switch_glu.";
/// A GGUF file divides the frequencies of the channels that do not rotate by more than this.
const UNROTATED: f32 = 1e20;

pub(crate) const FAMILY: Family = Family {
    defaults: &[
        ("max_position_embeddings", 131_072),
        ("sliding_window", 512),
        ("hidden_size_per_layer_input", 256),
        ("vocab_size_per_layer_input", 262_144),
    ],
    prepare_config,
    ignored_modules: &["audio_tower", "embed_audio", "embed_vision", "vision_embedder"],
    sanitize,
    gguf: Some(GGUF),
    export: Export {
        fuses_experts: true,
        nests_config: false,
        nests_adapters: true,
        config: |config| add_mlx_fields(&FAMILY, config),
        tensor: export_tensor,
    },
    overflows_f16: true,
    shard: super::layer::shard,
    ..Family::new("gemma4", build)
};

/// The models without a vision encoder. Their text model is the dense one, with other defaults.
pub(crate) const UNIFIED: Family = Family {
    model_type: "gemma4_unified",
    defaults: &[("max_position_embeddings", 262_144), ("sliding_window", 1024), ("hidden_size_per_layer_input", 0)],
    gguf: None,
    export: Export { nests_config: true, config: |config| add_mlx_fields(&UNIFIED, config), ..FAMILY.export },
    ..FAMILY
};

const GGUF: GgufLayout = GgufLayout {
    architecture: "gemma4",
    config: gguf_config,
    names: &[
        ("per_layer_token_embd", "model.embed_tokens_per_layer"),
        ("per_layer_model_proj", "model.per_layer_model_projection"),
        ("per_layer_proj_norm", "model.per_layer_projection_norm"),
        ("ffn_norm", "pre_feedforward_layernorm"),
        ("post_ffw_norm", "post_feedforward_layernorm"),
        ("post_ffw_norm_1", "post_feedforward_layernorm_1"),
        ("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
        ("post_ffw_norm_2", "post_feedforward_layernorm_2"),
        ("ffn_gate_inp.scale", "router.scale"),
        ("ffn_gate_inp", "router.proj"),
        ("ffn_down_exps.scale", "router.per_expert_scale"),
        ("ffn_gate_up_exps.weight", "experts.gate_up_proj"),
        ("ffn_gate_exps", "experts.gate_proj"),
        ("ffn_up_exps", "experts.up_proj"),
        ("ffn_down_exps", "experts.down_proj"),
        ("inp_gate", "per_layer_input_gate"),
        ("proj", "per_layer_projection"),
        ("post_norm", "post_per_layer_input_norm"),
        ("layer_output_scale.weight", "layer_scalar"),
    ],
    sanitize: sanitize_gguf,
};

fn prepare_config(config: &mut Config) -> Result<()> {
    *config = config.with_defaults(&[
        ("vocab_size", 262_144),
        ("hidden_size", 2304),
        ("intermediate_size", 9216),
        ("num_hidden_layers", 30),
        ("num_attention_heads", 8),
        ("num_key_value_heads", 4),
        ("head_dim", 256),
    ]);
    config.set_default("tie_word_embeddings", true);
    config.set_default("layer_types", gemma3::layer_types(config, PATTERN)?);
    let mut kinds: Vec<String> = config.required("layer_types")?;
    if let Some(last) = kinds.last_mut() {
        *last = FULL.to_owned();
    }
    let full = json!({"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6});
    config.set_default("rope_parameters", rope_by_kind(full, LOCAL_BASE));

    // The first configs described the global layers by these fields.
    let mut global = json!({"head_dim": config.optional_size("global_head_dim")?.unwrap_or(512)});
    let global_kv_heads = config.optional_size("num_global_key_value_heads")?;
    if config.flag("attention_k_eq_v")?
        && let Some(heads) = global_kv_heads
    {
        global["num_key_value_heads"] = heads.into();
    }
    config.set_default(OVERRIDES, for_full_layers(&kinds, &global));
    config.set("layer_types", kinds);
    Ok(())
}

fn rope_by_kind(full: Value, local_base: f64) -> Value {
    json!({FULL: full, SLIDING: {"rope_type": "default", "rope_theta": local_base}})
}

fn for_full_layers(kinds: &[impl AsRef<str>], overrides: &Value) -> Object {
    let full = (0..kinds.len()).filter(|&layer| kinds[layer].as_ref() == FULL);
    full.map(|layer| (layer.to_string(), overrides.clone())).collect()
}

/// The config of one layer.
pub(super) fn layer_config(config: &Config, layer: usize) -> Result<Config> {
    let (mut own, all) = (gemma3::layer_config(config, layer)?, config.nested(OVERRIDES)?);
    own.remove(OVERRIDES);
    // The layer numbers may have leading zeros.
    for key in all.fields().keys().filter(|key| key.parse() == Ok(layer)) {
        let overrides = all.nested(key)?;
        if let Some(field) = overrides.fields().keys().find(|field| !OVERRIDDEN.contains(&field.as_str())) {
            return Err(Error::config(OVERRIDES, format!("sets `{field}`, in which layers cannot differ")));
        }
        own.extend(overrides);
    }
    Ok(own)
}

fn sanitize(tensors: &mut Tensors, config: &Config) -> Result<()> {
    tensors.rename(|name| name.replace(MLX_EXPERTS, ".experts."));
    // Published checkpoints have keys and values also in the layers that use another's.
    let sources = kv_sources(config)?;
    let shares_kv = |name: &str| layer_index(name).and_then(|layer| *sources.get(layer)?).is_some();
    tensors.remove_if(|name| {
        shares_kv(name) && [".k_proj.", ".v_proj.", ".k_norm."].iter().any(|part| name.contains(part))
    });
    Ok(())
}

fn gguf_config(file: &GgufFile) -> Result<Config> {
    file.check_is_causal()?;
    let mut config = file.fields(&[
        ("block_count", "num_hidden_layers"),
        ("context_length", "max_position_embeddings"),
        ("embedding_length", "hidden_size"),
        ("embedding_length_per_layer_input", "hidden_size_per_layer_input"),
        ("attention.head_count", "num_attention_heads"),
        ("attention.key_length", "global_head_dim"),
        ("attention.key_length_swa", "head_dim"),
        ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
        ("attention.shared_kv_layers", "num_kv_shared_layers"),
        ("attention.sliding_window", "sliding_window"),
        ("expert_count", "num_experts"),
        ("expert_used_count", "top_k_experts"),
        ("expert_feed_forward_length", "moe_intermediate_size"),
    ])?;
    let layers = config.size_up_to("num_hidden_layers", MAX_LAYERS)?;
    let kinds = gemma3::gguf_layer_types(file).filter(|kinds| kinds.len() == layers && kinds.last() == Some(&FULL));
    let problem = "must have an entry for each layer, and no window in the last";
    let kinds = kinds.ok_or_else(|| file.error("attention.sliding_window_pattern", problem))?;
    let [first_sliding, first_full] =
        [SLIDING, FULL].map(|kind| kinds.iter().position(|&own| own == kind).unwrap_or(0));
    // A key may hold a value for each layer. One that fits no config shows in the shapes of the tensors.
    let of_layer = |key: &str, layer: usize| {
        let value = file.integers(key).map_or(file.integer(key), |each| each.get(layer).copied());
        value.ok_or_else(|| file.error(key, "is missing"))
    };
    let (intermediate_size, head_dim) =
        (of_layer("feed_forward_length", 0)?, config.size_up_to("global_head_dim", MAX_HEAD_DIM)?);
    let global = json!({"head_dim": head_dim, "num_key_value_heads": of_layer("attention.head_count_kv", first_full)?});
    let has = |part: &str| file.has_tensor(&format!("blk.{first_full}.{part}"));

    config.set("model_type", "gemma4_text");
    config.set("intermediate_size", intermediate_size);
    config.set("use_double_wide_mlp", of_layer("feed_forward_length", layers - 1)? != intermediate_size);
    config.set("num_key_value_heads", of_layer("attention.head_count_kv", first_sliding)?);
    config.set("attention_k_eq_v", !has("attn_v.weight") && !has("attn_qkv.weight"));
    config.set("attention_bias", has("attn_output.bias"));
    config.set("enable_moe_block", has("ffn_gate_inp.weight"));
    config.set("vocab_size_per_layer_input", file.rows("per_layer_token_embd.weight").unwrap_or(0));
    config.set("final_logit_softcapping", file.number("final_logit_softcapping").filter(|&cap| cap != 0.0));
    let local_base = file.number("rope.freq_base_swa").unwrap_or(LOCAL_BASE);
    config.set("rope_parameters", rope_by_kind(gguf_rope(file, head_dim)?, local_base));
    let rotary_dim = file.integer("rope.dimension_count_swa");
    if rotary_dim.is_some() && rotary_dim != file.integer("attention.key_length_swa") {
        return Err(file.error("rope.dimension_count_swa", "is not the size of a head, and only whole heads rotate"));
    }
    config.set(OVERRIDES, for_full_layers(&kinds, &global));
    config.set("layer_types", kinds);
    Ok(config)
}

/// The RoPE of the global layers. A file stores `proportional` as a divisor for each frequency.
fn gguf_rope(file: &GgufFile, head_dim: usize) -> Result<Value> {
    let stored = file.rope_config(head_dim, false)?.nested("rope_parameters")?;
    let divisors: Vec<f32> = stored.optional("short_factor")?.unwrap_or_default();
    let rotated = divisors.iter().take_while(|&&divisor| divisor == 1.0).count();
    let is_proportional = rotated > 0 && divisors[rotated..].iter().all(|&divisor| divisor > UNROTATED);
    if !is_proportional || 2 * divisors.len() != head_dim || stored.positive("attention_factor")? != Some(1.0) {
        return Ok(stored.into());
    }
    // The number of rotated channels is computed from this by rounding down, so it must not be too small.
    let fraction = (rotated as f64 / divisors.len() as f64 * 1e5).ceil() / 1e5;
    Ok(json!({"rope_type": "proportional", "partial_rotary_factor": fraction, "rope_theta": stored.get("rope_theta")}))
}

fn sanitize_gguf(tensors: &mut Tensors, config: &Config) -> Result<()> {
    tensors.split("qkv_proj", &["q_proj", "k_proj", "v_proj"], |layer| {
        let own = layer_config(config, layer)?;
        Ok(own.size("num_key_value_heads")? * own.size("head_dim")?)
    })?;
    // Scales that a file leaves out are ones. Those of NVFP4 experts have become part of their weights.
    let mut scales = vec![("layer_scalar", 1)];
    if config.flag("enable_moe_block")? {
        scales.push(("router.per_expert_scale", config.size("num_experts")?));
    }
    for layer in 0..config.size("num_hidden_layers")? {
        for (name, count) in scales.iter().map(|(name, count)| (format!("model.layers.{layer}.{name}"), *count)) {
            if tensors.get(&name).is_none() {
                tensors.insert(name, Array::ones(&[count], DType::F32));
            }
        }
    }
    sanitize(tensors, config)
}

/// mlx-lm does not read `per_layer_config`, and has other defaults.
fn add_mlx_fields(family: &Family, config: &mut Config) -> Result<()> {
    *config = family.complete(config)?;
    let last = layer_config(config, config.size("num_hidden_layers")? - 1)?;
    config.set("global_head_dim", last.size("head_dim")?);
    config.set("num_global_key_value_heads", last.size("num_key_value_heads")?);
    config.set_default("num_kv_shared_layers", 0);
    config.set_default("use_double_wide_mlp", false);
    config.set_default("final_logit_softcapping", Value::Null);
    Ok(())
}

fn export_tensor(name: String, array: Array, _: &Config) -> Vec<(String, Array)> {
    vec![(name.replace(".switch_mlp.", MLX_EXPERTS), array)]
}
