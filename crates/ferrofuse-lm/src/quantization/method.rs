//! The way in which a folder stores quantised weights, by its config.

use std::collections::HashMap;

use ferrofuse::{DType, Format};
use ferrofuse_nn::Weight;
use serde_json::Value;

use super::parts::{self, Parts, fitting_group};
use super::scheme::is_router;
use super::{floats, integers, mlx, zero_points};
use crate::checkpoint::Config;
use crate::{Error, Result};

const FIELD: &str = "quantization_config";
/// The ends of the names of tensors that describe how activations and the KV cache may be quantised, or repeat a shape.
const HINTS: [&str; 7] = [
    ".input_scale",
    ".input_global_scale",
    ".input_zero_point",
    ".activation_scale",
    ".k_scale",
    ".v_scale",
    ".weight_shape",
];
const COMPRESSED_FORMATS: [&str; 8] = [
    "dense",
    "pack-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp8-quantized",
    "mxfp4-pack-quantized",
    "nvfp4-pack-quantized",
    "mixed-precision",
];

/// How to read the parts of a weight. Their shapes tell the bits and most group sizes, so layers may differ in those.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum QuantMethod {
    /// MLX's modes. It also stands for a checkpoint whose config names no method.
    Mlx,
    Awq {
        group: Option<usize>,
    },
    /// In the first version of the format, each zero point is stored minus 1.
    Gptq {
        group: Option<usize>,
        symmetric: bool,
        is_first_version: bool,
    },
    /// `block` is the rows and the columns that share a scale.
    Fp8 {
        block: [Option<usize>; 2],
    },
    CompressedTensors {
        block: [Option<usize>; 2],
    },
    /// Only the experts are quantised. Their parts come with the names that compressed-tensors gives them.
    Mxfp4,
}

impl QuantMethod {
    /// Fails for a method, or a variant of one, whose weights cannot be read exactly.
    pub fn of(config: &Config) -> Result<QuantMethod> {
        let of_mlx = config.nested("quantization")?;
        if of_mlx.optional_size("bits")?.is_some() || config.optional::<Value>(FIELD)?.is_none() {
            return mlx::format(&of_mlx).map(|_| QuantMethod::Mlx);
        }
        let section = config.nested(FIELD)?;
        let check_bits = |known: &[usize]| match section.optional_size("bits")?.unwrap_or(4) {
            bits if known.contains(&bits) => Ok(()),
            bits => Err(unsupported(&format!("codes of {bits} bits"))),
        };
        match one_of(&section, "quant_method", &["awq", "gptq", "fp8", "mxfp4", "compressed-tensors"])?.as_deref() {
            Some("awq") => {
                check_bits(&[4])?;
                one_of(&section, "version", &["gemm"])?;
                one_of(&section, "format", &["gemm"])?;
                if section.optional::<String>("backend")?.is_some_and(|backend| backend == "llm-awq") {
                    return Err(unsupported("the `backend` `llm-awq`"));
                }
                Ok(QuantMethod::Awq { group: group_size(&section)? })
            }
            Some("gptq") => {
                check_bits(&[4, 8])?;
                let [old, new] =
                    ["checkpoint_format", "format"].map(|field| one_of(&section, field, &["gptq", "gptq_v2"]));
                let is_first_version = old?.or(new?).is_none_or(|format| format == "gptq");
                let symmetric = section.optional("sym")?.unwrap_or(true);
                Ok(QuantMethod::Gptq { group: group_size(&section)?, symmetric, is_first_version })
            }
            Some("fp8") => {
                one_of(&section, "expert_dtype", &["fp8"])?;
                Ok(QuantMethod::Fp8 { block: block_size(&section, "weight_block_size")? })
            }
            Some("mxfp4") => Ok(QuantMethod::Mxfp4),
            Some(_) => compressed_tensors(&section),
            None => Err(Error::config(FIELD, "has no `quant_method`")),
        }
    }

    /// Whether tensors may hold 8-bit floats, which are then read as bytes.
    pub fn has_float8(self) -> bool {
        matches!(self, QuantMethod::Fp8 { .. } | QuantMethod::CompressedTensors { .. })
    }

