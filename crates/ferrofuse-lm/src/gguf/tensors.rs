//! Gives a GGUF file's tensors their names in transformers.

use std::collections::HashMap;
use std::path::Path;

use ferrofuse::io;
use ferrofuse_nn::Weight;

use super::{GgufLayout, rope};
use crate::Result;
use crate::checkpoint::Config;

/// The usual names, without `.weight` or `.bias`: first those outside the layers, and then those within one.
const NAMES: &[(&str, &str)] = &[
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    ("attn_norm", "input_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("post_attention_norm", "post_attention_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_qkv", "self_attn.qkv_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("ffn_gate_inp", "mlp.gate"),
    ("ffn_gate_exps", "mlp.experts.gate_proj"),
    ("ffn_up_exps", "mlp.experts.up_proj"),
    ("ffn_gate_up_exps.weight", "mlp.experts.gate_up_proj"),
    ("ffn_down_exps", "mlp.experts.down_proj"),
    ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
];

/// The tensors of a file with this config, renamed but otherwise as they are stored.
pub(crate) fn read_tensors(path: &Path, config: &Config, layout: &GgufLayout) -> Result<HashMap<String, Weight>> {
    let io::Gguf { metadata, arrays, quantized, .. } = io::load_gguf(path)?;
    // The RoPE factors have become part of the config, and input scales serve only to quantise activations to 4 bits.
    let is_weight = |name: &str| !rope::FACTORS.contains(&name) && !name.ends_with(".input_scale");
    let blocks = metadata.get(&format!("{}.block_count", layout.architecture));
    let blocks = blocks.and_then(io::GgufValue::as_integer).unwrap_or(0);
    let dense = arrays.into_iter().filter(|(name, _)| is_weight(name)).map(|(name, array)| (name, Weight::from(array)));
    let (layers, mut tensors) = (config.size("num_hidden_layers")?, HashMap::new());
    let wanted = layers + usize::from(config.wants_mtp_head());
    for (name, tensor) in dense.chain(quantized.into_iter().map(|(name, packed)| (name, packed.into()))) {
        let in_layer = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
        let name = match in_layer.and_then(|(layer, part)| Some((layer.parse::<usize>().ok()?, part))) {
            // The blocks after the layers are for multi-token prediction.
            Some((layer, _)) if (wanted..blocks as usize).contains(&layer) => continue,
            Some((layer, part)) => format!("model.layers.{layer}.{}", renamed(part, layout)),
            None => renamed(&name, layout),
        };
        tensor.check()?;
        tensors.insert(name, tensor);
    }
    Ok(tensors)
}

/// Applies the first entry that matches the whole name, or its start up to a dot.
fn renamed(name: &str, layout: &GgufLayout) -> String {
    let replace = |(old, new): &(&str, &str)| {
        let end = name.strip_prefix(old).filter(|end| end.is_empty() || end.starts_with('.'))?;
        Some(format!("{new}{end}"))
    };
    layout.names.iter().chain(NAMES).find_map(replace).unwrap_or_else(|| name.to_owned())
}
