//! The parts that model families are built from. Their parameters are named as in transformers' Llama and Qwen.

mod attention;
mod decoder_layer;
mod delta_net;
mod experts;
mod host_table;
mod latent_attention;
mod mlp;
mod model_args;
mod positions;
mod renamed;
mod rope;
mod shard;

use ferrofuse::Array;
use ferrofuse_nn::Module;

pub use self::attention::{Attention, QueryScaling, merge_heads, split_heads};
pub use self::decoder_layer::{DecoderLayer, FeedForward, Mixer};
pub use self::delta_net::GatedDeltaNet;
pub(crate) use self::experts::SigmoidMoe;
pub use self::experts::{Experts, SigmoidRouting, SparseMoeBlock, topk_softmax};
pub use self::host_table::HostTable;
pub use self::latent_attention::LatentAttention;
pub use self::mlp::{Activation, Mlp};
pub use self::model_args::{ModelArgs, is_layer_type};
pub use self::positions::LearnedPositions;
pub use self::renamed::Renamed;
pub use self::rope::Rope;
pub use self::shard::{Shard, Sharder};
use crate::cache::{LayerCache, LayerState};

/// The largest kernel size of a short convolution.
pub(crate) const MAX_TAPS: usize = 16;

/// One layer of a [`Transformer`](crate::Transformer).
pub trait Layer: Module + Send + Sync {
    /// From `[batch, tokens, hidden_size]` to the same. Tokens may interact only through the `cache`.
    fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array;

    /// What it caches of a sequence.
    fn state(&self) -> LayerState;
}
