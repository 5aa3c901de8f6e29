//! Makes a plan of a traced function, and lays out the weights that it captured to suit that plan.

use std::sync::Arc;

use ferrofuse_ir::Layout;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::executable::Executable;
use super::function::Function;
use super::queue::{Queue, Storage};
use super::region::Inputs;
use crate::compiler::{self, Constants, Dag, Id, Input, Ownership, Schedule, Update};
use crate::graph::{GraphLock, Op, Visit};
use crate::ops::inverse_permutation;
use crate::{Array, Result};

/// A function as a plan, whose inputs are the arguments, the captured buffers, and the results of `constants`.
pub(super) struct Lowered {
    pub executable: Executable,
    /// The work on the captured buffers alone, which runs once.
    pub constants: Option<Executable>,
    pub captured: Inputs,
    /// The visits that transpose a captured weight, where the plan copies that and uses it in no other way.
    pub copied_transposes: Vec<usize>,
    /// The layout of each result in its buffer.
    pub layouts: Vec<Layout>,
}

/// A function's graph as the compiler takes it.
#[derive(Default)]
struct FunctionDag {
    dag: Dag,
    /// The vertex of each visit.
    ids: Vec<Id>,
    /// The arguments, and then inputs for captured arrays that are not yet evaluated or joined.
    inputs: Vec<Id>,
    /// For each of those, whether it will be offloaded.
    is_offloaded: Vec<bool>,
    captured: Inputs,
}

impl FunctionDag {
    /// Whether a vertex is all of a captured buffer, in order.
    fn is_captured(&self, id: Id) -> bool {
        self.captured.ids.binary_search(&self.dag.whole(id)).is_ok()
    }

    /// Adds an input that holds these arrays one after another, and returns each one's node and vertex.
    fn add_input(&mut self, arrays: &[&Array]) -> Vec<(u64, Id)> {
        let input = self.dag.input(arrays.iter().map(|array| array.size()).sum(), arrays[0].dtype());
        self.inputs.push(input);
        self.is_offloaded.push(arrays[0].is_offloaded());
        concatenated_layouts(arrays).map(|(array, layout)| (array.0.id, self.dag.view(input, layout))).collect()
    }
}

impl Function {
    /// The plan. To count bytes before anything is allocated, captured arrays may still lack their values, and `joins`
    /// may name some that are to be taken as joined; such a plan cannot be run.
    pub(super) fn lower(&self, joins: &[Vec<&Array>]) -> Result<Lowered> {
        let queue = self.device.queue()?;
        let FunctionDag { dag, ids, inputs, mut is_offloaded, captured } = self.build(joins);
        is_offloaded.extend(captured.are_offloaded());
        let (mut dag, renamed) = compiler::merge_products(&dag, queue.capabilities());
        let mut inputs: Vec<Id> = inputs.iter().chain(&captured.ids).map(|&id| renamed[id]).collect();
        let results = self.separate_results(&mut dag, |at| renamed[ids[at]]);

        let fixed = &inputs[self.placeholders.len()..];
        let constants = compiler::split_constants(&mut dag, fixed, &results, queue.capabilities());
        let lower = |constants| self.lower_constants(constants, fixed, &is_offloaded[self.placeholders.len()..]);
        let constants_plan = constants.as_ref().map(lower).transpose()?;
        inputs.extend(constants.iter().flat_map(|constants| &constants.replaced));

        let mut updates = Vec::new();
        for (result, &id) in self.results.iter().zip(&results) {
            if let Some(argument) = result.replaces {
                updates.push(Update { old: inputs[argument], new: dag.base(id) });
            }
        }
        let replaced: FxHashSet<Id> = updates.iter().map(|update| update.old).collect();
        let ownership = Ownership {
            inputs: inputs.iter().map(|&id| Input { id, is_donated: replaced.contains(&id) }).collect(),
            kept: results.iter().map(|&id| dag.base(id)).collect(),
            updates,
        };
        let schedule = compiler::schedule(&dag, &results, &ownership.updates, queue.capabilities());
        let copied_transposes = self.copied_transposes(&dag, &schedule, |at| renamed[ids[at]]);
        let executable = Executable::new(&self.device, &dag, schedule, &ownership, &is_offloaded)?;
        let layouts = results.iter().map(|&id| dag.layout(id)).collect();
        Ok(Lowered { executable, constants: constants_plan, captured, copied_transposes, layouts })
    }

