//! Plans a [`Product`]: as one shader as far as that goes, and else stage by stage.

use ferrofuse_ir::{Anchor, ParamId, Product};

use super::{convolution, matmul, matvec};
use crate::plan::{OverLimit, Planner};

/// Every workgroup repeats a fused prologue. With more packed weights than this, that takes longer than one more
/// dispatch.
const MAX_PROLOGUE_WEIGHTS: usize = 1 << 23;

pub(crate) fn plan(planner: &mut Planner, op: &Product) -> Result<(), OverLimit> {
    if is_matvec(op) && planner.scope(|planner| fused(planner, op)).is_ok() {
        return Ok(());
    }
    planner.scope(|planner| staged(planner, op))
}

fn is_matvec(op: &Product) -> bool {
    let experts = op.routing.as_ref().map(|_| op.weights[0].matrix.layout.shape[0]);
    (op.is_linear_layer() || op.is_transposed_layer()) && matvec::suits(op.rows(), experts)
}

/// One shader, but for a prologue that is large or often repeated, and for epilogues that reduce over a head.
fn fused(planner: &mut Planner, op: &Product) -> Result<(), OverLimit> {
    let weights = op.depth() * op.weights.iter().map(|weight| planner.len(weight.result) / op.rows()).sum::<usize>();
    let is_repeated_often = op.is_packed() && weights > MAX_PROLOGUE_WEIGHTS;
    let keeps_prologue = op.input.layout.size() <= planner.target.max_prologue_elements() && !is_repeated_often;
    let sum = op.unrolled_sum().filter(|_| op.routing.is_some() && planner.is_local(op.weights[0].result));
    let consumed =
        op.weights.iter().filter(|weight| sum.is_some() || op.is_consumed(weight)).map(|weight| weight.result);
    let kept: Vec<ParamId> = consumed.chain(keeps_prologue.then_some(op.input.param)).collect();

    let mut op = spilled(planner, op, &kept);
    if let Some(prologue) = op.prologue.take_if(|_| !keeps_prologue) {
        planner.map(&prologue)?;
    }
    if let Some((sum, _)) = sum {
        planner.push(matvec::step(planner, &Product { epilogues: vec![sum], ..op })?);
        return Ok(());
    }
    let dtype = planner.dtype(op.input.param);
    let (op, reducing) = op.split_at_reductions(dtype, |len| planner.local(dtype, &[len]).param);
    planner.push(matvec::step(planner, &op)?);
    reducing.iter().try_for_each(|body| planner.map(body))
}

/// The stages one after the other. Each can then be cut up by itself.
fn staged(planner: &mut Planner, op: &Product) -> Result<(), OverLimit> {
    let op = spilled(planner, op, &[]);
    op.prologue.iter().try_for_each(|body| planner.map(body))?;
    op.weights.iter().try_for_each(|weight| match &op.convolution {
        Some(gathered) => convolution::plan(planner, &op, gathered),
        None => matmul::plan(planner, &op.matmul(weight), weight.packing.as_ref()),
    })?;
    op.epilogues.iter().try_for_each(|body| planner.map(body))
}

/// The product with a temporary in place of each local parameter that is not `kept`.
fn spilled(planner: &mut Planner, op: &Product, kept: &[ParamId]) -> Product {
    let mut temporaries = Vec::new();
    for param in op.weights.iter().map(|weight| weight.result).chain([op.input.param]) {
        if planner.is_local(param) && !kept.contains(&param) {
            temporaries.push((param, planner.temporary(planner.dtype(param), &[planner.len(param)]).param));
        }
    }
    let mut anchor = Anchor::Product(Box::new(op.clone()));
    anchor
        .map_params(|param| temporaries.iter().find(|(local, _)| *local == param).map_or(param, |&(_, stored)| stored));
    let Anchor::Product(op) = anchor else { unreachable!("mapping keeps the kind of anchor") };
    *op
}
