//! Rotary position embedding (RoPE).

use ferrofuse::Array;
use ferrofuse::fast::RopeOptions;
use ferrofuse_nn::Module;

use crate::Result;
use crate::cache::LayerCache;
use crate::checkpoint::Config;

/// A rotation of queries and keys. It has no parameters.
///
/// Keep it as a field of the layer, where the runtime finds it: some rotations change with the length of a sequence,
/// and cached keys are then reused only between lengths that agree.
#[derive(Clone, Debug, Module)]
pub struct Rope(#[module(setting)] pub RopeOptions);

impl Rope {
    /// The same for an image's positions on three axes (interleaved M-RoPE). Text is rotated as before.
    ///
    /// The pairs of channels follow time, row and column in turn, until the last two have as many as the config's
    /// `mrope_section` or else the `default` gives them. The rest follow time.
    pub fn with_sections(&self, config: &Config, default: [usize; 3]) -> Result<Rope> {
        let (sections, pairs) = (config.rotation()?.optional::<Vec<usize>>("mrope_section")?, self.0.dims() / 2);
        let wanted = |axis: usize| sections.as_ref().and_then(|sections| sections.get(axis)).unwrap_or(&default[axis]);
        let [rows, columns] = [1, 2].map(|axis| (axis..pairs).step_by(3).count().min(*wanted(axis)));
        Ok(Rope(self.0.clone().interleaved_sections([pairs - rows - columns, rows, columns])))
    }

    /// Rotates `[batch, heads, tokens, size]` by each token's position.
    pub fn forward(&self, x: &Array, cache: &LayerCache) -> Array {
        cache.rotate(x, &self.0)
    }
}
