//! Convolutions and transposed convolutions. Channels come last, as in MLX.

mod grouped;
mod transposed;

use ferrofuse_ir::Slide;

pub(crate) use self::grouped::{convolve, filter_gradient};
pub(crate) use self::transposed::convolve_transposed;
use super::helpers::example;
use super::promote::promote_types;
use crate::error::ensure;
use crate::{Array, Result};

/// The settings of a convolution over `N` axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct ConvOptions<const N: usize> {
    stride: [usize; N],
    padding: [(usize, usize); N],
    dilation: [usize; N],
    groups: usize,
    output_padding: [usize; N],
}

impl<const N: usize> ConvOptions<N> {
    /// A stride and a dilation of 1, no padding, and one group.
    pub fn new() -> Self {
        ConvOptions { stride: [1; N], padding: [(0, 0); N], dilation: [1; N], groups: 1, output_padding: [0; N] }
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

    /// How many groups the input and output channels are divided into. An output sees only the inputs of its group.
    pub fn groups(self, groups: usize) -> Self {
        ConvOptions { groups, ..self }
    }

    /// How many more positions a transposed convolution gives at the end of each axis. Each number must be less than the
    /// stride or the dilation.
    pub fn output_padding(self, output_padding: [usize; N]) -> Self {
        ConvOptions { output_padding, ..self }
    }

    fn settings(&self) -> Settings<'_> {
        let ConvOptions { stride, padding, dilation, groups, output_padding } = self;
        Settings { stride, padding, dilation, groups: *groups, output_padding }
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
        Array::op("conv1d", &[self, weight], || forward(self, weight, &ConvOptions::<1>::new().settings()))
    }

