//! Attention residuals: the states that pass from layer to layer, and how a layer reads them.

use ferrofuse::{Array, DType, Tree, concatenate};
use ferrofuse_nn::Module;

use super::unweighted_norm;
use crate::blocks::ModelArgs;

/// transformers does not give this norm the config's epsilon.
const EPS: f32 = 1e-6;

/// The embedding and the sum of each finished block of layers, and the sum so far of the present one.
#[derive(Clone, Tree)]
pub(super) struct Stream {
    pub blocks: Vec<Array>,
    pub partial: Array,
}

impl Stream {
    /// Attention of a learned query, `[hidden_size]`, over each token's normalised blocks, in `f32`.
    ///
    /// The blocks are few and are not stacked, so that all of this fuses into one pass over a token's channels.
    pub fn read(&self, query: &Array) -> Array {
        let states: Vec<Array> = self.blocks.iter().chain([&self.partial]).map(|x| unweighted_norm(x, EPS)).collect();
        let score = |state: &Array| (state * query).sum_keepdims(-1) / (query.dim(0) as f32).sqrt();
        let scores: Vec<Array> = states.iter().map(score).collect();
        let mut top = scores[0].clone();
        for score in &scores[1..] {
            top = top.maximum(score);
        }
        let top = top.stop_gradient();
        let weights: Vec<Array> = scores.iter().map(|score| (score - &top).exp()).collect();
        let mut weighted_sum = &weights[0] * &states[0];
        for (weight, state) in weights.iter().zip(&states).skip(1) {
            weighted_sum += weight * state;
        }
        let mut total = weights[0].clone();
        for weight in &weights[1..] {
            total += weight;
        }
        weighted_sum / total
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
    pub fn new(args: &ModelArgs, rank: usize) -> MessageGate {
        let (down, up) = ([rank, 2 * args.hidden_size], Array::zeros(&[args.hidden_size, rank], DType::F32));
        MessageGate { down: Array::zeros(&down, args.dtype), forget: up.clone(), gain: up, eps: args.rms_norm_eps }
    }

    /// Both, and the result, are in `f32`.
    pub fn forward(&self, x: &Array, message: &Array) -> Array {
        let both = concatenate(&[x, message].map(|part| unweighted_norm(part, self.eps)), -1);
        let hidden = both.astype(self.down.dtype()).matmul(&self.down.t()).astype(DType::F32);
        let [forget, gain] = [&self.forget, &self.gain].map(|weight| hidden.matmul(&weight.t()).tanh());
        (1.0 - forget) * x + gain * message
    }
}
