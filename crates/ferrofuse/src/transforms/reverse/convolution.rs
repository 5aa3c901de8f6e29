//! Derivatives of convolutions. An image, filters and windows are linear in each other, so three ops serve all orders.

use ferrofuse_ir::Slide;

use super::Site;
use crate::ops::{convolve, convolve_transposed, filter_gradient};
use crate::{Array, Result};

/// The cotangent of the image or of the filters.
pub(super) fn convolution(slides: &[Slide], site: Site, index: usize, g: &Array) -> Result<Array> {
    let (image, filters) = (site.input(0), site.input(1));
    match index {
        0 => convolve_transposed(g, filters, slides, &image.shape()[1..=slides.len()]),
        _ => filter_gradient(g, image, slides),
    }
}

/// The cotangent of the windows or of the image.
pub(super) fn of_filter_gradient(slides: &[Slide], site: Site, index: usize, g: &Array) -> Result<Array> {
    let (windows, image, filters) = (site.input(0), site.input(1), g.swapaxes(0, 1).checked()?);
    match index {
        0 => convolve(image, &filters, slides),
        _ => convolve_transposed(windows, &filters, slides, &image.shape()[1..=slides.len()]),
    }
}
