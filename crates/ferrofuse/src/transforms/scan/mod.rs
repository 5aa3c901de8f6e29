//! A loop with carried state, whose body is traced once and runs as one plan, however many steps it takes.
//!
//! [`builder`] traces one step and makes a [`Loop`] of it, which holds its [`body`] as plain data. The derivative
//! ([`backward`]) and the batched form ([`batch`]) are loops again, traced from that body, and [`run`] repeats its plan.

mod backward;
mod batch;
mod body;
mod builder;
mod run;

use std::ops::Range;
use std::sync::Arc;

use ferrofuse_ir::Param;

use self::body::{LoopBody, ValueId};
use self::builder::LoopBuilder;
use super::{Caller, leaves, replace_leaves};
use crate::error::{bail, ensure};
use crate::graph::Origin;
use crate::graph::QueuedCustom;
use crate::runtime::{Function, Routine};
use crate::{Array, Arrays, Custom, DType, Device, Result, Tree};

/// Runs `f` on each slice of `xs` along its first axis, passing a carry from step to step. It gives the last carry, and
/// the outputs of all steps stacked.
///
/// `f` runs once, on placeholders whose values it cannot read, so neither the graph nor the plan grows with the number of
/// steps. It must return a carry of the same shapes and types. What it captures is the same in all steps and gets its
/// gradient as usual; work on that alone is done once, before the loop.
///
/// ```
/// # use ferrofuse::{Array, scan};
/// let decayed = |total: &Array, x: &Array| {
///     let total = total * 0.5 + x;
///     (total.clone(), total)
/// };
/// let (last, all) = scan(decayed, &Array::scalar(0.0f32), &Array::from([4.0f32, 2.0, 1.0]));
/// assert_eq!((last.item::<f32>()?, all.to_vec::<f32>()?), (3.0, vec![4.0, 4.0, 3.0]));
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[track_caller]
pub fn scan<C, X, Y>(f: impl FnOnce(&C, &X) -> (C, Y), init: &C, xs: &X) -> (C, Y)
where
    C: Tree + Clone,
    X: Tree + Clone,
    Y: Tree,
{
    let caller = Caller::of("scan");
    let (mut carry, mut slice) = (init.clone(), xs.clone());
    let builder = begin(caller, &mut carry, &mut slice);
    let mut results = f(&carry, &slice);
    finish(caller, builder, &mut results.0, &mut results.1);
    results
}

/// Replaces the initial carry and the sequences with placeholders for one step.
fn begin(caller: Caller, init: &mut dyn Tree, xs: &mut dyn Tree) -> Result<LoopBuilder> {
    let builder = new_builder(init, xs).map_err(|error| caller.attribute(error));
    replace_leaves(init, builder.as_ref().map(LoopBuilder::carries).map_err(Clone::clone));
    replace_leaves(xs, builder.as_ref().map(LoopBuilder::slices).map_err(Clone::clone));
    builder
}

/// Replaces the results of one step with the last carry and the stacked outputs.
fn finish(caller: Caller, builder: Result<LoopBuilder>, next: &mut dyn Tree, output: &mut dyn Tree) {
    let _origin = Origin::enter_op(caller.transform, caller.location);
    let results = builder.and_then(|builder| {
        let next = leaves(next)?;
        check_carries(&builder.carries(), &next)?;
        builder.finish(&next, &leaves(output)?)
    });
    let results = results.map(|(carries, stacks)| [carries, stacks].concat());
    replace_leaves(&mut (next, output), results.map_err(|error| caller.attribute(error)));
}

fn new_builder(init: &dyn Arrays, xs: &dyn Arrays) -> Result<LoopBuilder> {
    // Errors speak of the sequences as `given`, where the leaves have a complex one as its pairs.
    let given = xs.arrays();
    let (init, xs) = (leaves(init)?, leaves(xs)?);
    let Some(&length) = given.first().and_then(|first| first.shape().first()) else {
        bail!(
            Shape,
            "it needs an array with an axis to run along; for a fixed number of steps, pass `Array::arange(steps)`"
        )
    };
    if let Some(other) = given.iter().find(|x| x.shape().first() != Some(&length)) {
        bail!(Shape, "the first array has {length} steps, but another has the shape {:?}", other.shape());
    }
    ensure!(i32::try_from(length).is_ok(), Size, "{length} steps are too many");
    let mut builder = LoopBuilder::begin(Steps { length, is_reversed: false }, xs[0].device().stream_in_use());
    for init in &init {
        _ = builder.carry(init)?;
    }
    for x in &xs {
        _ = builder.slice(x)?;
    }
    Ok(builder)
}

