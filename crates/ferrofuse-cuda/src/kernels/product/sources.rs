//! How a product's code names a line of weights: by a pointer, with a stride if it is a column, or with its decoder if
//! it is staged.

use ferrofuse_ir::{Product, Tensor};

use crate::kernels::body::Arguments;
use crate::kernels::packed::Decoders;

/// The `Source` for the line of weight `number` that is `first` plus the expression `column`, in the matrix `expert`.
pub fn line(
    op: &Product,
    decoders: Option<&Decoders>,
    number: usize,
    (first, column): (i64, &str),
    arguments: &mut Arguments,
) -> String {
    let mut start = |tensor: &Tensor| {
        let strides = &tensor.layout.strides;
        let pitch = strides[strides.len() - 2];
        let base = arguments.pointer(tensor.param, tensor.layout.offset + first * pitch);
        let line = format!("{base} + ({column}) * {}", arguments.int("i64", pitch));
        if op.routing.is_some() { format!("{line} + expert * {}", arguments.int("i64", strides[0])) } else { line }
    };
    let Some(decoders) = decoders else {
        let matrix = &op.weights[number].matrix;
        let start = start(matrix);
        if op.is_linear_layer() {
            return start;
        }
        return format!("{{{start}, {}}}", arguments.int("i64", matrix.layout.strides[1]));
    };
    let planes: Vec<_> = op.weights[number].tensors().map(|tensor| format!("(const u8*)({})", start(tensor))).collect();
    format!("{{{{{}}}, {}}}", planes.join(", "), decoders.numbers[number])
}
