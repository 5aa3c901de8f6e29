//! Derivatives of matrix products, in the layout of each operand and without a matrix for each item of a batch.

use ferrofuse_ir::{Dims, ReduceOp};

use super::index::scatter_into;
use super::{Site, repeated_axes};
use crate::graph::Op;
use crate::{Array, Result, r#where};

/// The cotangent of one operand and the node that it belongs to, which is the one before a broadcast if possible.
pub(super) fn cotangent<'a>(site: Site<'a>, index: usize, g: &Array) -> Result<(Site<'a>, Array)> {
    let (operand, lhs, rhs) = (site.operand(index), site.input(0), site.input(1));
    if site.places().len() == 3 {
        let choice = site.input(2);
        let pulled = match index {
            0 => Array::primitive(Op::Matmul, &[g, &turned(rhs), choice], lhs.shape(), g.dtype())?,
            _ => of_chosen_matrices(lhs, rhs, choice, g)?,
        };
        return Ok((operand, pulled));
    }
    let (left, right) = if index == 0 { (g.clone(), turned(rhs)) } else { (turned(lhs), g.clone()) };
    let (target, summed) = before_broadcast(operand);
    let (left, right) = match summed.is_empty() {
        true => (left, right),
        false => (turned(&stacked(&turned(&left), &summed)?), stacked(&right, &summed)?),
    };
    // The gradient of `w` in `x.matmul(&w.t())` then lies in memory as `w` does.
    let by_columns = matches!(target.op(), Some(Op::Transpose(order)) if order[order.len() - 1] != order.len() - 1);
    let product = if by_columns { turned(&turned(&right).matmul(&turned(&left))) } else { left.matmul(&right) };
    Ok((target, product.reshaped(target.array().shape())?))
}

fn turned(matrices: &Array) -> Array {
    matrices.swapaxes(-1, -2)
}

/// If an operand repeats matrices along batch axes, the node that it repeats and those axes.
fn before_broadcast(operand: Site) -> (Site, Dims) {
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

/// The cotangent of the `matrices` that products choose from, by whichever way needs the smaller temporary.
fn of_chosen_matrices(lhs: &Array, matrices: &Array, choice: &Array, g: &Array) -> Result<Array> {
    let [choices, depth, width] = matrices.around(1);
    let (count, rows) = (choice.size(), lhs.dim(-2));
    let choice = choice.maximum(0).minimum(choices - 1).reshaped(&[1, count, 1])?;
    if choices * rows <= width {
        let is_chosen = Array::indices_along(&[choices, 1, 1], 0)?.equal(choice);
        let routed = r#where(&is_chosen, lhs.reshaped(&[count, rows * depth])?, 0);
        return Ok(
            turned(&routed.reshaped(&[choices, count * rows, depth])?).matmul(&g.reshaped(&[count * rows, width])?)
        );
    }
    let each = turned(lhs).matmul(g).reshaped(&[1, count, depth * width])?;
    let zeros = Array::literal(0, &[1, choices, depth * width], g.dtype())?;
    scatter_into(Some(ReduceOp::Sum), &zeros, &choice.spread(each.shape())?, &each)?.reshaped(matrices.shape())
}