fn check_carries(before: &[Array], after: &[Array]) -> Result<()> {
    ensure!(before.len() == after.len(), Transform, "the carry goes from {} arrays to {}", before.len(), after.len());
    for (before, after) in before.iter().zip(after) {
        let (from, to) = (before.shape(), after.shape());
        ensure!(from == to, Shape, "a carry goes from the shape {from:?} to {to:?}");
        let (from, to) = (before.dtype(), after.dtype());
        ensure!(from == to, DType, "a carry goes from {from} to {to}");
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Steps {
    length: usize,
    /// Whether they run from the last slice to the first. A step's outputs still get the index of its slices.
    is_reversed: bool,
}

/// A body and what its parameters and results mean.
///
/// The parameters are the carries, then a slice of each sequence, then constants. The results are the next carries, and
/// then outputs.
#[derive(Clone)]
struct Loop {
    body: Arc<LoopBody>,
    results: Vec<ValueId>,
    carries: usize,
    sequences: usize,
    steps: Steps,
    device: Device,
}

impl Loop {
    fn slices(&self) -> Range<usize> {
        self.carries..self.carries + self.sequences
    }

    fn outputs(&self) -> &[ValueId] {
        &self.results[self.carries..]
    }

    /// The last carries and the stacked outputs, from the first carries, the sequences and the constants.
    fn apply(self, inputs: &[Array]) -> Result<Vec<Array>> {
        self.device.clone().scope(|| {
            let first = if self.steps.is_reversed { self.steps.length - 1 } else { 0 };
            let first = Array::literal(first as i64, &[], DType::I32)?;
            let op = Scan { step: self.step_function()?, scan_loop: self };
            Array::custom_on_queue(op, &inputs.iter().chain([&first]).collect::<Vec<_>>())
        })
    }

    /// The shape of a value's stack.
    fn stacked(&self, value: ValueId) -> Vec<usize> {
        [&[self.steps.length], self.body.shape(value)].concat()
    }

    /// Which values depend on the `marked` parameters, in any step. It follows only the values that `passes` takes.
    fn dependents(&self, marked: &[bool], passes: &dyn Fn(ValueId) -> bool) -> Vec<bool> {
        let mut marked = marked.to_vec();
        loop {
            let reached = self.body.dependents(&marked, passes);
            let newly: Vec<usize> = (0..self.carries).filter(|&at| reached[self.results[at]] && !marked[at]).collect();
            if newly.is_empty() {
                return reached;
            }
            newly.into_iter().for_each(|at| marked[at] = true);
        }
    }
}

/// A loop as an op. Its inputs are those of [`Loop::apply`], and last the index of the first step.
struct Scan {
    scan_loop: Loop,
    step: Function,
}

impl Custom for Scan {
    fn name(&self) -> &'static str {
        "scan"
    }

    fn results(&self, _: &[&Array]) -> Result<Vec<(Vec<usize>, DType)>> {
        let Loop { body, carries, .. } = &self.scan_loop;
        let carries = (0..*carries).map(|value| (body.shape(value).to_vec(), body.dtype(value)));
        let stacks = self.scan_loop.outputs().iter().map(|&value| (self.scan_loop.stacked(value), body.dtype(value)));
        Ok(carries.chain(stacks).collect())
    }

    fn vjp(
        &self,
        inputs: &[Array],
        results: &[Array],
        cotangents: &[Option<Array>],
        needed: &[bool],
    ) -> Result<Vec<Option<Array>>> {
        let count = self.scan_loop.body.parameters();
        let mut pulled = self.scan_loop.pull_back(&inputs[..count], results, cotangents, &needed[..count])?;
        pulled.push(None);
        Ok(pulled)
    }

    fn vmap(&self, inputs: &[Array], mapped: &[bool]) -> Result<Vec<Array>> {
        let count = self.scan_loop.body.parameters();
        self.scan_loop.mapped(&inputs[..count], &mapped[..count])
    }

    fn is_ordered(&self) -> bool {
        self.step.is_ordered
    }
}

impl QueuedCustom for Scan {
    fn routine(&self, _: &Device, inputs: &[Param], _: &[Param]) -> Result<Option<Box<dyn Routine>>> {
        Ok(Some(Box::new(run::LoopRoutine::new(self, inputs)?)))
    }
}
