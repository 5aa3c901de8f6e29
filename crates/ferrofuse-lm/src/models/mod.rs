//! The model families. Llama's file holds the decoder that all of them share; each other file says how it differs.

mod delta_net;
mod experts;
mod llama;
mod mistral;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod sizes;

use ferrofuse::{Array, DType};
use ferrofuse_nn::Module;

use self::delta_net::DeltaNet;
use self::experts::MixtureOfExperts;
pub use self::llama::Decoder;
use self::llama::{Attention, Mlp};
use self::sizes::Sizes;
use crate::cache::{LayerCache, LayerState};
use crate::checkpoint::{Config, Rotated};
use crate::{Error, Result, quantization};

/// Each `model_type`, and its family.
const FAMILIES: &[(&str, Family)] = &[
    ("llama", llama::FAMILY),
    ("mistral", mistral::FAMILY),
    ("qwen2", qwen2::FAMILY),
    ("qwen3", qwen3::DENSE),
    ("qwen3_moe", qwen3::SPARSE),
    ("qwen3_5", qwen3_5::DENSE),
    ("qwen3_5_moe", qwen3_5::SPARSE),
];

/// Modules that a checkpoint of any family may hold, and that play no part in the logits of a text: those for images,
/// buffers that older transformers saved, and TRL's value head.
const HARMLESS_MODULES: [&str; 7] =
    ["visual", "vision_tower", "multi_modal_projector", "image_newline", "rotary_emb", "position_ids", "v_head"];

/// A kind of model that is supported.
#[derive(Clone, Copy)]
pub(crate) struct Family {
    build: fn(&Config, &Sizes) -> Result<Decoder>,
    /// What transformers takes for the sizes that a config leaves out.
    defaults: &'static [(&'static str, usize)],
    rotated: Rotated,
    /// As [`HARMLESS_MODULES`], for this family alone.
    harmless_modules: &'static [&'static str],
}

impl Family {
    /// The family that a config names.
    pub fn of(config: &Config) -> Result<Family> {
        quantization::Method::of(config)?;
        let model_type: String = config.required("model_type")?;
        let found = FAMILIES.iter().find(|(name, _)| *name == model_type.trim_end_matches("_text"));
        found.map(|&(_, family)| family).ok_or_else(|| {
            let names = FAMILIES.iter().map(|&(name, _)| name).collect::<Vec<_>>().join(", ");
            Error::Unsupported(format!("the model type `{model_type}` is not supported; these are: {names}"))
        })
    }

    /// A config with the family's defaults for what it leaves out.
    pub fn complete(&self, config: &Config) -> Config {
        config.with_defaults(self.defaults)
    }

    /// The network that a config describes. Its parameters have their shapes and types, and take no memory yet.
    pub fn build(&self, config: &Config, dtype: DType) -> Result<Decoder> {
        let config = self.complete(config);
        (self.build)(&config, &Sizes::read(&config, self.rotated, dtype)?)
    }

    /// Whether the model is the same without a stored tensor.
    pub fn is_harmless(&self, tensor: &str) -> bool {
        tensor.split('.').any(|module| HARMLESS_MODULES.contains(&module) || self.harmless_modules.contains(&module))
    }
}

/// The half of a block that lets tokens see each other.
#[derive(Clone, Module)]
enum Mixer {
    Attention { self_attn: Attention },
    DeltaNet { linear_attn: DeltaNet },
}

/// The half of a block that works on each token alone.
#[derive(Clone, Module)]
#[expect(clippy::large_enum_variant, reason = "there is one for each layer")]
enum FeedForward {
    Dense(Mlp),
    Sparse(MixtureOfExperts),
}

impl Mixer {
    fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        match self {
            Mixer::Attention { self_attn } => self_attn.forward(x, cache),
            Mixer::DeltaNet { linear_attn } => linear_attn.forward(x, cache),
        }
    }

    fn state(&self) -> LayerState {
        match self {
            Mixer::Attention { self_attn } => self_attn.state(),
            Mixer::DeltaNet { linear_attn } => linear_attn.state(),
        }
    }
}

impl FeedForward {
    fn forward(&self, x: &Array) -> Array {
        match self {
            FeedForward::Dense(mlp) => mlp.forward(x),
            FeedForward::Sparse(experts) => experts.forward(x),
        }
    }
}

impl From<Attention> for Mixer {
    fn from(self_attn: Attention) -> Mixer {
        Mixer::Attention { self_attn }
    }
}

impl From<Mlp> for FeedForward {
    fn from(mlp: Mlp) -> FeedForward {
        FeedForward::Dense(mlp)
    }
}

fn silu(x: &Array) -> Array {
    let wide = x.astype(DType::F32);
    (wide.sigmoid() * wide).astype(x.dtype())
}
