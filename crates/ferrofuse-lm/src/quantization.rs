//! Which weights of a model are quantised, and how: as a config in MLX's manner says, or as the user asks.

use ferrofuse::Format;
use ferrofuse_nn::Weight;

use crate::checkpoint::Config;
use crate::{Error, LoadOptions, Result};

/// The layers that choose experts. They are tiny, and an error in them changes which weights run.
const ROUTERS: [&str; 2] = [".mlp.gate", ".shared_expert_gate"];

/// An affine format for a whole model.
#[derive(Clone, Copy)]
pub(crate) struct Scheme {
    pub bits: usize,
    pub group: usize,
}

impl Scheme {
    /// The scheme that options ask for.
    pub fn asked(options: &LoadOptions) -> Result<Option<Scheme>> {
        options.bits.map(|bits| Scheme { bits, group: options.group_size }.checked()).transpose()
    }

    /// The scheme that a checkpoint's config gives a layer.
    pub fn configured(config: &Config, layer: &str) -> Result<Option<Scheme>> {
        let section = config.nested("quantization")?;
        let name = layer.replace(".experts.", ".switch_mlp.");
        let own = section.optional(&name)?.or(section.optional(&format!("language_model.{name}"))?);
        let section = match own {
            Some(serde_json::Value::Object(fields)) => Config::from(fields),
            Some(serde_json::Value::Bool(false)) => return Ok(None),
            _ => section,
        };
        let scheme = |bits| Scheme { bits, group: section.optional_size("group_size")?.unwrap_or(64) }.checked();
        section.optional_size("bits")?.map(scheme).transpose()
    }

    /// The weight of a layer in this scheme. A router, and one whose rows are no whole groups, stay as they are.
    pub fn apply(self, layer: &str, weight: &Weight) -> Weight {
        let done = weight.quantized().is_some_and(|packed| packed.format() == self.format());
        let suits = weight.shape().last().is_some_and(|depth| depth.is_multiple_of(self.group));
        if done || !suits || ROUTERS.iter().any(|router| layer.ends_with(router)) {
            return weight.clone();
        }
        weight.dense().quantize(self.bits, self.group).into()
    }

    pub fn format(self) -> Format {
        Format::Affine { bits: self.bits, group: self.group }
    }

    fn checked(self) -> Result<Scheme> {
        let known = "bits are 2, 3, 4, 5, 6 or 8, and groups 32, 64 or 128";
        let problem = || Error::Invalid(format!("weights cannot be quantised to {}: {known}", self.format()));
        Some(self).filter(|_| self.format().exists()).ok_or_else(problem)
    }
}

/// Fails if a config describes any quantisation but MLX's affine one.
pub(crate) fn check_supported(config: &Config) -> Result<()> {
    let section = config.nested("quantization")?;
    if let Some(mode) = section.optional::<String>("mode")?.filter(|mode| mode != "affine") {
        return Err(Error::config("quantization", format!("has the mode `{mode}`, and only `affine` is supported")));
    }
    if section.optional_size("bits")?.is_none()
        && config.optional::<serde_json::Value>("quantization_config")?.is_some()
    {
        let problem = "describes a quantisation that is not supported; use a GGUF file or an MLX folder";
        return Err(Error::config("quantization_config", problem));
    }
    Ok(())
}
