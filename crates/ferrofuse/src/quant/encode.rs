//! Quantises floats by MLX's affine scheme.

use super::{Format, Quantized, check_format};
use crate::error::ensure;
use crate::ops::{example, is_tuned, literal};
use crate::{Array, DType, Result, r#where};

/// The smallest step between codes, which keeps a group of equal values from dividing by 0.
const MIN_STEP: f32 = 1e-7;

impl Array {
    /// Packs the last axis into codes of `bits` bits, with a scale and a bias for each `group` values, as MLX does.
    ///
    /// A group's codes span its range. The end with the larger magnitude is exact, and so is 0.
    #[doc = example!(
        "let packed = Array::ones(&[4, 128], DType::BF16).quantize(4, 64);",
        "assert_eq!((packed.shape(), packed.format()), (vec![4, 128], Format::Affine { bits: 4, group: 64 }));",
    )]
    #[track_caller]
    pub fn quantize(&self, bits: usize, group: usize) -> Quantized {
        let [words, scales, biases] = Array::ops("quantize", &[self], || {
            check_format(Format::Affine { bits, group })?;
            let (dtype, depth) = (self.dtype(), self.dim(-1));
            ensure!(is_tuned(dtype), DType, "only f32, bf16 and f16 can be quantised, not {dtype}");
            let whole = self.ndim() > 0 && depth.is_multiple_of(group);
            ensure!(whole, Shape, "the last axis must be a whole number of groups of {group}");

            let values = self.reshaped(&[self.size() / group, group])?.cast(DType::F32)?;
            let top = literal((1u32 << bits) - 1);
            let (scales, biases) = fit(&values, bits);
            let codes = ((values - &biases) / &scales).round().clip(literal(0), top).checked()?.cast(DType::U8)?;
            let rows = |x: Array, last: usize| x.reshaped(&[&self.shape()[..self.ndim() - 1], &[last]].concat());
            let per_group = |x: Array| rows(x.checked()?.cast(dtype)?, depth / group);
            Ok([rows(pack(&codes, bits)?, depth / 32 * bits)?, per_group(scales)?, per_group(biases)?])
        });
        Quantized::from_affine(words, scales, biases, bits, group)
    }
}

/// The scale and the bias of each row.
fn fit(values: &Array, bits: usize) -> (Array, Array) {
    let (low, high) = (values.min_keepdims(-1), values.max_keepdims(-1));
    let from_low = low.abs().greater(high.abs());
    let step = ((&high - &low) / literal((1u32 << bits) - 1)).maximum(literal(MIN_STEP));
    let (edge, step) = (r#where(&from_low, low, high), r#where(&from_low, &step, -&step));
    let steps_to_zero = (&edge / &step).round();
    let at_zero = steps_to_zero.equal(literal(0));
    (r#where(&at_zero, step, &edge / steps_to_zero), r#where(&at_zero, literal(0), edge))
}

/// Each row of codes as a stream of bits in `u32` words.
fn pack(codes: &Array, bits: usize) -> Result<Array> {
    let shape = [codes.size() / 32, bits];
    let codes = codes.reshaped(&[shape[0], 32])?;
    let mut words = Array::literal(0, &shape, DType::U32)?;
    if 32 % bits == 0 {
        let codes = codes.reshaped(&[shape[0], bits, 32 / bits])?;
        for slot in 0..32 / bits {
            words |= codes.slice(crate::s![.., .., slot]).cast(DType::U32)? << literal((slot * bits) as u32);
        }
        return words.checked();
    }
    // Each word takes from the codes that reach into it. A shift by 32 or more gives 0, which leaves out any others.
    let start = Array::indices_along(&shape, 1)? * literal(32);
    for slot in 0..32 / bits as u32 + 2 {
        let index = start.floor_divide(literal(bits as u32)) + literal(slot);
        let code = codes.take_along_axis(&index, 1).checked()?.cast(DType::U32)?;
        let past = (index * literal(bits as u32) - &start).bitcast(DType::U32);
        words |= &code << &past | &code >> -&past;
    }
    words.checked()
}
