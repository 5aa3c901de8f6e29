//! Split-K for accuracy: takes the long sums of an `f32` product in parts, since the rounding error of one running sum
//! grows with its length.
//!
//! The parts are one more batch axis of the product, and a reduction then adds them.

use ferrofuse_ir::{Access, BinaryOp, Body, DType, Expr, Layout, Matmul, Param, ParamId, ReduceOp, Store, Tensor};

use super::steps;
use crate::kernels::body;
use crate::plan::{LaunchPlan, Target};

/// The terms of a part. Even if all their errors point one way, they stay within the tolerance of `f32`.
pub const SPLIT_TERMS: usize = 1024;

/// The partial results that are held at once, unless one row has more.
const MAX_PARTIAL_RESULTS: usize = 32 << 20;

/// Appends the launches of a product without a routing.
pub fn append(plan: &mut LaunchPlan, op: &Matmul, params: &mut Vec<Param>, target: &Target, use_cublas: bool) {
    let rank = op.lhs.layout.shape.len();
    let [m, depth, n] = [op.lhs.layout.shape[rank - 2], op.lhs.layout.shape[rank - 1], op.rhs.layout.shape[rank - 1]];
    let out = Layout::contiguous(&[&op.lhs.layout.shape[..rank - 1], &[n]].concat());
    let (parts, rest, each_row) = (depth / SPLIT_TERMS, depth % SPLIT_TERMS, out.size() / m);
    let height = m.div_ceil(m.div_ceil((MAX_PARTIAL_RESULTS / (parts * each_row)).max(1)));
    let [whole_parts, last_part] = [parts, 1].map(|count| {
        params.push(Param { dtype: DType::F32, len: count * height * each_row, local: true });
        params.len() - 1
    });

    for top in (0..m).step_by(height) {
        let rows = |layout: &Layout| narrowed(layout, rank - 2, top, height.min(m - top));
        let lhs = Tensor { param: op.lhs.param, layout: rows(&op.lhs.layout) };
        for (out, start, count, length) in
            [(whole_parts, 0, parts, SPLIT_TERMS), (last_part, parts * SPLIT_TERMS, 1, rest)]
        {
            if length > 0 {
                let [lhs, rhs] = [(&lhs, rank - 1), (&op.rhs, rank - 2)].map(|(tensor, axis)| {
                    let mut layout = narrowed(&tensor.layout, axis, start, length);
                    layout.strides.insert(0, length as i64 * layout.strides[axis]);
                    layout.shape.insert(0, count);
                    Tensor { param: tensor.param, layout }
                });
                plan.steps.extend(steps(&Matmul { lhs, rhs, routing: None, out }, params, target, use_cublas));
            }
        }
        let out = Tensor { param: op.out, layout: rows(&out) };
        body::append(plan, &sum_of_parts(out, (whole_parts, parts), (rest > 0).then_some(last_part)), params, target);
    }
}

fn narrowed(layout: &Layout, axis: usize, start: usize, length: usize) -> Layout {
    let mut layout = layout.clone();
    layout.offset += start as i64 * layout.strides[axis];
    layout.shape[axis] = length;
    layout
}

/// The body that stores the sum of so many whole parts and any last one.
fn sum_of_parts(out: Tensor, (whole_parts, parts): (ParamId, usize), last_part: Option<ParamId>) -> Body {
    let over_parts = |mut layout: Layout, stride: usize| {
        layout.push(parts, stride as i64);
        layout
    };
    let one = Layout::contiguous(&out.layout.shape);
    let all = over_parts(one.clone(), one.size());
    let mut body = Body { dims: all.shape.clone(), row_axes: 1, ..Body::default() };
    let part = body.push(DType::F32, Expr::Load(Access::direct(whole_parts, all)));
    let mut value = body.push(DType::F32, Expr::Reduce(ReduceOp::Sum, part));
    if let Some(last_part) = last_part {
        let last = body.push(DType::F32, Expr::Load(Access::direct(last_part, over_parts(one, 0))));
        value = body.push(DType::F32, Expr::Binary(BinaryOp::Add, value, last));
    }
    body.stores.push(Store { to: Access::direct(out.param, over_parts(out.layout, 0)), value });
    body
}
