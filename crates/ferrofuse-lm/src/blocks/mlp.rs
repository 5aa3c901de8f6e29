//! The gated MLP, and the activations that configs name.

use ferrofuse::{Array, DType};
use ferrofuse_nn::activations::{gelu, gelu_tanh, relu};
use ferrofuse_nn::{Linear, Module};

use super::{ModelArgs, Sharder};
use crate::checkpoint::Config;
use crate::{Error, Result};

/// The non-linearity of an MLP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// `silu` or `swish`.
    Silu,
    /// `gelu`.
    Gelu,
    /// `gelu_pytorch_tanh`, `gelu_new` or `gelu_fast`.
    GeluTanh,
    /// `relu`.
    Relu,
}

impl Activation {
    /// The activation that a field of a config names, if the field is there.
    pub fn from_config(config: &Config, field: &str) -> Result<Option<Activation>> {
        let Some(name) = config.optional::<String>(field)? else { return Ok(None) };
        Ok(Some(match name.as_str() {
            "silu" | "swish" => Activation::Silu,
            "gelu" => Activation::Gelu,
            "gelu_pytorch_tanh" | "gelu_new" | "gelu_fast" => Activation::GeluTanh,
            "relu" => Activation::Relu,
            _ => return Err(Error::config(field, format!("is `{name}`, and only SiLU, GELU and ReLU are supported"))),
        }))
    }

    /// Applies it to each element. Half types are computed in `f32`.
    pub fn apply(self, x: &Array) -> Array {
        match self {
            Activation::Silu => {
                let wide = x.astype(DType::F32);
                (wide.sigmoid() * wide).astype(x.dtype())
            }
            Activation::Gelu => gelu(x),
            Activation::GeluTanh => gelu_tanh(x),
            Activation::Relu => relu(x),
        }
    }
}

/// `down(activation(gate(x)) · up(x))`: SwiGLU or GeGLU, by the model's activation.
#[derive(Clone, Module)]
pub struct Mlp {
    gate_proj: Linear,
    up_proj: Linear,
    down_proj: Linear,
    #[module(setting)]
    activation: Activation,
}

impl Mlp {
    /// The projections' usual names, each with its name in Mixtral and LFM, for [`Renamed`](super::Renamed).
    pub const NUMBERED: &[(&str, &str)] = &[("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3")];

    /// An MLP with or without a bias in all three projections.
    pub fn new(args: &ModelArgs, intermediate_size: usize, bias: bool) -> Mlp {
        Mlp {
            gate_proj: Linear::zeros(args.hidden_size, intermediate_size, bias, args.dtype),
            up_proj: Linear::zeros(args.hidden_size, intermediate_size, bias, args.dtype),
            down_proj: Linear::zeros(intermediate_size, args.hidden_size, bias, args.dtype),
            activation: args.hidden_act,
        }
    }

    /// Keeps this rank's intermediate channels, for tensor parallelism.
    pub fn shard(&mut self, sharder: &mut Sharder) {
        let channels = sharder.channels(&self.down_proj);
        channels.keep_outputs(&mut self.gate_proj);
        channels.keep_outputs(&mut self.up_proj);
        channels.keep_inputs(&mut self.down_proj);
    }

    /// From `[.., hidden_size]` to the same.
    pub fn forward(&self, x: &Array) -> Array {
        self.down_proj.forward(&(self.activation.apply(&self.gate_proj.forward(x)) * self.up_proj.forward(x)))
    }
}