    fn lower_constants(
        &self,
        Constants { dag, results, .. }: &Constants,
        captured: &[Id],
        is_offloaded: &[bool],
    ) -> Result<Executable> {
        let inputs = captured.iter().map(|&id| Input { id, is_donated: false }).collect();
        let ownership = Ownership { inputs, kept: results.clone(), updates: Vec::new() };
        let schedule = compiler::schedule(dag, results, &[], self.device.queue()?.capabilities());
        Executable::new(&self.device, dag, schedule, &ownership, is_offloaded)
    }

    fn copied_transposes(&self, dag: &Dag, schedule: &Schedule, vertex: impl Fn(usize) -> Id) -> Vec<usize> {
        let is_written = |id: Id| schedule.is_stored(id) && !dag.is_input(id);
        // For each captured array: a transpose of it that equals all of its users so far, if there is one.
        let mut only_use: FxHashMap<usize, Option<usize>> = FxHashMap::default();
        let mut copied = FxHashSet::default();
        for (at, Visit { op, inputs, .. }) in self.visits.iter().enumerate() {
            for &input in inputs.iter().filter(|&&input| self.visits[input].op.is_none()) {
                let known = only_use.entry(input).or_insert(Some(at));
                *known = known.filter(|&first| matches!(op, Some(Op::Transpose(_))) && vertex(first) == vertex(at));
            }
            match op {
                Some(Op::Transpose(_)) if is_written(vertex(at)) => _ = copied.insert(vertex(at)),
                Some(Op::Copy) if is_written(vertex(at)) => _ = copied.insert(vertex(inputs[0])),
                _ => {}
            }
        }
        only_use.into_values().flatten().filter(|&at| copied.contains(&vertex(at))).collect()
    }

    /// Moves the weight that a visit transposes into the order of that transpose, if it can be moved.
    pub(super) fn transpose_weight(&self, lock: &GraphLock, at: usize) {
        let Visit { array, op: Some(op @ Op::Transpose(order)), inputs } = &self.visits[at] else { return };
        let weight = &self.visits[inputs[0]].array;
        let transposed = || {
            let view = Array::primitive(op.clone(), &[weight], array.shape(), array.dtype())?;
            lock.stored_as(&Array::primitive(Op::Copy, &[&view], array.shape(), array.dtype())?, &|_| true)
        };
        // Without room for the move, the plan simply keeps its copy.
        let Some(Ok(new)) = is_movable(weight).then(|| self.device.scope(transposed)) else { return };
        if let Some(old) = weight.0.storage() {
            old.buffer.retire();
        }
        weight.0.set_storage(Storage { layout: new.layout.select(inverse_permutation(order)), ..new });
    }

    /// The sets of captured weights that multiply one input, and that can be moved without being held twice.
    pub(super) fn weights_to_join(&self) -> Result<Vec<Vec<&Array>>> {
        let device = self.device.queue()?.capabilities();
        let FunctionDag { dag, ids, captured, .. } = self.build(&[]);
        drop(captured);
        let visits = self.visits.iter().zip(ids).filter(|(visit, _)| visit.op.is_none() && is_movable(&visit.array));
        let mut movable: FxHashMap<Id, &Array> = visits.map(|(visit, id)| (dag.base(id), &visit.array)).collect();
        let sets = compiler::sibling_weights(&dag, device).into_iter();
        let sets = sets.map(|weights| weights.iter().filter_map(|id| movable.remove(id)).collect::<Vec<_>>());
        let fits = |set: &[&Array]| set.iter().map(|weight| weight.nbytes()).sum::<usize>() <= device.max_allocation;
        Ok(sets.filter(|set| set.len() > 1 && fits(set)).collect())
    }

