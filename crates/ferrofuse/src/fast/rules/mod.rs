//! Attention and the delta rule in terms of other primitives: their decompositions, and their backward passes.
//!
//! Inputs and results have the layouts of [`Op::Attention`](crate::graph::Op) and `Op::DeltaRule`. Everything here is
//! made of ops that have derivatives, so transforms nest through it.

mod attention;
mod chunks;
mod delta_rule;
mod score;
mod slots;

pub(crate) use attention::{attention_decomposed, attention_vjp};
pub(crate) use delta_rule::{delta_rule_decomposed, delta_rule_vjp, normalized, normalized_delta_rule_vjp};
pub(crate) use slots::Slots;

use crate::{Array, Result};

/// The transposes of a batch of matrices.
fn transposed(matrices: &Array) -> Array {
    matrices.swapaxes(-1, -2)
}

/// One entry for each input: its gradient if that is needed.
fn select(gradients: impl IntoIterator<Item = Option<Array>>, needed: &[bool]) -> Result<Vec<Option<Array>>> {
    let kept = gradients.into_iter().zip(needed).map(|(gradient, &needed)| gradient.filter(|_| needed));
    kept.map(|gradient| gradient.map(|array| array.check().map(|()| array)).transpose()).collect()
}
