//! The pre-norm layer of Llama and its many relatives.

use ferrofuse::Array;
use ferrofuse_nn::{Module, RmsNorm};

use super::{Attention, GatedDeltaNet, Layer, Mlp, ModelArgs, SparseMoeBlock};
use crate::cache::{LayerCache, LayerState};

/// A token mixer and then a feed-forward network, each with a norm before it and a residual connection around it.
#[derive(Clone, Module)]
pub struct DecoderLayer {
    input_layernorm: RmsNorm,
    #[module(flatten)]
    mixer: Mixer,
    post_attention_layernorm: RmsNorm,
    mlp: FeedForward,
}

/// The token mixer of a [`DecoderLayer`].
#[derive(Clone, Module)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "there is one for each layer")]
pub enum Mixer {
    /// Called `self_attn`.
    Attention(#[module(name = "self_attn")] Attention),
    /// Called `linear_attn`.
    DeltaNet(#[module(name = "linear_attn")] GatedDeltaNet),
}

/// The feed-forward network of a [`DecoderLayer`].
#[derive(Clone, Module)]
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "there is one for each layer")]
pub enum FeedForward {
    /// One MLP.
    Dense(Mlp),
    /// A mixture of experts.
    Sparse(SparseMoeBlock),
}

impl DecoderLayer {
    /// A layer with the norms of [`ModelArgs::norm`].
    pub fn new(args: &ModelArgs, mixer: impl Into<Mixer>, mlp: impl Into<FeedForward>) -> DecoderLayer {
        DecoderLayer {
            input_layernorm: args.norm(args.hidden_size),
            mixer: mixer.into(),
            post_attention_layernorm: args.norm(args.hidden_size),
            mlp: mlp.into(),
        }
    }
}

impl Layer for DecoderLayer {
    fn forward(&self, x: &Array, cache: &mut LayerCache) -> Array {
        let input = self.input_layernorm.forward(x);
        let mixed = match &self.mixer {
            Mixer::Attention(attention) => attention.forward(&input, cache),
            Mixer::DeltaNet(delta_net) => delta_net.forward(&input, cache),
        };
        cache.finish(&(x + mixed), |x| x + self.mlp.forward(&self.post_attention_layernorm.forward(x)))
    }

    fn state(&self) -> LayerState {
        match &self.mixer {
            Mixer::Attention(attention) => attention.state(),
            Mixer::DeltaNet(delta_net) => delta_net.state(),
        }
    }
}

impl FeedForward {
    /// From `[batch, tokens, hidden_size]` to the same.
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
