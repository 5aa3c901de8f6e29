//! Convolutions, as products of the weights with windows of the input. Channels come last, as in MLX.

use ferrofuse_ir::ReduceOp;

use super::helpers::{along, example};
use super::promote::{promote_types, working_type};
use crate::error::ensure;
use crate::{Array, Result, Slice};

/// The settings of a convolution over `N` axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct ConvOptions<const N: usize> {
    stride: [usize; N],
    padding: [(usize, usize); N],
    dilation: [usize; N],
    groups: usize,
}

impl<const N: usize> ConvOptions<N> {
    /// A stride and a dilation of 1, no padding, and one group.
    pub fn new() -> Self {
        ConvOptions { stride: [1; N], padding: [(0, 0); N], dilation: [1; N], groups: 1 }
    }

    /// The step from one window to the next along each axis.
    pub fn stride(self, stride: [usize; N]) -> Self {
        ConvOptions { stride, ..self }
    }

    /// How many zeros go on both ends of each axis.
    pub fn padding(self, padding: [usize; N]) -> Self {
        self.uneven_padding(padding.map(|width| (width, width)))
    }

    /// How many zeros go before and after each axis. With all of them before, a convolution is causal.
    pub fn uneven_padding(self, padding: [(usize, usize); N]) -> Self {
        ConvOptions { padding, ..self }
    }

    /// The step from one element of a window to the next along each axis.
    pub fn dilation(self, dilation: [usize; N]) -> Self {
        ConvOptions { dilation, ..self }
    }

    /// Into how many groups the input and output channels fall. An output sees only the inputs of its group.
    pub fn groups(self, groups: usize) -> Self {
        ConvOptions { groups, ..self }
    }
}

impl<const N: usize> Default for ConvOptions<N> {
    fn default() -> Self {
        ConvOptions::new()
    }
}

impl Array {
    /// Slides `weight`, `[outputs, taps, channels]`, along `[batch, length, channels]`, to give `[batch, windows,
    /// outputs]`. As in all neural network libraries, the weight is not flipped.
    #[doc = example!(
        "let x = Array::from([1.0f32, 2.0, 4.0]).reshape(&[1, 3, 1]);",
        "let weight = Array::from([-1.0f32, 1.0]).reshape(&[1, 2, 1]);",
        "assert_eq!(x.conv1d(&weight).to_vec::<f32>()?, [1.0, 2.0]);",
    )]
    #[track_caller]
    pub fn conv1d(&self, weight: &Array) -> Array {
        Array::op("conv1d", &[self, weight], || convolve(self, weight, ConvOptions::<1>::new()))
    }

    /// [`Array::conv1d`] with settings. The weight's last axis has the channels of one group.
    #[doc = example!(
        "let (x, weight) = (Array::ones(&[1, 3, 2], DType::F32), Array::ones(&[2, 2, 1], DType::F32));",
        "let causal = x.conv1d_with(&weight, ConvOptions::new().uneven_padding([(1, 0)]).groups(2));",
        "assert_eq!(causal.to_vec::<f32>()?, [1.0, 1.0, 2.0, 2.0, 2.0, 2.0]);",
    )]
    #[track_caller]
    pub fn conv1d_with(&self, weight: &Array, options: ConvOptions<1>) -> Array {
        Array::op("conv1d_with", &[self, weight], || convolve(self, weight, options))
    }

    /// [`Array::conv1d`] over two axes: `[batch, height, width, channels]` with `[outputs, rows, columns, channels]`.
    #[doc = example!(
        "let (x, weight) = (Array::ones(&[1, 3, 3, 1], DType::F32), Array::ones(&[1, 2, 2, 1], DType::F32));",
        "assert_eq!(x.conv2d(&weight).to_vec::<f32>()?, [4.0; 4]);",
    )]
    #[track_caller]
    pub fn conv2d(&self, weight: &Array) -> Array {
        Array::op("conv2d", &[self, weight], || convolve(self, weight, ConvOptions::<2>::new()))
    }

    /// [`Array::conv2d`] with settings. The weight's last axis has the channels of one group.
    #[doc = example!(
        "let (x, weight) = (Array::ones(&[1, 32, 32, 3], DType::F32), Array::ones(&[8, 3, 3, 3], DType::F32));",
        "let y = x.conv2d_with(&weight, ConvOptions::new().stride([2, 2]).padding([1, 1]));",
        "assert_eq!(y.shape(), [1, 16, 16, 8]);",
    )]
    #[track_caller]
    pub fn conv2d_with(&self, weight: &Array, options: ConvOptions<2>) -> Array {
        Array::op("conv2d_with", &[self, weight], || convolve(self, weight, options))
    }
}

