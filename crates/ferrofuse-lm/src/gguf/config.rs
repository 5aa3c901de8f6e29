//! Makes a model's config from a GGUF file's metadata and from which tensors it has.

use std::path::Path;

use ferrofuse::DType;
use ferrofuse::io::Gguf;
use serde_json::{Value, json};

use super::{Metadata, object};
use crate::checkpoint::Config;
use crate::checkpoint::files::Object;
use crate::{Error, Result};

/// Each architecture, with its `model_type`.
const ARCHITECTURES: &[(&str, &str)] = &[
    ("llama", "llama"),
    ("qwen2", "qwen2"),
    ("qwen3", "qwen3"),
    ("qwen3moe", "qwen3_moe"),
    ("qwen35", "qwen3_5_text"),
    ("qwen35moe", "qwen3_5_moe_text"),
];

/// The keys after the architecture's name, with their fields.
const SIZES: &[(&str, &str)] = &[
    ("block_count", "num_hidden_layers"),
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("rope.freq_base", "rope_theta"),
    ("expert_count", "num_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("expert_shared_feed_forward_length", "shared_expert_intermediate_size"),
    ("full_attention_interval", "full_attention_interval"),
    ("ssm.conv_kernel", "linear_conv_kernel_dim"),
    ("ssm.state_size", "linear_key_head_dim"),
    ("ssm.group_count", "linear_num_key_heads"),
    ("ssm.time_step_rank", "linear_num_value_heads"),
];

const SCALING: &[(&str, &str)] = &[
    ("type", "rope_type"),
    ("factor", "factor"),
    ("original_context_length", "original_max_position_embeddings"),
    ("yarn_attn_factor", "attention_factor"),
    ("yarn_beta_fast", "beta_fast"),
    ("yarn_beta_slow", "beta_slow"),
    ("yarn_truncate", "truncate"),
];

pub(super) fn read(path: &Path, gguf: &Gguf) -> Result<Object> {
    let metadata = Metadata { path, values: &gguf.metadata };
    let key = "general.architecture";
    let name = metadata.text(key).ok_or_else(|| metadata.error(key, "is missing"))?;
    let Some((_, model_type)) = ARCHITECTURES.iter().find(|(known, _)| *known == name) else {
        let names = ARCHITECTURES.iter().map(|&(name, _)| name).collect::<Vec<_>>().join(", ");
        return Err(Error::Unsupported(format!("the architecture `{name}` is not supported; these are: {names}")));
    };
    let mut fields = metadata.fields(name, SIZES)?;
    let (sizes, integer) = (Config::from(fields.clone()), |key: &str| metadata.integer(&format!("{name}.{key}")));
    if name == "llama" && integer("expert_count").is_some_and(|count| count > 0) {
        return Err(Error::Unsupported("Llama with experts is not supported".to_owned()));
    }
    if gguf.metadata.contains_key("prism.hadamard.version") {
        return Err(Error::Unsupported("weights with a Hadamard transform folded in are not supported".to_owned()));
    }

    let has = |tensor: &str| gguf.arrays.contains_key(tensor) || gguf.quantized.contains_key(tensor);
    // Layers that only predict further tokens follow the model's own.
    let layers = (sizes.size("num_hidden_layers")? as i64).saturating_sub(integer("nextn_predict_layers").unwrap_or(0));
    let with = |tensor: &str, layer: i64| has(&format!("blk.{layer}.{tensor}"));
    let present = || (0..layers).take_while(|&layer| with("attn_norm.weight", layer));
    fields.extend(object(json!({
        "model_type": model_type,
        "num_hidden_layers": layers,
        "vocab_size": vocabulary(gguf)?,
        "tie_word_embeddings": !has("output.weight"),
        "attention_bias": present().any(|layer| with("attn_q.bias", layer) || with("attn_qkv.bias", layer)),
        "mlp_bias": with("ffn_up.bias", 0),
    })));
    if fields.contains_key("num_experts") {
        let dense: Vec<i64> = present().filter(|&layer| !with("ffn_gate_inp.weight", layer)).collect();
        fields.extend(object(json!({"norm_topk_prob": true, "decoder_sparse_step": 1, "mlp_only_layers": dense})));
    }
    if let Some(width) = integer("ssm.inner_size") {
        let kind = |layer| if with("ssm_a", layer) { "linear_attention" } else { "full_attention" };
        fields.extend(object(json!({
            "linear_value_head_dim": width / sizes.size("linear_num_value_heads")? as i64,
            "layer_types": present().map(kind).collect::<Vec<_>>(),
        })));
    }
    if let Some(rotated) = integer("rope.dimension_count") {
        let share = sizes.size("hidden_size")? / sizes.size("num_attention_heads")?;
        let head_size = sizes.optional_size("head_dim")?.unwrap_or(share);
        // The size is rounded down from this, so a share that a float cannot hold must not fall short.
        let fraction = (rotated as f32 / head_size as f32).min(1.0);
        let exact = (head_size as f32 * fraction) as i64 == rotated;
        fields.insert("partial_rotary_factor".to_owned(), json!(if exact { fraction } else { fraction.next_up() }));
    }
    fields.insert("rope_scaling".to_owned(), scaling(metadata, name, gguf)?);
    // Other programs that read a converted config look for these here alone.
    let mut rotation = object(fields["rope_scaling"].clone());
    rotation.entry("rope_type").or_insert("default".into());
    let shared = ["rope_theta", "partial_rotary_factor"];
    rotation.extend(shared.into_iter().filter_map(|field| Some((field.to_owned(), fields.get(field)?.clone()))));
    fields.insert("rope_parameters".to_owned(), rotation.into());
    Ok(fields)
}

/// The rows of the embedding.
fn vocabulary(gguf: &Gguf) -> Result<usize> {
    let name = "token_embd.weight";
    match (gguf.quantized.get(name), gguf.arrays.get(name)) {
        (Some(packed), _) => Ok(packed.shape().first().copied().unwrap_or(0)),
        (_, Some(array)) => Ok(array.check().map(|()| array.dim(0))?),
        _ => Err(Error::tensor(name, "is missing from the file")),
    }
}

/// Stored factors divide the frequencies, which is what LongRoPE does. Else the metadata may name a scaling.
fn scaling(metadata: Metadata, architecture: &str, gguf: &Gguf) -> Result<Value> {
    let factors =
        |name: &str| gguf.arrays.get(name).map(|factors| factors.astype(DType::F32).to_vec::<f32>()).transpose();
    let mut fields = metadata.fields(&format!("{architecture}.rope.scaling"), SCALING)?;
    if let Some(factors) = factors("rope_freqs.weight")? {
        let each = json!({"short_factor": factors, "long_factor": factors, "factor": 1.0, "attention_factor": 1.0});
        fields = object(each);
        fields.insert("rope_type".to_owned(), "longrope".into());
        fields.extend(metadata.fields(architecture, &[("context_length", "original_max_position_embeddings")])?);
    } else if let (Some(short), Some(long)) =
        (factors("rope_factors_short.weight")?, factors("rope_factors_long.weight")?)
    {
        fields.extend(object(json!({"rope_type": "longrope", "short_factor": short, "long_factor": long})));
        fields
            .extend(metadata.fields(&format!("{architecture}.rope.scaling"), &[("attn_factor", "attention_factor")])?);
    }
    Ok(if fields.get("rope_type").is_none_or(|kind| kind == "none") { Value::Null } else { fields.into() })
}
