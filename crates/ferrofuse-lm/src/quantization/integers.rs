//! AWQ, GPTQ and compressed-tensors' integers, whose numbers are `scale · (code - zero)`.
//!
//! Each becomes the affine format, with the bias `-scale · zero`. That is exact in the type of the scales if the zero
//! point is a power of two, and else in `f32`.

use ferrofuse::{Array, DType, Quantized, Slice};

use super::parts::{FLOATS, Parts, ScaleGrid};
use crate::Result;

/// AWQ packs the codes of eight rows into a word: `qweight` is `[columns, rows / 8]`, and `qzeros`
/// `[groups, rows / 8]`.
pub(super) fn awq(parts: &mut Parts, group: Option<usize>) -> Result<Quantized> {
    let (rows, columns) = (parts.rows, parts.columns);
    let stored = parts.take_shaped("qweight", &[DType::I32], &[columns, rows / 8])?;
    let scales = transposed(&parts.take_matrix("scales", &FLOATS)?);
    let grid = parts.grid("scales", &scales, [Some(1), group])?;
    let zeros = parts.take_shaped("qzeros", &[DType::I32], &[scales.dim(-1), rows / 8])?;

    // From `[.., n, 8, rows / 8]` to `[.., rows, n]`. A word holds the even rows of its eight, and then the odd ones.
    let by_row = |x: Array| {
        let length = x.dim(-3);
        let halves = x.reshape(parts.shape(&[length, 2, 4, rows / 8]));
        halves.swapaxes(-4, -1).swapaxes(-3, -2).reshape(parts.shape(&[rows, length])).copy()
    };
    let eights = stored.reshape(parts.shape(&[columns / 8, 8, rows / 8]));
    // The copy keeps the two steps from fusing, so that the first reads sequentially.
    let words = join_codes(8, 4, &|column| split_codes(&along(&eights, -2, column.into()), 4, -2)).copy();
    Ok(affine(by_row(words), 4, &scales.astype(DType::F32), &by_row(split_codes(&zeros, 4, -2)), &grid))
}

/// GPTQ's `qweight` is the transpose of the affine format's words. Its `qzeros` are packed along the rows.
pub(super) fn gptq(
    parts: &mut Parts,
    group: Option<usize>,
    symmetric: bool,
    is_first_version: bool,
) -> Result<Quantized> {
    let words = transposed(&parts.take_matrix("qweight", &[DType::I32])?);
    let bits = bits_of(parts, "qweight", &words)?;
    let scales = transposed(&parts.take_matrix("scales", &FLOATS)?);
    let grid = parts.grid("scales", &scales, [Some(1), group])?;
    check_order(parts, "g_idx", &grid)?;

    let (rows, groups) = (parts.rows, scales.dim(-1));
    let mut zeros = parts.take_shaped("qzeros", &[DType::I32], &[groups, rows * bits / 32])?.bitcast(DType::U32);
    if is_first_version {
        // The first version subtracts 1 from each zero point, on whole words, so a zero point of 0 has borrowed from
        // the next.
        zeros += u32::MAX / ((1 << bits) - 1);
    }
    let zeros = transposed(&split_codes(&zeros, bits, -1).reshape(parts.shape(&[groups, rows])));
    let scales = if symmetric { scales } else { scales.astype(DType::F32) };
    Ok(affine(words, bits, &scales, &zeros, &grid))
}

/// The words are the affine format's. Zero points, if there are any, are packed along the rows.
pub(super) fn compressed_tensors(parts: &mut Parts) -> Result<Quantized> {
    let words = parts.take_matrix("weight_packed", &[DType::I32])?;
    let bits = bits_of(parts, "weight_packed", &words)?;
    let scales = parts.take_matrix("weight_scale", &FLOATS)?;
    let grid = parts.grid("weight_scale", &scales, [None; 2])?;
    check_order(parts, "weight_g_idx", &grid)?;
    if !parts.has("weight_zero_point") {
        return Ok(affine(words, bits, &scales, &(scales.zeros_like() + (1 << (bits - 1))), &grid));
    }
    let (rows, groups, each) = (parts.rows, scales.dim(-1), 32 / bits);
    let packed = parts.take_shaped("weight_zero_point", &[DType::I32], &[rows.div_ceil(each), groups])?;
    let padded = split_codes(&packed, bits, -2).reshape(parts.shape(&[rows.next_multiple_of(each), groups]));
    Ok(affine(words, bits, &scales.astype(DType::F32), &along(&padded, -2, (..rows).into()), &grid))
}

fn affine(words: Array, bits: usize, scales: &Array, zeros: &Array, grid: &ScaleGrid) -> Quantized {
    let biases = -(scales * zeros.astype(scales.dtype()));
    let [scales, biases] = [scales, &biases].map(|blocks| grid.expand(blocks).copy());
    Quantized::from_affine(words.bitcast(DType::U32), scales, biases, bits, grid.group)
}

/// The bits of each code in `words`, `[.., rows, words]`.
fn bits_of(parts: &Parts, part: &str, words: &Array) -> Result<usize> {
    let fits = |bits: &usize| (words.dim(-2), 32 * words.dim(-1)) == (parts.rows, bits * parts.columns);
    let problem = || format!("does not hold codes of 4 or 8 bits for a weight of {} by {}", parts.rows, parts.columns);
    [4, 8].into_iter().find(fits).ok_or_else(|| parts.error(part, &problem()))
}

/// Fails if a part gives each column a group, and the columns of a group are not contiguous.
fn check_order(parts: &mut Parts, part: &str, grid: &ScaleGrid) -> Result<()> {
    if !parts.has(part) {
        return Ok(());
    }
    let groups = parts.take_shaped(part, &[DType::I32], &[parts.columns])?.to_vec::<i32>()?;
    let in_order = |groups: &[i32]| (0..).zip(groups).all(|(column, &group)| group as usize == column / grid.width);
    if !groups.chunks(parts.columns).all(in_order) {
        let problem = "scatters the columns of each group (act-order, or `desc_act`), which is not supported";
        return Err(parts.error(part, problem));
    }
    Ok(())
}

/// The last two axes swapped, in memory of their own.
fn transposed(x: &Array) -> Array {
    x.swapaxes(-1, -2).copy()
}

/// The codes in each word of 32 bits, the lowest first, along a new axis: the last, or the one before it.
pub(super) fn split_codes(words: &Array, bits: usize, axis: i32) -> Array {
    let shifts = Array::arange(32 / bits).astype(DType::U32) * bits as u32;
    let shifts = if axis == -1 { shifts } else { shifts.expand_dims(-1) };
    (words.bitcast(DType::U32).expand_dims(axis) >> shifts) & ((1u32 << bits) - 1)
}

/// The `u32` that `count` codes make, the lowest first. Each is computed where it is used, so none is stored.
pub(super) fn join_codes(count: usize, bits: usize, code: &dyn Fn(usize) -> Array) -> Array {
    let placed = |place: usize| code(place).astype(DType::U32) << (place * bits) as u32;
    let mut word = placed(0);
    for place in 1..count {
        word |= placed(place);
    }
    word
}

/// A slice of an axis that counts from the back.
pub(super) fn along(x: &Array, axis: i32, slice: Slice) -> Array {
    let before = x.ndim().saturating_sub(axis.unsigned_abs() as usize);
    x.slice(&[vec![Slice::from(..); before], vec![slice]].concat())
}
