//! Products with packed weights.
//!
//! Such a product means the product with the numbers that [`Block::decode`](crate::Block::decode) gives. With `F32`
//! operands it is as exact as any other. With `BF16` or `F16` operands a back end may round the decoded weights to
//! that type, and may quantise each row of the input to 8 bits, with one scale for every 256 elements or fewer.

use crate::{BackendError, Format, Tensor};

/// How a tensor of [words](Format::word), `[.., width, words]`, stands for matrices `[.., width, depth]`.
///
/// The tensor is contiguous, and its offset and its rows are whole blocks. Nothing more is known of its alignment.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Packing {
    /// The format of each row.
    pub format: Format,
    /// A contiguous tensor `[.., width, n]` for each [external factor](crate::Block::external_factors), with `n` as
    /// [`Factor::per_row`](crate::Factor::per_row) says. They have one type: `U8` for E8M0, and else `F32`, `BF16` or
    /// `F16`, which need not be that of the operands.
    pub scales_and_biases: Vec<Tensor>,
}

impl Packing {
    /// The error of a back end that has no kernel for this.
    pub fn unsupported(&self) -> BackendError {
        BackendError::Unsupported(format!("the device has no kernel for weights of {}", self.format))
    }
}
