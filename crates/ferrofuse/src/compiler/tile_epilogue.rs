//! The single element-wise epilogue of a convolution or of a product of many rows, which runs on each output tile.

use ferrofuse_ir::{Body, Capabilities, Product};

use super::space::split_axis;

/// Whether a product that has nothing fused gains from an element-wise epilogue.
pub(super) fn takes_epilogue(op: &Product, device: &Capabilities) -> bool {
    if op.convolution.is_some() {
        return op.rows() <= device.fused_rows.convolution;
    }
    op.routing.is_none() && (op.is_linear_layer() || op.is_transposed_layer()) && op.rows() <= device.fused_rows.tiled
}

/// The body with the product's columns as its last axis, if it is then [element-wise](Product::is_elementwise).
pub(super) fn as_epilogue(body: &Body, op: &Product) -> Option<Body> {
    let (&last, width) = (body.dims.last().filter(|_| body.row_axes == 0)?, op.width());
    let (mut body, mut dims) = (body.clone(), body.dims.clone());
    if last.is_multiple_of(width) && (last > width || dims.len() == 1) {
        let axis = dims.len() - 1;
        split_axis(&mut dims, body.affines_mut(), axis, width);
    }
    body.dims = dims;
    // Only a convolution may number its rows by several axes.
    (op.is_elementwise(&body) && (op.convolution.is_some() || body.dims.len() == 2)).then_some(body)
}
