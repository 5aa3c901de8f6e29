//! Makes a model's config from a GGUF file's metadata and from which tensors it has.

use std::path::Path;

use ferrofuse::io::Gguf;
use serde_json::json;

use super::{Metadata, object, rope};
use crate::checkpoint::files::Object;
use crate::checkpoint::{Config, MAX_HEAD_SIZE};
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

pub(super) fn read(path: &Path, gguf: &Gguf) -> Result<Object> {
    let metadata = Metadata { path, values: &gguf.metadata };
    if metadata.text("general.type") == Some("adapter") {
        return Err(Error::file(path, "this is an adapter, not a model; adapters are read in PEFT's format only"));
    }
    let key = "general.architecture";
    let name = metadata.text(key).ok_or_else(|| metadata.error(key, "is missing"))?;
    let Some((_, model_type)) = ARCHITECTURES.iter().find(|(known, _)| *known == name) else {
        let names = ARCHITECTURES.iter().map(|&(name, _)| name).collect::<Vec<_>>().join(", ");
        return Err(Error::Unsupported(format!("the architecture `{name}` is not supported; these are: {names}")));
    };
    let mut fields = metadata.fields(name, SIZES)?;
    let (sizes, integer) = (Config::from(fields.clone()), |key: &str| metadata.integer(&format!("{name}.{key}")));

    check_supported(metadata, name)?;
    for (field, size) in default_sizes(&sizes)? {
        fields.entry(field).or_insert(size.into());
    }

    let has = |tensor: &str| gguf.arrays.contains_key(tensor) || gguf.quantized.contains_key(tensor);
    // Layers that only predict further tokens follow the model's own.
    let layers = (sizes.size("num_hidden_layers")? as i64).saturating_sub(integer("nextn_predict_layers").unwrap_or(0));
    let with = |tensor: &str, layer: i64| has(&format!("blk.{layer}.{tensor}"));
    let present = || (0..layers).take_while(|&layer| with("attn_norm.weight", layer));
    let has_bias =
        |stems: &[&str]| present().any(|layer| stems.iter().any(|stem| with(&format!("{stem}.bias"), layer)));
    fields.extend(object(json!({
        "model_type": model_type,
        "num_hidden_layers": layers,
        "vocab_size": vocabulary(gguf)?,
        "tie_word_embeddings": !has("output.weight"),
        "attention_bias": has_bias(&["attn_q", "attn_k", "attn_v", "attn_qkv", "attn_output"]),
        "mlp_bias": has_bias(&["ffn_gate", "ffn_up", "ffn_down"]),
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
    let head_size = Config::from(fields.clone()).size_up_to("head_dim", MAX_HEAD_SIZE)?;
    fields.extend(rope::fields(metadata, name, head_size, gguf)?);
    Ok(fields)
}

/// Fails on a key that would make llama.cpp compute something else than the family here does.
fn check_supported(metadata: Metadata, architecture: &str) -> Result<()> {
    let key = |name: &str| format!("{architecture}.{name}");
    if architecture == "llama" && metadata.integer(&key("expert_count")).is_some_and(|count| count > 0) {
        return Err(Error::Unsupported("Llama with experts is not supported".to_owned()));
    }
    if metadata.values.contains_key("prism.hadamard.version") {
        return Err(Error::Unsupported("weights with a Hadamard transform folded in are not supported".to_owned()));
    }
    if metadata.flag(&key("attention.causal")) == Some(false) {
        return Err(metadata.error(&key("attention.causal"), "is false, and only causal attention is supported"));
    }
    if metadata.integer(&key("expert_group_count")).is_some_and(|count| count > 1) {
        return Err(metadata.error(&key("expert_group_count"), "is above 1, and experts in groups are not supported"));
    }
    Ok(())
}

/// What llama.cpp takes for the sizes that a file leaves out. transformers' defaults are others.
fn default_sizes(sizes: &Config) -> Result<Vec<(&'static str, usize)>> {
    let heads = sizes.size("num_attention_heads")?;
    let mut defaults = vec![("num_key_value_heads", heads), ("head_dim", sizes.size("hidden_size")? / heads)];
    let count = |field| sizes.optional::<usize>(field).map(|count| count.filter(|&count| count > 0));
    if let (Some(hidden), Some(active)) = (count("intermediate_size")?, count("num_experts_per_tok")?) {
        defaults.extend([("moe_intermediate_size", hidden / active), ("shared_expert_intermediate_size", hidden)]);
    }
    Ok(defaults)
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
