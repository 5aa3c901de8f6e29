//! Derivatives of the primitives that take arrays of indices. A read out of range clamps, and a write is dropped.

use ferrofuse_ir::{Dims, ReduceOp};

use super::TapeNode;
use super::reduce::is_chosen;
use crate::graph::{GraphLock, Op};
use crate::ops::{inverse_permutation, working_type};
use crate::transforms::tape::zeros_for;
use crate::{Array, DType, Result, r#where};

/// The cotangent of `source`: one scatter, over the gathered axes taken together.
pub(super) fn gather(axes: &[usize], source: &Array, indices: &[Array], g: &Array) -> Result<Array> {
    let extent: usize = axes.iter().map(|&axis| source.dim(axis)).product();
    let index_type = if extent <= i32::MAX as usize { DType::I32 } else { DType::I64 };
    let clamped =
        |at: usize| before_broadcast(&indices[at]).maximum(0).minimum(source.dim(axes[at]) - 1).astype(index_type);
    let position = (1..axes.len()).fold(clamped(0), |position, at| position * source.dim(axes[at]) + clamped(at));

    let first = axes.iter().copied().min().unwrap_or(0);
    let later = (first..g.ndim()).filter(|axis| !axes.contains(axis));
    let order: Dims = (0..first).chain(axes.iter().copied()).chain(later).collect();
    let outer: usize = g.shape()[..first].iter().product();
    let inner = source.size() / (outer * extent);
    let folded = |x: &Array| x.transpose(&order[..]).reshaped(&[outer, g.size() / (outer * inner), inner]);
    let zeros = Array::literal(0, &[outer, extent, inner], g.dtype())?;
    let sums = scatter_into(Some(ReduceOp::Sum), &zeros, &folded(&position.spread(g.shape())?)?, &folded(g)?)?;
    let moved: Dims = order.iter().map(|&axis| source.dim(axis)).collect();
    Ok(sums.reshaped(&moved)?.transpose(inverse_permutation(&order)))
}

/// The array that this one repeats, or else itself. Work on the indices of rows is then done once for each row.
fn before_broadcast(array: &Array) -> Array {
    let is_broadcast = |op: &Op| *op == Op::Broadcast;
    let (visits, _) = GraphLock::take().walk(&[array], |node, state| {
        node.id == array.0.id && state.recipe.as_ref().is_some_and(|recipe| is_broadcast(&recipe.op))
    });
    visits[0].array.clone()
}

/// The cotangent of the base, for index 0, or of the update.
pub(super) fn put(axes: &Dims, node: TapeNode, index: usize, g: &Array) -> Result<Array> {
    let (update, indices) = (node.input(1), &node.inputs()[2..]);
    if index == 1 {
        return read_back(g, axes, indices);
    }
    let zeros = zeros_for(update)?;
    let inputs: Vec<&Array> = [g, &zeros].into_iter().chain(indices).collect();
    Array::primitive(Op::Put(axes.clone()), &inputs, g.shape(), g.dtype())
}

/// The cotangent of the base, for index 0, or of the updates.
pub(super) fn scatter(combine: Option<ReduceOp>, node: TapeNode, index: usize, g: &Array) -> Result<Array> {
    let (base, indices, updates, own) = (node.input(0), node.input(1), node.input(2), node.input(index));
    let at_updates = |x: &Array| read_back(x, &[1], std::slice::from_ref(indices));
    let aligned_with_own = |x: &Array| if index == 0 { Ok(x.clone()) } else { at_updates(x) };
    let count = |base: Array, updates: Array| {
        let dtype = working_type(g.dtype());
        scatter_into(Some(ReduceOp::Sum), &base.cast(dtype)?, indices, &updates.cast(dtype)?)
    };
    match combine {
        Some(ReduceOp::Sum) => aligned_with_own(g),
        None => {
            let numbers = Array::indices_along(updates.shape(), 1)?;
            let last = scatter_into(None, &Array::literal(-1, base.shape(), numbers.dtype())?, indices, &numbers)?;
            let stays = if index == 0 { last.less(0) } else { at_updates(&last)?.equal(numbers) };
            Ok(r#where(&stays, aligned_with_own(g)?, 0))
        }
        Some(ReduceOp::Min | ReduceOp::Max) => {
            let y = node.array();
            let ties = count(is_chosen(base, y), is_chosen(updates, &at_updates(y)?))?;
            r#where(&is_chosen(own, &aligned_with_own(y)?), aligned_with_own(&(g / ties))?, 0).cast(g.dtype())
        }
        Some(ReduceOp::Prod) => {
            let not_zero = |x: &Array| r#where(&x.equal(0), 1, x);
            let product = scatter_into(combine, &not_zero(base), indices, &not_zero(updates))?;
            let no_other_zero = aligned_with_own(&count(base.equal(0), updates.equal(0))?)?.equal(own.equal(0));
            Ok(r#where(&no_other_zero, aligned_with_own(&(g * product))? / not_zero(own), 0))
        }
    }
}

/// [`Op::Scatter`] for any type.
pub(super) fn scatter_into(combine: Option<ReduceOp>, base: &Array, indices: &Array, updates: &Array) -> Result<Array> {
    let dtype = working_type(base.dtype());
    let inputs = [&base.cast(dtype)?, indices, &updates.cast(dtype)?];
    Array::primitive(Op::Scatter(combine), &inputs, base.shape(), dtype)?.cast(base.dtype())
}

/// The elements of `target` that a write with these indices would reach, and 0 for those that it would drop.
fn read_back(target: &Array, axes: &[usize], indices: &[Array]) -> Result<Array> {
    let inputs: Vec<&Array> = [target].into_iter().chain(indices).collect();
    let read = Array::primitive(Op::Gather(Dims::from_slice(axes)), &inputs, indices[0].shape(), target.dtype())?;
    let in_range = |(indices, &axis): (&Array, &usize)| indices.greater_equal(0) & indices.less(target.dim(axis));
    Ok(indices.iter().zip(axes).map(in_range).fold(read, |read, in_range| r#where(&in_range, read, 0)))
}
