//! How a family's network is built from a config, and how its checkpoints differ from the usual ones.

use ferrofuse::{Array, DType};

use super::{Decoder, VisionLayout};
use crate::Result;
use crate::blocks::Sharder;
use crate::checkpoint::Config;
use crate::gguf::GgufLayout;
use crate::tensors::Tensors;

/// Modules that a checkpoint of any family may hold, and that play no part in the logits of a text: those for images,
/// buffers that older transformers saved, and TRL's value head.
const IGNORED_MODULES: [&str; 7] =
    ["visual", "vision_tower", "multi_modal_projector", "image_newline", "rotary_emb", "position_ids", "v_head"];

/// A model family, for [`register`](crate::register). Set the fields that differ, and end with `..Family::new(..)`.
#[derive(Clone, Copy)]
pub struct Family {
    /// Its `model_type` in `config.json`, without any `_text` suffix.
    pub model_type: &'static str,
    /// Builds the network that a config describes, in a float type. Its parameters are lazy zeros, which take no
    /// memory.
    pub build: fn(&Config, DType) -> Result<Decoder>,
    /// transformers' defaults for the sizes that a config omits.
    pub defaults: &'static [(&'static str, usize)],
    /// Runs after `defaults`, to fill in other defaults and to translate legacy field names.
    pub prepare_config: fn(&mut Config) -> Result<()>,
    /// The name of the token embedding, which `tie_word_embeddings` makes the LM head too.
    pub embedding: &'static str,
    /// Modules that a checkpoint may hold and the network does not use. Any other unused tensor is an error.
    pub ignored_modules: &'static [&'static str],
    /// Gives stored tensors the names and layouts of the parameters, where those differ.
    pub sanitize: fn(&mut Tensors, &Config) -> Result<()>,
    /// How llama.cpp stores it, if GGUF files are supported.
    pub gguf: Option<GgufLayout>,
    /// Its vision tower, if it takes images.
    pub vision: Option<VisionLayout>,
    /// How [`convert`](crate::convert) writes it.
    pub export: Export,
    /// Whether its activations exceed the range of `f16`. Weights of that type then run in `bf16` by default.
    pub overflows_f16: bool,
    /// Shards the family's own modules for tensor parallelism. Those from [`blocks`](crate::blocks) are sharded anyway.
    pub shard: fn(&mut Decoder, &mut Sharder),
}

/// How a family is written, so that transformers and mlx-lm read it.
#[derive(Clone, Copy)]
pub struct Export {
    /// Whether unquantised experts are written as one stack with a fused `gate_up_proj`, rather than a tensor each.
    pub fuses_experts: bool,
    /// Whether the text model's config is always nested as the `text_config` of the multimodal model, whose
    /// `model_type` is the only one that mlx-lm knows.
    pub nests_config: bool,
    /// Whether PEFT adapts the text model inside the multimodal one, so that an adapter needs the nested names.
    pub nests_adapters: bool,
    /// Adds to the text model's config the fields that other programs need explicitly.
    pub config: fn(&mut Config) -> Result<()>,
    /// Maps a named tensor to those that are written for it, given the whole config that is written.
    pub tensor: fn(String, Array, &Config) -> Vec<(String, Array)>,
}

impl Export {
    /// Parameters and the config are written as they are.
    pub const DEFAULT: Export = Export {
        fuses_experts: false,
        nests_config: false,
        nests_adapters: false,
        config: |_| Ok(()),
        tensor: |name, array, _| vec![(name, array)],
    };
}

impl Family {
    /// A family whose checkpoints hold just its parameters, under their own names.
    pub const fn new(model_type: &'static str, build: fn(&Config, DType) -> Result<Decoder>) -> Family {
        Family {
            model_type,
            build,
            defaults: &[],
            prepare_config: |_| Ok(()),
            embedding: "model.embed_tokens",
            ignored_modules: &[],
            sanitize: |_, _| Ok(()),
            gguf: None,
            vision: None,
            export: Export::DEFAULT,
            overflows_f16: false,
            shard: |_, _| (),
        }
    }

    /// The config with the family's defaults and translations, as `build` and `sanitize` get it.
    pub(crate) fn complete(&self, config: &Config) -> Result<Config> {
        let mut config = config.with_defaults(self.defaults);
        (self.prepare_config)(&mut config)?;
        Ok(config)
    }

    /// Whether a stored tensor has no effect on the logits of a text.
    pub(crate) fn ignores(&self, tensor: &str) -> bool {
        tensor.split('.').any(|module| IGNORED_MODULES.contains(&module) || self.ignored_modules.contains(&module))
    }
}
