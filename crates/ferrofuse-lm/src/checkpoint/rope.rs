//! Reads a model's rotation from its config, in the old spellings and the new.

use std::f32::consts::TAU;

use ferrofuse::fast::RopeOptions;

use super::Config;
use crate::{Error, Result};

const DEFAULT_BASE: f32 = 10_000.0;

/// The rotation of heads with `head_size` channels.
pub(crate) fn read_rope(config: &Config, head_size: usize) -> Result<RopeOptions> {
    let config = config.with_nested("rope_parameters")?.with_nested("rope_scaling")?;
    let dims = (head_size as f32 * config.positive("partial_rotary_factor")?.unwrap_or(1.0)) as usize;
    if dims == 0 || dims > head_size || !dims.is_multiple_of(2) {
        let problem = format!("is {head_size}, of which {dims} channels would be rotated; they must form pairs");
        return Err(Error::config("head_dim", problem));
    }
    let base = config.positive("rope_theta")?.unwrap_or(DEFAULT_BASE);
    let kind: Option<String> = config.optional("rope_type")?.or(config.optional("type")?);
    match kind.as_deref() {
        None | Some("default") => Ok(RopeOptions::new(dims, base)),
        Some("llama3") => llama3(&config, dims, base),
        Some(other) => Err(Error::config("rope_type", format!("is `{other}`, which is not supported"))),
    }
}

fn llama3(config: &Config, dims: usize, base: f32) -> Result<RopeOptions> {
    let number = |field| config.positive(field)?.ok_or_else(|| Error::config(field, "is missing"));
    let (factor, low, high) = (number("factor")?, number("low_freq_factor")?, number("high_freq_factor")?);
    let trained = number("original_max_position_embeddings")?;
    let scaled = |pair: usize| {
        let frequency = 1.0 / base.powf((2 * pair) as f32 / dims as f32);
        let kept = ((trained * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
        (1.0 - kept) * frequency / factor + kept * frequency
    };
    Ok(RopeOptions::with_frequencies((0..dims / 2).map(scaled).collect()))
}
