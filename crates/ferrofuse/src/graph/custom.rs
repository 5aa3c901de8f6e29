//! The open primitive: an op that brings its own shape rule, implementation, derivative and batching rule.

use std::ops::Deref;
use std::sync::Arc;

use ferrofuse_ir::Param;

use super::{Mark, Op, Shared};
use crate::error::{bail, ensure};
use crate::runtime::Routine;
use crate::{Array, DType, Device, Result};

/// An op that no composition of others can express, applied by [`Array::custom`].
///
/// It is lazy like any op and works inside [`compile`](crate::compile). It is never fused, nor merged with another.
/// Complex numbers go in and out as their [pairs](Array::view_as_real).
///
/// ```
/// # use ferrofuse::{Array, Custom, DType, HostArray, Result};
/// struct CountOnes;
///
/// impl Custom for CountOnes {
///     fn name(&self) -> &'static str {
///         "count_ones"
///     }
///
///     fn results(&self, inputs: &[&Array]) -> Result<Vec<(Vec<usize>, DType)>> {
///         Ok(vec![(inputs[0].shape().to_vec(), DType::U32)])
///     }
///
///     fn run(&self, inputs: &[HostArray<&[u8]>], results: &mut [HostArray<&mut [u8]>]) -> Result<()> {
///         let pairs = results[0].values_mut::<u32>().iter_mut().zip(inputs[0].values::<u32>());
///         pairs.for_each(|(count, word)| *count = word.count_ones());
///         Ok(())
///     }
/// }
///
/// assert_eq!(Array::custom(CountOnes, &[&Array::from([7u32, 8])])?[0].to_vec::<u32>()?, [3, 1]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
pub trait Custom: Send + Sync + 'static {
    /// The name in errors and in what `FERROFUSE_DEBUG` prints.
    fn name(&self) -> &'static str;

    /// The shape rule: the shape and type of each result, of which there is at least one.
    fn results(&self, inputs: &[&Array]) -> Result<Vec<(Vec<usize>, DType)>>;

    /// The results in terms of other ops, wherever that is the better way: on some devices, or for empty arrays, which
    /// the other methods never see. Those ops then bring their own derivatives and batching rules.
    fn decompose(&self, _inputs: &[&Array]) -> Result<Option<Vec<Array>>> {
        Ok(None)
    }

    /// The host function, which fills all of `results`. Evaluating an array in it is an error.
    ///
    /// It runs on the thread that evaluates, once the stream's earlier work is done. On the CPU it gets the arrays'
    /// own memory, and on a GPU copies. An error ends the evaluation; within
    /// [`compile_stateful`](crate::compile_stateful), a part of the state may have been updated by then.
    fn run(&self, _inputs: &[HostArray<&[u8]>], _results: &mut [HostArray<&mut [u8]>]) -> Result<()> {
        bail!(Device, "{} has no host function", self.name())
    }

    /// The cotangent of each input that is `needed`, from those of the results. `None` stands for zeros.
    ///
    /// If it is linear in the cotangents and can itself be differentiated, it serves `jvp` and higher derivatives too.
    fn vjp(
        &self,
        _inputs: &[Array],
        _results: &[Array],
        _cotangents: &[Option<Array>],
        _needed: &[bool],
    ) -> Result<Vec<Option<Array>>> {
        bail!(Transform, "{} has no derivative", self.name())
    }

    /// The results for a batch, which is a new first axis of each of them and of the inputs that are `mapped`.
    fn vmap(&self, _inputs: &[Array], _mapped: &[bool]) -> Result<Vec<Array>> {
        bail!(Transform, "{} cannot be mapped", self.name())
    }

    /// Whether it has an effect besides its results, as a message to another process has.
    ///
    /// The ordered ops that an evaluation reaches, if only through [`Array::depends`], run once each and in the order
    /// in which the program made them. A compiled function runs its own at every call, whatever their inputs are.
    fn is_ordered(&self) -> bool {
        false
    }
}

