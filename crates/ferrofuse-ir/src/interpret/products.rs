//! The meaning of the matrix products.

use super::{Buffer, body, clamp, dot};
use crate::{Matmul, Matvec, Tensor};

pub(super) fn matmul(op: &Matmul, buffers: &mut [Buffer]) {
    let batch = &op.lhs.layout.shape[..op.lhs.layout.shape.len() - 2];
    let mut out = Vec::new();
    for index in 0..batch.iter().product() {
        let rhs_index = op.choice.as_ref().map_or(index, |choice| {
            clamp(buffers[choice.param].get(choice.layout.position(index) as usize), op.rhs.layout.shape[0])
        });
        let mut columns = matrix(&op.rhs, rhs_index);
        columns.layout = columns.layout.select([1, 0]);
        out.extend(dots(&matrix(&op.lhs, index), &columns, buffers));
    }
    buffers[op.out].set_floats(&out);
}

pub(super) fn matvec(op: &Matvec, buffers: &mut [Buffer]) {
    if let Some(prologue) = &op.prologue {
        body::run(prologue, buffers);
    }
    for weight in &op.weights {
        let result = dots(&op.input, &weight.matrix, buffers);
        buffers[weight.result].set_floats(&result);
    }
    op.epilogues.iter().for_each(|epilogue| body::run(epilogue, buffers));
}

/// One matrix of a batch.
fn matrix(batched: &Tensor, index: usize) -> Tensor {
    let batch_axes = batched.layout.shape.len() - 2;
    let mut layout = batched.layout.select([batch_axes, batch_axes + 1]);
    layout.offset = batched.layout.select(0..batch_axes).position(index);
    Tensor { param: batched.param, layout }
}

/// `a · bᵀ`, row-major.
fn dots(a: &Tensor, b: &Tensor, buffers: &[Buffer]) -> Vec<f64> {
    let ([height, _], [width, _]) = (a.dims(), b.dims());
    let rows: Vec<Vec<f64>> = (0..height).map(|row| a.vector(buffers, &[row])).collect();
    let mut product = vec![0.0; height * width];
    for j in 0..width {
        let column = b.vector(buffers, &[j]);
        for (i, row) in rows.iter().enumerate() {
            product[i * width + j] = dot(row, &column);
        }
    }
    product
}
