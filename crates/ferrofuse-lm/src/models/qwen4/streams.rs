//! The residual streams, `[batch, tokens, streams × width]`, and how a sublayer reads them and adds to them.

use ferrofuse::{Array, DType, shape};
use ferrofuse_nn::{Linear, Module};

use crate::blocks::{Activation, Sizes};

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
pub(super) struct Reader {
    pub hc_norm: StreamNorm,
    input_mix_weight_down: Linear,
    input_mix_weight_up: Linear,
}

/// How a sublayer reads the streams, and how much of its output each of them gets.
#[derive(Clone, Module)]
pub(super) struct Connection {
    #[module(flatten)]
    reader: Reader,
    block_inject_weight: Linear,
}

/// The streams, each with its share of an output.
pub(super) fn added(streams: &Array, output: &Array, shares: &Array) -> Array {
    streams + (output.expand_dims(2) * shares.expand_dims(3)).reshape(streams.shape())
}

impl StreamNorm {
    pub fn new(sizes: &Sizes, streams: usize) -> StreamNorm {
        StreamNorm { weight: Array::zeros(&[streams * sizes.width], sizes.dtype), streams, eps: sizes.eps }
    }

    /// With an axis for the streams.
    pub fn apart(&self, x: &Array) -> Array {
        x.reshape(shape![x.dim(0), x.dim(1), self.streams, -1])
    }

    pub fn forward(&self, streams: &Array) -> Array {
        let wide = self.apart(streams).astype(DType::F32);
        let unit = (wide.square().sum_keepdims(-1) / wide.dim(3) as f32 + self.eps).rsqrt() * wide;
        (unit.reshape(streams.shape()) * (self.weight.astype(DType::F32) + 1.0)).astype(streams.dtype())
    }
}

impl Reader {
    pub fn new(sizes: &Sizes, streams: usize, rank: usize) -> Reader {
        Reader {
            hc_norm: StreamNorm::new(sizes, streams),
            input_mix_weight_down: sizes.linear(streams * sizes.width, rank),
            input_mix_weight_up: sizes.linear(rank, streams * sizes.width),
        }
    }

    pub fn streams(&self) -> usize {
        self.hc_norm.streams
    }

    pub fn mix(&self, normalised: &Array) -> Array {
        let count = self.streams() as f32;
        let hidden = Activation::Silu.apply(&(self.input_mix_weight_down.forward(normalised) / count));
        self.hc_norm.apart(&(self.input_mix_weight_up.forward(&hidden).sigmoid() * normalised)).sum(2) / count
    }
}

impl Connection {
    pub fn new(sizes: &Sizes, reader: Reader) -> Connection {
        Connection { block_inject_weight: sizes.linear(reader.streams() * sizes.width, reader.streams()), reader }
    }

    /// The sublayer's input, and each stream's share of its output.
    pub fn read(&self, streams: &Array) -> (Array, Array) {
        let normalised = self.reader.hc_norm.forward(streams);
        let shares = (self.block_inject_weight.forward(&normalised) / self.reader.streams() as f32).sigmoid() * 2.0;
        (self.reader.mix(&normalised), shares)
    }
}
