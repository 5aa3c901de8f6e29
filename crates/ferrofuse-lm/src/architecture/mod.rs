//! What a model family gives the runtime: its network, and how its checkpoints are stored.

mod decoder;
mod family;
mod rank_parameters;
mod transformer;
mod vision;

use ferrofuse::Array;
use ferrofuse_nn::Module;

pub use self::decoder::Decoder;
pub use self::family::{Export, Family};
pub use self::transformer::Transformer;
pub use self::vision::{VisionLayout, VisionTower};
use crate::cache::{LayerState, Pass};

/// The network of a model family, as plain array code. [`Transformer`] is the usual one.
///
/// Its parameters are filled from the checkpoint's tensors of the same names. Caching, batching, quantising and
/// training follow from these methods.
pub trait Architecture: Module + Send + Sync {
    /// The size of a hidden state.
    fn hidden_size(&self) -> usize;

    /// What each layer caches of a sequence, in the order of the indices that [`Pass::layer`] is given.
    fn states(&self) -> Vec<LayerState>;

    /// From tokens `[batch, tokens]` to hidden states `[batch, tokens, hidden_size]`.
    fn forward(&self, tokens: &Array, pass: &mut Pass) -> Array;

    /// The norm that follows the last layer, if there is one. Generation applies it only to the tokens that it scores.
    fn final_norm(&self, hidden: &Array) -> Array;

    /// From the output of [`Architecture::final_norm`] to logits. An encoder has no LM head, and returns `None`.
    fn lm_head(&self, normed: &Array) -> Option<Array>;

    /// One step of the multi-token prediction (MTP) head, if there is one: from tokens to hidden states for
    /// [`Architecture::lm_head`].
    ///
    /// `previous` is the result of the step before. The first step has none, and starts from the hidden state that the
    /// main layers left in the cache.
    fn mtp_forward(&self, _tokens: &Array, _previous: Option<&Array>, _pass: &mut Pass) -> Option<Array> {
        None
    }
}
