//! Products with packed weights.
//!
//! Such a product means the product with the numbers that [`Block::decode`](crate::Block::decode) gives. With `F32`
//! operands it is as exact as any other. With `BF16` or `F16` operands a back end may round the decoded weights to
//! that type, and may quantise each row of the input to 8 bits, with one scale for every 256 elements or fewer.

use crate::{BackendError, DType, Format, Tensor};

/// How a tensor of [words](Format::word), `[.., width, words]`, stands for matrices `[.., width, depth]`.
///
/// The tensor is contiguous, and its offset and its rows are whole blocks. Nothing more is known of its alignment.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    /// The format of each row.
    pub format: Format,
    /// A contiguous tensor `[.., width, n]` for each [factor beside](crate::Block::factors_beside) the blocks, with `n`
    /// as [`Factor::per_row`](crate::Factor::per_row) says. They have one type: `U8` for E8M0, and else `F32`, `BF16` or
    /// `F16`, which need not be that of the operands.
    pub beside: Vec<Tensor>,
}

/// The products with packed weights that a back end has kernels for. Others reach it as maps and dense products.
#[derive(Clone, Debug)]
pub struct PackedKernels {
    /// The formats. The weights of one product may mix them with each other and with dense ones.
    pub formats: Vec<Format>,
    /// For operands of a type, the most rows without a routing. Past that, decoding the matrix first is faster.
    pub most_rows: fn(DType) -> usize,
    /// Whether a product may have a routing.
    pub routed: bool,
}

impl Packing {
    /// The error of a back end that has no kernel for this.
    pub fn unsupported(&self) -> BackendError {
        BackendError::Unsupported(format!("the device has no kernel for weights of {}", self.format))
    }
}

impl PackedKernels {
    /// Kernels for every product with these formats.
    pub fn of(formats: impl IntoIterator<Item = Format>) -> PackedKernels {
        PackedKernels { formats: formats.into_iter().collect(), most_rows: |_| usize::MAX, routed: true }
    }

    /// Whether there is a kernel for a product of this many rows.
    pub fn multiplies(&self, format: Format, dtype: DType, rows: usize, routed: bool) -> bool {
        self.formats.contains(&format) && if routed { self.routed } else { rows <= (self.most_rows)(dtype) }
    }
}
