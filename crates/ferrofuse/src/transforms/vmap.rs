//! Turns a function of one example into a function of a batch.

use super::batch::{self, BatchValue};
use super::tape::Tape;
use super::{Caller, leaves, replace_leaves};
use crate::error::{bail, ensure};
use crate::graph::{Mark, Op, Trace, TraceGuard};
use crate::{Array, Result, Tree, shape};

/// The function `f` applied to each slice along the first axis of its arrays, with the results stacked.
///
/// `f` runs once, on placeholders whose values it cannot read, and each of its ops becomes one op on the whole batch.
/// What it captures is the same for all slices.
///
/// ```
/// # use ferrofuse::{Array, vmap};
/// let rows = Array::from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[2, 2]);
/// assert_eq!(vmap(|row: &Array| row.matmul(row))(&rows).to_vec::<f32>()?, [5.0, 25.0]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[track_caller]
pub fn vmap<I: Tree + Clone, O: Tree>(f: impl Fn(&I) -> O) -> impl Fn(&I) -> O {
    vmap_axes(f, &[Some(0)], &[0])
}

/// [`vmap`] along chosen axes.
///
/// `in_axes` names the mapped axis of each array of the argument, or `None` for an array that all slices share.
/// `out_axes` says where that axis goes in each array of the result. A list of one entry applies to every array.
///
/// ```
/// # use ferrofuse::{Array, vmap_axes};
/// let (matrix, scale) = (Array::from_slice(&[1.0f32, 2.0, 3.0, 4.0], &[2, 2]), Array::scalar(10.0f32));
/// let by_column = vmap_axes(|(column, scale): &(Array, Array)| column.sum(..) * scale, &[Some(1), None], &[0]);
/// assert_eq!(by_column(&(matrix, scale)).to_vec::<f32>()?, [40.0, 60.0]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
#[track_caller]
pub fn vmap_axes<F: Fn(&I) -> O, I: Tree + Clone, O: Tree>(
    f: F,
    in_axes: &[Option<i32>],
    out_axes: &[i32],
) -> impl Fn(&I) -> O + use<F, I, O> {
    let vmap = Vmap { caller: Caller::of("vmap"), in_axes: in_axes.to_vec(), out_axes: out_axes.to_vec() };
    move |input| {
        let mut example = input.clone();
        let batch = vmap.begin(&mut example);
        let mut output = f(&example);
        vmap.finish(batch, &mut output);
        output
    }
}

struct Vmap {
    caller: Caller,
    in_axes: Vec<Option<i32>>,
    out_axes: Vec<i32>,
}

impl Vmap {
    /// Replaces each mapped array of the argument with a placeholder for one example.
    fn begin(&self, input: &mut dyn Tree) -> Result<Batch> {
        let batch = move_batch_axes_to_front(&input.arrays(), &self.in_axes).and_then(Batch::new);
        let batch = batch.map_err(|error| self.caller.attribute(error));
        replace_leaves(input, batch.as_ref().map(Batch::example_arguments).map_err(Clone::clone));
        batch
    }

    /// Replaces each array of the output for one example with that for the whole batch.
    fn finish(&self, batch: Result<Batch>, output: &mut dyn Tree) {
        let results = batch.and_then(|batch| batch.finish(&leaves(output)?));
        let results = results.and_then(|results| move_batch_axes_from_front(results, &output.arrays(), &self.out_axes));
        replace_leaves(output, results.map_err(|error| self.caller.attribute(error)));
    }
}

/// A run of a function on one example of a batch.
pub(super) struct Batch {
    size: usize,
    /// Each argument, and what the function gets for it.
    arguments: Vec<(BatchValue, Array)>,
    _trace: TraceGuard,
}

impl Batch {
    pub fn new(arguments: Vec<BatchValue>) -> Result<Batch> {
        let mut sizes = arguments.iter().filter(|value| value.mapped).map(|value| value.array.dim(0));
        let Some(size) = sizes.next() else { bail!(Transform, "no array is mapped") };
        if let Some(other) = sizes.find(|&other| other != size) {
            bail!(Shape, "the mapped axes have the different sizes {size} and {other}");
        }
        let trace = Trace::begin();
        let for_example = |BatchValue { array, mapped }: &BatchValue| {
            if *mapped {
                Array::placeholder(&array.shape()[1..], array.dtype(), array.device().clone(), &trace.0)
            } else {
                Ok(array.clone())
            }
        };
        let arguments =
            arguments.into_iter().map(|value| for_example(&value).map(|x| (value, x))).collect::<Result<_>>()?;
        Ok(Batch { size, arguments, _trace: trace })
    }

    pub fn example_arguments(&self) -> Vec<Array> {
        self.arguments.iter().map(|(_, for_example)| for_example.clone()).collect()
    }

    /// What the function made of the placeholders, for the whole batch along a new first axis.
    pub fn finish(self, results: &[Array]) -> Result<Vec<Array>> {
        if self.size == 0 {
            let empty = |x: &Array| x.device().scope(|| Array::literal(0, &[&[0], x.shape()].concat(), x.dtype()));
            return results.iter().map(empty).collect();
        }
        let (values, sources): (Vec<BatchValue>, Vec<Array>) =
            self.arguments.into_iter().filter(|(x, _)| x.mapped).unzip();
        let rule = |old: &Array, op: &Op, inputs: &[BatchValue]| batch::rule(self.size, old, op, inputs);
        Tape::new(&sources, results)
            .rewrite(values, &rule)?
            .iter()
            .map(|value| value.with_batch_axis(self.size))
            .collect()
    }
}

/// One entry of `list` for each of `count` arrays.
fn for_each_array<T: Copy>(list: &[T], count: usize) -> Result<impl Iterator<Item = T>> {
    ensure!(list.len() == 1 || list.len() == count, Value, "{} axes are given for {count} arrays", list.len());
    Ok(list.iter().copied().cycle())
}

/// The arguments with their mapped axes in front, each as a node of its own.
fn move_batch_axes_to_front(arrays: &[&Array], axes: &[Option<i32>]) -> Result<Vec<BatchValue>> {
    arrays.iter().try_for_each(|array| array.check())?;
    let value = |(array, axis): (&&Array, Option<i32>)| {
        let Some(axis) = axis else { return Ok(BatchValue::from(array.lowered().clone())) };
        let array =
            batch::move_axis(array.lowered(), shape::axis(axis, array.ndim())?, 0)?.marked(Mark::Identity, &[], None);
        Ok(BatchValue { array, mapped: true })
    };
    arrays.iter().zip(for_each_array(axes, arrays.len())?).map(value).collect()
}

/// The results for a batch, given those for `one` example, with their mapped axes in place.
fn move_batch_axes_from_front(results: Vec<Array>, one: &[&Array], axes: &[i32]) -> Result<Vec<Array>> {
    let moved = |((result, one), axis): ((&Array, &&Array), i32)| {
        batch::move_axis(result, 0, shape::axis(axis, one.ndim() + 1)?)
    };
    results.iter().zip(one).zip(for_each_array(axes, results.len())?).map(moved).collect()
}
