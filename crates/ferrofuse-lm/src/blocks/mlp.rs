//! The gated MLP, and the activations that configs name.

use ferrofuse::{Array, DType};
use ferrofuse_nn::activations::{gelu, gelu_tanh, relu};
use ferrofuse_nn::{Linear, Module};

use super::{Sharder, Sizes};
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
    /// The one that a field names, if it is there.
    pub fn read(config: &Config, field: &str) -> Result<Option<Activation>> {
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
    /// The numbers that some families call its projections by, for [`Renamed`](super::Renamed).
    pub const NUMBERED: &[(&str, &str)] = &[("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3")];

    /// An MLP with `hidden` channels inside.
    pub fn new(sizes: &Sizes, hidden: usize, bias: bool) -> Mlp {
        Mlp {
            gate_proj: Linear::zeros(sizes.width, hidden, bias, sizes.dtype),
            up_proj: Linear::zeros(sizes.width, hidden, bias, sizes.dtype),
            down_proj: Linear::zeros(hidden, sizes.width, bias, sizes.dtype),
            activation: sizes.activation,
        }
    }

    /// Keeps one rank's channels.
    pub fn shard(&mut self, sharder: &mut Sharder) {
        let channels = sharder.channels(&self.down_proj);
        channels.keep_outputs(&mut self.gate_proj);
        channels.keep_outputs(&mut self.up_proj);
        channels.keep_inputs(&mut self.down_proj);
    }

    /// From `[.., width]` to the same.
    pub fn forward(&self, x: &Array) -> Array {
        self.down_proj.forward(&(self.activation.apply(&self.gate_proj.forward(x)) * self.up_proj.forward(x)))
    }
}
