//! The formats of packed weights. Each is described once, as a [`Block`], and every decoder is built from that.

mod block;
mod field;
mod grid;
mod table;

use std::fmt;

pub use block::{Block, Factor, Term, e8m0};
pub use field::{Bits, Encoding, Field, Run};
pub use grid::{Grid, Signs};

use crate::DType;

/// How the numbers along a row of a matrix are packed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[expect(non_camel_case_types, reason = "these are the names that GGUF files go by")]
pub enum Format {
    /// MLX's scheme: a stream of unsigned codes in `u32` words, with each group's scale and bias in separate arrays.
    Affine {
        /// The bits of a code: 2, 3, 4, 5, 6 or 8.
        bits: usize,
        /// The numbers that share a scale and a bias: 32, 64 or 128.
        group: usize,
    },
    /// MLX's `mxfp4`: a stream of 4-bit floats in `u32` words, with an E8M0 scale for every 32 in a separate array.
    Mxfp4Planar,
    /// MLX's `mxfp8`: 8-bit floats (E4M3) in `u32` words, with an E8M0 scale for every 32 in a separate array.
    Mxfp8,
    /// 8-bit floats (E4M3) as bytes, with each group's scale in a separate array.
    Fp8 {
        /// The numbers that share a scale: 32, 64 or 128.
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
    /// GGUF: 32 entries of a codebook of 16, with a scale.
    IQ4_NL,
    /// GGUF: 256 entries of a codebook of 16, with a scale for every 32.
    IQ4_XS,
    /// GGUF: 32 vectors of 8 from a codebook of 2,048, with a scale for every 32 numbers.
    IQ1_S,
    /// GGUF: 32 vectors of 8 from a codebook of 2,048, with a scale for every 16 numbers.
    IQ1_M,
    /// GGUF: 32 vectors of 8 from a codebook of 256, with signs, and a scale for every 32 numbers.
    IQ2_XXS,
    /// GGUF: 32 vectors of 8 from a codebook of 512, with signs, and a scale for every 16 numbers.
    IQ2_XS,
    /// GGUF: 32 vectors of 8 from a codebook of 1,024, with signs, and a scale for every 16 numbers.
    IQ2_S,
    /// GGUF: 64 vectors of 4 from a codebook of 256, with signs, and a scale for every 32 numbers.
    IQ3_XXS,
    /// GGUF: 64 vectors of 4 from a codebook of 512, with signs, and a scale for every 32 numbers.
    IQ3_S,
    /// GGUF: 32 floats of 4 bits, with an E8M0 scale.
    MXFP4,
    /// GGUF: 64 floats of 4 bits, with an 8-bit float as the scale of every 16, and each row's scale in a separate
    /// array.
    NVFP4,
}

impl Format {
    /// Every format.
    pub fn all() -> impl Iterator<Item = Format> {
        use Format::*;
        let affine = [2, 3, 4, 5, 6, 8].into_iter().flat_map(|bits| [32, 64, 128].map(|group| Affine { bits, group }));
        affine
            .chain([Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS])
            .chain([IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, MXFP4, NVFP4, Mxfp4Planar, Mxfp8])
            .chain([32, 64, 128].map(|group| Fp8 { group }))
    }

    /// Whether this is one of [`Format::all`], which a format with other sizes is not.
    pub const fn exists(self) -> bool {
        match self {
            Format::Affine { bits, group } => matches!((bits, group), (2..=6 | 8, 32 | 64 | 128)),
            Format::Fp8 { group } => matches!(group, 32 | 64 | 128),
            _ => true,
        }
    }

    /// Whether this is [`Format::Affine`].
    pub const fn is_affine(self) -> bool {
        matches!(self, Format::Affine { .. })
    }

    /// The arrays that are stored separately from the packed words: 0, 1 for scales, or 2 for scales and biases.
    pub fn external_arrays(self) -> usize {
        Block::of(self).external_factors().count()
    }

    /// The element type of packed data: `U32` for the formats of MLX, and else `U8`.
    pub const fn word(self) -> DType {
        match self {
            Format::Affine { .. } | Format::Mxfp4Planar | Format::Mxfp8 => DType::U32,
            _ => DType::U8,
        }
    }

    /// The numbers in one block. A row is a whole number of blocks.
    pub const fn block_values(self) -> usize {
        Block::of(self).values
    }

    /// The [words](Format::word) of one block.
    pub const fn block_words(self) -> usize {
        Block::of(self).bytes / self.word().size()
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Format::Affine { bits, group } => write!(f, "{bits} bits in groups of {group}"),
            Format::Mxfp4Planar => f.write_str("planar MXFP4"),
            Format::Mxfp8 => f.write_str("MXFP8"),
            Format::Fp8 { group } => write!(f, "FP8 in groups of {group}"),
            named => write!(f, "{named:?}"),
        }
    }
}
