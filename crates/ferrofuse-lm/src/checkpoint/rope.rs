//! Reads a model's rotation from its config, in the old spellings and the new.

use ferrofuse::fast::{RopeOptions, RopeScaling, YarnOptions};

use super::Config;
use super::files::Object;
use crate::{Error, Result};

pub(crate) const MAX_HEAD_SIZE: usize = 4096;
const DEFAULT_BASE: f32 = 10_000.0;
const BASE: &str = "rope_theta";
const FRACTION: &str = "partial_rotary_factor";
const TRAINED: &str = "original_max_position_embeddings";

/// Which channels of a head a family rotates.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rotated {
    /// Every one.
    All,
    /// The first `partial_rotary_factor` of them, or this share if the config has none.
    Share(f32),
}

impl Config {
    /// Gives the rotation a family's own `rope_theta`, if the config has none in either place.
    pub fn set_default_base(&mut self, base: f32) -> Result<()> {
        self.set_default(BASE, self.nested("rope_parameters")?.positive(BASE)?.unwrap_or(base));
        Ok(())
    }

    /// Gives the rotation an `mrope_section`, in each place that describes it.
    pub fn set_sections(&mut self, sections: &[i64]) -> Result<()> {
        for field in ["rope_parameters", section(self)?] {
            let mut rotation = self.nested(field)?;
            rotation.set("mrope_section", sections);
            self.set(field, rotation);
        }
        Ok(())
    }

    /// The object that describes the rotation: `rope_scaling`, or else `rope_parameters`.
    pub fn rotation(&self) -> Result<Config> {
        self.nested(section(self)?)
    }
}

fn section(config: &Config) -> Result<&'static str> {
    Ok(if config.nested("rope_scaling")?.fields().is_empty() { "rope_parameters" } else { "rope_scaling" })
}

/// The rotation of heads with `head_size` channels.
pub(crate) fn read_rope(config: &Config, head_size: usize, rotated: Rotated) -> Result<RopeOptions> {
    let config = parameters(config)?;
    let kind: String = config.optional("rope_type")?.or(config.optional("type")?).unwrap_or("default".to_owned());
    let fraction = match (rotated, config.positive(FRACTION)?) {
        (Rotated::Share(default), given) => given.unwrap_or(default),
        (Rotated::All, Some(given)) if kind == "proportional" => given,
        (Rotated::All, Some(given)) if given != 1.0 && kind != "default" => {
            return Err(Error::config(FRACTION, format!("is {given}, but this family rotates whole heads")));
        }
        (Rotated::All, _) => 1.0,
    };
    let dims = if kind == "proportional" { head_size } else { (head_size as f32 * fraction) as usize };
    if dims == 0 || dims > head_size || !dims.is_multiple_of(2) {
        let problem = format!("is {head_size}, of which {dims} channels would be rotated; they must form pairs");
        return Err(Error::config("head_dim", problem));
    }
    let base = config.positive(BASE)?.unwrap_or(DEFAULT_BASE);
    let options = RopeOptions::new(dims, base).scaling(scaling(&config, &kind, fraction)?);
    options.check().map_err(|error| Error::config("rope_type", format!("is `{kind}`, and {}", error.message())))?;
    if kind == "longrope" && is_fixed(&config)? {
        return Ok(RopeOptions::with_frequencies(options.frequencies(1)?));
    }
    Ok(options)
}

/// The rotation's fields as transformers gathers them: those of `rope_scaling`, or else of `rope_parameters`, and a
/// few from the top level.
fn parameters(config: &Config) -> Result<Config> {
    let section = section(config)?;
    let fields: Object = config.optional(section)?.unwrap_or_default();
    if let Some(kind) = fields.keys().find(|key| key.ends_with("_attention")) {
        return Err(Error::config(section, format!("has an entry for `{kind}`, but this family has one rotation")));
    }
    let mut gathered = Config::from(fields);
    gathered.inherit(config, &[BASE, FRACTION, "max_position_embeddings"]);
    if let Some(trained) = config.optional_size(TRAINED)? {
        gathered.set(TRAINED, trained);
    }
    // transformers would fall back to the default base here, which ruins the model.
    let hidden_base = config.nested("rope_parameters")?.positive(BASE)?.filter(|&base| base != DEFAULT_BASE);
    if let (Some(base), None) = (hidden_base, gathered.positive(BASE)?) {
        let problem = format!("replaces `rope_parameters`, and lacks its `{BASE}` of {base}; add that to it");
        return Err(Error::config("rope_scaling", problem));
    }
    Ok(gathered)
}

/// Whether LongRoPE is one set of factors at every length, as in a GGUF file of Llama 3.
fn is_fixed(config: &Config) -> Result<bool> {
    let factors = |field| config.required::<Vec<f32>>(field);
    Ok(factors("short_factor")? == factors("long_factor")? && config.positive("attention_factor")? == Some(1.0))
}

fn scaling(config: &Config, kind: &str, fraction: f32) -> Result<Option<RopeScaling>> {
    let number = |field| config.positive(field)?.ok_or_else(|| Error::config(field, "is missing"));
    let longest = || config.size("max_position_embeddings");
    let trained = || config.optional_size(TRAINED)?.map_or_else(longest, Ok);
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
    // To transformers, a 0 in any of these is the same as none.
    let given = |field| Ok::<_, Error>(config.optional::<f32>(field)?.filter(|&value| value != 0.0));
    let (mscale, mscale_all_dim) = (given("mscale")?.unwrap_or(0.0), given("mscale_all_dim")?.unwrap_or(0.0));
    let mut options = YarnOptions::new().mscale(mscale, mscale_all_dim);
    if let Some(turns) = given("beta_fast")? {
        options = options.beta_fast(turns);
    }
    if let Some(turns) = given("beta_slow")? {
        options = options.beta_slow(turns);
    }
    Ok(options.truncate(config.optional("truncate")?.unwrap_or(true)))
}
