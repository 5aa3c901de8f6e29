//! Top-k without a sort: a body that takes the largest element out of each row, k times over.
//!
//! As a body it merges with the softmax before it and the normalisation after it, so an MoE router takes one kernel.

use ferrofuse_ir::DType::{Bool, F32, I32};
use ferrofuse_ir::{Access, Affine, BinaryOp, Body, DType, Expr, ReduceOp, Scalar, Store, Tensor, Value};

use super::Id;

/// The body of [`Op::TopK`](crate::graph::Op::TopK).
pub(super) fn body(input: Tensor, dtype: DType, k: usize, [values, positions]: [Id; 2]) -> Body {
    let axes = usize::from(input.layout.shape[0] == 1)..2;
    let affine =
        |offset: usize, strides: [i64; 2]| Affine { offset: offset as i64, strides: strides[axes.clone()].into() };
    let layout = input.layout.select(axes.clone());
    let mut body = Body { dims: layout.shape.clone(), row_axes: 1, ..Body::default() };

    let element = body.push(dtype, Expr::Load(Access::direct(input.param, layout)));
    let wide = if dtype == F32 { element } else { body.push(F32, Expr::Cast(element)) };
    let bits = body.push(I32, Expr::Bitcast(wide));
    let position = body.push(I32, Expr::Index(affine(0, [0, 1])));
    let (lowest, highest) = (constant(&mut body, i32::MIN), constant(&mut body, i32::MAX));
    let mut key = sort_key(&mut body, bits);
    for rank in 0..k {
        let largest = body.push(I32, Expr::Reduce(ReduceOp::Max, key));
        let is_largest = body.push(Bool, Expr::Binary(BinaryOp::Eq, key, largest));
        let candidate = body.push(I32, Expr::Select(is_largest, position, highest));
        let first = body.push(I32, Expr::Reduce(ReduceOp::Min, candidate));
        let is_taken = body.push(Bool, Expr::Binary(BinaryOp::Eq, position, first));
        let only_taken = body.push(I32, Expr::Select(is_taken, bits, lowest));
        let taken_bits = body.push(I32, Expr::Reduce(ReduceOp::Max, only_taken));
        let taken = body.push(F32, Expr::Bitcast(taken_bits));
        let value = if dtype == F32 { taken } else { body.push(dtype, Expr::Cast(taken)) };
        for (param, value) in [(values, value), (positions, first)] {
            body.stores.push(Store { to: Access::direct(param, affine(rank, [k as i64, 0])), value });
        }
        if rank + 1 < k {
            key = body.push(I32, Expr::Select(is_taken, lowest, key));
        }
    }
    body
}

/// An integer above `i32::MIN` that orders as the `f32` with these bits does, with both zeros equal and NaNs on top.
fn sort_key(body: &mut Body, bits: Value) -> Value {
    let infinity = f32::INFINITY.to_bits() as i32;
    let [zero, unsigned, infinity] = [0, i32::MAX, infinity].map(|value| constant(body, value));
    let magnitude = body.push(I32, Expr::Binary(BinaryOp::And, bits, unsigned));
    let negated = body.push(I32, Expr::Binary(BinaryOp::Sub, zero, magnitude));
    let is_negative = body.push(Bool, Expr::Binary(BinaryOp::Lt, bits, zero));
    let signed = body.push(I32, Expr::Select(is_negative, negated, magnitude));
    let is_nan = body.push(Bool, Expr::Binary(BinaryOp::Lt, infinity, magnitude));
    body.push(I32, Expr::Select(is_nan, unsigned, signed))
}

fn constant(body: &mut Body, value: i32) -> Value {
    body.push(I32, Expr::Const(Scalar::from_i128(I32, value.into())))
}
