//! Hyper-connections: the residual streams, `[batch, tokens, streams × hidden_size]`, and how a sublayer reads them and
//! adds to them.

use ferrofuse::{Array, DType, shape};
use ferrofuse_nn::{Linear, Module};

use crate::blocks::{Activation, ModelArgs};

/// An RMS norm of each stream by itself, which scales by `1 + w`.
#[derive(Clone, Module)]
pub(super) struct StreamNorm {
    weight: Array,
    #[module(setting)]
    streams: usize,
    #[module(setting)]
    eps: f32,
}

/// Makes one input of the streams: their mean, normalised and gated by channel.
#[derive(Clone, Module)]
pub(super) struct StreamMixer {
    pub hc_norm: StreamNorm,
    input_mix_weight_down: Linear,
    input_mix_weight_up: Linear,
}

/// How a sublayer reads the streams, and how much of its output each of them gets.
#[derive(Clone, Module)]
pub(super) struct HyperConnection {
    #[module(flatten)]
    stream_mixer: StreamMixer,
    block_inject_weight: Linear,
}

/// Adds a sublayer's output to each stream, times that stream's weight.
pub(super) fn inject(streams: &Array, output: &Array, inject_weights: &Array) -> Array {
    streams + (output.expand_dims(2) * inject_weights.expand_dims(3)).reshape(streams.shape())
}

impl StreamNorm {
    pub fn new(args: &ModelArgs, streams: usize) -> StreamNorm {
        StreamNorm { weight: Array::zeros(&[streams * args.hidden_size], args.dtype), streams, eps: args.rms_norm_eps }
    }

    /// Reshapes to `[batch, tokens, streams, hidden_size]`.
    pub fn split_streams(&self, x: &Array) -> Array {
        x.reshape(shape![x.dim(0), x.dim(1), self.streams, -1])
    }

    pub fn forward(&self, streams: &Array) -> Array {
        let wide = self.split_streams(streams).astype(DType::F32);
        let unit = (wide.square().sum_keepdims(-1) / wide.dim(3) as f32 + self.eps).rsqrt() * wide;
        (unit.reshape(streams.shape()) * (self.weight.astype(DType::F32) + 1.0)).astype(streams.dtype())
    }
}

impl StreamMixer {
    pub fn new(args: &ModelArgs, streams: usize, rank: usize) -> StreamMixer {
        StreamMixer {
            hc_norm: StreamNorm::new(args, streams),
            input_mix_weight_down: args.linear(streams * args.hidden_size, rank),
            input_mix_weight_up: args.linear(rank, streams * args.hidden_size),
        }
    }

    pub fn streams(&self) -> usize {
        self.hc_norm.streams
    }

    pub fn mix(&self, normed: &Array) -> Array {
        let count = self.streams() as f32;
        let hidden = Activation::Silu.apply(&(self.input_mix_weight_down.forward(normed) / count));
        self.hc_norm.split_streams(&(self.input_mix_weight_up.forward(&hidden).sigmoid() * normed)).sum(2) / count
    }
}

impl HyperConnection {
    pub fn new(args: &ModelArgs, stream_mixer: StreamMixer) -> HyperConnection {
        HyperConnection {
            block_inject_weight: args.linear(stream_mixer.streams() * args.hidden_size, stream_mixer.streams()),
            stream_mixer,
        }
    }

    /// The sublayer's input, and each stream's weight for its output.
    pub fn read(&self, streams: &Array) -> (Array, Array) {
        let normed = self.stream_mixer.hc_norm.forward(streams);
        let inject_weights =
            (self.block_inject_weight.forward(&normed) / self.stream_mixer.streams() as f32).sigmoid() * 2.0;
        (self.stream_mixer.mix(&normed), inject_weights)
    }
}
