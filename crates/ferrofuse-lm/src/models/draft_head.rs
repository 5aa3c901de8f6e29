//! Qwen3.5's multi-token prediction head: one more layer, which guesses from a hidden state and the token after it.
//!
//! The layer's keys and values are cached like any others, and each lies at the later of its two tokens. So an entry
//! depends on no token after it, prefixes are reused as ever, and the first entry stands for nothing.

use ferrofuse::{Array, concatenate};
use ferrofuse_nn::{Linear, Module, RmsNorm};

use crate::Result;
use crate::architecture::{Architecture, Transformer};
use crate::blocks::{Block, Layer, Sizes};
use crate::cache::{LayerState, Pass};
use crate::checkpoint::Config;
use crate::tensors::Tensors;

/// What a GGUF file calls the parts beside the layer.
const GGUF_NAMES: [(&str, &str); 4] = [
    ("nextn.enorm.weight", "pre_fc_norm_embedding.weight"),
    ("nextn.hnorm.weight", "pre_fc_norm_hidden.weight"),
    ("nextn.eh_proj.weight", "fc.weight"),
    ("nextn.shared_head_norm.weight", "norm.weight"),
];

#[derive(Clone, Module)]
pub(super) struct WithDraftHead {
    #[module(flatten)]
    model: Transformer<Block>,
    mtp: Head,
}

#[derive(Clone, Module)]
struct Head {
    pre_fc_norm_embedding: RmsNorm,
    pre_fc_norm_hidden: RmsNorm,
    fc: Linear,
    #[module(name = "layers.0")]
    layer: Block,
    norm: RmsNorm,
}

impl WithDraftHead {
    pub fn new(model: Transformer<Block>, layer: Block, sizes: &Sizes) -> WithDraftHead {
        let [pre_fc_norm_embedding, pre_fc_norm_hidden, norm] = [sizes.width; 3].map(|width| sizes.norm(width));
        let fc = Linear::zeros(2 * sizes.width, sizes.width, false, sizes.dtype);
        WithDraftHead { model, mtp: Head { pre_fc_norm_embedding, pre_fc_norm_hidden, fc, layer, norm } }
    }

    /// For each token, the state of the one before it. A convolution carries that from pass to pass.
    fn delayed(&self, states: &Array, pass: &mut Pass) -> Array {
        let filters = states.device().scope(|| 1 - Array::arange(2)).astype(states.dtype());
        let filters = filters.broadcast_to(&[self.width(), 2]);
        pass.layer(self.model.layers.len(), states, |states, cache| cache.convolve(states, &filters))
    }
}

impl Architecture for WithDraftHead {
    fn width(&self) -> usize {
        self.model.width
    }

    fn states(&self) -> Vec<LayerState> {
        [self.model.states(), vec![self.mtp.layer.state().convolution(2, self.width())]].concat()
    }

    fn forward(&self, tokens: &Array, pass: &mut Pass) -> Array {
        let hidden = self.model.forward(tokens, pass);
        let before = self.delayed(&self.final_norm(&hidden), pass);
        // Only what the head adds to the cache is ever computed.
        self.draft(tokens, Some(&before), pass);
        hidden
    }

    fn final_norm(&self, hidden: &Array) -> Array {
        self.model.final_norm(hidden)
    }

    fn head(&self, normalised: &Array) -> Option<Array> {
        self.model.head(normalised)
    }

    fn draft(&self, tokens: &Array, before: Option<&Array>, pass: &mut Pass) -> Option<Array> {
        let (Head { pre_fc_norm_embedding, pre_fc_norm_hidden, fc, layer, norm }, embedded) =
            (&self.mtp, pass.with_images(&self.model.embed(tokens)));
        let before = before.cloned().unwrap_or_else(|| self.delayed(&embedded.zeros_like(), pass));
        let both = concatenate(&[pre_fc_norm_embedding.forward(&embedded), pre_fc_norm_hidden.forward(&before)], -1);
        Some(norm.forward(&pass.layer(self.model.layers.len(), &fc.forward(&both), |x, cache| layer.forward(x, cache))))
    }
}

/// A GGUF file has the head as the layer after the last.
pub(super) fn restore(tensors: &mut Tensors, config: &Config) -> Result<()> {
    if !config.wants_mtp_head() {
        return Ok(());
    }
    let prefix = format!("model.layers.{}.", config.size("num_hidden_layers")?);
    tensors.rename(|name| match name.strip_prefix(&prefix) {
        None => name.to_owned(),
        Some(part) => match GGUF_NAMES.iter().find(|(stored, _)| *stored == part) {
            Some((_, own)) => format!("mtp.{own}"),
            None => format!("mtp.layers.0.{part}"),
        },
    });
    Ok(())
}
