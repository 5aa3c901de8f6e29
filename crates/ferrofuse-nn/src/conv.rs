//! Convolution layers. Channels come last.

use ferrofuse::{Array, ConvOptions, DType};

use crate::Module;
use crate::init::weight_and_bias;

/// A convolution over `N` axes, with a weight of shape `[outputs, taps.., channels of one group]`.
#[derive(Clone, Debug, Module)]
pub struct Conv<const N: usize> {
    weight: Array,
    bias: Option<Array>,
    #[module(setting)]
    options: ConvOptions<N>,
}

/// A convolution of `[batch, length, channels]`.
pub type Conv1d = Conv<1>;

/// A convolution of `[batch, height, width, channels]`.
pub type Conv2d = Conv<2>;

impl<const N: usize> Conv<N> {
    /// A layer with these parameters, a stride of 1 and no padding.
    pub fn new(weight: Array, bias: Option<Array>) -> Self {
        Conv { weight, bias, options: ConvOptions::new() }
    }

    /// A layer to train from scratch, drawn by [`Init::FanIn`](crate::Init::FanIn). `inputs` counts one group.
    #[track_caller]
    pub fn random(key: &Array, inputs: usize, outputs: usize, taps: [usize; N], bias: bool, dtype: DType) -> Self {
        let (weight, bias) = weight_and_bias(key, &[&[outputs], &taps[..], &[inputs]].concat(), bias, dtype);
        Conv::new(weight, bias)
    }

    /// The layer with this stride, padding, dilation and number of groups.
    #[must_use]
    pub fn options(self, options: ConvOptions<N>) -> Self {
        Conv { options, ..self }
    }

    #[track_caller]
    fn add_bias(&self, convolved: Array) -> Array {
        match &self.bias {
            Some(bias) => convolved + bias,
            None => convolved,
        }
    }
}

impl Conv1d {
    /// From `[batch, length, channels]` to `[batch, windows, outputs]`.
    #[track_caller]
    pub fn forward(&self, x: &Array) -> Array {
        self.add_bias(x.conv1d_with(&self.weight, self.options))
    }
}

impl Conv2d {
    /// From `[batch, height, width, channels]` to `[batch, rows, columns, outputs]`.
    #[track_caller]
    pub fn forward(&self, x: &Array) -> Array {
        self.add_bias(x.conv2d_with(&self.weight, self.options))
    }
}