    /// [`Array::conv1d`] with settings. The weight's last axis has the channels of one group.
    #[doc = example!(
        "let (x, weight) = (Array::ones(&[1, 3, 2], DType::F32), Array::ones(&[2, 2, 1], DType::F32));",
        "let causal = x.conv1d_with(&weight, ConvOptions::new().uneven_padding([(1, 0)]).groups(2));",
        "assert_eq!(causal.to_vec::<f32>()?, [1.0, 1.0, 2.0, 2.0, 2.0, 2.0]);",
    )]
    #[track_caller]
    pub fn conv1d_with(&self, weight: &Array, options: ConvOptions<1>) -> Array {
        Array::op("conv1d_with", &[self, weight], || forward(self, weight, &options.settings()))
    }

    /// [`Array::conv1d`] over two axes: `[batch, height, width, channels]` with `[outputs, rows, columns, channels]`.
    #[doc = example!(
        "let (x, weight) = (Array::ones(&[1, 3, 3, 1], DType::F32), Array::ones(&[1, 2, 2, 1], DType::F32));",
        "assert_eq!(x.conv2d(&weight).to_vec::<f32>()?, [4.0; 4]);",
    )]
    #[track_caller]
    pub fn conv2d(&self, weight: &Array) -> Array {
        Array::op("conv2d", &[self, weight], || forward(self, weight, &ConvOptions::<2>::new().settings()))
    }

    /// [`Array::conv2d`] with settings. The weight's last axis has the channels of one group.
    #[doc = example!(
        "let (x, weight) = (Array::ones(&[1, 32, 32, 3], DType::F32), Array::ones(&[8, 3, 3, 3], DType::F32));",
        "let y = x.conv2d_with(&weight, ConvOptions::new().stride([2, 2]).padding([1, 1]));",
        "assert_eq!(y.shape(), [1, 16, 16, 8]);",
    )]
    #[track_caller]
    pub fn conv2d_with(&self, weight: &Array, options: ConvOptions<2>) -> Array {
        Array::op("conv2d_with", &[self, weight], || forward(self, weight, &options.settings()))
    }

    /// [`Array::conv1d`] over three axes: `[batch, depth, height, width, channels]` with `[outputs, layers, rows,
    /// columns, channels]`.
    #[doc = example!(
        "let (x, weight) = (Array::ones(&[1, 3, 2, 2, 1], DType::F32), Array::ones(&[1, 2, 2, 2, 1], DType::F32));",
        "assert_eq!(x.conv3d(&weight).to_vec::<f32>()?, [8.0; 2]);",
    )]
    #[track_caller]
    pub fn conv3d(&self, weight: &Array) -> Array {
        Array::op("conv3d", &[self, weight], || forward(self, weight, &ConvOptions::<3>::new().settings()))
    }

    /// [`Array::conv3d`] with settings. The weight's last axis has the channels of one group.
    #[doc = example!(
        "let (x, weight) = (Array::ones(&[1, 4, 8, 8, 3], DType::F32), Array::ones(&[5, 2, 4, 4, 3], DType::F32));",
        "assert_eq!(x.conv3d_with(&weight, ConvOptions::new().stride([2, 4, 4])).shape(), [1, 2, 2, 2, 5]);",
    )]
    #[track_caller]
    pub fn conv3d_with(&self, weight: &Array, options: ConvOptions<3>) -> Array {
        Array::op("conv3d_with", &[self, weight], || forward(self, weight, &options.settings()))
    }

    /// The transposed convolution: each position of `[batch, length, channels]` adds its product with `weight`,
    /// `[outputs, taps, channels of one group]`, to a window of the result. The padding is cut off the result.
    #[doc = example!(
        "let (x, weight) = (Array::from([1.0f32, 10.0]).reshape(&[1, 2, 1]), Array::from([1.0f32, 2.0, 3.0]));",
        "let y = x.conv_transpose1d(&weight.reshape(&[1, 3, 1]), ConvOptions::new().stride([2]));",
        "assert_eq!(y.to_vec::<f32>()?, [1.0, 2.0, 13.0, 20.0, 30.0]);",
    )]
    #[track_caller]
    pub fn conv_transpose1d(&self, weight: &Array, options: ConvOptions<1>) -> Array {
        Array::op("conv_transpose1d", &[self, weight], || transposed(self, weight, &options.settings()))
    }

    /// [`Array::conv_transpose1d`] over two axes.
    #[doc = example!(
        "let (x, weight) = (Array::ones(&[1, 16, 16, 8], DType::F32), Array::ones(&[3, 3, 3, 8], DType::F32));",
        "let options = ConvOptions::new().stride([2, 2]).padding([1, 1]).output_padding([1, 1]);",
        "assert_eq!(x.conv_transpose2d(&weight, options).shape(), [1, 32, 32, 3]);",
    )]
    #[track_caller]
    pub fn conv_transpose2d(&self, weight: &Array, options: ConvOptions<2>) -> Array {
        Array::op("conv_transpose2d", &[self, weight], || transposed(self, weight, &options.settings()))
    }

    /// [`Array::conv_transpose1d`] over three axes.
    #[doc = example!(
        "let (x, weight) = (Array::ones(&[1, 2, 2, 2, 4], DType::F32), Array::ones(&[1, 2, 2, 2, 4], DType::F32));",
        "assert_eq!(x.conv_transpose3d(&weight, ConvOptions::new().stride([2; 3])).to_vec::<f32>()?, [4.0; 64]);",
    )]
    #[track_caller]
    pub fn conv_transpose3d(&self, weight: &Array, options: ConvOptions<3>) -> Array {
        Array::op("conv_transpose3d", &[self, weight], || transposed(self, weight, &options.settings()))
    }
}

/// [`ConvOptions`] for any number of spatial axes.
struct Settings<'a> {
    stride: &'a [usize],
    padding: &'a [(usize, usize)],
    dilation: &'a [usize],
    groups: usize,
    output_padding: &'a [usize],
}

impl Settings<'_> {
    fn spatial_axes(&self) -> usize {
        self.stride.len()
    }

    /// The distance from the first tap of a window to its last.
    fn span(&self, axis: usize, taps: usize) -> usize {
        (taps - 1).saturating_mul(self.dilation[axis])
    }

    fn slide(&self, axis: usize, windows: usize, taps: usize) -> Slide {
        let (stride, dilation) = (self.stride[axis], self.dilation[axis]);
        Slide { windows, taps, stride, dilation, padding: self.padding[axis].0 as i64 }
    }
}

