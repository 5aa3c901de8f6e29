//! Convolution layers. Channels come last.

use ferrofuse::{Array, ConvOptions, DType};

use crate::Module;
use crate::init::weight_and_bias;

macro_rules! convolution {
    ($(#[$doc:meta])* $name:ident: $($axes:literal $alias:ident $op:ident $input:literal),+) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Module)]
        pub struct $name<const N: usize> {
            weight: Array,
            bias: Option<Array>,
            #[module(setting)]
            options: ConvOptions<N>,
        }

        impl<const N: usize> $name<N> {
            /// A layer with these parameters, a stride of 1 and no padding.
            pub fn new(weight: Array, bias: Option<Array>) -> Self {
                $name { weight, bias, options: ConvOptions::new() }
            }

            /// A layer to load parameters into. `inputs` counts one group.
            #[track_caller]
            pub fn zeros(inputs: usize, outputs: usize, kernel: [usize; N], bias: bool, dtype: DType) -> Self {
                let weight = Array::zeros([&[outputs], &kernel[..], &[inputs]].concat(), dtype);
                $name::new(weight, bias.then(|| Array::zeros(&[outputs], dtype)))
            }

            /// A layer to train from scratch, drawn by [`Init::FanIn`](crate::Init::FanIn). `inputs` counts one group.
            #[track_caller]
            pub fn random(key: &Array, inputs: usize, outputs: usize, kernel: [usize; N], bias: bool, dtype: DType) -> Self {
                let (weight, bias) = weight_and_bias(key, &[&[outputs], &kernel[..], &[inputs]].concat(), bias, dtype);
                $name::new(weight, bias)
            }

            /// The layer with this stride, padding, dilation and number of groups.
            #[must_use]
            pub fn options(self, options: ConvOptions<N>) -> Self {
                $name { options, ..self }
            }
        }

        $(
            #[doc = concat!("[`", stringify!($name), "`] for `", $input, "`.")]
            pub type $alias = $name<$axes>;

            impl $alias {
                #[doc = concat!("[`Array::", stringify!($op), "`] of `", $input, "`, plus the bias.")]
                #[track_caller]
                pub fn forward(&self, x: &Array) -> Array {
                    add_bias(x.$op(&self.weight, self.options), self.bias.as_ref())
                }
            }
        )+
    };
}

convolution! {
    /// A convolution over `N` axes, with a weight of shape `[outputs, kernel.., channels of one group]`.
    Conv:
    1 Conv1d conv1d_with "[batch, length, channels]",
    2 Conv2d conv2d_with "[batch, height, width, channels]",
    3 Conv3d conv3d_with "[batch, depth, height, width, channels]"
}

convolution! {
    /// A transposed convolution over `N` axes, with a weight of shape `[outputs, kernel.., channels of one group]`.
    ConvTranspose:
    1 ConvTranspose1d conv_transpose1d "[batch, length, channels]",
    2 ConvTranspose2d conv_transpose2d "[batch, height, width, channels]",
    3 ConvTranspose3d conv_transpose3d "[batch, depth, height, width, channels]"
}

impl<const N: usize> ConvTranspose<N> {
    /// The weight that PyTorch stores as `[channels, outputs of one group, kernel..]`, in the layout that this layer takes.
    pub(crate) fn weight_from_pytorch(&self, stored: &Array) -> Option<Array> {
        let channels = self.weight.dim(-1);
        let fits = stored.ndim() == N + 2 && channels > 0 && stored.dim(0).is_multiple_of(channels);
        fits.then(|| {
            let grouped = stored.reshape([&[stored.dim(0) / channels, channels], &stored.shape()[1..]].concat());
            grouped.moveaxis(1, -1).flatten_axes(0, 1).copy()
        })
    }
}

#[track_caller]
fn add_bias(convolved: Array, bias: Option<&Array>) -> Array {
    match bias {
        Some(bias) => convolved + bias,
        None => convolved,
    }
}
