//! Derivatives of reductions and scans. Those of products never divide, so they hold at zeros to any order.

use ferrofuse_ir::{Dims, ReduceOp};

use super::index::scatter_into;
use crate::ops::inverse_permutation;
use crate::transforms::tape::zeros_for;
use crate::{Array, Result, s, r#where};

/// The cotangent of `x`, which reduces to `y`. Elements that tie for a minimum or maximum share evenly.
pub(super) fn reduction(op: ReduceOp, axes: &[usize], x: &Array, y: &Array, g: &Array) -> Result<Array> {
    match op {
        ReduceOp::Sum => g.spread(x.shape()),
        ReduceOp::Prod => Ok(g * product_of_others(x, axes)?),
        ReduceOp::Min | ReduceOp::Max => {
            let chosen = is_chosen(x, y);
            Ok(r#where(&chosen, g / chosen.cast(g.dtype())?.reduce(ReduceOp::Sum, axes)?, 0))
        }
    }
}

/// The cotangent of `x`, whose scan along the middle axis is `y`. The last of several that tie gets it all.
pub(super) fn scan(op: ReduceOp, x: &Array, y: &Array, g: &Array) -> Result<Array> {
    match op {
        ReduceOp::Sum => Ok(reversed(&reversed(g).scan(ReduceOp::Sum, 1)?)),
        ReduceOp::Prod => Ok(shifted(y, 1, 1)? * discounted_sums(g.clone(), shifted(x, -1, 0)?)?),
        ReduceOp::Min | ReduceOp::Max => {
            let origins = r#where(&is_chosen(x, y), Array::indices_along(x.shape(), 1)?, 0).scan(ReduceOp::Max, 1)?;
            scatter_into(Some(ReduceOp::Sum), &zeros_for(x)?, &origins, g)
        }
    }
}

/// Where `x` is what a minimum or maximum `y` came from.
pub(super) fn is_chosen(x: &Array, y: &Array) -> Array {
    x.equal(y) | x.not_equal(x)
}

/// For each element, the product of all others along `axes`: those before it times those after it.
fn product_of_others(x: &Array, axes: &[usize]) -> Result<Array> {
    let order: Dims = (0..x.ndim()).filter(|axis| !axes.contains(axis)).chain(axes.iter().copied()).collect();
    let (moved, length) = (x.transpose(&order[..]), axes.iter().map(|&axis| x.dim(axis)).product());
    let rows = moved.reshaped(&[x.size() / length, length, 1])?;
    let before = |rows: &Array| shifted(&rows.scan(ReduceOp::Prod, 1)?, 1, 1);
    let others = before(&rows)? * reversed(&before(&reversed(&rows))?);
    Ok(others.reshaped(moved.shape())?.transpose(inverse_permutation(&order)))
}

/// Solves `s[i] = terms[i] + factors[i] · s[i + 1]` along the middle axis, by a log-step scan that doubles the distance in each round.
fn discounted_sums(mut terms: Array, mut factors: Array) -> Result<Array> {
    let mut distance = 1;
    while distance < terms.dim(1) as i64 {
        terms = &terms + &factors * shifted(&terms, -distance, 0)?;
        factors = &factors * shifted(&factors, -distance, 0)?;
        distance *= 2;
    }
    Ok(terms)
}

fn reversed(x: &Array) -> Array {
    x.slice(s![.., ..;-1])
}

/// `x` moved toward the end of its middle axis, or for a negative distance toward the start, with `fill` in the gap.
fn shifted(x: &Array, distance: i64, fill: i64) -> Result<Array> {
    let filled = Array::literal(fill, x.shape(), x.dtype())?;
    Ok(match distance {
        0.. => filled.slice_update(s![.., distance..], x.slice(s![.., ..-distance])),
        _ => filled.slice_update(s![.., ..distance], x.slice(s![.., -distance..])),
    })
}
