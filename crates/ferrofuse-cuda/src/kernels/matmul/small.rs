//! Small products as reductions. cuBLASLt's kernels take no part in PDL, so one of those costs several microseconds
//! more, in itself and in the kernel after it.

use ferrofuse_ir::{Access, Body, DType, Layout, Matmul};

use super::matrix;

/// The most multiply-adds that the CUDA cores finish within that time.
const MULTIPLY_ADDS: usize = 1 << 22;
/// With more rows than this, a product is no step of decoding, and latency counts for little.
const ROWS: usize = 32;

/// The body that computes a product, if that is small and unrouted, and its right factor has contiguous columns.
pub fn as_reduction(op: &Matmul, dtype: DType) -> Option<Body> {
    let (([m, k], [row_step, left_step]), ([_, n], [right_step, column_step])) = (matrix(&op.lhs), matrix(&op.rhs));
    let is_small = m <= ROWS && op.lhs.layout.size().saturating_mul(n) <= MULTIPLY_ADDS;
    // Sums down the columns of a matrix are slower than the library's.
    if op.routing.is_some() || !is_small || right_step != 1 {
        return None;
    }
    let rank = op.lhs.layout.shape.len() - 2;
    let access = |param, layout: &Layout, steps: [i64; 3]| {
        let mut layout = layout.select(0..rank);
        [m, n, k].into_iter().zip(steps).for_each(|(size, step)| layout.push(size, step));
        Access::direct(param, layout)
    };
    let out = Layout::contiguous(&[&op.lhs.layout.shape[..=rank], &[n]].concat());
    let factors = [
        access(op.lhs.param, &op.lhs.layout, [row_step, 0, left_step]),
        access(op.rhs.param, &op.rhs.layout, [0, column_step, right_step]),
    ];
    let mut body = Body { dims: [&out.shape[..], &[k]].concat().into(), row_axes: 1, ..Body::default() };
    body.store_dot(dtype, factors, access(op.out, &out, [n as i64, 1, 0]));
    Some(body)
}