    fn build(&self, joins: &[Vec<&Array>]) -> FunctionDag {
        let mut built = FunctionDag::default();
        let mut known: FxHashMap<u64, Id> = FxHashMap::default();
        self.placeholders.iter().for_each(|placeholder| known.extend(built.add_input(&[placeholder])));
        joins.iter().for_each(|weights| known.extend(built.add_input(weights)));
        for Visit { array, op, inputs } in &self.visits {
            let id = match (known.get(&array.0.id), op, array.0.storage()) {
                (Some(&id), ..) => id,
                _ if array.size() == 0 => built.dag.add(&array.0, &Op::Iota, SmallVec::new(), false),
                // A captured array never changes and is held anyway, so it serves as its own copy.
                (_, Some(Op::Copy), _) if built.is_captured(built.ids[inputs[0]]) => built.ids[inputs[0]],
                (_, Some(op), _) => {
                    built.dag.add(&array.0, op, inputs.iter().map(|&at| built.ids[at]).collect(), false)
                }
                (_, None, Some(storage)) => built.captured.add(&mut built.dag, storage, array.dtype()),
                (_, None, None) => built.add_input(&[array])[0].1,
            };
            built.ids.push(id);
        }
        built
    }

    /// A vertex for each result that is the whole of a value which is no input and no other result.
    ///
    /// A caller who holds one result then never prevents updating another in place.
    fn separate_results(&self, dag: &mut Dag, vertex: impl Fn(usize) -> Id) -> Vec<Id> {
        let mut results: Vec<Id> = self.results.iter().map(|result| vertex(result.visit)).collect();
        // Updates of state go first, so that they are the ones that need no copy.
        let is_update = |&index: &usize| self.results[index].replaces.is_some();
        let (updates, others): (Vec<usize>, Vec<usize>) = (0..results.len()).partition(is_update);
        let mut claimed = FxHashSet::default();
        for index in [updates, others].concat() {
            let base = dag.base(results[index]);
            if dag.whole(results[index]) != base || dag.is_input(base) || !claimed.insert(base) {
                results[index] = dag.copy(results[index]);
            }
        }
        results
    }
}

/// Whether an array has, or will have, a buffer that nothing else refers to.
fn is_movable(array: &Array) -> bool {
    !array.is_offloaded()
        && array.0.state.lock().storage.as_ref().is_none_or(|storage| {
            storage.fills_buffer(array.dtype())
                && storage.buffer.is_private()
                && Arc::strong_count(&storage.buffer) == 1
        })
}

/// Each array with its layout in a buffer that holds them one after another.
fn concatenated_layouts<'a>(arrays: &'a [&Array]) -> impl Iterator<Item = (&'a Array, Layout)> {
    arrays.iter().scan(0, |end, &array| {
        let offset = std::mem::replace(end, *end + array.size() as i64);
        Some((array, Layout { offset, ..Layout::contiguous(array.shape()) }))
    })
}

/// Moves evaluated weights into one buffer, of which they become views. Their old buffers go back to the system.
pub(super) fn join_weights(queue: &Queue, weights: &[&Array]) -> Result<()> {
    // Without room for the move, the products simply stay separate.
    let Ok(buffer) = queue.allocate(weights.iter().map(|weight| weight.nbytes()).sum()) else { return Ok(()) };
    let old: Vec<Storage> = weights.iter().filter_map(|weight| weight.0.storage()).collect();
    for ((weight, layout), old) in concatenated_layouts(weights).zip(&old) {
        let offset = layout.offset as usize * weight.dtype().size();
        queue.backend.copy(&old.buffer.at(0), &buffer.at(offset), weight.nbytes())?;
        old.buffer.retire();
    }
    let fence = queue.backend.fence()?;
    queue.backend.wait(&fence)?;
    for (weight, layout) in concatenated_layouts(weights) {
        weight.0.set_storage(Storage { buffer: buffer.clone(), layout, fence: fence.clone() });
    }
    Ok(())
}
