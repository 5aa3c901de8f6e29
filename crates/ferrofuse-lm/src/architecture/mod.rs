//! What a model family gives the runtime: its network, and how its checkpoints are stored.

mod decoder;
mod family;
mod rank_parameters;
mod tower;
mod transformer;

use ferrofuse::Array;
use ferrofuse_nn::Module;

pub use self::decoder::Decoder;
pub use self::family::{Export, Family};
pub use self::tower::{Tower, TowerLayout};
pub use self::transformer::Transformer;
use crate::cache::{LayerState, Pass};

/// The network of a model family, as plain array code. [`Transformer`] is the usual one.
///
/// Its parameters are filled from the checkpoint's tensors of the same names. Caching, batching, quantising and
/// training follow from these methods.
pub trait Architecture: Module + Send + Sync {
    /// The size of a hidden state.
    fn width(&self) -> usize;

    /// What each layer keeps of a sequence, in the order of the indices that [`Pass::layer`] is given.
    fn states(&self) -> Vec<LayerState>;

    /// From tokens `[batch, tokens]` to hidden states `[batch, tokens, width]`.
    fn forward(&self, tokens: &Array, pass: &mut Pass) -> Array;

    /// The norm that follows the last layer, if there is one. Generation applies it only to the tokens that it scores.
    fn final_norm(&self, hidden: &Array) -> Array;

    /// From what [`Architecture::final_norm`] gives to logits. An encoder has none.
    fn head(&self, normalised: &Array) -> Option<Array>;

    /// A step of the multi-token prediction head, if it has one: from tokens to states for [`Architecture::head`].
    ///
    /// `before` is the result of its last step. In the first, it starts from what the layers left in the cache.
    fn draft(&self, _tokens: &Array, _before: Option<&Array>, _pass: &mut Pass) -> Option<Array> {
        None
    }
}
