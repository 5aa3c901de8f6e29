//! Weights whose codes are floats of 8 or 4 bits.

use ferrofuse::{Array, DType, Format, Quantized, concatenate};

use super::integers::{along, join_codes, split_codes};
use super::parts::{FLOATS, Parts};
use crate::Result;

/// FP8 codes, which need no repacking, with a scale for each block, row or matrix in the part called `scales`.
pub(super) fn fp8(parts: &mut Parts, scales: &str, block: [Option<usize>; 2]) -> Result<Quantized> {
    let codes = parts.take_shaped("weight", &[DType::U8], &[parts.rows, parts.columns])?;
    let mut blocks = parts.take_matrix(scales, &[&FLOATS[..], &[DType::U8]].concat())?;
    if blocks.dtype() == DType::U8 {
        // An E8M0 scale is the exponent of a `bf16`. The least is subnormal there.
        blocks = (blocks.astype(DType::U32) << 7).maximum(1 << 6).astype(DType::U16).bitcast(DType::BF16);
    }
    let grid = parts.grid(scales, &blocks, block)?;
    Ok(Quantized::from_scaled(codes, grid.expand(&blocks), Format::Fp8 { group: grid.group }))
}

/// NVFP4 or MXFP4 as compressed-tensors stores them: two codes in each byte. Only NVFP4 has a global scale.
pub(super) fn compressed_fp4(parts: &mut Parts) -> Result<Quantized> {
    let (rows, columns) = (parts.rows, parts.columns);
    let bytes = parts.take_shaped("weight_packed", &[DType::U8], &[rows, columns / 2])?;
    let fours = bytes.reshape(parts.shape(&[rows, columns / 8, 4]));
    let words = join_codes(4, 8, &|byte| along(&fours, -1, byte.into()));
    if !parts.has("weight_global_scale") {
        let scales = parts.take_shaped("weight_scale", &[DType::U8], &[rows, columns / 32])?;
        return Ok(Quantized::from_scaled(words, scales, Format::Mxfp4Planar));
    }
    let scales = parts.take_shaped("weight_scale", &[DType::U8], &[rows, columns / 16])?;
    let row_scales = 1.0 / parts.take_row_scales("weight_global_scale")?;
    nvfp4(parts, &words, &scales, row_scales)
}

/// Repacks a stream of 4-bit floats in `u32` words, with an 8-bit float for every 16, into GGUF's blocks.
pub(super) fn nvfp4(parts: &Parts, words: &Array, scales: &Array, row_scales: Array) -> Result<Quantized> {
    let (rows, columns, each) = (parts.rows, parts.columns, Format::NVFP4.block_values());
    if !columns.is_multiple_of(each) {
        return Err(
            parts.error("weight", &format!("has rows of {columns}, and those of NVFP4 must be multiples of {each}"))
        );
    }
    // A byte holds code `n` of a group's first word below code `n` of its second.
    let pairs = words.reshape(parts.shape(&[rows, columns / 16, 2]));
    let bytes = join_codes(2, 4, &|word| split_codes(&along(&pairs, -1, word.into()), 4, -1)).astype(DType::U8);
    let in_blocks = |x: &Array, length: usize| x.reshape(parts.shape(&[rows, columns / each, length]));
    let blocks = concatenate(&[in_blocks(scales, each / 16), in_blocks(&bytes, each / 2)], -1);
    let length = columns / each * Format::NVFP4.block_words();
    Ok(Quantized::from_scaled(blocks.reshape(parts.shape(&[rows, length])), row_scales, Format::NVFP4))
}
