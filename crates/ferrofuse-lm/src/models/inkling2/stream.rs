//! What flows from layer to layer, and how a layer reads it.

use ferrofuse::{Array, DType, Tree, concatenate, s, shape, stack};
use ferrofuse_nn::Module;

use super::unweighted_norm;
use crate::blocks::Sizes;

/// transformers does not give this norm the config's epsilon.
const EPS: f32 = 1e-6;

/// The embedding and the sum of each finished block of layers, and the sum so far of the present one.
#[derive(Clone, Tree)]
pub(super) struct Stream {
    pub blocks: Vec<Array>,
    pub partial: Array,
}

impl Stream {
    /// What each row of `queries` makes of each token's normalised blocks, by attention over them. It is in `f32`.
    pub fn read(&self, queries: &Array) -> Vec<Array> {
        let width = self.partial.dim(2);
        let all: Vec<&Array> = self.blocks.iter().chain([&self.partial]).collect();
        let states = unweighted_norm(&stack(&all, 2), EPS).expand_dims(2);
        let scores = (&states * queries.reshape(shape![-1, 1, width])).sum(-1) / (width as f32).sqrt();
        let mixed = (scores.softmax(-1).expand_dims(-1) * states).sum(-2);
        (0..mixed.dim(2)).map(|query| mixed.slice(s![.., .., query])).collect()
    }
}

/// Decides, by channel, how much of an input to forget and how much of a message to add.
#[derive(Clone, Module)]
pub(super) struct MessageGate {
    #[module(name = "down_proj.weight")]
    down: Array,
    #[module(name = "forget_gate_proj.weight")]
    forget: Array,
    #[module(name = "message_gate_proj.weight")]
    gain: Array,
    #[module(setting)]
    eps: f32,
}

impl MessageGate {
    pub fn new(sizes: &Sizes, rank: usize) -> MessageGate {
        let (down, up) = ([rank, 2 * sizes.width], Array::zeros(&[sizes.width, rank], DType::F32));
        MessageGate { down: Array::zeros(&down, sizes.dtype), forget: up.clone(), gain: up, eps: sizes.eps }
    }

    /// Both, and the result, are in `f32`.
    pub fn forward(&self, x: &Array, message: &Array) -> Array {
        let both = concatenate(&[x, message].map(|part| unweighted_norm(part, self.eps)), -1);
        let hidden = both.astype(self.down.dtype()).matmul(&self.down.t()).astype(DType::F32);
        let [forget, gain] = [&self.forget, &self.gain].map(|weight| hidden.matmul(&weight.t()).tanh());
        (1.0 - forget) * x + gain * message
    }
}
