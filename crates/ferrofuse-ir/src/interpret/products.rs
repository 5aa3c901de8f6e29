//! The reference implementation of the matrix products.

use super::{Buffer, body, clamp, dot, pairs};
use crate::{Block, Convolution, Digit, Dims, Gather, Packing, Product, Tensor, Weight};

pub(super) fn product(op: &Product, buffers: &mut [Buffer]) {
    if let Some(prologue) = &op.prologue {
        body::run(prologue, buffers);
    }
    for weight in &op.weights {
        let result: Vec<f64> = match &op.convolution {
            Some(convolution) => convolve(op, convolution, buffers),
            None => {
                let batch = &op.input.layout.shape[..op.input.layout.shape.len() - 2];
                (0..batch.iter().product()).flat_map(|index| multiply(op, weight, index, buffers)).collect()
            }
        };
        buffers[weight.result].set_floats(&result);
    }
    op.epilogues.iter().for_each(|epilogue| body::run(epilogue, buffers));
}

/// The product of one matrix of the input with its matrix of `weight`.
fn multiply(op: &Product, weight: &Weight, index: usize, buffers: &[Buffer]) -> Vec<f64> {
    let expert = |routing: &Tensor| buffers[routing.param].get(routing.layout.position(index) as usize);
    let matrix_index =
        op.routing.as_ref().map_or(index, |routing| clamp(expert(routing), weight.matrix.layout.shape[0]));
    let mut packing = weight.packing.clone();
    packing
        .iter_mut()
        .flat_map(|packing| &mut packing.scales_and_biases)
        .for_each(|terms| *terms = matrix(terms, matrix_index));
    dots(&matrix(&op.input, index), &matrix(&weight.matrix, matrix_index), packing.as_ref(), buffers)
}

fn convolve(op: &Product, convolution: &Convolution, buffers: &[Buffer]) -> Vec<f64> {
    let ([rows, columns, depth], groups) = (convolution.sizes(), convolution.groups);
    let line = |tensor: &Tensor, gather: &Gather, group: usize, line: usize| -> Vec<f64> {
        (0..depth).map(|step| gathered(tensor, gather, [group, line, step], buffers)).collect()
    };
    let of_matrix = |index| line(&op.weights[0].matrix, &convolution.matrix, index / columns, index % columns);
    let matrix: Vec<Vec<f64>> = (0..groups * columns).map(of_matrix).collect();
    let mut result = Vec::with_capacity(rows * groups * columns);
    for (row, group) in pairs(rows, groups) {
        let row = line(&op.input, &convolution.input, group, row);
        result.extend(matrix[group * columns..][..columns].iter().map(|column| dot(&row, column)));
    }
    result
}

/// One element of a gathered matrix.
fn gathered(tensor: &Tensor, gather: &Gather, [group, line, step]: [usize; 3], buffers: &[Buffer]) -> f64 {
    let mut index = gather.origin.clone();
    index[gather.group_axis] = group as i64;
    for (digits, mut number) in [(&gather.lines, line), (&gather.depth, step)] {
        for &Digit { size, axis, step } in digits.iter().rev() {
            index[axis] += (number % size) as i64 * step;
            number /= size;
        }
    }
    let inside = |(&index, &size): (&i64, &usize)| usize::try_from(index).ok().filter(|&index| index < size);
    let point: Option<Dims> = index.iter().zip(&tensor.layout.shape).map(inside).collect();
    point.map_or(0.0, |point| tensor.at(buffers, &point).to_f64())
}

/// The numbers of one row of a packed matrix.
fn decoded(
    words: &Tensor,
    Packing { format, scales_and_biases: external }: &Packing,
    row: usize,
    buffers: &[Buffer],
) -> Vec<f64> {
    let (block, [_, length]) = (Block::of(*format), words.dims());
    let start = (words.layout.offset as usize + row * length) * format.word().size();
    let mut numbers = vec![0.0; length / format.block_words() * block.values];
    let blocks = buffers[words.param].bytes[start..].chunks(block.bytes);
    for (index, (bytes, into)) in blocks.zip(numbers.chunks_mut(block.values)).enumerate() {
        let float = |tensor: &Tensor| tensor.at(buffers, &[row, index % tensor.layout.shape[1]]).to_f64() as f32;
        block.decode(bytes, [0, 1].map(|which| external.get(which).map_or(0.0, float)), into);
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