    /// Whether a weight in this format may be made from a stored one in another layout.
    pub fn repacks(self, format: Format) -> bool {
        match self {
            QuantMethod::Mlx => format == Format::NVFP4,
            QuantMethod::Awq { .. } | QuantMethod::Gptq { .. } | QuantMethod::Mxfp4 => true,
            QuantMethod::Fp8 { .. } => false,
            QuantMethod::CompressedTensors { .. } => matches!(format, Format::NVFP4 | Format::Mxfp4Planar),
        }
    }

    /// Fails if the config lists an optional part of a layer, and the checkpoint lacks it.
    pub fn check_listed_parts(self, config: &Config, stored: &HashMap<String, Weight>) -> Result<()> {
        match self {
            QuantMethod::Mlx => mlx::check_global_scales(config, stored),
            QuantMethod::CompressedTensors { .. } => {
                zero_points::check(&config_groups(&config.nested(FIELD)?)?, stored)
            }
            _ => Ok(()),
        }
    }

    /// If a weight of this shape is stored in parts, puts one lazy, packed weight called `name` in their place.
    pub fn join(self, stored: &mut HashMap<String, Weight>, name: &str, shape: &[usize]) -> Result<()> {
        let Some(mut parts) = Parts::new(stored, name, shape).filter(|parts| parts.has(self.scales())) else {
            return Ok(());
        };
        let packed = match self {
            QuantMethod::Mlx => mlx::read(&mut parts)?,
            QuantMethod::Awq { group } => integers::awq(&mut parts, group)?,
            QuantMethod::Gptq { group, symmetric, is_first_version } => {
                integers::gptq(&mut parts, group, symmetric, is_first_version)?
            }
            QuantMethod::CompressedTensors { .. } if parts.dtype("weight_packed") == Some(DType::I32) => {
                integers::compressed_tensors(&mut parts)?
            }
            QuantMethod::CompressedTensors { .. } if parts.has("weight_packed") => floats::compressed_fp4(&mut parts)?,
            QuantMethod::Mxfp4 => floats::compressed_fp4(&mut parts)?,
            QuantMethod::Fp8 { block } | QuantMethod::CompressedTensors { block } => {
                floats::fp8(&mut parts, self.scales(), block)?
            }
        };
        parts.replace_with(packed)
    }

    /// Stacks the parts of a projection's `count` experts, if those are stored one by one and all quantised alike.
    pub fn stack_experts(self, stored: &mut HashMap<String, Weight>, layer: &str, count: usize) {
        parts::stack_experts(stored, layer, count, self.scales());
    }

    /// Whether a tensor that no parameter has asked for changes nothing in the model.
    pub fn can_ignore(self, name: &str, tensor: &Weight) -> bool {
        // AutoGPTQ gave every layer a bias.
        let is_zero_bias =
            || name.ends_with(".bias") && tensor.dense().equal(0).all(..).item::<bool>().is_ok_and(|all_zero| all_zero);
        match self {
            QuantMethod::Mlx | QuantMethod::Awq { .. } | QuantMethod::Mxfp4 => false,
            QuantMethod::Gptq { .. } => is_zero_bias(),
            QuantMethod::Fp8 { .. } | QuantMethod::CompressedTensors { .. } => {
                HINTS.iter().any(|hint| name.ends_with(hint))
            }
        }
    }

