//! Derivatives of matrix products, in the layout of each operand and without a matrix for each item of a batch.

use ferrofuse_ir::{Dims, ReduceOp};

use super::index::scatter_into;
use super::{TapeNode, repeated_axes};
use crate::graph::Op;
use crate::{Array, Result, r#where};

/// The cotangent of one operand and the node that it belongs to, which is the one before a broadcast if possible.
pub(super) fn cotangent<'a>(node: TapeNode<'a>, index: usize, g: &Array) -> Result<(TapeNode<'a>, Array)> {
    let (operand, lhs, rhs) = (node.operand(index), node.input(0), node.input(1));
    if node.input_indices().len() == 3 {
        let routing = node.input(2);
        let pulled = match index {
            0 => Array::primitive(Op::Matmul, &[g, &transposed(rhs), routing], lhs.shape(), g.dtype())?,
            _ => of_expert_matrices(lhs, rhs, routing, g)?,
        };
        return Ok((operand, pulled));
    }
    let (left, right) = if index == 0 { (g.clone(), transposed(rhs)) } else { (transposed(lhs), g.clone()) };
    let (target, summed) = before_broadcast(operand);
    let (left, right) = if summed.is_empty() {
        (left, right)
    } else {
        (transposed(&stacked(&transposed(&left), &summed)?), stacked(&right, &summed)?)
    };
    // The gradient of `w` in `x.matmul(&w.t())` then has the layout of `w`.
    let by_columns = matches!(target.op(), Some(Op::Transpose(order)) if order[order.len() - 1] != order.len() - 1);
    let product =
        if by_columns { transposed(&transposed(&right).matmul(&transposed(&left))) } else { left.matmul(&right) };
    Ok((target, product.reshaped(target.array().shape())?))
}

fn transposed(matrices: &Array) -> Array {
    matrices.swapaxes(-1, -2)
}

/// If an operand repeats matrices along batch axes, the node that it repeats and those axes.
fn before_broadcast(operand: TapeNode) -> (TapeNode, Dims) {
    if operand.op() == Some(&Op::Broadcast) {
        let shape = operand.array().shape();
        let repeated = repeated_axes(operand.input(0).shape(), shape);
        if repeated.iter().all(|&axis| axis + 2 < shape.len()) {
            return (operand.operand(0), repeated);
        }
    }
    (operand, Dims::new())
}

/// The matrices along some batch axes one below the other, so that a product over their rows sums those axes too.
fn stacked(matrices: &Array, axes: &[usize]) -> Result<Array> {
    let rank = matrices.ndim();
    let kept: Dims = (0..rank - 2).filter(|axis| !axes.contains(axis)).collect();
    let order = [&kept[..], axes, &[rank - 2, rank - 1]].concat();
    let rows = axes.iter().fold(matrices.dim(-2), |rows, &axis| rows * matrices.dim(axis));
    let shape: Dims = kept.iter().map(|&axis| matrices.dim(axis)).chain([rows, matrices.dim(-1)]).collect();
    matrices.transpose(order).reshaped(&shape)
}

/// The cotangent of the `matrices` of a routed product, by whichever way needs the smaller temporary.
fn of_expert_matrices(lhs: &Array, matrices: &Array, routing: &Array, g: &Array) -> Result<Array> {
    let [experts, depth, width] = matrices.around(1);
    let (count, rows) = (routing.size(), lhs.dim(-2));
    let routing = routing.maximum(0).minimum(experts - 1).reshaped(&[1, count, 1])?;
    if experts * rows <= width {
        let is_chosen = Array::indices_along(&[experts, 1, 1], 0)?.equal(routing);
        let routed = r#where(&is_chosen, lhs.reshaped(&[count, rows * depth])?, 0);
        return Ok(
            transposed(&routed.reshaped(&[experts, count * rows, depth])?).matmul(&g.reshaped(&[count * rows, width])?)
        );
    }
    let each = transposed(lhs).matmul(g).reshaped(&[1, count, depth * width])?;
    let zeros = Array::literal(0, &[1, experts, depth * width], g.dtype())?;
    scatter_into(Some(ReduceOp::Sum), &zeros, &routing.spread(each.shape())?, &each)?.reshaped(matrices.shape())
}
