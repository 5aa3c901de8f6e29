//! Reads a model's RoPE from its config: from `rope_parameters`, or from the legacy `rope_theta` and `rope_scaling`.

use ferrofuse::fast::{RopeOptions, RopeScaling, YarnOptions};

use super::Config;
use super::files::Object;
use crate::{Error, Result};

pub(crate) const MAX_HEAD_DIM: usize = 4096;
const DEFAULT_BASE: f32 = 10_000.0;
const BASE: &str = "rope_theta";
const FRACTION: &str = "partial_rotary_factor";
const TRAINED: &str = "original_max_position_embeddings";

impl Config {
    /// Sets a family's default `rope_theta`, unless the config has one at the top level or in `rope_parameters`.
    pub fn set_default_rope_theta(&mut self, base: f32) -> Result<()> {
        self.set_default(BASE, self.nested("rope_parameters")?.positive(BASE)?.unwrap_or(base));
        Ok(())
    }

    /// Sets `mrope_section` in `rope_parameters`, and in `rope_scaling` if that is in use.
    pub fn set_mrope_section(&mut self, sections: &[i64]) -> Result<()> {
        for field in ["rope_parameters", section(self)?] {
            let mut rope_config = self.nested(field)?;
            rope_config.set("mrope_section", sections);
            self.set(field, rope_config);
        }
        Ok(())
    }

    /// The object that describes the RoPE: `rope_scaling` if there is one, and else `rope_parameters`.
    pub fn rope_parameters(&self) -> Result<Config> {
        self.nested(section(self)?)
    }
}

fn section(config: &Config) -> Result<&'static str> {
    Ok(if config.nested("rope_scaling")?.fields().is_empty() { "rope_parameters" } else { "rope_scaling" })
}

/// The RoPE of heads with `head_dim` channels. A family that has no `default_partial_factor` rotates whole heads.
pub(crate) fn read_rope(config: &Config, head_dim: usize, default_partial_factor: Option<f32>) -> Result<RopeOptions> {
    let config = parameters(config)?;
    let kind: String = config.optional("rope_type")?.or(config.optional("type")?).unwrap_or("default".to_owned());
    let fraction = match (default_partial_factor, config.positive(FRACTION)?) {
        (Some(default), given) => given.unwrap_or(default),
        (None, Some(given)) if kind == "proportional" => given,
        (None, Some(given)) if given != 1.0 && kind != "default" => {
            return Err(Error::config(FRACTION, format!("is {given}, but this family rotates whole heads")));
        }
        (None, _) => 1.0,
    };
    let dims = if kind == "proportional" { head_dim } else { (head_dim as f32 * fraction) as usize };
    if dims == 0 || dims > head_dim || !dims.is_multiple_of(2) {
        let problem = format!("is {head_dim}, of which {dims} channels would be rotated; they must form pairs");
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

/// The RoPE's fields as transformers gathers them: those of `rope_scaling`, or else of `rope_parameters`, and a few
/// from the top level.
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
    let factor_or_ratio = || match config.positive("factor")? {
        Some(factor) => Ok::<_, Error>(factor),
        None => Ok(longest()? as f32 / trained()? as f32),
    };
    let attention_factor = config.positive("attention_factor")?;
    Ok(Some(match kind {
        // Text has one position for all three axes of M-RoPE, which makes it plain RoPE.
        "default" | "mrope" => return Ok(None),
        "linear" => RopeScaling::linear(number("factor")?),
        "proportional" => RopeScaling::proportional(config.positive("factor")?.unwrap_or(1.0), fraction),
        "dynamic" => RopeScaling::dynamic_ntk(number("factor")?, longest()?),
        "yarn" => RopeScaling::yarn(factor_or_ratio()?, trained()?, yarn(config)?).attention_factor(attention_factor),
        "llama3" => {
            RopeScaling::llama3(number("factor")?, trained()?, number("low_freq_factor")?, number("high_freq_factor")?)
        }
        "longrope" => {
            let (short, long) = (config.required("short_factor")?, config.required("long_factor")?);
            RopeScaling::long_rope(factor_or_ratio()?, trained()?, short, long).attention_factor(attention_factor)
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
