//! The usual decoder-only transformer: an embedding, a stack of layers, a final norm and an LM head.

use ferrofuse::{Array, DType};
use ferrofuse_nn::{Embedding, Linear, Module, RmsNorm};

use super::Architecture;
use crate::Result;
use crate::blocks::{Layer, ModelArgs};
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
    /// Absent with `tie_word_embeddings`.
    lm_head: Option<Linear>,
    /// What the embeddings are multiplied by.
    #[module(setting)]
    pub embed_scale: Option<f32>,
    /// With a cap, the logits are `cap · tanh(logits / cap)`.
    #[module(setting)]
    pub final_logit_softcapping: Option<f32>,
    /// The size of a hidden state.
    #[module(setting)]
    pub hidden_size: usize,
}

impl<L> Transformer<L> {
    /// A model with `num_hidden_layers` layers, each of which `layer` builds from its index.
    pub fn new(args: &ModelArgs, mut layer: impl FnMut(usize) -> Result<L>) -> Result<Transformer<L>> {
        Transformer::build(args, &mut layer)
    }

    fn build(args: &ModelArgs, layer: &mut dyn FnMut(usize) -> Result<L>) -> Result<Transformer<L>> {
        let embed_tokens = Embedding::zeros(args.vocab_size, args.hidden_size, args.dtype);
        let mut layers = Vec::with_capacity(args.num_hidden_layers);
        for index in 0..args.num_hidden_layers {
            layers.push(layer(index)?);
        }
        Ok(Transformer {
            embed_tokens,
            layers,
            norm: args.norm(args.hidden_size),
            lm_head: (!args.tie_word_embeddings).then(|| args.linear(args.hidden_size, args.vocab_size)),
            embed_scale: None,
            final_logit_softcapping: None,
            hidden_size: args.hidden_size,
        })
    }

    /// The input of the first layer.
    pub fn embed(&self, tokens: &Array) -> Array {
        scaled(self.embed_tokens.forward(tokens), self.embed_scale)
    }

    /// The norm after the last layer.
    pub fn norm(&self, hidden: &Array) -> Array {
        self.norm.forward(hidden)
    }

    /// The logits of normalised hidden states.
    pub fn logits(&self, normed: &Array) -> Array {
        let logits = match &self.lm_head {
            Some(head) => head.forward(normed),
            None => self.embed_tokens.as_linear(normed),
        };
        soft_capped(logits, self.final_logit_softcapping)
    }
}

impl<L: Layer> Architecture for Transformer<L> {
    fn hidden_size(&self) -> usize {
        self.hidden_size
    }

    fn states(&self) -> Vec<LayerState> {
        self.layers.iter().map(Layer::state).collect()
    }

    fn forward(&self, tokens: &Array, pass: &mut Pass) -> Array {
        let mut x = pass.with_images(&self.embed(tokens));
        for (index, layer) in self.layers.iter().enumerate() {
            x = run_layer(layer, index, &x, pass);
        }
        x
    }

    fn final_norm(&self, hidden: &Array) -> Array {
        self.norm(hidden)
    }

    fn lm_head(&self, normed: &Array) -> Option<Array> {
        Some(self.logits(normed))
    }
}

// These are not generic, so they are compiled once for all types of layer.

fn run_layer(layer: &dyn Layer, index: usize, x: &Array, pass: &mut Pass) -> Array {
    pass.layer(index, x, |x, cache| layer.forward(x, cache))
}

fn scaled(embeddings: Array, scale: Option<f32>) -> Array {
    match scale {
        Some(scale) => embeddings * f64::from(scale),
        None => embeddings,
    }
}

fn soft_capped(logits: Array, cap: Option<f32>) -> Array {
    match cap {
        Some(cap) => ((logits.astype(DType::F32) / cap).tanh() * cap).astype(logits.dtype()),
        None => logits,
    }
}
