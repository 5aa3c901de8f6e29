//! Matmuls with quantised weights: a primitive, or dequantise-then-multiply past the row count that the device's
//! packed kernel takes.

use super::Quantized;
use crate::error::ensure;
use crate::graph::{Mark, Op};
use crate::ops::{example, is_tuned};
use crate::{Array, Arrays, DType, Result, Tree, custom_vjp, promote_types, shape};

/// The input, the weights, and which of them each product uses.
type Operands = (Array, Quantized, Option<Array>);

impl Array {
    /// `self · weightᵀ`: from `[.., depth]` to `[.., width]`, with a weight `[width, depth]`.
    ///
    /// In `f32` this is the product with the decoded weights. In a half type a device may also quantise `self` to
    /// 8 bits. There is a gradient for `self`, and the weight counts as a constant.
    #[doc = example!(
        "let weight = Array::full(&[2, 32], 0.5f32).quantize(4, 32);",
        "assert_eq!(Array::ones(&[1, 32], DType::F32).quantized_matmul(&weight).to_vec::<f32>()?, [16.0, 16.0]);",
    )]
    #[track_caller]
    pub fn quantized_matmul(&self, weight: &Quantized) -> Array {
        Array::op("quantized_matmul", &(self, weight).arrays(), || {
            let shape = weight.checked_shape()?;
            let fits = self.ndim() > 0 && shape.len() == 2 && self.dim(-1) == shape[1];
            ensure!(fits, Shape, "the shapes must be [.., depth] and [width, depth], but the weight is {shape:?}");
            let rows = self.reshaped(&self.around(self.ndim() - 1)[..2])?;
            differentiable(&rows, weight, None)?.reshaped(&[&self.shape()[..self.ndim() - 1], &shape[..1]].concat())
        })
    }

    /// Multiplies each matrix of `self`, `[batch.., rows, depth]`, by the transpose of the one of `weights`,
    /// `[choices, width, depth]`, that `choice`, `[batch..]`, names. The batch axes broadcast.
    ///
    /// It is to [`Array::quantized_matmul`] what [`Array::gather_matmul`] is to [`Array::matmul`].
    #[doc = example!(
        "let experts = Array::from([1.0f32, 2.0]).reshape(&[2, 1, 1]).broadcast_to(&[2, 1, 32]).quantize(4, 32);",
        "let y = Array::ones(&[1, 32], DType::F32).gather_quantized_matmul(&experts, &Array::from([1, 0]));",
        "assert_eq!(y.to_vec::<f32>()?, [64.0, 32.0]);",
    )]
    #[track_caller]
    pub fn gather_quantized_matmul(&self, weights: &Quantized, choice: &Array) -> Array {
        Array::op("gather_quantized_matmul", &(self, weights, choice).arrays(), || {
            let shape = weights.checked_shape()?;
            let fits = self.ndim() >= 2 && shape.len() == 3 && self.dim(-1) == shape[2];
            ensure!(
                fits,
                Shape,
                "the shapes must be [batch.., rows, depth] and [choices, width, depth], not {shape:?}"
            );
            let (batch, matrix) = self.shape().split_at(self.ndim() - 2);
            let batch = shape::broadcast([batch, choice.shape()])?;
            let mut choice = choice.as_indices(shape[0])?;
            if choice.dtype() != DType::I32 {
                choice = choice.minimum(shape[0]).maximum(0).cast(DType::I32)?;
            }
            differentiable(&self.spread(&[&batch[..], matrix].concat())?, weights, Some(choice.spread(&batch)?))
        })
    }
}

/// [`multiply`] in the operands' common type, with a backward pass that decodes again rather than keep the weights.
fn differentiable(x: &Array, weight: &Quantized, choice: Option<Array>) -> Result<Array> {
    let dtype = promote_types(x.dtype(), weight.dtype);
    let forward = |(x, weight, choice): &Operands| multiply(x, weight, choice.as_ref()).unwrap_or_else(Array::failed);
    let backward = |operands: &Operands, cotangent: &Array, _: &Array| {
        let (_, weight, choice) = operands;
        let decoded = weight.map_arrays(|part| part.marked(Mark::NoCse, &[cotangent], None)).dequantize();
        let mut pulled = operands.map_arrays(Array::zeros_like);
        pulled.0 = dense(cotangent, &decoded, choice.as_ref());
        pulled
    };
    custom_vjp(forward, backward)(&(x.cast(dtype)?, weight.astype(dtype), choice)).checked()
}

/// The product of operands of one type, in the shapes of [`ferrofuse_ir::Product`].
pub(crate) fn multiply(x: &Array, weight: &Quantized, choice: Option<&Array>) -> Result<Array> {
    let (shape, format, dtype) = (weight.checked_shape()?, weight.format, x.dtype());
    let result = [&x.shape()[..x.ndim() - 1], &shape[shape.len() - 2..][..1]].concat();
    let device = x.device().queue()?.capabilities();
    let rows: usize = x.shape()[..x.ndim() - 1].iter().product();
    let plain = is_tuned(dtype) && !shape.contains(&0);
    if plain && device.multiplies_packed(dtype, rows, choice.is_some()) {
        return Array::primitive(Op::PackedMatmul(format), &(x, weight, choice).arrays(), &result, dtype);
    }
    dense(x, &weight.dequantize().swapaxes(-1, -2), choice).checked()
}

/// The product with decoded matrices. As in the primitive, a choice below 0 is the first.
fn dense(x: &Array, matrices: &Array, choice: Option<&Array>) -> Array {
    choice.map_or_else(|| x.matmul(matrices), |choice| x.gather_matmul(matrices, &choice.maximum(0)))
}
