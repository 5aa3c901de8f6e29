//! How a family's network is built from a config, and how its checkpoints differ from the usual ones.

use ferrofuse::{Array, DType};

use super::{Decoder, TowerLayout};
use crate::Result;
use crate::blocks::Sharder;
use crate::checkpoint::Config;
use crate::gguf::GgufLayout;
use crate::tensors::Tensors;

/// Modules that a checkpoint of any family may hold, and that play no part in the logits of a text: those for images,
/// buffers that older transformers saved, and TRL's value head.
const IGNORED_MODULES: [&str; 7] =
    ["visual", "vision_tower", "multi_modal_projector", "image_newline", "rotary_emb", "position_ids", "v_head"];

/// A kind of model, for [`register`](crate::register). Give the fields that differ, and then `..Family::new(..)`.
#[derive(Clone, Copy)]
pub struct Family {
    /// Its name in `config.json`, without any `_text` at the end.
    pub model_type: &'static str,
    /// Makes the network that a config describes, in a float type. Its parameters are zeros, which take no memory.
    pub build: fn(&Config, DType) -> Result<Decoder>,
    /// What transformers takes for the sizes that a config leaves out.
    pub defaults: &'static [(&'static str, usize)],
    /// Then fills in other defaults, and translates fields that have an older or another spelling.
    pub prepare: fn(&mut Config) -> Result<()>,
    /// The name of the token embedding, which `tie_word_embeddings` makes the head.
    pub embedding: &'static str,
    /// Modules that a checkpoint may hold and the network does not use. Any other surplus tensor is an error.
    pub ignored_modules: &'static [&'static str],
    /// Gives stored tensors the names and layouts of the parameters, where those differ.
    pub sanitize: fn(&mut Tensors, &Config) -> Result<()>,
    /// How llama.cpp stores it, if such files are to be read.
    pub gguf: Option<GgufLayout>,
    /// Its vision tower, if it takes images.
    pub tower: Option<TowerLayout>,
    /// How [`convert`](crate::convert) writes it.
    pub export: Export,
    /// Whether its activations exceed the range of `f16`. Weights of that type then run in `bf16` by default.
    pub overflows_f16: bool,
    /// Splits the family's own blocks for tensor parallelism. Those of [`blocks`](crate::blocks) are split anyway.
    pub shard: fn(&mut Decoder, &mut Sharder),
}

/// How a family is written, so that transformers and mlx-lm read it.
#[derive(Clone, Copy)]
pub struct Export {
    /// Whether dense experts are one stack with gate and up joined, rather than a tensor each.
    pub joins_experts: bool,
    /// Whether a text model's config is always nested in that of the whole, the only name that mlx-lm knows.
    pub nests_config: bool,
    /// Whether PEFT adapts a nested text model as a part of the whole, so that an adapter needs the nested names.
    pub nests_adapters: bool,
    /// Adds to the text model's config what other programs need spelled out.
    pub config: fn(&mut Config) -> Result<()>,
    /// What a tensor becomes in the file, by name, given the whole config that is written.
    pub tensor: fn(String, Array, &Config) -> Vec<(String, Array)>,
}

impl Export {
    /// Parameters and the config are written as they are.
    pub const PLAIN: Export = Export {
        joins_experts: false,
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
            prepare: |_| Ok(()),
            embedding: "model.embed_tokens",
            ignored_modules: &[],
            sanitize: |_, _| Ok(()),
            gguf: None,
            tower: None,
            export: Export::PLAIN,
            overflows_f16: false,
            shard: |_, _| (),
        }
    }

    /// A config as `build` and `sanitize` get it.
    pub(crate) fn complete(&self, config: &Config) -> Result<Config> {
        let mut config = config.with_defaults(self.defaults);
        (self.prepare)(&mut config)?;
        Ok(config)
    }

    /// Whether the model is the same without a stored tensor.
    pub(crate) fn ignores(&self, tensor: &str) -> bool {
        tensor.split('.').any(|module| IGNORED_MODULES.contains(&module) || self.ignored_modules.contains(&module))
    }
}
