//! A traced function: its graph, and the plan that is made from that at the first call.

use std::sync::Arc;

use ferrofuse_ir::Layout;
use parking_lot::Mutex;
use rustc_hash::FxHashSet;

use super::command::Routine;
use super::executable::Executable;
use super::lower::{Lowered, join_weights};
use super::pool::Buffer;
use super::queue::Storage;
use super::replay::{Replay, Role};
use crate::error::ensure;
use crate::graph::{GraphLock, Node, Op, Trace, Visit};
use crate::{Array, Device, Result};

/// The graph from some placeholders to some results, all on one device.
pub(crate) struct Function {
    pub device: Device,
    /// The placeholders that the graph reads or replaces, by their numbers. A call passes an array for each.
    pub arguments: Vec<usize>,
    /// Whether it holds an ordered op.
    pub is_ordered: bool,
    /// Those without an op are captured arrays.
    pub(super) visits: Vec<Visit>,
    /// Each argument's placeholder.
    pub(super) placeholders: Vec<Array>,
    pub(super) results: Vec<ResultVisit>,
    prepared: Mutex<Option<Prepared>>,
}

/// A result for [`Function::new`].
#[derive(Clone)]
pub(crate) struct FunctionResult {
    pub array: Array,
    /// The number of the placeholder whose memory it takes over, as updated state does.
    pub replaces: Option<usize>,
}

pub(super) struct ResultVisit {
    /// An index into [`Function::visits`].
    pub visit: usize,
    /// The index among [`Function::arguments`] of the one whose memory it takes over.
    pub replaces: Option<usize>,
}

struct Prepared {
    replay: Replay,
    /// The captured buffers, and what has been computed from them once.
    captured: Vec<Arc<Buffer>>,
    /// The layout of each result in its buffer.
    layouts: Vec<Layout>,
}

impl Function {
    /// Takes the graph of `results`.
    ///
    /// What was made before `trace` began, or came from outside the device, is captured as a constant.
    pub fn new(trace: &Trace, placeholders: &[Array], results: &[FunctionResult]) -> Result<Function> {
        let roots: Vec<&Array> = results.iter().map(|result| &result.array).collect();
        let (visits, result_visits) = GraphLock::take().walk(&roots, |node, state| {
            let op = state.recipe.as_ref().filter(|_| state.storage.is_none()).map(|recipe| &recipe.op);
            let computed = !matches!(op, None | Some(Op::Host(_) | Op::Offload(_) | Op::Transfer | Op::Output(_)));
            !trace.began_after(node) && (node.trace().is_some() || computed)
        });
        let device = roots[0].device().clone();
        for Visit { array, op, .. } in &visits {
            let stays = *array.device() == device && *op != Some(Op::Transfer);
            ensure!(stays, Transform, "a compiled function must keep all of its work on one stream of {device}");
        }
        let own: FxHashSet<u64> = placeholders.iter().map(|placeholder| placeholder.0.id).collect();
        let is_stray = |visit: &Visit| visit.op == Some(Op::Placeholder) && !own.contains(&visit.array.0.id);
        ensure!(
            !visits.iter().any(is_stray),
            Transform,
            "an array that depends on an argument of `vmap` or `scan` is used outside it"
        );
        let read: FxHashSet<u64> = visits.iter().map(|visit| visit.array.0.id).collect();
        let replaced: FxHashSet<usize> = results.iter().filter_map(|result| result.replaces).collect();
        let used = |&number: &usize| {
            placeholders[number].size() > 0 && (read.contains(&placeholders[number].0.id) || replaced.contains(&number))
        };
        let arguments: Vec<usize> = (0..placeholders.len()).filter(used).collect();
        let argument = |number: usize| arguments.partition_point(|&earlier| earlier < number);
        let results = result_visits.into_iter().zip(results);
        let results =
            results.map(|(visit, result)| ResultVisit { visit, replaces: result.replaces.map(argument) }).collect();
        let placeholders = arguments.iter().map(|&number| placeholders[number].clone()).collect();
        let is_ordered = visits.iter().any(|visit| visit.op.as_ref().is_some_and(Op::is_ordered));
        Ok(Function { device, arguments, is_ordered, visits, placeholders, results, prepared: Mutex::new(None) })
    }

    /// The arrays that the function uses besides its arguments.
    pub fn captured(&self) -> impl Iterator<Item = &Array> {
        self.visits.iter().filter(|visit| visit.op.is_none()).map(|visit| &visit.array)
    }

