//! The evaluator: splits a graph at the nodes that no kernel computes, and runs the parts in order.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use ferrofuse_ir::Layout;

use super::command::CustomCall;
use super::debug::{DEBUG, label, submit_timed};
use super::executable::starts;
use super::queue::Storage;
use super::{region, segments};
use crate::compiler::Task;
use crate::error::bail;
use crate::graph::{CustomOp, GraphLock, Node, Op, Recipe, Shared, Visit};
use crate::tree::lowered;
use crate::{Array, Arrays, Result};

/// Computes arrays and waits for them. It takes an array or any tree of them, such as `&[&a, &b]` or a module.
///
/// Arrays that are evaluated together share their work. If it fails for lack of memory, they stay as they were.
///
/// ```
/// # use ferrofuse::{Array, DType, eval};
/// let x = Array::ones(&[1024], DType::F32).exp();
/// let (sum, max) = (x.sum(..), x.max(..));
/// eval(&[&sum, &max])?;
/// # Ok::<(), ferrofuse::Error>(())
/// ```
pub fn eval(arrays: &(impl Arrays + ?Sized)) -> Result<()> {
    evaluate(&lowered(arrays))
}

fn evaluate(arrays: &[&Array]) -> Result<()> {
    GraphLock::for_evaluation()?.submit(arrays)?;
    for array in arrays {
        if let Some(storage) = array.0.storage() {
            array.device().queue()?.backend.wait(&storage.fence)?;
        }
    }
    Ok(())
}

/// Starts to compute arrays, and returns before the work is done. Later ops can use them at once.
///
/// ```
/// # use ferrofuse::{Array, DType, async_eval};
/// let x = Array::ones(&[1024], DType::F32).sum(..);
/// async_eval(&x)?;
/// // The host is free for other work here.
/// assert_eq!(x.item::<f32>()?, 1024.0);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
pub fn async_eval(arrays: &(impl Arrays + ?Sized)) -> Result<()> {
    GraphLock::for_evaluation()?.submit(&lowered(arrays))
}

/// The row-major contents of an array that is not empty.
pub(crate) fn read<T: bytemuck::Pod>(array: &Array) -> Result<Vec<T>> {
    let storage = GraphLock::for_evaluation()?.stored_as(array, &|storage| storage.layout.is_contiguous())?;
    array.device().queue()?.download(&storage, array.dtype())
}

/// Whether the evaluator itself runs an op, once its inputs have values.
fn is_barrier(op: &Op) -> bool {
    matches!(op, Op::Host(_) | Op::Offload(_) | Op::Transfer | Op::Call(_) | Op::Custom(_) | Op::Placeholder)
}

impl GraphLock {
    /// Queues the work that gives each array, unless it is empty, its storage.
    pub(super) fn submit(&self, arrays: &[&Array]) -> Result<()> {
        arrays.iter().try_for_each(|array| array.check())?;
        let roots = unevaluated(arrays);
        let Some(first) = roots.first() else { return Ok(()) };
        let (visits, indices) = self.walk_unevaluated(&roots);
        let barriers = visits.iter().filter(|visit| visit.op.as_ref().is_some_and(is_barrier));
        let barriers: Vec<Weak<Node>> = barriers.map(|visit| Arc::downgrade(&visit.array.0)).collect();
        if barriers.is_empty() && roots.iter().all(|root| root.device() == first.device()) {
            return self.run_in_segments(visits, &indices);
        }
        if visits.iter().any(|visit| visit.op == Some(Op::Placeholder)) {
            bail!(
                Transform,
                "an array that depends on an argument of `compile`, `vmap` or `scan` has no value to read"
            );
        }
        // The list would keep alive every buffer that the parts could otherwise free or overwrite.
        drop(visits);
        barriers.iter().filter_map(Weak::upgrade).try_for_each(|node| self.run_barrier(&node))?;
        self.run_regions(&roots)
    }

    /// The storage of an array if `accept` takes it, and else that of a row-major copy.
    pub(super) fn stored_as(&self, array: &Array, accept: &dyn Fn(&Storage) -> bool) -> Result<Storage> {
        self.submit(&[array])?;
        if let Some(storage) = array.0.storage().filter(accept) {
            return Ok(storage);
        }
        let copy = array.device().scope(|| Array::primitive(Op::Copy, &[array], array.shape(), array.dtype()))?;
        self.submit(&[&copy])?;
        Ok(copy.0.storage().expect("a submitted array has storage"))
    }

    fn walk_unevaluated(&self, roots: &[&Array]) -> (Vec<Visit>, Vec<usize>) {
        self.walk(roots, |_, state| state.storage.is_none())
    }

