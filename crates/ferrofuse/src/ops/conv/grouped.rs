//! The convolution primitives, whose operands have an axis for the groups.
//!
//! An *image* is `[batch, sizes.., groups, channels]`, and *filters* are `[groups, outputs, taps.., channels]`.

use ferrofuse_ir::{ReduceOp, Slide};

use crate::graph::Op;
use crate::ops::is_tuned;
use crate::{Array, Result, r#where};

/// The image `[batch, windows.., groups, outputs]`, from operands of one type.
pub(crate) fn convolve(image: &Array, filters: &Array, slides: &[Slide]) -> Result<Array> {
    let (groups, outputs, dtype) = (filters.dim(0), filters.dim(1), image.dtype());
    let windows: Vec<usize> = slides.iter().map(|slide| slide.windows).collect();
    let shape = [&[image.dim(0)], &windows[..], &[groups, outputs]].concat();
    if image.size() == 0 || filters.size() == 0 {
        return image.device().scope(|| Array::literal(0, &shape, dtype));
    }
    if !is_tuned(dtype) {
        return by_im2col(image, filters, slides)?.reshaped(&shape)?.cast(dtype);
    }
    // Depthwise kernels hold neighbouring groups in a vector.
    let is_depthwise = groups > 1 && filters.dim(-1) == 1;
    let filters = if is_depthwise { filters.moveaxis(0, -1).copy().moveaxis(-1, 0) } else { filters.clone() };
    Array::primitive(Op::Convolution(slides.into()), &[image, &filters.checked()?], &shape, dtype)
}

/// The gradient of the filters of [`convolve`], given the `cotangent` of its result.
pub(crate) fn filter_gradient(cotangent: &Array, image: &Array, slides: &[Slide]) -> Result<Array> {
    let taps: Vec<usize> = slides.iter().map(|slide| slide.taps).collect();
    let shape = [&[cotangent.dim(-1), image.dim(-2)], &taps[..], &[image.dim(-1)]].concat();
    let gradient = Array::primitive(Op::FilterGradient(slides.into()), &[cotangent, image], &shape, image.dtype())?;
    gradient.swapaxes(0, 1).checked()
}

/// [`convolve`] for the types that have no matmul kernel, as `[rows, groups, outputs, 1]`.
fn by_im2col(image: &Array, filters: &Array, slides: &[Slide]) -> Result<Array> {
    let (mut patches, zero) = (image.clone(), Array::literal(0, &[], image.dtype())?);
    for (slide, axis) in slides.iter().zip((1..).step_by(2)) {
        let steps =
            |count: usize, step: usize| Array::arange_step(0, count as i64, 1) * if count > 1 { step } else { 1 };
        let indices = steps(slide.windows, slide.stride).expand_dims(1) + steps(slide.taps, slide.dilation);
        let indices = (indices - slide.padding).checked()?;
        let clamped = indices.clip(0, patches.dim(axis) - 1);
        let inner = vec![1; patches.ndim() - axis - 1];
        let is_inside = clamped.equal(&indices).reshape([indices.shape(), &inner].concat());
        patches = r#where(&is_inside, patches.take(&clamped, axis), &zero).checked()?;
    }
    // Each axis has become two, windows and taps. The windows go before the groups, and the taps after them.
    let (axes, groups) = (slides.len(), filters.dim(0));
    let order = [&[0], &every_other(1, axes)[..], &[2 * axes + 1], &every_other(2, axes), &[2 * axes + 2]].concat();
    let depth = filters.size() / (groups * filters.dim(1));
    let rows = patches.transpose(order).checked()?.reshaped(&[patches.size() / (groups * depth), groups, 1, depth])?;
    (rows * filters.reshaped(&[groups, filters.dim(1), depth])?).checked()?.reduce(ReduceOp::Sum, &[3])
}

/// The axes `first`, `first + 2`, and so on: one of each of `count` pairs.
pub(super) fn every_other(first: usize, count: usize) -> Vec<usize> {
    (0..count).map(|pair| first + 2 * pair).collect()
}
