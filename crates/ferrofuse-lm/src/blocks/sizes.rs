//! The part of a config that every family shares.

use ferrofuse::DType;
use ferrofuse_nn::{Linear, RmsNorm};

use super::{Activation, Rope};
use crate::checkpoint::{Config, MAX_HEAD_SIZE, MAX_LAYERS, Rotated, files, read_rope};
use crate::{Error, Result};

const DEFAULT_EPS: f32 = 1e-6;

/// The sizes and settings that most configs have, under transformers' usual names.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sizes {
    /// `vocab_size`.
    pub vocabulary: usize,
    /// `hidden_size`.
    pub width: usize,
    /// `num_hidden_layers`.
    pub layers: usize,
    /// `num_attention_heads`.
    pub heads: usize,
    /// `num_key_value_heads`, or else as many as `heads`.
    pub kv_heads: usize,
    /// `head_dim`, or else the width over the heads.
    pub head_size: usize,
    /// `rope_parameters`, or their older spellings.
    pub rope: Rope,
    /// `hidden_act`, or else SiLU.
    pub activation: Activation,
    /// `rms_norm_eps`.
    pub eps: f32,
    /// Whether [`Sizes::norm`] scales by `1 + weight`. No config says so: it is for the family to set.
    pub zero_centered_norms: bool,
    /// `tie_word_embeddings`: whether the embedding is also the head.
    pub tied: bool,
    /// The float type of the parameters.
    pub dtype: DType,
}

impl Sizes {
    /// Reads and checks them, for a family that rotates whole heads.
    pub fn read(config: &Config, dtype: DType) -> Result<Sizes> {
        Sizes::read_rotating(config, dtype, Rotated::All)
    }

    /// The same for any family.
    pub fn read_rotating(config: &Config, dtype: DType, rotated: Rotated) -> Result<Sizes> {
        check_supported(config)?;
        let (width, layers) = (config.size("hidden_size")?, config.size_up_to("num_hidden_layers", MAX_LAYERS)?);
        let heads = config.size("num_attention_heads")?;
        let kv_heads = match config.optional_size("num_key_value_heads")? {
            Some(_) => config.divisor("num_key_value_heads", "num_attention_heads")?,
            None => heads,
        };
        let head_size = match config.optional_size("head_dim")? {
            Some(size) => size,
            None => width / config.divisor("num_attention_heads", "hidden_size")?,
        };
        if head_size > MAX_HEAD_SIZE {
            return Err(Error::config("head_dim", format!("is {head_size}, but can be at most {MAX_HEAD_SIZE}")));
        }
        Ok(Sizes {
            vocabulary: config.size("vocab_size")?,
            width,
            layers,
            heads,
            kv_heads,
            head_size,
            rope: Rope(read_rope(config, head_size, rotated)?),
            activation: Activation::read(config, "hidden_act")?.unwrap_or(Activation::Silu),
            eps: config.positive("rms_norm_eps")?.unwrap_or(DEFAULT_EPS),
            zero_centered_norms: false,
            tied: config.flag("tie_word_embeddings")?,
            dtype,
        })
    }

    /// A linear layer without bias.
    pub fn linear(&self, inputs: usize, outputs: usize) -> Linear {
        Linear::zeros(inputs, outputs, false, self.dtype)
    }

    /// A norm of the model's kind.
    pub fn norm(&self, width: usize) -> RmsNorm {
        let new = if self.zero_centered_norms { RmsNorm::zero_centered } else { RmsNorm::new };
        new(width, self.eps, self.dtype)
    }
}

/// Fails on a field that would make transformers compute something else than any family here does.
fn check_supported(config: &Config) -> Result<()> {
    if config.optional("is_causal")? == Some(false) {
        return Err(Error::config("is_causal", "is false, and only causal attention is supported"));
    }
    if !config.get("per_layer_config").is_none_or(files::is_off) {
        return Err(Error::config("per_layer_config", "is set, and only one config for all layers is supported"));
    }
    Ok(())
}

/// Whether `layer_types` makes a layer `special` rather than `full_attention`; `None` if the config has no such list.
pub fn layer_type(config: &Config, layer: usize, special: &str) -> Result<Option<bool>> {
    let Some(types) = config.optional::<Vec<String>>("layer_types")? else { return Ok(None) };
    match types.get(layer).map(String::as_str) {
        Some("full_attention") => Ok(Some(false)),
        Some(kind) if kind == special => Ok(Some(true)),
        Some(kind) => Err(Error::config("layer_types", format!("holds `{kind}`, which this family does not have"))),
        None => Err(Error::config("layer_types", "has fewer entries than there are layers")),
    }
}
