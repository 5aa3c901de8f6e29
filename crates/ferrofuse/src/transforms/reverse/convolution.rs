//! Derivatives of convolutions. Each of the image, the filters and the output is bilinear in the other two, so three
//! ops serve derivatives of all orders.

use ferrofuse_ir::Slide;

use super::TapeNode;
use crate::ops::{convolve, convolve_transposed, filter_gradient};
use crate::{Array, Result};

/// The cotangent of the image or of the filters.
pub(super) fn convolution(slides: &[Slide], node: TapeNode, index: usize, g: &Array) -> Result<Array> {
    let (image, filters) = (node.input(0), node.input(1));
    match index {
        0 => convolve_transposed(g, filters, slides, &image.shape()[1..=slides.len()]),
        _ => filter_gradient(g, image, slides),
    }
}

/// The cotangent of the convolution's output or of the image.
pub(super) fn of_filter_gradient(slides: &[Slide], node: TapeNode, index: usize, g: &Array) -> Result<Array> {
    let (output, image, filters) = (node.input(0), node.input(1), g.swapaxes(0, 1).checked()?);
    match index {
        0 => convolve(image, &filters, slides),
        _ => convolve_transposed(output, &filters, slides, &image.shape()[1..=slides.len()]),
    }
}