/// A [`Custom`] op of this crate that can run on a device's queue, applied by [`Array::custom_on_queue`].
pub(crate) trait QueuedCustom: Custom {
    /// The work for this device's queue, or `None` to run the host function.
    fn routine(&self, device: &Device, inputs: &[Param], results: &[Param]) -> Result<Option<Box<dyn Routine>>>;
}

/// What an [`Op::Custom`] holds.
pub(crate) enum CustomOp {
    Host(Box<dyn Custom>),
    Queued(Box<dyn QueuedCustom>),
}

impl Deref for CustomOp {
    type Target = dyn Custom;

    fn deref(&self) -> &dyn Custom {
        match self {
            CustomOp::Host(op) => op.as_ref(),
            CustomOp::Queued(op) => op.as_ref(),
        }
    }
}

/// An input or a result of [`Custom::run`].
#[derive(Debug)]
pub struct HostArray<'a, Bytes> {
    /// The size of each axis.
    pub shape: &'a [usize],
    /// The type of the elements.
    pub dtype: DType,
    /// The elements in row-major order, aligned to their type.
    pub bytes: Bytes,
}

impl<'b> HostArray<'_, &'b [u8]> {
    /// The elements. It panics if they are not aligned for `T`, or are not a whole number of `T`.
    pub fn values<T: bytemuck::Pod>(&self) -> &'b [T] {
        bytemuck::cast_slice(self.bytes)
    }
}

impl HostArray<'_, &mut [u8]> {
    /// The elements, to be filled. It panics if they are not aligned for `T`, or are not a whole number of `T`.
    pub fn values_mut<T: bytemuck::Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(self.bytes)
    }
}

impl Array {
    /// The results of a [`Custom`] op, on the device of its inputs or, with none, on the current one.
    pub fn custom(op: impl Custom, inputs: &[&Array]) -> Result<Vec<Array>> {
        Array::apply_custom(CustomOp::Host(Box::new(op)), inputs)
    }

    /// [`Array::custom`] for an op that can run on a device's queue.
    pub(crate) fn custom_on_queue(op: impl QueuedCustom, inputs: &[&Array]) -> Result<Vec<Array>> {
        Array::apply_custom(CustomOp::Queued(Box::new(op)), inputs)
    }

    fn apply_custom(op: CustomOp, inputs: &[&Array]) -> Result<Vec<Array>> {
        inputs.iter().try_for_each(|input| input.check())?;
        let _scope = inputs.first().map(|input| input.device().stream_in_use().enter());
        let (name, results) = (op.name(), op.results(inputs)?);
        if let Some(results) = op.decompose(inputs)? {
            return results.into_iter().map(Array::checked).collect();
        }
        let results: Vec<(&[usize], DType)> = results.iter().map(|(shape, dtype)| (&shape[..], *dtype)).collect();
        let mut shapes = inputs.iter().map(|input| input.shape()).chain(results.iter().map(|&(shape, _)| shape));
        ensure!(!results.is_empty(), Value, "{name} has no result");
        ensure!(!shapes.any(|shape| shape.contains(&0)), Shape, "{name} takes and gives no empty arrays");
        Ok(keep_alive_together(Array::primitives(Op::Custom(Shared(Arc::new(op))), inputs, &results)?))
    }

    /// The results of this [`Op::Custom`], of which at least one is on a tape.
    pub(crate) fn results_of_custom(&self) -> Vec<Array> {
        let results = self.0.results.get().into_iter().flatten();
        keep_alive_together(
            results.map(|result| Array(result.node.upgrade().expect("each holds the others"))).collect(),
        )
    }
}

/// Under a transform, makes each result keep the others alive, which the derivative may need.
fn keep_alive_together(results: Vec<Array>) -> Vec<Array> {
    if results.len() == 1 || results[0].0.trace().is_none() {
        return results;
    }
    let all = results[0].marked(Mark::Identity, &results[1..].iter().collect::<Vec<_>>(), None);
    results.iter().map(|result| result.marked(Mark::Identity, &[&all], None)).collect()
}
