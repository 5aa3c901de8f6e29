//! Qwen3.5's multi-token prediction (MTP) head: one more layer, which predicts the token after next from a hidden state
//! and the next token.
//!
//! The layer's keys and values are cached like any others, each at the position of the later of its two tokens. So an
//! entry depends on no later token, and prefix caching works as usual. The entry at position 0 has no hidden state
//! before it, and is masked.

use ferrofuse::{Array, concatenate};
use ferrofuse_nn::{Linear, Module, RmsNorm};

use crate::Result;
use crate::architecture::{Architecture, Transformer};
use crate::blocks::{DecoderLayer, Layer, ModelArgs};
use crate::cache::{LayerState, Pass};
use crate::checkpoint::Config;
use crate::tensors::Tensors;

/// The head's tensors outside its layer, in a GGUF file and here.
const GGUF_NAMES: [(&str, &str); 4] = [
    ("nextn.enorm.weight", "pre_fc_norm_embedding.weight"),
    ("nextn.hnorm.weight", "pre_fc_norm_hidden.weight"),
    ("nextn.eh_proj.weight", "fc.weight"),
    ("nextn.shared_head_norm.weight", "norm.weight"),
];

#[derive(Clone, Module)]
pub(super) struct WithMtpHead {
    #[module(flatten)]
    model: Transformer<DecoderLayer>,
    mtp: Head,
}

#[derive(Clone, Module)]
struct Head {
    pre_fc_norm_embedding: RmsNorm,
    pre_fc_norm_hidden: RmsNorm,
    fc: Linear,
    #[module(name = "layers.0")]
    layer: DecoderLayer,
    norm: RmsNorm,
}

impl WithMtpHead {
    pub fn new(model: Transformer<DecoderLayer>, layer: DecoderLayer, args: &ModelArgs) -> WithMtpHead {
        let mtp = Head {
            pre_fc_norm_embedding: args.norm(args.hidden_size),
            pre_fc_norm_hidden: args.norm(args.hidden_size),
            fc: args.linear(2 * args.hidden_size, args.hidden_size),
            layer,
            norm: args.norm(args.hidden_size),
        };
        WithMtpHead { model, mtp }
    }

    /// For each token, the hidden state of the one before it. A convolution carries that from pass to pass.
    fn delayed(&self, states: &Array, pass: &mut Pass) -> Array {
        // The taps `[1, 0]` delay their input by one token.
        let conv_weight = states.device().scope(|| 1 - Array::arange(2)).astype(states.dtype());
        let conv_weight = conv_weight.broadcast_to(&[self.hidden_size(), 2]);
        pass.layer(self.model.layers.len(), states, |states, cache| cache.convolve(states, &conv_weight))
    }
}

impl Architecture for WithMtpHead {
    fn hidden_size(&self) -> usize {
        self.model.hidden_size
    }

    fn states(&self) -> Vec<LayerState> {
        [self.model.states(), vec![self.mtp.layer.state().convolution(2, self.hidden_size())]].concat()
    }

    fn forward(&self, tokens: &Array, pass: &mut Pass) -> Array {
        let hidden = self.model.forward(tokens, pass);
        let previous = self.delayed(&self.final_norm(&hidden), pass);
        // Only what the head adds to the cache is ever computed.
        self.mtp_forward(tokens, Some(&previous), pass);
        hidden
    }

    fn final_norm(&self, hidden: &Array) -> Array {
        self.model.final_norm(hidden)
    }

    fn lm_head(&self, normed: &Array) -> Option<Array> {
        self.model.lm_head(normed)
    }

    fn mtp_forward(&self, tokens: &Array, previous: Option<&Array>, pass: &mut Pass) -> Option<Array> {
        let Head { pre_fc_norm_embedding, pre_fc_norm_hidden, fc, layer, norm } = &self.mtp;
        let embedded = pass.with_images(&self.model.embed(tokens));
        let previous = previous.cloned().unwrap_or_else(|| self.delayed(&embedded.zeros_like(), pass));
        let both = concatenate(&[pre_fc_norm_embedding.forward(&embedded), pre_fc_norm_hidden.forward(&previous)], -1);
        let output = pass.layer(self.model.layers.len(), &fc.forward(&both), |x, cache| layer.forward(x, cache));
        Some(norm.forward(&output))
    }
}

/// A GGUF file has the head as the layer after the last.
pub(super) fn sanitize_gguf(tensors: &mut Tensors, config: &Config) -> Result<()> {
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
