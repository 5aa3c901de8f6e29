//! Qwen4's configs and tensors, in folders and in GGUF files.

use ferrofuse::{Array, DType};
use ferrofuse_nn::Weight;

use super::{DEFAULT_BLOCK, LINEAR};
use crate::checkpoint::{Config, MAX_LAYERS};
use crate::gguf::{GgufFile, GgufLayout};
use crate::models::qwen3_5;
use crate::tensors::{Tensors, concat_rows};
use crate::{Error, Result};

pub(super) const GGUF: GgufLayout =
    GgufLayout { architecture: "qwen4exp", config: gguf_config, sanitize: sanitize_gguf, ..qwen3_5::GGUF };

const GGUF_TABLE: &str = "per_layer_token_embd";
/// The rows of each shard, where a GGUF file's table is converted.
const SHARD_ROWS: usize = 1 << 20;
const MULTIPLIERS: &str = "layer_multipliers";
const VOCAB_SIZES: &str = "ngram_heads_vocab_sizes";
const OFFSETS: &str = "ngram_heads_offsets";
/// The constants of the n-gram hash, as a GGUF file's keys and as tensors. The config carries them from one to the
/// other.
const HASH: [(&str, &str); 3] =
    [("ple.layer_multipliers", MULTIPLIERS), ("ple.head_vocab_sizes", VOCAB_SIZES), ("ple.head_offsets", OFFSETS)];
/// The modules that a GGUF file names otherwise, beyond those of Qwen3.5.
const NAMES: [(&str, &str); 22] = [
    ("output_hc_norm", "model.hyper_connection_mixer.hc_norm"),
    ("output_hc_down", "model.hyper_connection_mixer.input_mix_weight_down"),
    ("output_hc_up", "model.hyper_connection_mixer.input_mix_weight_up"),
    ("hc_attn_norm", "attn_hyper_connection.hc_norm"),
    ("hc_attn_down", "attn_hyper_connection.input_mix_weight_down"),
    ("hc_attn_up", "attn_hyper_connection.input_mix_weight_up"),
    ("hc_attn_inject", "attn_hyper_connection.block_inject_weight"),
    ("hc_attn_down_inject", "attn_hyper_connection.down_inject"),
    ("hc_ffn_norm", "mlp_hyper_connection.hc_norm"),
    ("hc_ffn_down", "mlp_hyper_connection.input_mix_weight_down"),
    ("hc_ffn_up", "mlp_hyper_connection.input_mix_weight_up"),
    ("hc_ffn_inject", "mlp_hyper_connection.block_inject_weight"),
    ("hc_ffn_down_inject", "mlp_hyper_connection.down_inject"),
    ("indexer.q_proj", "self_attn.indexer.q_proj"),
    ("indexer.k_proj", "self_attn.indexer.k_proj"),
    ("indexer.q_norm", "self_attn.indexer.q_layernorm"),
    ("indexer.k_norm", "self_attn.indexer.k_layernorm"),
    ("ple_key", "ple.key_proj"),
    ("ple_value", "ple.value_proj"),
    ("ple_norm_key", "ple.norm_key"),
    ("ple_norm_query", "ple.norm_query"),
    ("ple_norm_conv", "ple.norm_conv"),
];

pub(super) fn prepare_config(config: &mut Config) -> Result<()> {
    let (layers, interval) =
        (config.size_up_to("num_hidden_layers", MAX_LAYERS)?, config.size("full_attention_interval")?);
    let kind = |number: usize| if number.is_multiple_of(interval) { "indexed_attention" } else { LINEAR };
    config.set_default("layer_types", Vec::from_iter((1..=layers).map(kind)));
    config.set_default("ple_embed_dim", config.size("hidden_size")?);
    Ok(())
}

/// The layers that have a table of n-grams, counted from 0.
pub(super) fn layers_with_tables(config: &Config) -> Result<Vec<usize>> {
    let numbers: Vec<usize> = config.optional("ple_layer_ids")?.unwrap_or_default();
    let (kinds, layers): (Vec<String>, _) = (config.required("layer_types")?, config.size("num_hidden_layers")?);
    let layer = |number: usize| {
        let layer = number.checked_sub(1).filter(|&at| at < layers && kinds.get(at).is_some_and(|kind| kind == LINEAR));
        layer.ok_or_else(|| Error::config("ple_layer_ids", format!("has {number}, which is no `{LINEAR}` layer")))
    };
    numbers.into_iter().map(layer).collect()
}

fn embedding_name(layer: usize, part: &str) -> String {
    format!("model.layers.{layer}.ple.ple_embedding.{part}")
}

