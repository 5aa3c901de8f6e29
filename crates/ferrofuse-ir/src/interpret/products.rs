//! The meaning of the matrix products.

use super::{Buffer, body, clamp, dot};
use crate::{Matmul, Matvec, PackedMatmul, Packing, Tensor};

pub(super) fn matmul(op: &Matmul, buffers: &mut [Buffer]) {
    let batch = &op.lhs.layout.shape[..op.lhs.layout.shape.len() - 2];
    let mut out = Vec::new();
    for index in 0..batch.iter().product() {
        let mut columns = matrix(&op.rhs, chosen(op.choice.as_ref(), index, &op.rhs, buffers));
        columns.layout = columns.layout.select([1, 0]);
        out.extend(dots(&matrix(&op.lhs, index), &columns, None, buffers));
    }
    buffers[op.out].set_floats(&out);
}

pub(super) fn packed_matmul(op: &PackedMatmul, buffers: &mut [Buffer]) {
    let [rows, depth, _] = op.sizes();
    let mut out = Vec::new();
    for index in 0..op.lhs.layout.size() / (rows * depth) {
        let pick = |tensor: &Tensor| matrix(tensor, chosen(op.choice.as_ref(), index, &op.matrix, buffers));
        let packing = Packing { format: op.packing.format, beside: op.packing.beside.iter().map(pick).collect() };
        out.extend(dots(&matrix(&op.lhs, index), &pick(&op.matrix), Some(&packing), buffers));
    }
    buffers[op.out].set_floats(&out);
}

pub(super) fn matvec(op: &Matvec, buffers: &mut [Buffer]) {
    if let Some(prologue) = &op.prologue {
        body::run(prologue, buffers);
    }
    for weight in &op.weights {
        let result = dots(&op.input, &weight.matrix, weight.packing.as_ref(), buffers);
        buffers[weight.result].set_floats(&result);
    }
    op.epilogues.iter().for_each(|epilogue| body::run(epilogue, buffers));
}

/// Which of `matrices` product `index` uses.
fn chosen(choice: Option<&Tensor>, index: usize, matrices: &Tensor, buffers: &[Buffer]) -> usize {
    choice.map_or(index, |choice| {
        clamp(buffers[choice.param].get(choice.layout.position(index) as usize), matrices.layout.shape[0])
    })
}

/// The numbers of one row of a packed matrix.
fn decoded(words: &Tensor, Packing { format, beside }: &Packing, row: usize, buffers: &[Buffer]) -> Vec<f64> {
    let (block, [_, length]) = (format.block(), words.dims());
    let start = (words.layout.offset as usize + row * length) * format.word().size();
    let mut numbers = vec![0.0; length / format.block_words() * block.values];
    let blocks = buffers[words.param].bytes[start..].chunks(block.bytes);
    for (index, (bytes, into)) in blocks.zip(numbers.chunks_mut(block.values)).enumerate() {
        let float = |tensor: &Tensor| tensor.at(buffers, &[row, index % tensor.layout.shape[1]]).to_f64() as f32;
        block.decode(bytes, [0, 1].map(|which| beside.get(which).map_or(0.0, float)), into);
    }
    numbers.into_iter().map(f64::from).collect()
}

/// One matrix of a batch.
fn matrix(batched: &Tensor, index: usize) -> Tensor {
    let batch_axes = batched.layout.shape.len() - 2;
    let mut layout = batched.layout.select([batch_axes, batch_axes + 1]);
    layout.offset = batched.layout.select(0..batch_axes).position(index);
    Tensor { param: batched.param, layout }
}

/// `a · bᵀ`, row-major.
fn dots(a: &Tensor, b: &Tensor, packing: Option<&Packing>, buffers: &[Buffer]) -> Vec<f64> {
    let ([height, _], [width, _]) = (a.dims(), b.dims());
    let rows: Vec<Vec<f64>> = (0..height).map(|row| a.vector(buffers, &[row])).collect();
    let mut product = vec![0.0; height * width];
    for j in 0..width {
        let column = packing.map_or_else(|| b.vector(buffers, &[j]), |packing| decoded(b, packing, j, buffers));
        for (i, row) in rows.iter().enumerate() {
            product[i * width + j] = dot(row, &column);
        }
    }
    product
}
