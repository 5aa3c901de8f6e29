//! The parts that model families are built from. Their parameters are named as in transformers' Llama and Qwen.

mod attention;
mod block;
mod delta_net;
mod experts;
mod host_table;
mod latent_attention;
mod mlp;
mod positions;
mod renamed;
mod rope;
mod shard;
mod sizes;

use ferrofuse::Array;
use ferrofuse_nn::Module;

pub use self::attention::{Attention, join_heads, split_heads};
pub use self::block::{Block, FeedForward, Mixer};
pub use self::delta_net::DeltaNet;
pub use self::experts::{Experts, MixtureOfExperts, SigmoidRouting, top_experts};
pub use self::host_table::HostTable;
pub use self::latent_attention::LatentAttention;
pub use self::mlp::{Activation, Mlp};
pub use self::positions::LearnedPositions;
pub use self::renamed::Renamed;
pub use self::rope::Rope;
pub use self::shard::{Shard, Sharder};
pub use self::sizes::{Sizes, layer_type};
use crate::cache::{LayerCache, LayerState};
pub use crate::checkpoint::Rotated;

/// The most inputs that a short convolution may span.
pub(crate) const MAX_TAPS: usize = 16;

/// One layer of a [`Transformer`](crate::Transformer).
pub trait Layer: Module + Send + Sync {
    /// From `[batch, tokens, width]` to the same. Tokens may meet only through the `cache`.
    fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array;

    /// What it keeps of a sequence.
    fn state(&self) -> LayerState;
}
