//! What a family that takes images gives the runtime: its vision tower, and how that is stored.

use ferrofuse::{Array, DType};
use ferrofuse_nn::Module;

use crate::Result;
use crate::checkpoint::Config;
use crate::gguf::GgufFile;
use crate::tensors::Tensors;

/// A vision encoder with its projector. It turns an image into a grid of embeddings, which enter a prompt row by row.
///
/// The text model takes them through [`Pass::with_images`](crate::Pass::with_images). They have positions on three
/// axes, so its RoPE needs [`Rope::with_mrope`](crate::blocks::Rope::with_mrope).
pub trait VisionTower: Module + Send + Sync {
    /// The side of the square of pixels that becomes one token. An image's sides are multiples of it.
    fn merged_patch_size(&self) -> usize;

    /// The size of an embedding, which must be the text model's hidden size.
    fn out_hidden_size(&self) -> usize;

    /// From normalised pixels `F32 [height, width, 3]` to embeddings `[tokens, out_hidden_size]`.
    fn forward(&self, pixels: &Array) -> Array;
}

/// How a [`Family`](crate::Family)'s tower is built, and how checkpoints and llama.cpp's `mmproj` files store it.
#[derive(Clone, Copy)]
pub struct VisionLayout {
    /// Builds the tower that a `vision_config` describes, given the text model's hidden size. Its parameters are zeros.
    pub build: fn(&Config, usize, DType) -> Result<Box<dyn VisionTower>>,
    /// The default `preprocessor_config.json` for a `vision_config`. A model's own file overrides its fields.
    pub preprocessor: fn(&Config) -> Result<Config>,
    /// The token that a chat template writes for an image, if the config has no `image_token_id`.
    pub image_token: &'static str,
    /// The tower's module names in checkpoints. The first is transformers'.
    pub modules: &'static [&'static str],
    /// Gives a checkpoint's tensors the layouts of the parameters. Their names are relative to the tower.
    pub sanitize: fn(&mut Tensors),
    /// The `clip.projector_type` of its `mmproj` files.
    pub projector_type: &'static str,
    /// Makes a `vision_config` from such a file.
    pub mmproj_config: fn(&GgufFile) -> Result<Config>,
    /// Gives that file's tensors the names and layouts of the parameters.
    pub sanitize_mmproj: fn(&mut Tensors) -> Result<()>,
}

impl Module for Box<dyn VisionTower> {
    fn children<'a>(&'a self, f: &mut dyn FnMut(&str, &'a dyn Module)) {
        (**self).children(f);
    }

    fn children_mut(&mut self, f: &mut dyn FnMut(&str, &mut dyn Module)) {
        (**self).children_mut(f);
    }
}