fn convolve<const N: usize>(input: &Array, weight: &Array, options: ConvOptions<N>) -> Result<Array> {
    let ConvOptions { stride, padding, dilation, groups } = options;
    ensure!(input.ndim() == N + 2 && weight.ndim() == N + 2, Shape, "both arrays must have {} axes", N + 2);
    let positive = groups > 0 && !stride.contains(&0) && !dilation.contains(&0);
    ensure!(positive, Value, "the strides, the dilations and the number of groups must be at least 1");
    let (outputs, channels) = (weight.dim(0), weight.dim(-1));
    let fits = channels.checked_mul(groups) == Some(input.dim(-1));
    ensure!(fits, Shape, "the input has {} channels, and the weight takes {groups} × {channels}", input.dim(-1));
    ensure!(outputs.is_multiple_of(groups), Shape, "{outputs} outputs do not fall into {groups} equal groups");

    let dtype = promote_types(input.dtype(), weight.dtype());
    let mut patches = input.cast(dtype)?.pad(&[&[(0, 0)], &padding[..], &[(0, 0)]].concat()).checked()?;
    for axis in 0..N {
        patches = windows(&patches, 1 + 2 * axis, weight.dim(1 + axis), stride[axis], dilation[axis])?;
    }
    // Each axis has become two, windows and taps. The windows go before all taps.
    let (places, taps) = ((0..N).map(|axis| 1 + 2 * axis), (0..N).map(|axis| 2 + 2 * axis));
    let order: Vec<usize> = [0].into_iter().chain(places).chain(taps).chain([2 * N + 1]).collect();
    let patches = patches.transpose(order).checked()?;
    let shape = [&patches.shape()[..=N], &[outputs]].concat();
    let (rows, taps) = (shape[..=N].iter().product(), weight.shape()[1..=N].iter().product());
    let patches = patches.reshaped(&[rows, taps, groups, channels])?;
    let weight = weight.cast(dtype)?.reshaped(&[groups, outputs / groups, taps, channels])?;
    grouped_product(&patches, &weight)?.reshaped(&shape)
}

/// The array with one axis replaced by two: the windows along it, and the taps of each.
fn windows(array: &Array, axis: usize, taps: usize, stride: usize, dilation: usize) -> Result<Array> {
    ensure!(taps > 0, Shape, "the weight has no taps");
    let (size, reach) = (array.dim(axis), (taps - 1).saturating_mul(dilation));
    ensure!(reach < size, Shape, "{taps} taps, {dilation} apart, do not fit in a padded axis of size {size}");
    if taps == 1 {
        return array.slice(&along(axis, Slice::from(..).step(stride))).expand_dims(axis + 1).checked();
    }
    let positions = Array::positions(&[size])?;
    let starts = positions.slice(&[Slice::from(..size - reach).step(stride)]);
    let offsets = positions.slice(&[Slice::from(..=reach).step(dilation)]);
    array.take(&(starts.expand_dims(1) + offsets), axis).checked()
}

/// `[rows, taps, groups, channels]` times `[groups, outputs, taps, channels]`, giving `[rows, groups, outputs]`.
fn grouped_product(patches: &Array, weight: &Array) -> Result<Array> {
    let dtype = patches.dtype();
    if patches.dim(2) > 1 && patches.dim(3) == 1 {
        // With one channel in a group the products are too thin for a matrix kernel; as a sum, they fuse.
        let taps = weight.squeeze(3).transpose([2, 0, 1]);
        let products = patches.cast(working_type(dtype))? * taps;
        return products.reduce(ReduceOp::Sum, &[1])?.cast(dtype);
    }
    let rows = patches.moveaxis(2, 0).flatten_axes(2, 3);
    Ok(rows.matmul(&weight.flatten_axes(2, 3).swapaxes(1, 2)).swapaxes(0, 1))
}