    /// The format that a layer with rows of `columns` should have, by the config alone, if it is quantised.
    pub fn expected_format(self, config: &Config, layer: &str, columns: usize) -> Result<Option<Format>> {
        let section = config.nested(FIELD)?;
        let listed = |field| section.optional::<Vec<String>>(field).map(Option::unwrap_or_default);
        let left_out = [listed("modules_to_not_convert")?, listed("ignore")?].concat();
        let within_model = layer.trim_start_matches("model.");
        let is_left_out = left_out.iter().any(|name| layer.contains(name.as_str()) || name.ends_with(within_model));
        let group = |size: Option<usize>| fitting_group(columns, size.unwrap_or(columns));
        let affine =
            |bits: Option<usize>, size| group(size).map(|group| Format::Affine { bits: bits.unwrap_or(4), group });
        let fp8 = |size| group(size).map(|group| Format::Fp8 { group });
        let format = match self {
            _ if is_router(layer) => None,
            QuantMethod::Mlx => mlx::configured(config, layer)?,
            QuantMethod::Mxfp4 => layer.contains(".experts.").then_some(Format::Mxfp4Planar),
            _ if is_left_out || !layer.starts_with("model.layers.") => None,
            QuantMethod::Awq { group } | QuantMethod::Gptq { group, .. } => {
                affine(section.optional_size("bits")?, group)
            }
            QuantMethod::Fp8 { block } => fp8(block[1]),
            QuantMethod::CompressedTensors { .. } => {
                let Some(first) = config_groups(&section)?.into_iter().next() else { return Ok(None) };
                let weights = first.nested("weights")?;
                let is_float = weights.optional::<String>("type")?.is_some_and(|kind| kind == "float");
                match (is_float, weights.optional_size("num_bits")?, group_size(&weights)?) {
                    (true, Some(4), Some(16)) => Some(Format::NVFP4),
                    (true, Some(4), _) => Some(Format::Mxfp4Planar),
                    (true, _, size) => fp8(size.or(block_size(&weights, "block_structure")?[1])),
                    (false, bits, size) => affine(bits, size),
                }
            }
        };
        Ok(format.filter(|format| format.exists() && columns.is_multiple_of(format.block_values())))
    }

    /// The part that every quantised weight has.
    pub fn scales(self) -> &'static str {
        match self {
            QuantMethod::Mlx | QuantMethod::Awq { .. } | QuantMethod::Gptq { .. } => "scales",
            QuantMethod::Fp8 { .. } => "weight_scale_inv",
            QuantMethod::CompressedTensors { .. } | QuantMethod::Mxfp4 => "weight_scale",
        }
    }
}

fn compressed_tensors(section: &Config) -> Result<QuantMethod> {
    one_of(section, "format", &COMPRESSED_FORMATS)?;
    one_of(&section.nested("sparsity_config")?, "format", &["dense"])?;
    if section.optional::<Value>("transform_config")?.is_some_and(|transforms| transforms != serde_json::json!({})) {
        return Err(unsupported("a `transform_config`"));
    }
    let mut block = [None; 2];
    for group in config_groups(section)? {
        one_of(&group, "format", &COMPRESSED_FORMATS)?;
        let weights = group.nested("weights")?;
        if let Some(bits) = weights.optional_size("num_bits")?.filter(|bits| ![4, 8].contains(bits)) {
            return Err(unsupported(&format!("codes of {bits} bits")));
        }
        if block[0].is_none() {
            block = block_size(&weights, "block_structure")?;
        }
    }
    Ok(QuantMethod::CompressedTensors { block })
}

/// The groups of layers that compressed-tensors has quantised alike.
fn config_groups(section: &Config) -> Result<Vec<Config>> {
    let groups: serde_json::Map<String, Value> = section.optional("config_groups")?.unwrap_or_default();
    Ok(groups.values().filter_map(Value::as_object).map(|group| Config::from(group.clone())).collect())
}

/// A field in lower case, which must be absent or have one of these values.
fn one_of(section: &Config, field: &str, known: &[&str]) -> Result<Option<String>> {
    match section.optional::<String>(field)?.map(|value| value.to_lowercase()) {
        Some(value) if !known.contains(&value.as_str()) => Err(unsupported(&format!("the `{field}` `{value}`"))),
        value => Ok(value),
    }
}

/// `None` where a whole row is one group, which configs write as -1.
fn group_size(section: &Config) -> Result<Option<usize>> {
    Ok(section.optional::<i64>("group_size")?.and_then(|size| size.try_into().ok()).filter(|&size| size > 0))
}

fn block_size(section: &Config, field: &str) -> Result<[Option<usize>; 2]> {
    Ok(section.optional::<[usize; 2]>(field)?.unwrap_or_default().map(|size| Some(size).filter(|&size| size > 0)))
}

fn unsupported(what: &str) -> Error {
    Error::config(FIELD, format!("has {what}, which is not supported; use another quantisation of this model"))
}