    /// The captured arrays that the first call has yet to compute.
    ///
    /// A call lists them after its arguments, so that a chain of functions, each of which captures the result of the one
    /// before, is evaluated and dropped without recursion.
    pub fn pending(&self) -> impl Iterator<Item = &Array> {
        let unprepared = self.prepared.try_lock().is_some_and(|prepared| prepared.is_none());
        let captured = unprepared.then(|| self.captured()).into_iter().flatten();
        captured.filter(|array| array.0.state.lock().storage.is_none())
    }

    /// Arrays with the shapes and types of the results.
    pub fn results(&self) -> impl Iterator<Item = &Array> {
        self.results.iter().map(|result| &self.visits[result.visit].array)
    }

    /// The bytes that a call allocates: its temporaries, the results that replace no argument, and its folded constants.
    pub fn bytes_needed(&self) -> Result<usize> {
        let joins = self.weights_to_join()?;
        let Lowered { executable, constants, .. } = self.lower(&joins)?;
        let plans = || constants.iter().chain([&executable]);
        let arenas = plans().map(|plan: &Executable| plan.arenas.total()).max().unwrap_or(0);
        let running = plans().flat_map(|plan| &plan.fresh).fold(arenas, |sum, &bytes| sum.saturating_add(bytes));
        // Each set of weights is held twice while it moves, before the first run.
        let joining = joins.iter().map(|weights| weights.iter().map(|weight| weight.nbytes()).sum()).max();
        Ok(running.max(joining.unwrap_or(0)))
    }

    /// The function as a step of another plan, on its arguments. Each result must replace one, and nothing be captured.
    pub fn in_place(&self) -> Result<Box<dyn Routine>> {
        let Lowered { executable, captured, .. } = self.lower(&[])?;
        debug_assert!(executable.fresh.is_empty() && captured.buffers.is_empty());
        Ok(Box::new(executable))
    }

    /// Runs `call`, whose `arguments` have storage, and fills in its results.
    ///
    /// The caller holds one more reference to each argument than the call's recipe does.
    pub(super) fn run(&self, lock: &GraphLock, call: &Node, arguments: &[Array]) -> Result<()> {
        let queue = self.device.queue()?;
        let mut prepared = self.prepared.lock();
        let Prepared { replay, captured, layouts } = match &mut *prepared {
            Some(prepared) => prepared,
            None => prepared.insert(self.prepare(lock)?),
        };
        let mut buffers = Vec::with_capacity(arguments.len() + captured.len());
        for (index, argument) in arguments.iter().enumerate() {
            let updated = replay.role(index) == Role::Updated;
            // Besides the node's own, the storage that is offered holds a reference to the buffer.
            let is_donated = |storage: &Storage| {
                Arc::strong_count(&argument.0) == 2
                    && Arc::strong_count(&storage.buffer) == 2
                    && storage.buffer.is_private()
            };
            let usable =
                |storage: &Storage| storage.fills_buffer(argument.dtype()) && (!updated || is_donated(storage));
            buffers.push(lock.stored_as(argument, &usable)?.buffer);
        }
        buffers.extend(captured.iter().cloned());
        let results = replay.run(queue, buffers)?;
        for (buffer, _) in results.iter().zip(&self.results).filter(|(_, result)| result.replaces.is_none()) {
            queue.backend.prefetch_read(&buffer.at(0), buffer.bytes);
        }
        let fence = queue.backend.fence()?;
        for ((result, buffer), layout) in call.results.get().into_iter().flatten().zip(results).zip(&*layouts) {
            if let Some(node) = result.node.upgrade() {
                node.set_storage(Storage { buffer, layout: layout.clone(), fence: fence.clone() });
            }
        }
        Ok(())
    }

    fn prepare(&self, lock: &GraphLock) -> Result<Prepared> {
        lock.submit(&self.captured().collect::<Vec<_>>())?;
        self.weights_to_join()?.iter().try_for_each(|weights| join_weights(self.device.queue()?, weights))?;
        let mut lowered = self.lower(&[])?;
        if !lowered.copied_transposes.is_empty() {
            // The plan's own references would keep the weights from moving.
            let copied = std::mem::take(&mut lowered.copied_transposes);
            drop(lowered);
            copied.into_iter().for_each(|at| self.transpose_weight(lock, at));
            lowered = self.lower(&[])?;
        }
        let Lowered { executable, constants, captured, layouts, .. } = lowered;
        let mut captured = captured.buffers;
        if let Some(constants) = constants {
            let externals = constants.run_once(self.device.queue()?, captured.clone())?;
            captured.extend(constants.kept.iter().map(|&external| externals[external].clone()));
        }
        let mut roles = vec![Role::Read; self.arguments.len() + captured.len()];
        self.results.iter().filter_map(|result| result.replaces).for_each(|argument| roles[argument] = Role::Updated);
        Ok(Prepared { replay: Replay::new(self.device.queue()?, executable, roles), captured, layouts })
    }
}