    /// Computes arrays that depend on no barrier, device by device.
    fn run_regions(&self, arrays: &[&Array]) -> Result<()> {
        let mut roots = unevaluated(arrays);
        while let Some(&first) = roots.first() {
            let (here, elsewhere): (Vec<&Array>, _) = roots.iter().partition(|root| root.device() == first.device());
            let (visits, indices) = self.walk_unevaluated(&here);
            self.run_in_segments(visits, &indices)?;
            roots = elsewhere;
        }
        Ok(())
    }

    /// Computes the visits at `roots`, which are on one device and depend on no barrier.
    fn run_in_segments(&self, visits: Vec<Visit>, roots: &[usize]) -> Result<()> {
        let cuts = segments::cuts(&visits, roots);
        if cuts.is_empty() {
            return region::run(visits, roots);
        }
        let roots: Vec<Array> = roots.iter().map(|&root| visits[root].array.clone()).collect();
        drop(visits);
        let segments = cuts.iter().map(|cut| cut.iter().filter_map(Weak::upgrade).map(Array).collect());
        for arrays in segments.chain([roots]) {
            let (visits, indices) = self.walk_unevaluated(&unevaluated(&arrays.iter().collect::<Vec<_>>()));
            if !indices.is_empty() {
                region::run(visits, &indices)?;
            }
        }
        Ok(())
    }

    fn run_barrier(&self, node: &Node) -> Result<()> {
        let recipe = {
            let state = node.state.lock();
            state.recipe.clone().filter(|_| state.storage.is_none())
        };
        let Some(Recipe { op, inputs }) = recipe else { return Ok(()) };
        self.run_regions(&inputs.iter().collect::<Vec<_>>())?;
        let queue = node.device.queue()?;
        match op {
            Op::Host(source) => node.set_storage(queue.adopt(&source.fetch()?, &node.shape, node.dtype)?),
            Op::Offload(source) => {
                let bytes = source.map(|source| source.fetch()).transpose()?;
                node.set_storage(self.offload(node, bytes, &inputs)?);
            }
            Op::Call(function) => function.run(self, node, &inputs[..function.arguments.len()])?,
            Op::Custom(op) => self.run_custom(op, node, &inputs)?,
            Op::Transfer => node.set_storage(self.transfer(&inputs[0], node)?),
            other => unreachable!("{other:?} is not a barrier that can be run"),
        }
        Ok(())
    }

    /// Runs a custom op whose inputs have values, and fills in the results that anyone still holds.
    fn run_custom(&self, op: Shared<CustomOp>, node: &Node, inputs: &[Array]) -> Result<()> {
        let (queue, results) = (node.device.queue()?, node.results.get().expect("a custom op has results"));
        let call = Arc::new(CustomCall {
            op,
            inputs: inputs.iter().map(|input| (input.0.shape.clone(), input.dtype())).collect(),
            results: results.iter().map(|result| (result.shape.clone(), result.dtype)).collect(),
        });
        let routine = call.routine(&node.device)?;
        let is_bindable = |storage: &Storage| storage.layout.is_contiguous() && storage.layout.offset == 0;
        let read = inputs.iter().map(|input| Ok(self.stored_as(input, &is_bindable)?.buffer));
        let written = results.iter().map(|x| queue.allocate(x.shape.iter().product::<usize>() * x.dtype.size()));
        let mut buffers = read.chain(written).collect::<Result<Vec<_>>>()?;
        let workspace = (routine.workspace() > 0).then(|| queue.allocate(routine.workspace())).transpose()?;
        queue.launches.fetch_add(routine.launches() as u64, Ordering::Relaxed);
        let commands = routine.commands(starts(&buffers), workspace.as_ref().map(|buffer| buffer.at(0)));
        if DEBUG.time {
            let label = label(&Task::Custom(call), &*routine, node.origin.call().as_slice());
            submit_timed(queue, &commands, 0, &label)?;
        } else {
            queue.submit(&commands)?;
        }
        let fence = queue.backend.fence()?;
        for (result, buffer) in results.iter().zip(buffers.split_off(inputs.len())) {
            if let Some(node) = result.node.upgrade() {
                node.set_storage(Storage { buffer, layout: Layout::contiguous(&result.shape), fence: fence.clone() });
            }
        }
        Ok(())
    }

    fn transfer(&self, source: &Array, target: &Node) -> Result<Storage> {
        let (from, to) = (source.device().queue()?, target.device.queue()?);
        if source.device().same_hardware(&target.device) {
            let storage = self.stored_as(source, &|_| true)?;
            storage.buffer.retire();
            to.backend.wait_for_stream(&*from.backend, &storage.fence)?;
            return Ok(Storage { fence: to.backend.fence()?, ..storage });
        }
        let storage = self.stored_as(source, &|storage| storage.layout.is_contiguous())?;
        to.upload(&from.download::<u8>(&storage, source.dtype())?, source.shape())
    }
}

fn unevaluated<'a>(arrays: &[&'a Array]) -> Vec<&'a Array> {
    arrays.iter().copied().filter(|array| array.size() > 0 && array.0.state.lock().storage.is_none()).collect()
}
