//! The formats of packed weights. Each is described once, as a [`Block`], and every decoder is built from that.

mod block;
mod table;

use std::fmt;

pub use block::{Bits, Block, Factor, Field, Meaning, Run, Term};

use crate::DType;

/// How the numbers along a row of a matrix are packed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[expect(non_camel_case_types, reason = "these are the names that GGUF files go by")]
pub enum Format {
    /// MLX's scheme: a stream of unsigned codes in `u32` words, with each group's scale and bias in arrays beside it.
    Affine {
        /// The bits of a code: 2, 3, 4, 5, 6 or 8.
        bits: usize,
        /// The numbers that share a scale and a bias: 32, 64 or 128.
        group: usize,
    },
    /// GGUF: 32 codes of 4 bits, with a scale.
    Q4_0,
    /// GGUF: 32 codes of 4 bits, with a scale and a bias.
    Q4_1,
    /// GGUF: 32 codes of 5 bits, with a scale.
    Q5_0,
    /// GGUF: 32 codes of 5 bits, with a scale and a bias.
    Q5_1,
    /// GGUF: 32 codes of 8 bits, with a scale.
    Q8_0,
    /// GGUF: 256 codes of 2 bits, with a scale and a bias for every 16.
    Q2_K,
    /// GGUF: 256 codes of 3 bits, with a scale for every 16.
    Q3_K,
    /// GGUF: 256 codes of 4 bits, with a scale and a bias for every 32.
    Q4_K,
    /// GGUF: 256 codes of 5 bits, with a scale and a bias for every 32.
    Q5_K,
    /// GGUF: 256 codes of 6 bits, with a scale for every 16.
    Q6_K,
    /// GGUF: 32 entries of a book of 16, with a scale.
    IQ4_NL,
    /// GGUF: 256 entries of a book of 16, with a scale for every 32.
    IQ4_XS,
}

impl Format {
    /// Every format.
    pub fn all() -> impl Iterator<Item = Format> {
        use Format::*;
        let affine = [2, 3, 4, 5, 6, 8].into_iter().flat_map(|bits| [32, 64, 128].map(|group| Affine { bits, group }));
        affine.chain([Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS])
    }

    /// Whether this is one of [`Format::all`], which an affine format with other sizes is not.
    pub const fn exists(self) -> bool {
        matches!(self, Format::Affine { bits: 2..=6 | 8, group: 32 | 64 | 128 }) || !self.is_affine()
    }

    /// Whether the scales and biases lie in arrays of their own.
    pub const fn is_affine(self) -> bool {
        matches!(self, Format::Affine { .. })
    }

    /// The element type of packed data: `U32` for an affine format, and else `U8`.
    pub const fn word(self) -> DType {
        if self.is_affine() { DType::U32 } else { DType::U8 }
    }

    /// The numbers in one block. A row is a whole number of blocks.
    pub const fn block_values(self) -> usize {
        self.block().values
    }

    /// The [words](Format::word) of one block.
    pub const fn block_words(self) -> usize {
        self.block().bytes / self.word().size()
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Format::Affine { bits, group } => write!(f, "{bits} bits in groups of {group}"),
            named => write!(f, "{named:?}"),
        }
    }
}
