//! What a family that takes images gives the runtime: its vision tower, and how that is stored.

use ferrofuse::{Array, DType};
use ferrofuse_nn::Module;

use crate::Result;
use crate::checkpoint::Config;
use crate::gguf::GgufFile;
use crate::tensors::Tensors;

/// A network that turns an image into a grid of embeddings, which stand in a prompt row by row.
///
/// The text model takes them through [`Pass::with_images`](crate::Pass::with_images). They have positions on three axes
/// (M-RoPE), so its rotation needs [sections](crate::blocks::Rope::with_sections).
pub trait Tower: Module + Send + Sync {
    /// The side of the square of pixels that becomes one token. An image's sides are multiples of it.
    fn token_side(&self) -> usize;

    /// The size of an embedding.
    fn width(&self) -> usize;

    /// From normalised pixels `F32 [height, width, 3]` to embeddings `[tokens, width]`.
    fn forward(&self, pixels: &Array) -> Array;
}

/// How a [`Family`](crate::Family)'s tower is built, and how checkpoints and llama.cpp's `mmproj` files store it.
#[derive(Clone, Copy)]
pub struct TowerLayout {
    /// Makes the tower that a `vision_config` describes, for a text model of some width. Its parameters are zeros.
    pub build: fn(&Config, usize, DType) -> Result<Box<dyn Tower>>,
    /// The `preprocessor_config.json` that goes with a `vision_config`, for what a model's files leave out.
    pub preprocessor: fn(&Config) -> Result<Config>,
    /// The token that a chat template writes for an image, if the config has no `image_token_id`.
    pub placeholder: &'static str,
    /// What checkpoints call the tower. The first is transformers' name.
    pub modules: &'static [&'static str],
    /// Gives a checkpoint's tensors, named from within the tower, the layouts of the parameters.
    pub sanitize: fn(&mut Tensors),
    /// The `clip.projector_type` of its `mmproj` files.
    pub projector_type: &'static str,
    /// Makes a `vision_config` from such a file.
    pub mmproj_config: fn(&GgufFile) -> Result<Config>,
    /// Gives that file's tensors the names and layouts of the parameters.
    pub restore: fn(&mut Tensors) -> Result<()>,
}

impl Module for Box<dyn Tower> {
    fn children<'a>(&'a self, f: &mut dyn FnMut(&str, &'a dyn Module)) {
        (**self).children(f);
    }

    fn children_mut(&mut self, f: &mut dyn FnMut(&str, &mut dyn Module)) {
        (**self).children_mut(f);
    }
}
