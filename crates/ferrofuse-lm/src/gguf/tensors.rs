//! Gives a GGUF file's tensors their names in transformers, and undoes what the converter did to them.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use ferrofuse::{Array, DType, Tree, io};
use ferrofuse_nn::Weight;

use super::{joined, rope};
use crate::Result;
use crate::checkpoint::Config;

const OUTER_NAMES: &[(&str, &str)] =
    &[("token_embd", "model.embed_tokens"), ("output_norm", "model.norm"), ("output", "lm_head")];

/// The names within a layer, without `.weight` or `.bias`.
const LAYER_NAMES: &[(&str, &str)] = &[
    ("attn_norm", "input_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("post_attention_norm", "post_attention_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("ffn_gate_inp", "mlp.gate"),
    ("ffn_gate_exps", "mlp.experts.gate_proj"),
    ("ffn_up_exps", "mlp.experts.up_proj"),
    ("ffn_down_exps", "mlp.experts.down_proj"),
    ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
    ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
    ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
    ("attn_qkv", "linear_attn.in_proj_qkv"),
    ("attn_gate", "linear_attn.in_proj_z"),
    ("ssm_beta", "linear_attn.in_proj_b"),
    ("ssm_alpha", "linear_attn.in_proj_a"),
    ("ssm_conv1d", "linear_attn.conv1d"),
    ("ssm_norm", "linear_attn.norm"),
    ("ssm_out", "linear_attn.out_proj"),
];

/// The tensors of a file with this config. The norms of a hybrid model still have 1 added.
pub(crate) fn read_tensors(path: &Path, config: &Config) -> Result<HashMap<String, Weight>> {
    let io::Gguf { metadata, mut arrays, quantized, .. } = io::load_gguf(path)?;
    // These are part of the config.
    arrays.retain(|name, _| !rope::FACTORS.contains(&name.as_str()));
    // These serve only to quantise activations to 4 bits.
    arrays.retain(|name, _| !name.ends_with(".input_scale"));
    let architecture = metadata.get("general.architecture").and_then(io::GgufValue::as_str).unwrap_or_default();
    let blocks = metadata.get(&format!("{architecture}.block_count")).and_then(io::GgufValue::as_integer).unwrap_or(0);
    let dense = arrays.into_iter().map(|(name, array)| (name, Weight::from(array)));
    let (layers, mut tensors) = (config.size("num_hidden_layers")?, HashMap::new());
    for (name, tensor) in dense.chain(quantized.into_iter().map(|(name, packed)| (name, packed.into()))) {
        let in_layer = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.'));
        match in_layer.and_then(|(layer, part)| Some((layer.parse::<usize>().ok()?, part))) {
            // The blocks after the layers are for multi-token prediction.
            Some((layer, _)) if (layers..blocks as usize).contains(&layer) => {}
            Some((layer, part)) => {
                tensor.check()?;
                for (part, tensor) in joined::split(layer, part, tensor, config)? {
                    let (part, tensor) = restored(&part, tensor, config)?;
                    tensors.insert(format!("model.layers.{layer}.{part}"), tensor);
                }
            }
            None => drop(tensors.insert(renamed(&name, OUTER_NAMES), tensor)),
        }
    }
    Ok(tensors)
}

fn renamed(name: &str, names: &[(&str, &str)]) -> String {
    let known = name.split_once('.').and_then(|(stem, end)| Some((names.iter().find(|(old, _)| *old == stem)?.1, end)));
    known.map_or(name.to_owned(), |(stem, end)| format!("{stem}.{end}"))
}

/// What one tensor of a layer was before it was converted.
fn restored(part: &str, tensor: Weight, config: &Config) -> Result<(String, Weight)> {
    let (name, stem) = (renamed(part, LAYER_NAMES), part.split('.').next().unwrap_or(part));
    let tensor = match stem {
        "attn_q" if is_llama(config)? => unpaired(tensor, config.size("num_attention_heads")?),
        "attn_k" if is_llama(config)? => unpaired(tensor, config.size("num_key_value_heads")?),
        "ffn_gate_inp_shexp" => tensor.dense().reshape(&[1, -1]).into(),
        "attn_qkv" | "attn_gate" | "ssm_beta" | "ssm_alpha" | "ssm_conv1d" | "ssm_out" | "ssm_a" | "ssm_dt" => {
            return delta_net(stem, name, tensor, config);
        }
        _ => tensor,
    };
    Ok((name, tensor))
}

pub(super) fn is_llama(config: &Config) -> Result<bool> {
    Ok(config.required::<String>("model_type")? == "llama")
}

/// A Llama file has the two rows of each rotated pair side by side. This puts them back into the halves of their head.
///
/// Moving these few rows once, rather than rotating neighbours, lets adapters and `convert` see the usual model.
fn unpaired(tensor: Weight, heads: usize) -> Weight {
    let count = tensor.shape().first().copied().unwrap_or(0);
    if !count.is_multiple_of(2 * heads) {
        return tensor;
    }
    let (size, half) = (count / heads, count / heads / 2);
    rows(&tensor, 0, (0..count).map(|row| row / size * size + row % half * 2 + row % size / half))
}

/// A tensor of a Gated DeltaNet, whose value heads a file tiles over the key heads rather than groups by them.
fn delta_net(stem: &str, name: String, tensor: Weight, config: &Config) -> Result<(String, Weight)> {
    let keys = config.divisor("linear_num_key_heads", "linear_num_value_heads")?;
    let (values, value_size) = (config.size("linear_num_value_heads")?, config.size("linear_value_head_dim")?);
    let each = values / keys;
    // The value heads, of `size` rows each, are the last rows.
    let grouped = |size: usize| {
        let count = tensor.shape().first().copied().unwrap_or(0);
        let Some(first) = count.checked_sub(values * size).filter(|_| each > 1) else { return tensor.clone() };
        let stored = |row: usize| first + (row / size % each * keys + row / size / each) * size + row % size;
        rows(&tensor, 0, (0..first).chain((0..values * size).map(stored)))
    };
    Ok(match stem {
        "ssm_a" => ("linear_attn.A_log".to_owned(), (-grouped(1).dense()).log().into()),
        "ssm_dt" => ("linear_attn.dt_bias".to_owned(), grouped(1)),
        "ssm_beta" | "ssm_alpha" => (name, grouped(1)),
        "ssm_conv1d" => (name, grouped(value_size).dense().expand_dims(1).into()),
        "ssm_out" if each > 1 => (name, tensor.with_columns_transposed(keys, each)),
        "ssm_out" => (name, tensor),
        _ => (name, grouped(value_size)),
    })
}

/// These rows along an axis, in memory of their own. Packed ones stay packed.
pub(super) fn rows(tensor: &Weight, axis: usize, order: impl Iterator<Item = usize>) -> Weight {
    let order: Vec<u8> = order.flat_map(|row| (row as u32).to_le_bytes()).collect();
    let count = order.len() / DType::U32.size();
    let order = Array::from_host(Arc::new(order), &[count], DType::U32);
    tensor.map_arrays(|part| part.take(&order, axis))
}
