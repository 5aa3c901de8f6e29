//! Products with packed weights.
//!
//! Such a product means the product with the numbers that [`Block::decode`](crate::Block::decode) gives. With `F32`
//! operands it is as exact as any other. With `BF16` or `F16` operands a back end may round the decoded weights to
//! that type, and may quantise each row of the input to 8 bits, with one scale for every 256 elements or fewer.

use crate::{BackendError, Format, ParamId, Tensor};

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

/// `lhs · matrixᵀ` with a packed matrix.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PackedMatmul {
    /// `[rows, depth]`, or `[batch.., rows, depth]` with `choice`. Its last stride is 1, and the others are arbitrary.
    pub lhs: Tensor,
    /// `[width, words]`, or `[choices, width, words]` with `choice`.
    pub matrix: Tensor,
    /// What `matrix` means.
    pub packing: Packing,
    /// `I32 [batch..]`: which matrix each product uses, clamped to those there are.
    pub choice: Option<Tensor>,
    /// `[batch.., rows, width]`.
    pub out: ParamId,
}

/// The formats that a back end has kernels for, with operands of each type. Others reach it as maps and dense products.
#[derive(Clone, Debug, Default)]
pub struct PackedKernels {
    /// For the [`Weight`](crate::Weight)s of a matvec, in any mixture with each other and with dense ones.
    pub matvec: Vec<Format>,
    /// For a [`PackedMatmul`] without `choice`.
    pub matmul: Vec<Format>,
    /// The most rows of such a product and of a packed matvec, if decoding the matrix first is faster past some number.
    pub matmul_rows: Option<usize>,
    /// For a [`PackedMatmul`] with `choice`.
    pub chosen: Vec<Format>,
}

impl Packing {
    /// The error of a back end that has no kernel for this.
    pub fn unsupported(&self) -> BackendError {
        BackendError::Unsupported(format!("the device has no kernel for weights of {}", self.format))
    }
}

impl PackedKernels {
    /// Every kind of kernel for these formats.
    pub fn of(formats: impl IntoIterator<Item = Format>) -> PackedKernels {
        let formats: Vec<Format> = formats.into_iter().collect();
        PackedKernels { matvec: formats.clone(), matmul: formats.clone(), matmul_rows: None, chosen: formats }
    }

    /// Whether there is a kernel for a [`PackedMatmul`] of this many rows.
    pub fn multiplies(&self, format: Format, rows: usize, chosen: bool) -> bool {
        if chosen {
            return self.chosen.contains(&format);
        }
        self.matmul.contains(&format) && self.matmul_rows.is_none_or(|most| rows <= most)
    }
}

impl PackedMatmul {
    /// The rows of each product, their length, and the width of the result.
    pub fn sizes(&self) -> [usize; 3] {
        let from_end = |tensor: &Tensor, back: usize| tensor.layout.shape[tensor.layout.shape.len() - back];
        [from_end(&self.lhs, 2), from_end(&self.lhs, 1), from_end(&self.matrix, 2)]
    }
}
