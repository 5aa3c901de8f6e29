//! MLX's folders, in each of its modes.

use std::collections::HashMap;

use ferrofuse::{Array, DType, Format, Quantized};
use ferrofuse_nn::Weight;
use serde_json::Value;

use super::parts::{FLOATS, Parts};
use super::{Scheme, floats};
use crate::checkpoint::{Config, text_model_name};
use crate::{Error, Result};

/// The largest FP4 value times the largest FP8 one. A `global_scale` is the weight that this product stands for.
const NVFP4_MAX: f32 = 6.0 * 448.0;

/// The format that a section of a config describes, if any.
pub(super) fn format(section: &Config) -> Result<Option<Format>> {
    match section.optional::<String>("mode")?.as_deref().unwrap_or("affine") {
        "affine" => {
            let scheme = |bits| Scheme { bits, group: section.optional_size("group_size")?.unwrap_or(64) }.checked();
            Ok(section.optional_size("bits")?.map(scheme).transpose()?.map(Scheme::format))
        }
        "mxfp4" => Ok(Some(Format::Mxfp4Planar)),
        "mxfp8" => Ok(Some(Format::Mxfp8)),
        "nvfp4" => Ok(Some(Format::NVFP4)),
        mode => Err(Error::config("quantization", format!("has the mode `{mode}`, which is not supported"))),
    }
}

/// The format that a config gives a layer.
pub(super) fn configured(config: &Config, layer: &str) -> Result<Option<Format>> {
    let section = config.nested("quantization")?;
    let name = layer.replace(".experts.", ".switch_mlp.");
    match [layer, &name, &format!("language_model.{name}")].into_iter().find_map(|name| section.get(name)).cloned() {
        Some(Value::Object(own)) => format(&Config::from(own)),
        Some(Value::Bool(false)) => Ok(None),
        _ => format(&section),
    }
}

/// A layer without its `global_scale` would be read as one that has none.
pub(super) fn check_global_scales(config: &Config, stored: &HashMap<String, Weight>) -> Result<()> {
    for (layer, section) in config.nested("quantization")?.fields() {
        let name = format!("{layer}.global_scale");
        if section["global_scale"] == true && !stored.contains_key(&text_model_name(&name)) {
            return Err(Error::tensor(&name, "is missing from the checkpoint"));
        }
    }
    Ok(())
}

/// A weight in the format that the sizes and types of its parts tell.
pub(super) fn read(parts: &mut Parts) -> Result<Quantized> {
    let words = parts.take_matrix("weight", &[DType::U32])?;
    let scales = parts.take_matrix("scales", &[&FLOATS[..], &[DType::U8]].concat())?;
    let (bits, group) = (32 * words.dim(-1) / parts.columns, parts.columns / scales.dim(-1));
    if scales.dtype() != DType::U8 {
        return Ok(Quantized::from_affine(words, scales, parts.take("biases", &FLOATS)?, bits, group));
    }
    match (bits, group) {
        (4, 32) => Ok(Quantized::from_scaled(words, scales, Format::Mxfp4Planar)),
        (8, 32) => Ok(Quantized::from_scaled(words, scales, Format::Mxfp8)),
        (4, 16) => {
            let row_scales = if parts.has("global_scale") {
                parts.take_row_scales("global_scale")? / NVFP4_MAX
            } else {
                Array::ones(parts.shape(&[parts.rows, 1]), DType::F32).copy()
            };
            floats::nvfp4(parts, &words, &scales, row_scales)
        }
        _ => {
            Err(parts.error("scales", &format!("stands for {bits} bits in groups of {group}, which is no mode of MLX")))
        }
    }
}