/// Fails if a table lacks rows that its hash can give, which would otherwise show only at some later token.
pub(super) fn check_tables(tensors: &mut Tensors, config: &Config) -> Result<()> {
    for layer in layers_with_tables(config)? {
        let constant = |part| tensors.get(&embedding_name(layer, part));
        let (Some(counts), Some(offsets)) = (constant(VOCAB_SIZES), constant(OFFSETS)) else { continue };
        let values = |heads: &Weight| heads.dense().astype(DType::I64).to_vec::<i64>();
        let ends =
            values(counts)?.into_iter().zip(values(offsets)?).map(|(count, offset)| count.saturating_add(offset));
        let needed = ends.max();
        let table = embedding_name(layer, "ngram_embedding");
        let shards = tensors.names().filter(|name| name.starts_with(&table) && name.ends_with(".weight"));
        let mut rows = 0;
        for shard in shards.filter_map(|name| tensors.get(name)) {
            shard.check()?;
            rows += shard.shape().first().copied().unwrap_or(0) as i64;
        }
        if let Some(needed) = needed.filter(|&needed| needed > rows) {
            return Err(Error::tensor(&table, format!("has {rows} rows, but its heads need {needed}")));
        }
    }
    Ok(())
}

/// Takes out what only [`sanitize_gguf`] needed.
pub(super) fn export_config(config: &mut Config) -> Result<()> {
    for (_, field) in HASH {
        config.remove(field);
    }
    Ok(())
}

fn gguf_config(file: &GgufFile) -> Result<Config> {
    let mut config = qwen3_5::gguf_config(file)?;
    config.set("model_type", "qwen4_exp_text");
    config.extend(file.fields(&[
        ("hyper_connection.count", "hc_count"),
        ("hyper_connection.low_rank", "hc_lowrank"),
        ("attention.indexer.head_count", "indexer_n_heads"),
        ("attention.indexer.key_length", "indexer_head_dim"),
        ("attention.indexer.top_k", "indexer_budget"),
        ("attention.compress_ratios", "indexer_compress_ratio"),
        ("ple.ngram_size", "ngram_size"),
        ("ple.heads_per_ngram", "heads_per_ngram"),
        ("ple.conv_kernel", "ple_conv_kernel_size"),
        ("ple.eos_token_id", "eos_token_id"),
    ])?);
    // The converter writes zeros where transformers has renamed the kind of these layers, as 5.27 does.
    if config.optional::<usize>("indexer_compress_ratio")? == Some(0) {
        config.set("indexer_compress_ratio", DEFAULT_BLOCK);
    }
    config.set("indexer_kv_heads", 1);
    config.set("output_gate_type", "sigmoid");
    let layer = match file.integers("ple.layers").unwrap_or_default() {
        [] => return Ok(config),
        [layer] => layer.saturating_add(1),
        _ => return Err(file.error("ple.layers", "names several layers, but a file has one table")),
    };
    config.set("ple_layer_ids", [layer]);
    for (key, field) in HASH {
        config.set(field, file.integers(key).ok_or_else(|| file.error(key, "is missing"))?);
    }
    // With these, transformers arrives at the same sizes for the heads and the table.
    let rows = file.rows(&format!("{GGUF_TABLE}.weight"))?;
    config.set("ngram_vocab_size_base", file.integers("ple.head_vocab_sizes").and_then(<[i64]>::first).copied());
    config.set("make_ngram_vocab_size_divisible_by", rows);
    config.set("split_ngram_parts", rows.div_ceil(SHARD_ROWS));
    Ok(config)
}

fn sanitize_gguf(tensors: &mut Tensors, config: &Config) -> Result<()> {
    tensors.rename(|name| {
        let Some((module, part)) = name.rsplit_once('.') else { return name.to_owned() };
        let renamed = NAMES.iter().find_map(|(old, new)| Some(format!("{}{new}.{part}", module.strip_suffix(old)?)));
        renamed.unwrap_or_else(|| name.to_owned())
    });
    tensors.split("down_inject", &["input_mix_weight_down", "block_inject_weight"], |_| config.size("hc_count"))?;
    for layer in 0..config.size_up_to("num_hidden_layers", MAX_LAYERS)? {
        let name = |part: &str| format!("model.layers.{layer}.self_attn.indexer.{part}_proj.weight");
        let separate = ["q", "k"].map(name);
        let [Some(q), Some(k)] = separate.each_ref().map(|name| tensors.get(name)) else { continue };
        tensors.insert(name("index_qk"), concat_rows(q, k));
        tensors.remove_if(|name| separate.iter().any(|part| part == name));
    }
    qwen3_5::sanitize_gguf(tensors, config)?;
    tensors.update(|name| name.contains(".ple_conv1d."), |conv_weight| conv_weight.dense().expand_dims(1));
    // Only now, or it would have been taken for a Gated DeltaNet's.
    tensors.rename(|name| name.replace(".ple_conv1d.", ".ple.conv1d."));
    tensors.update(|name| name.contains(".ple.norm_"), |sum| sum.dense().astype(DType::F32) - 1.0);

    for layer in layers_with_tables(config)? {
        tensors.rename(|name| name.replace(GGUF_TABLE, &embedding_name(layer, "ngram_embedding")));
        for (_, field) in HASH {
            let values: Vec<i64> = config.required(field)?;
            tensors.insert(embedding_name(layer, field), Array::from_slice(&values, &[values.len()]));
        }
    }
    check_tables(tensors, config)
}
