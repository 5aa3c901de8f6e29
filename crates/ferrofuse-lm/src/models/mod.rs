//! The model families, a file for each, and the registry that finds the one for a checkpoint.

mod bert;
mod gemma3;
mod gemma4;
mod glm4_moe_lite;
mod gpt2;
mod gpt_oss;
mod inkling2;
mod lfm;
mod llama;
mod ministral3;
mod mistral;
mod mixtral;
mod mtp;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_next;
mod qwen3_vision;
mod qwen4;

use std::sync::{PoisonError, RwLock};

use crate::architecture::Family;
use crate::checkpoint::Config;
use crate::{Error, Result};

const BUILT_IN: &[Family] = &[
    llama::FAMILY,
    mistral::FAMILY,
    mixtral::FAMILY,
    ministral3::FAMILY,
    phi3::FAMILY,
    qwen2::FAMILY,
    qwen3::DENSE,
    qwen3::MOE,
    qwen3_next::FAMILY,
    qwen3_5::DENSE,
    qwen3_5::MOE,
    qwen4::DENSE,
    qwen4::MOE,
    qwen4::FLASH_NEXT,
    gemma3::FAMILY,
    gemma4::FAMILY,
    gemma4::UNIFIED,
    gpt_oss::FAMILY,
    lfm::LFM2,
    lfm::MOE,
    lfm::LFM3,
    glm4_moe_lite::FAMILY,
    inkling2::FAMILY,
    inkling2::LOOPED,
    gpt2::FAMILY,
    bert::FAMILY,
];

static REGISTERED: RwLock<Vec<Family>> = RwLock::new(Vec::new());

/// Lets this process load models of a family. It takes the place of any other with the same `model_type`.
pub fn register(family: Family) {
    let mut registered = REGISTERED.write().unwrap_or_else(PoisonError::into_inner);
    registered.retain(|other| other.model_type != family.model_type);
    registered.push(family);
}

/// Every family, the registered ones first.
pub(crate) fn families() -> Vec<Family> {
    let mut families = REGISTERED.read().unwrap_or_else(PoisonError::into_inner).clone();
    for family in BUILT_IN {
        if families.iter().all(|other| other.model_type != family.model_type) {
            families.push(*family);
        }
    }
    families
}

/// The family that a config names.
pub(crate) fn family_of(config: &Config) -> Result<Family> {
    let model_type: String = config.required("model_type")?;
    let families = families();
    if let Some(family) = families.iter().find(|family| family.model_type == model_type.trim_end_matches("_text")) {
        return Ok(*family);
    }
    let names: Vec<&str> = families.iter().map(|family| family.model_type).collect();
    Err(Error::Unsupported(format!("the model type `{model_type}` is not supported; these are: {}", names.join(", "))))
}
