//! Plans a [`Matmul`]: as calls of cuBLASLt where it takes the operands, and else as a launch of our own.

mod fallback;
mod small;
mod split_k;

use ferrofuse_ir::{DType, Matmul, Param, Tensor};

use super::body;
use crate::plan::{Gemm, LaunchPlan, Operand, Place, Step, Target};

/// The most calls of cuBLASLt for a batch that one stride does not describe.
const MAX_CALLS: usize = 64;
/// The most products that cuBLASLt takes in one call.
const LARGEST_BATCH: usize = 65_535;

/// A product whose batch has the fewest axes.
struct Product<'a> {
    op: &'a Matmul,
    dtype: DType,
    m: usize,
    n: usize,
    k: usize,
    lhs_steps: [i64; 2],
    rhs_steps: [i64; 2],
    /// The innermost axis first.
    batch: Vec<Axis>,
}

/// An axis of the batch. With a routing, the right stride is that of the routing.
#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    left: i64,
    right: i64,
}

const SINGLE: Axis = Axis { size: 1, left: 0, right: 0 };

/// Appends the launches of a product. `use_cublas` is false once cuBLASLt has found no algorithm for it.
pub fn append(plan: &mut LaunchPlan, op: &Matmul, params: &mut Vec<Param>, target: &Target, use_cublas: bool) {
    let ([_, depth], _) = matrix(&op.lhs);
    if let Some(reduction) = small::as_reduction(op, params[op.out].dtype) {
        body::append(plan, &reduction, params, target);
    } else if params[op.out].dtype == DType::F32 && depth > split_k::SPLIT_TERMS && op.routing.is_none() {
        split_k::append(plan, op, params, target, use_cublas);
    } else {
        plan.steps.extend(steps(op, params, target, use_cublas));
    }
}

fn steps(op: &Matmul, params: &[Param], target: &Target, use_cublas: bool) -> Vec<Step> {
    let product = Product::new(op, params[op.out].dtype);
    let known_type = product.dtype != DType::BF16 || target.arch >= 80;
    let calls = if use_cublas && known_type && op.routing.is_none() { product.with_cublas() } else { None };
    calls.unwrap_or_else(|| vec![product.with_fallback_kernel()])
}

impl<'a> Product<'a> {
    fn new(op: &'a Matmul, dtype: DType) -> Self {
        let (([mut m, k], lhs_steps), ([_, n], rhs_steps)) = (matrix(&op.lhs), matrix(&op.rhs));
        let right = &op.routing.as_ref().unwrap_or(&op.rhs).layout.strides;
        let mut batch: Vec<Axis> = Vec::new();
        for (axis, (size, left)) in op.lhs.layout.axes().enumerate().rev().skip(2).filter(|&(_, (size, _))| size > 1) {
            let right = right[axis];
            match batch.last_mut() {
                Some(inner) if [left, right] == [inner.left, inner.right].map(|step| step * inner.size as i64) => {
                    inner.size *= size;
                }
                // Matrices that follow each other and share the right factor are one taller matrix.
                None if right == 0
                    && left == lhs_steps[0] * m as i64
                    && lhs_steps[1] == 1
                    && left >= (m * k) as i64 =>
                {
                    m *= size;
                }
                _ => batch.push(Axis { size, left, right }),
            }
        }
        if batch.is_empty() {
            batch.push(SINGLE);
        }
        Product { op, dtype, m, n, k, lhs_steps, rhs_steps, batch }
    }

    fn count(&self) -> usize {
        self.batch.iter().map(|axis| axis.size).product()
    }

    /// Each call takes the longest axis of the batch. The library is column-major, so it computes the transposed result
    /// from the factors in the other order.
    fn with_cublas(&self) -> Option<Vec<Step>> {
        let Product { op, dtype, m, n, k, .. } = *self;
        let (position, &inner) = self.batch.iter().enumerate().max_by_key(|(_, axis)| axis.size)?;
        let steps = self.lhs_steps.iter().chain(&self.rhs_steps).map(|&step| step as usize);
        let small = steps.chain([m, n, k]).all(|size| size <= i32::MAX as usize);
        let batched = inner.size <= LARGEST_BATCH && inner.left >= 0 && inner.right >= 0;
        if !small || !batched || self.count() / inner.size > MAX_CALLS {
            return None;
        }
        let mut starts = vec![[op.rhs.layout.offset, op.lhs.layout.offset, 0]];
        let (mut out_step, mut inner_out_step) = ((m * n) as i64, 0);
        for (index, axis) in self.batch.iter().enumerate() {
            if index == position {
                inner_out_step = out_step;
            } else {
                let moved = |[b, a, c]: [i64; 3], at: i64| [b + at * axis.right, a + at * axis.left, c + at * out_step];
                starts = (0..axis.size as i64).flat_map(|at| starts.iter().map(move |&s| moved(s, at))).collect();
            }
            out_step *= axis.size as i64;
        }
        let place = |param, start: i64| Place::Param(param, start * dtype.size() as i64);
        let gemm = |[rhs, lhs, out]: [i64; 3]| {
            let operands = [
                operand(place(op.rhs.param, rhs), [k, n], self.rhs_steps, inner.right),
                operand(place(op.lhs.param, lhs), [m, k], self.lhs_steps, inner.left),
                operand(place(op.out, out), [m, n], [n as i64, 1], inner_out_step),
            ];
            Step::Gemm(Gemm { dtype, batch: inner.size, operands })
        };
        Some(starts.into_iter().map(gemm).collect())
    }
}

/// The sizes and the strides of the last two axes.
fn matrix(tensor: &Tensor) -> ([usize; 2], [i64; 2]) {
    let (layout, rank) = (&tensor.layout, tensor.layout.shape.len());
    ([layout.shape[rank - 2], layout.shape[rank - 1]], [layout.strides[rank - 2], layout.strides[rank - 1]])
}

/// The transpose of a matrix with these sizes and strides, as a column-major operand.
fn operand(place: Place, [rows, columns]: [usize; 2], steps: [i64; 2], batch_stride: i64) -> Operand {
    if steps[1] == 1 && steps[0] >= columns as i64 {
        Operand { place, stored: [columns, rows], transposed: false, pitch: steps[0], batch_stride }
    } else {
        Operand { place, stored: [rows, columns], transposed: true, pitch: steps[1], batch_stride }
    }
}
