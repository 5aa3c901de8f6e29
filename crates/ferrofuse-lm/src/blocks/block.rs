//! The pre-norm layer of Llama and its many relatives.

use ferrofuse::Array;
use ferrofuse_nn::{Module, RmsNorm};

use super::{Attention, DeltaNet, Layer, MixtureOfExperts, Mlp, Sizes};
use crate::cache::{LayerCache, LayerState};

/// A mixer and then a feed-forward network, each after a norm and each added to its input.
#[derive(Clone, Module)]
pub struct Block {
    input_layernorm: RmsNorm,
    #[module(flatten)]
    mixer: Mixer,
    post_attention_layernorm: RmsNorm,
    mlp: FeedForward,
}

/// The half of a [`Block`] that lets tokens see each other.
#[derive(Clone, Module)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "there is one for each layer")]
pub enum Mixer {
    /// Called `self_attn`.
    Attention(#[module(name = "self_attn")] Attention),
    /// Called `linear_attn`.
    DeltaNet(#[module(name = "linear_attn")] DeltaNet),
}

/// The half of a [`Block`] that works on each token alone.
#[derive(Clone, Module)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "there is one for each layer")]
pub enum FeedForward {
    /// One MLP.
    Dense(Mlp),
    /// A few of many.
    Sparse(MixtureOfExperts),
}

impl Block {
    /// A layer with norms of the model's kind.
    pub fn new(sizes: &Sizes, mixer: impl Into<Mixer>, mlp: impl Into<FeedForward>) -> Block {
        Block {
            input_layernorm: sizes.norm(sizes.width),
            mixer: mixer.into(),
            post_attention_layernorm: sizes.norm(sizes.width),
            mlp: mlp.into(),
        }
    }
}

impl Layer for Block {
    fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let input = self.input_layernorm.forward(x);
        let mixed = match &self.mixer {
            Mixer::Attention(attention) => attention.forward(&input, cache),
            Mixer::DeltaNet(delta_net) => delta_net.forward(&input, cache),
        };
        let x = x + mixed;
        &x + self.mlp.forward(&self.post_attention_layernorm.forward(&x))
    }

    fn state(&self) -> LayerState {
        match &self.mixer {
            Mixer::Attention(attention) => attention.state(),
            Mixer::DeltaNet(delta_net) => delta_net.state(),
        }
    }
}

impl FeedForward {
    /// From `[batch, tokens, width]` to the same.
    pub fn forward(&self, x: &Array) -> Array {
        match self {
            FeedForward::Dense(mlp) => mlp.forward(x),
            FeedForward::Sparse(experts) => experts.forward(x),
        }
    }
}

impl From<Attention> for Mixer {
    fn from(attention: Attention) -> Mixer {
        Mixer::Attention(attention)
    }
}

impl From<Mlp> for FeedForward {
    fn from(mlp: Mlp) -> FeedForward {
        FeedForward::Dense(mlp)
    }
}
