//! The part of a config that every family shares.

use ferrofuse::DType;
use ferrofuse_nn::{Linear, RmsNorm};

use super::{Activation, Rope};
use crate::checkpoint::{Config, MAX_HEAD_DIM, MAX_LAYERS, files, read_rope};
use crate::{Error, Result};

const DEFAULT_EPS: f32 = 1e-6;

/// The hyperparameters that most configs have, under transformers' names.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelArgs {
    /// The number of token ids.
    pub vocab_size: usize,
    /// The size of a hidden state.
    pub hidden_size: usize,
    /// The number of layers.
    pub num_hidden_layers: usize,
    /// The number of query heads.
    pub num_attention_heads: usize,
    /// The number of KV heads; by default that of the query heads.
    pub num_key_value_heads: usize,
    /// The size of a head; by default `hidden_size / num_attention_heads`.
    pub head_dim: usize,
    /// From `rope_parameters`, or from the legacy `rope_theta` and `rope_scaling`.
    pub rope: Rope,
    /// The MLP's activation; by default SiLU.
    pub hidden_act: Activation,
    /// The epsilon of the norms; by default 1e-6.
    pub rms_norm_eps: f32,
    /// Whether [`ModelArgs::norm`] scales by `1 + weight`. No config says so: it is for the family to set.
    pub zero_centered_norms: bool,
    /// Whether the embedding is also the LM head.
    pub tie_word_embeddings: bool,
    /// The float type of the parameters.
    pub dtype: DType,
}

impl ModelArgs {
    /// Reads and checks them, for a family whose RoPE covers whole heads.
    pub fn from_config(config: &Config, dtype: DType) -> Result<ModelArgs> {
        ModelArgs::parse(config, dtype, None)
    }

    /// The same for a family that follows `partial_rotary_factor`, with its default for that.
    pub fn from_config_with_partial_rope(config: &Config, dtype: DType, default_factor: f32) -> Result<ModelArgs> {
        ModelArgs::parse(config, dtype, Some(default_factor))
    }

    fn parse(config: &Config, dtype: DType, default_partial_factor: Option<f32>) -> Result<ModelArgs> {
        check_supported(config)?;
        let (hidden_size, layers) = (config.size("hidden_size")?, config.size_up_to("num_hidden_layers", MAX_LAYERS)?);
        let heads = config.size("num_attention_heads")?;
        let kv_heads = match config.optional_size("num_key_value_heads")? {
            Some(_) => config.divisor("num_key_value_heads", "num_attention_heads")?,
            None => heads,
        };
        let head_dim = match config.optional_size("head_dim")? {
            Some(size) => size,
            None => hidden_size / config.divisor("num_attention_heads", "hidden_size")?,
        };
        if head_dim > MAX_HEAD_DIM {
            return Err(Error::config("head_dim", format!("is {head_dim}, but can be at most {MAX_HEAD_DIM}")));
        }
        Ok(ModelArgs {
            vocab_size: config.size("vocab_size")?,
            hidden_size,
            num_hidden_layers: layers,
            num_attention_heads: heads,
            num_key_value_heads: kv_heads,
            head_dim,
            rope: Rope(read_rope(config, head_dim, default_partial_factor)?),
            hidden_act: Activation::from_config(config, "hidden_act")?.unwrap_or(Activation::Silu),
            rms_norm_eps: config.positive("rms_norm_eps")?.unwrap_or(DEFAULT_EPS),
            zero_centered_norms: false,
            tie_word_embeddings: config.flag("tie_word_embeddings")?,
            dtype,
        })
    }

    /// A linear layer without bias.
    pub fn linear(&self, inputs: usize, outputs: usize) -> Linear {
        Linear::zeros(inputs, outputs, false, self.dtype)
    }

    /// An RMS norm over `size` channels, with the model's epsilon and centring.
    pub fn norm(&self, size: usize) -> RmsNorm {
        let new = if self.zero_centered_norms { RmsNorm::zero_centered } else { RmsNorm::new };
        new(size, self.rms_norm_eps, self.dtype)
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

/// Whether `layer_types` makes a layer `kind` rather than `full_attention`; `None` if the config has no such list.
pub fn is_layer_type(config: &Config, layer: usize, kind: &str) -> Result<Option<bool>> {
    let Some(types) = config.optional::<Vec<String>>("layer_types")? else { return Ok(None) };
    match types.get(layer).map(String::as_str) {
        Some("full_attention") => Ok(Some(false)),
        Some(found) if found == kind => Ok(Some(true)),
        Some(other) => Err(Error::config("layer_types", format!("holds `{other}`, which this family does not have"))),
        None => Err(Error::config("layer_types", "has fewer entries than there are layers")),
    }
}
