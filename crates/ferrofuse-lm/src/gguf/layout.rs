//! How a family's GGUF files differ from the checkpoints that they were converted from.

use super::GgufFile;
use crate::Result;
use crate::checkpoint::Config;
use crate::tensors::Tensors;

/// How llama.cpp stores a [`Family`](crate::Family). Give the fields that differ, and then `..GgufLayout::new(..)`.
#[derive(Clone, Copy)]
pub struct GgufLayout {
    /// The file's `general.architecture`.
    pub architecture: &'static str,
    /// Makes the config from the metadata. The vocabulary's size and whether the head is tied are added to it.
    pub config: fn(&GgufFile) -> Result<Config>,
    /// The names of tensors in the file and in the network, where they are not Llama's or Qwen3's. They go without
    /// `blk.N.` and `model.layers.N.`. What follows a name, such as `.weight`, is kept.
    pub names: &'static [(&'static str, &'static str)],
    /// Undoes what the converter did to the tensors, once they have those names.
    pub restore: fn(&mut Tensors, &Config) -> Result<()>,
}

impl GgufLayout {
    /// The layout of a file whose keys and names are the usual ones, and whose tensors were at most joined.
    pub const fn new(architecture: &'static str) -> GgufLayout {
        GgufLayout { architecture, config: |file| file.usual_config(false), names: &[], restore: Tensors::split_qkv }
    }
}
