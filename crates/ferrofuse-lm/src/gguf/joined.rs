//! Splits the tensors that llama.cpp's converter joins because they multiply the same input.

use std::ops::Range;

use ferrofuse::{Tree, s};
use ferrofuse_nn::Weight;

use super::tensors::{is_llama, rows};
use crate::checkpoint::Config;
use crate::{Error, Result};

/// The tensors that one of a layer holds, each with the name that it would have by itself. Most hold only one.
pub(super) fn split(layer: usize, name: &str, tensor: Weight, config: &Config) -> Result<Vec<(String, Weight)>> {
    let Some((stem, end)) = name.split_once('.') else { return Ok(vec![(name.to_owned(), tensor)]) };
    let value_heads = || config.size("linear_num_value_heads");
    // All parts but the first have `size` rows.
    let (stems, axis, size): (&[&str], usize, usize) = match stem {
        "attn_qkv" if !is_recurrent(config, layer)? => (&["attn_q", "attn_k", "attn_v"], 0, key_rows(config)?),
        "attn_qkv_gate" => (&["attn_qkv", "attn_gate"], 0, value_heads()? * config.size("linear_value_head_dim")?),
        "ssm_beta_alpha" => (&["ssm_beta", "ssm_alpha"], 0, value_heads()?),
        "ffn_gate_up_exps" => (&["ffn_gate_exps", "ffn_up_exps"], 1, config.size("moe_intermediate_size")?),
        _ => return Ok(vec![(name.to_owned(), tensor)]),
    };
    let count = tensor.shape().get(axis).copied().unwrap_or(0);
    let Some(first) = count.checked_sub(size * (stems.len() - 1)) else {
        let problem = format!("has {count} rows, which are too few to hold {}", stems.join(", "));
        return Err(Error::tensor(&format!("blk.{layer}.{name}"), problem));
    };
    // A view would keep all of a Llama's tensor beside its reordered queries and keys.
    let stays_in_place = axis == 0 && !is_llama(config)?;
    let cut = |range: Range<usize>| match stays_in_place {
        true => tensor.map_arrays(|part| part.slice(s![range.clone()])),
        false => rows(&tensor, axis, range),
    };
    let range = |index: usize| index.checked_sub(1).map_or(0, |before| first + before * size)..first + index * size;
    Ok(stems.iter().enumerate().map(|(index, stem)| (format!("{stem}.{end}"), cut(range(index)))).collect())
}

/// A Gated DeltaNet's input projection has the name that joined queries, keys and values have in other layers.
fn is_recurrent(config: &Config, layer: usize) -> Result<bool> {
    let kinds: Vec<String> = config.optional("layer_types")?.unwrap_or_default();
    Ok(kinds.get(layer).is_some_and(|kind| kind == "linear_attention"))
}

/// The rows of an attention layer's keys, and of its values.
fn key_rows(config: &Config) -> Result<usize> {
    Ok(config.size("num_key_value_heads")? * config.size("head_dim")?)
}
