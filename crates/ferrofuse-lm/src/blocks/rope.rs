//! Rotary position embedding (RoPE).

use ferrofuse::Array;
use ferrofuse::fast::RopeOptions;
use ferrofuse_nn::Module;

use crate::Result;
use crate::cache::LayerCache;
use crate::checkpoint::Config;

/// The rotary embedding of queries and keys. It has no parameters.
///
/// Keep it as a field of the layer, where the runtime finds it: dynamic NTK and LongRoPE depend on the length of a
/// sequence, and cached keys are then reused only between lengths with the same frequencies.
#[derive(Clone, Debug, Module)]
pub struct Rope(#[module(setting)] pub RopeOptions);

impl Rope {
    /// Interleaved M-RoPE, for image positions on three axes. Text is rotated as before.
    ///
    /// Pairs of channels are assigned to time, row and column in turn, until row and column have as many as the
    /// config's `mrope_section`, or else `default`, gives them. The rest are assigned to time.
    pub fn with_mrope(&self, config: &Config, default: [usize; 3]) -> Result<Rope> {
        let (sections, pairs) = (config.rope_parameters()?.optional::<Vec<usize>>("mrope_section")?, self.0.dims() / 2);
        let wanted = |axis: usize| sections.as_ref().and_then(|sections| sections.get(axis)).unwrap_or(&default[axis]);
        let [rows, columns] = [1, 2].map(|axis| (axis..pairs).step_by(3).count().min(*wanted(axis)));
        Ok(Rope(self.0.clone().interleaved_sections([pairs - rows - columns, rows, columns])))
    }

    /// Rotates `[batch, heads, tokens, size]` by each token's position.
    pub fn forward(&self, x: &Array, cache: &LayerCache) -> Array {
        cache.rotate(x, &self.0)
    }
}
