//! The usual frame of a language model: an embedding, a stack of layers, a norm and a head.

use ferrofuse::{Array, DType};
use ferrofuse_nn::{Embedding, Linear, Module, RmsNorm};

use super::Architecture;
use crate::Result;
use crate::blocks::{Layer, Sizes};
use crate::cache::{LayerState, Pass};

/// A decoder-only model with Llama's names. It is an [`Architecture`] if its layers are [`Layer`]s.
#[derive(Clone, Module)]
pub struct Transformer<L> {
    #[module(name = "model.embed_tokens")]
    embed_tokens: Embedding,
    /// The layers, in the order in which they run.
    #[module(name = "model.layers")]
    pub layers: Vec<L>,
    #[module(name = "model.norm")]
    norm: RmsNorm,
    /// Absent where the embedding serves as the head.
    lm_head: Option<Linear>,
    /// What the embeddings are multiplied by.
    #[module(setting)]
    pub embedding_scale: Option<f32>,
    /// The logits are soft-capped to this size, by a hyperbolic tangent.
    #[module(setting)]
    pub logit_cap: Option<f32>,
    /// The size of a hidden state.
    #[module(setting)]
    pub width: usize,
}

impl<L> Transformer<L> {
    /// A model whose layers are made from their indices.
    pub fn new(sizes: &Sizes, layer: impl FnMut(usize) -> Result<L>) -> Result<Transformer<L>> {
        Ok(Transformer {
            embed_tokens: Embedding::zeros(sizes.vocabulary, sizes.width, sizes.dtype),
            layers: (0..sizes.layers).map(layer).collect::<Result<_>>()?,
            norm: sizes.norm(sizes.width),
            lm_head: (!sizes.tied).then(|| sizes.linear(sizes.width, sizes.vocabulary)),
            embedding_scale: None,
            logit_cap: None,
            width: sizes.width,
        })
    }

    /// The input of the first layer.
    pub fn embed(&self, tokens: &Array) -> Array {
        let embedded = self.embed_tokens.forward(tokens);
        self.embedding_scale.map_or(embedded.clone(), |scale| embedded * f64::from(scale))
    }

    /// The norm after the last layer.
    pub fn normalise(&self, hidden: &Array) -> Array {
        self.norm.forward(hidden)
    }

    /// The logits of normalised hidden states.
    pub fn logits(&self, normalised: &Array) -> Array {
        let logits = match &self.lm_head {
            Some(head) => head.forward(normalised),
            None => self.embed_tokens.as_linear(normalised),
        };
        match self.logit_cap {
            Some(cap) => ((logits.astype(DType::F32) / cap).tanh() * cap).astype(logits.dtype()),
            None => logits,
        }
    }
}

impl<L: Layer> Architecture for Transformer<L> {
    fn width(&self) -> usize {
        self.width
    }

    fn states(&self) -> Vec<LayerState> {
        self.layers.iter().map(Layer::state).collect()
    }

    fn forward(&self, tokens: &Array, pass: &mut Pass) -> Array {
        let mut x = pass.with_images(&self.embed(tokens));
        for (index, layer) in self.layers.iter().enumerate() {
            x = pass.layer(index, &x, |x, cache| layer.forward(x, cache));
        }
        x
    }

    fn final_norm(&self, hidden: &Array) -> Array {
        self.normalise(hidden)
    }

    fn head(&self, normalised: &Array) -> Option<Array> {
        Some(self.logits(normalised))
    }
}
