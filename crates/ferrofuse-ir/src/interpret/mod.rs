//! The reference interpreter: the meaning of every kernel, written to be plainly right and not to be fast.

mod attention;
mod body;
mod buffer;
mod delta_rule;
mod device;
mod ordered;
mod products;

pub(crate) use buffer::Buffer;
pub use device::Interpreter;

use crate::{Anchor, BinaryOp, DType, Kernel, ReduceOp, Scalar};

/// Runs a verified kernel on the contents of its bound parameters.
pub(crate) fn run(kernel: &Kernel, buffers: &mut Vec<Buffer>) {
    let bound = buffers.len();
    buffers.extend(kernel.params[bound..].iter().map(|local| Buffer::filled(local, device::POISON)));
    match &kernel.anchor {
        Anchor::Map(op) => body::run(op, buffers),
        Anchor::Product(op) => products::product(op, buffers),
        Anchor::Attention(op) => attention::run(op, buffers),
        Anchor::DeltaRule(op) => delta_rule::run(op, buffers),
        Anchor::Scan(op) => ordered::scan(op, buffers),
        Anchor::Sort(op) => ordered::sort(op, buffers),
        Anchor::Scatter(op) => ordered::scatter(op, buffers),
    }
    buffers.truncate(bound);
}

/// A running combination, which holds floats as `f64`.
struct Total {
    op: BinaryOp,
    dtype: DType,
    wide: Scalar,
}

impl Total {
    fn new(op: ReduceOp, dtype: DType) -> Total {
        Total { op: op.binary(), dtype, wide: op.identity(if dtype.is_float() { DType::F64 } else { dtype }) }
    }

    fn add(&mut self, value: Scalar) {
        self.wide = self.op.apply(self.wide, value.cast(self.wide.dtype()));
    }

    fn value(&self) -> Scalar {
        self.wide.cast(self.dtype)
    }
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).fold(0.0, |sum, (a, b)| sum + a * b)
}

fn add_scaled(sum: &mut [f64], weight: f64, vector: &[f64]) {
    sum.iter_mut().zip(vector).for_each(|(sum, element)| *sum += weight * element);
}

/// The nearest index in `0..extent`.
fn clamp(index: Scalar, extent: usize) -> usize {
    index.to_i128().clamp(0, extent as i128 - 1) as usize
}

/// The index, if it is in `0..extent`.
fn in_range(index: Scalar, extent: usize) -> Option<usize> {
    usize::try_from(index.to_i128()).ok().filter(|&index| index < extent)
}

/// Every point of two axes, in row-major order.
fn pairs(outer: usize, inner: usize) -> impl Iterator<Item = (usize, usize)> {
    (0..outer * inner).map(move |point| (point / inner, point % inner))
}
