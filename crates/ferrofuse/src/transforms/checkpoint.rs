//! Gradient checkpointing: the backward pass recomputes a function's intermediate values, which saves memory.

use super::reverse::pull_back;
use super::tape::{Tape, remake};
use super::{leaves, replace_leaves};
use crate::graph::{GraphLock, Mark, Node};
use crate::{Array, Result, Tree};

/// The function `f`, whose intermediate values are computed again for a gradient rather than kept until then.
///
/// Only what `f` is given or captures stays in memory, so wrapping each layer of a model leaves one array for each.
/// The closure itself runs once. It has no effect on a function whose work spans several devices or streams.
///
/// ```
/// # use ferrofuse::{Array, checkpoint, grad};
/// let layer = checkpoint(|x: &Array| x.square().square());
/// assert_eq!(grad(|x: &Array| layer(&layer(x)))(&Array::scalar(1.0f32)).item::<f32>()?, 16.0);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
pub fn checkpoint<I: ?Sized, O: Tree>(f: impl Fn(&I) -> O) -> impl Fn(&I) -> O {
    move |input| {
        let start = Node::next_id();
        let mut output = f(input);
        mark_for_recomputation(start, &mut output);
        output
    }
}

/// Makes the arrays of `output` the results of a call that covers the nodes since `start`.
fn mark_for_recomputation(start: u64, output: &mut dyn Tree) {
    if let Ok(results) = leaves(output)
        && let Some(inputs) = traced_inputs(start, &results)
    {
        replace_leaves(output, Array::call(&inputs, &results, None));
    }
}

/// The traced arrays from before `start` that the work since then has used, if there are any and it is on one device.
fn traced_inputs(start: u64, results: &[Array]) -> Option<Vec<Array>> {
    let roots: Vec<&Array> = results.iter().collect();
    let (visits, _) = GraphLock::take().walk(&roots, |node, _| node.id > start && node.trace().is_some());
    let on_one_device = visits.iter().all(|visit| visit.array.device() == results[0].device());
    let inputs = visits.into_iter().filter(|visit| visit.op.is_none() && visit.array.0.trace().is_some());
    let inputs: Vec<Array> = inputs.map(|visit| visit.array).collect();
    (on_one_device && !inputs.is_empty()).then_some(inputs)
}

/// The cotangents of the `needed` inputs, through a copy of the work that runs once `cotangents` have been computed.
pub(super) fn recompute(
    inputs: &[Array],
    needed: &[bool],
    results: &[Array],
    cotangents: &[Option<Array>],
) -> Result<Vec<Option<Array>>> {
    let arrived: Vec<&Array> = cotangents.iter().flatten().collect();
    let barrier = arrived[0].depends(&arrived[1..]);
    let copies: Vec<Array> = inputs.iter().map(|input| input.marked(Mark::NoCse, &[&barrier], None)).collect();
    let recomputed = Tape::new(inputs, results)
        .rewrite(copies.clone(), &|old, op, inputs| remake(old, op.clone(), inputs, <[usize]>::to_vec))?;
    let sources: Vec<Array> = copies.into_iter().zip(needed).filter(|&(_, &needed)| needed).map(|(x, _)| x).collect();
    let seeds = recomputed.into_iter().zip(cotangents).filter_map(|(result, g)| Some((result, g.clone()?)));
    let mut pulled = pull_back(&sources, seeds.collect())?.into_iter();
    Ok(needed.iter().map(|&needed| if needed { pulled.next().flatten() } else { None }).collect())
}