fn forward(input: &Array, weight: &Array, settings: &Settings) -> Result<Array> {
    let (image, filters) = in_groups(input, weight, settings)?;
    let has_output_padding = settings.output_padding.iter().any(|&extra| extra > 0);
    ensure!(!has_output_padding, Value, "only a transposed convolution has an output padding");
    let mut slides = Vec::new();
    let mut padded = input.shape().to_vec();
    for axis in 0..settings.spatial_axes() {
        let (before, after) = settings.padding[axis];
        let size = input.dim(1 + axis).saturating_add(before).saturating_add(after);
        let (taps, dilation) = (weight.dim(1 + axis), settings.dilation[axis]);
        let span = settings.span(axis, taps);
        ensure!(span < size, Shape, "{taps} taps, {dilation} apart, do not fit in a padded axis of size {size}");
        slides.push(settings.slide(axis, (size - span - 1) / settings.stride[axis] + 1, taps));
        padded[1 + axis] = size;
    }
    check_padded(&padded)?;
    Ok(convolve(&image, &filters, &slides)?.flatten_axes(-2, -1))
}

fn transposed(input: &Array, weight: &Array, settings: &Settings) -> Result<Array> {
    let (windows, filters) = in_groups(input, weight, settings)?;
    let (mut slides, mut sizes) = (Vec::new(), Vec::new());
    let mut padded = input.shape_with(input.ndim() - 1, weight.dim(0));
    for axis in 0..settings.spatial_axes() {
        let (count, taps) = (input.dim(1 + axis), weight.dim(1 + axis));
        let (stride, extra) = (settings.stride[axis], settings.output_padding[axis]);
        let is_small = extra < stride.max(settings.dilation[axis]);
        ensure!(is_small, Value, "the output padding must be less than the stride or the dilation");
        ensure!(count > 0, Shape, "axis {} of the input is empty", 1 + axis);
        let last_tap = (count - 1).saturating_mul(stride).saturating_add(settings.span(axis, taps));
        let size = last_tap.saturating_add(extra + 1);
        let (before, after) = settings.padding[axis];
        let cropped = before.saturating_add(after);
        ensure!(cropped < size, Shape, "a padding of {before} and {after} leaves nothing of an axis of size {size}");
        slides.push(settings.slide(axis, count, taps));
        sizes.push(size - cropped);
        padded[1 + axis] = size;
    }
    check_padded(&padded)?;
    let filters = filters.swapaxes(1, -1).checked()?;
    Ok(convolve_transposed(&windows, &filters, &slides, &sizes)?.flatten_axes(-2, -1))
}

/// Both operands in one type, each with an axis for the groups.
fn in_groups(input: &Array, weight: &Array, settings: &Settings) -> Result<(Array, Array)> {
    let Settings { stride, dilation, groups, .. } = *settings;
    let rank = settings.spatial_axes() + 2;
    ensure!(input.ndim() == rank && weight.ndim() == rank, Shape, "both arrays must have {rank} axes");
    let positive = groups > 0 && !stride.contains(&0) && !dilation.contains(&0);
    ensure!(positive, Value, "the strides, the dilations and the number of groups must be at least 1");
    let (outputs, channels) = (weight.dim(0), weight.dim(-1));
    let fits = channels.checked_mul(groups) == Some(input.dim(-1));
    ensure!(fits, Shape, "the input has {} channels, and the weight takes {groups} × {channels}", input.dim(-1));
    ensure!(outputs.is_multiple_of(groups), Shape, "{outputs} outputs do not divide into {groups} groups");
    ensure!(!weight.shape()[1..rank - 1].contains(&0), Shape, "the weight has no taps");

    let dtype = promote_types(input.dtype(), weight.dtype());
    let image = input.cast(dtype)?.reshaped(&[&input.shape()[..rank - 1], &[groups, channels]].concat())?;
    let filters = weight.cast(dtype)?.reshaped(&[&[groups, outputs / groups], &weight.shape()[1..]].concat())?;
    Ok((image, filters))
}

/// The padding is never stored, but kernels compute indices into it.
fn check_padded(shape: &[usize]) -> Result<()> {
    let size = shape.iter().fold(1u64, |size, &axis| size.saturating_mul(axis.max(1) as u64));
    ensure!(size < 1 << 48, Shape, "with its padding the image would have the shape {shape:?}, which is too large");
    Ok(())
}
