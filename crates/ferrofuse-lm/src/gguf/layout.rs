//! How a family's GGUF files differ from the checkpoints that they were converted from.

use super::GgufFile;
use crate::Result;
use crate::checkpoint::Config;
use crate::tensors::Tensors;

/// How llama.cpp stores a [`Family`](crate::Family). Set the fields that differ, and end with `..GgufLayout::new(..)`.
#[derive(Clone, Copy)]
pub struct GgufLayout {
    /// The file's `general.architecture`.
    pub architecture: &'static str,
    /// Makes the config from the metadata. The vocabulary's size and whether the LM head is tied are added to it.
    pub config: fn(&GgufFile) -> Result<Config>,
    /// The names of tensors in the file and in the network, where they are not Llama's or Qwen3's. They are given
    /// without `blk.N.` and `model.layers.N.`. What follows a name, such as `.weight`, is kept.
    pub names: &'static [(&'static str, &'static str)],
    /// Undoes what the converter did to the tensors, once they have those names.
    pub sanitize: fn(&mut Tensors, &Config) -> Result<()>,
}

impl GgufLayout {
    /// The layout of a file whose keys and names are the usual ones, and whose tensors are unchanged but for a fused
    /// `attn_qkv`.
    pub const fn new(architecture: &'static str) -> GgufLayout {
        GgufLayout {
            architecture,
            config: |file| file.standard_config(false),
            names: &[],
            sanitize: Tensors::split_qkv,
        }
    }
}
