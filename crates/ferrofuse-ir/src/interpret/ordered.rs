//! The reference implementation of the anchors that depend on the order along an axis: scan, sort and scatter.

use std::cmp::Ordering;

use super::{Buffer, Total, in_range, pairs};
use crate::{DType, Scalar, Scan, Scatter, Sort};

pub(super) fn scan(op: &Scan, buffers: &mut [Buffer]) {
    let [outer, length, inner] = op.input.dims();
    for (o, i) in pairs(outer, inner) {
        let mut total = Total::new(op.op, buffers[op.out].dtype);
        for j in 0..length {
            total.add(op.input.at(buffers, &[o, j, i]));
            buffers[op.out].set((o * length + j) * inner + i, total.value());
        }
    }
}

pub(super) fn sort(op: &Sort, buffers: &mut [Buffer]) {
    let [rows, length] = op.input.dims();
    for row in 0..rows {
        let mut elements: Vec<(usize, Scalar)> = (0..length).map(|j| (j, op.input.at(buffers, &[row, j]))).collect();
        elements.sort_by(|a, b| ascending(a.1, b.1));
        for (rank, (position, _)) in elements.into_iter().enumerate() {
            buffers[op.order].set(row * length + rank, Scalar::from_i128(DType::I32, position as i128));
        }
    }
}

fn ascending(a: Scalar, b: Scalar) -> Ordering {
    if !a.dtype().is_float() {
        return a.to_i128().cmp(&b.to_i128());
    }
    let (a, b) = (a.to_f64(), b.to_f64());
    a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan()))
}

pub(super) fn scatter(op: &Scatter, buffers: &mut [Buffer]) {
    let [outer, count, inner] = op.updates.dims();
    for (o, i) in pairs(outer, inner) {
        for j in 0..count {
            let Some(index) = in_range(op.indices.at(buffers, &[o, j, i]), op.extent) else { continue };
            let (position, update) = ((o * op.extent + index) * inner + i, op.updates.at(buffers, &[o, j, i]));
            let target = &mut buffers[op.target];
            let value = op.combine.map_or(update, |combine| combine.binary().apply(target.get(position), update));
            target.set(position, value);
        }
    }
}
