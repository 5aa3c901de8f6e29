//! Rotary position embedding (RoPE).

use ferrofuse::Array;
use ferrofuse::fast::RopeOptions;
use ferrofuse_nn::Module;

use crate::cache::LayerCache;

/// A rotation of queries and keys. It has no parameters.
///
/// Keep it as a field of the layer, where the runtime finds it: some rotations change with the length of a sequence,
/// and cached keys are then reused only between lengths that agree.
#[derive(Clone, Debug, Module)]
pub struct Rope(#[module(setting)] pub RopeOptions);

impl Rope {
    /// Rotates `[batch, heads, tokens, size]` by each token's position.
    pub fn forward(&self, x: &Array, cache: &LayerCache) -> Array {
        cache.rotate(x, &self.0)
    }
}
