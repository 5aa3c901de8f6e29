//! The affine layer.

use ferrofuse::distributed::Group;
use ferrofuse::{Array, DType};

use crate::{Lora, Module, Weight};

/// `x · weightᵀ + bias`, with a weight of shape `[outputs, inputs]`.
///
/// A *stack* holds several such weights, `[count, outputs, inputs]`, such as experts, and routes each input to one.
#[derive(Clone, Debug, Module)]
pub struct Linear {
    #[module(flatten)]
    pub(crate) weight: Weight,
    pub(crate) bias: Option<Array>,
    #[module(flatten)]
    pub(crate) lora: Option<Lora>,
    /// In a row-parallel layer, the ranks that its inputs are sharded over.
    #[module(setting)]
    pub(crate) group: Option<Group>,
}

impl Linear {
    /// A layer with these parameters.
    pub fn new(weight: impl Into<Weight>, bias: Option<Array>) -> Linear {
        Linear { weight: weight.into(), bias, lora: None, group: None }
    }

    /// A layer to load parameters into. Its zeros take no memory unless they are evaluated.
    pub fn zeros(inputs: usize, outputs: usize, bias: bool, dtype: DType) -> Linear {
        Linear::new(Array::zeros(&[outputs, inputs], dtype), bias.then(|| Array::zeros(&[outputs], dtype)))
    }

    /// A stack of `count` layers without bias, to load parameters into.
    pub fn zero_stack(count: usize, inputs: usize, outputs: usize, dtype: DType) -> Linear {
        Linear::new(Array::zeros(&[count, outputs, inputs], dtype), None)
    }

    /// The shape of the weight.
    pub fn shape(&self) -> Vec<usize> {
        self.weight.shape()
    }

    /// From `[.., inputs]` to `[.., outputs]`.
    #[track_caller]
    pub fn forward(&self, x: &Array) -> Array {
        let output = self.add_bias(self.weight.multiply(x));
        self.sum_shards(&match &self.lora {
            Some(lora) => output + lora.forward(x),
            None => output,
        })
    }

    /// For a stack: from `[batch.., rows, inputs]` to `[batch.., rows, outputs]`, by the weights that `indices`,
    /// `[batch..]`, name.
    #[track_caller]
    pub fn forward_routed(&self, x: &Array, indices: &Array) -> Array {
        self.add_bias(self.weight.multiply_routed(x, indices))
    }

    #[track_caller]
    fn add_bias(&self, product: Array) -> Array {
        match &self.bias {
            Some(bias) => product + bias,
            None => product,
        }
    }
}
