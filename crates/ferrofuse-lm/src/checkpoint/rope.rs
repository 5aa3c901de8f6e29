//! Reads a model's rotation from its config, in the old spellings and the new.

use ferrofuse::fast::{RopeOptions, RopeScaling, YarnOptions};

use super::Config;
use crate::{Error, Result};

const DEFAULT_BASE: f32 = 10_000.0;
/// The objects that may describe the rotation. Where both do, the first one wins.
const SECTIONS: [&str; 2] = ["rope_scaling", "rope_parameters"];

/// The rotation of heads with `head_size` channels.
pub(crate) fn read_rope(config: &Config, head_size: usize) -> Result<RopeOptions> {
    let kind = kind(config)?;
    let config = SECTIONS.iter().rev().try_fold(config.clone(), |config, section| config.with_nested(section))?;
    let fraction = config.positive("partial_rotary_factor")?.unwrap_or(1.0);
    let dims = if kind == "proportional" { head_size } else { (head_size as f32 * fraction) as usize };
    if dims == 0 || dims > head_size || !dims.is_multiple_of(2) {
        let problem = format!("is {head_size}, of which {dims} channels would be rotated; they must form pairs");
        return Err(Error::config("head_dim", problem));
    }
    let base = config.positive("rope_theta")?.unwrap_or(DEFAULT_BASE);
    let options = RopeOptions::new(dims, base).scaling(scaling(&config, &kind, fraction)?);
    options.check().map_err(|error| Error::config("rope_type", format!("is `{kind}`, and {}", error.message())))?;
    if kind == "longrope" && is_fixed(&config)? {
        return Ok(RopeOptions::with_frequencies(options.frequencies(1)?));
    }
    Ok(options)
}

/// Whether LongRoPE is one set of factors at every length, as in a GGUF file of Llama 3.
fn is_fixed(config: &Config) -> Result<bool> {
    let factors = |field| config.required::<Vec<f32>>(field);
    Ok(factors("short_factor")? == factors("long_factor")? && config.positive("attention_factor")? == Some(1.0))
}

fn kind(config: &Config) -> Result<String> {
    for section in SECTIONS {
        let section = config.nested(section)?;
        if let Some(kind) = section.optional("rope_type")?.or(section.optional("type")?) {
            return Ok(kind);
        }
    }
    Ok("default".to_owned())
}

fn scaling(config: &Config, kind: &str, fraction: f32) -> Result<Option<RopeScaling>> {
    let number = |field| config.positive(field)?.ok_or_else(|| Error::config(field, "is missing"));
    let longest = || config.size("max_position_embeddings");
    let trained = || config.optional_size("original_max_position_embeddings")?.map_or_else(longest, Ok);
    let stretch =
        || config.positive("factor")?.map_or_else(|| Ok::<_, Error>(longest()? as f32 / trained()? as f32), Ok);
    let attention_factor = config.positive("attention_factor")?;
    Ok(Some(match kind {
        // Text has one position for all three of mRoPE's axes, which makes it the plain rotation.
        "default" | "mrope" => return Ok(None),
        "linear" => RopeScaling::linear(number("factor")?),
        "proportional" => RopeScaling::proportional(config.positive("factor")?.unwrap_or(1.0), fraction),
        "dynamic" => RopeScaling::dynamic_ntk(number("factor")?, longest()?),
        "yarn" => RopeScaling::yarn(stretch()?, trained()?, yarn(config)?).attention_factor(attention_factor),
        "llama3" => {
            RopeScaling::llama3(number("factor")?, trained()?, number("low_freq_factor")?, number("high_freq_factor")?)
        }
        "longrope" => {
            let (short, long) = (config.required("short_factor")?, config.required("long_factor")?);
            RopeScaling::long_rope(stretch()?, trained()?, short, long).attention_factor(attention_factor)
        }
        _ => {
            let known = "default, linear, proportional, dynamic, yarn, llama3 and longrope";
            return Err(Error::config("rope_type", format!("is `{kind}`, and only {known} are supported")));
        }
    }))
}

fn yarn(config: &Config) -> Result<YarnOptions> {
    let mscale = |field| config.optional(field).map(Option::unwrap_or_default);
    let mut options = YarnOptions::new().mscale(mscale("mscale")?, mscale("mscale_all_dim")?);
    options = config.positive("beta_fast")?.into_iter().fold(options, YarnOptions::beta_fast);
    options = config.positive("beta_slow")?.into_iter().fold(options, YarnOptions::beta_slow);
    Ok(options.truncate(config.optional("truncate")?.unwrap_or(true)))
}
