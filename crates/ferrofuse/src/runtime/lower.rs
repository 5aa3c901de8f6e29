//! Makes a plan of a traced function, and lays out the weights that it captured to suit that plan.

use std::sync::Arc;

use ferrofuse_ir::Layout;
use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::executable::Executable;
use super::function::Function;
use super::queue::{Queue, Storage};
use super::region::Inputs;
use crate::compiler::{self, Constants, Flow, Id, Ownership, Schedule};
use crate::graph::{GraphLock, Op, Visit};
use crate::{Array, Result};

/// A function as a plan, whose inputs are the arguments, the captured buffers, and the results of `once`.
pub(super) struct Lowered {
    pub executable: Executable,
    /// The work on the captured buffers alone.
    pub once: Option<Executable>,
    pub captured: Inputs,
    /// The places of the visits that transpose a captured weight, where the plan copies that and uses it in no other way.
    pub copied_transposes: Vec<usize>,
    /// Where each result lies in its buffer.
    pub layouts: Vec<Layout>,
}

/// A function's graph as the compiler takes it.
#[derive(Default)]
struct Built {
    flow: Flow,
    /// The vertex of each visit.
    ids: Vec<Id>,
    /// The arguments, and then stand-ins for captured arrays that are not where they will be.
    inputs: Vec<Id>,
    /// For each of those, whether it will be offloaded.
    is_offloaded: Vec<bool>,
    captured: Inputs,
}

impl Built {
    /// Whether a vertex is all of a captured buffer, in order.
    fn is_captured(&self, id: Id) -> bool {
        self.captured.ids.binary_search(&self.flow.whole(id)).is_ok()
    }

    /// Adds an input that holds these arrays one after another, and returns each one's node and vertex.
    fn add_input(&mut self, arrays: &[&Array]) -> Vec<(u64, Id)> {
        let input = self.flow.input(arrays.iter().map(|array| array.size()).sum(), arrays[0].dtype());
        self.inputs.push(input);
        self.is_offloaded.push(arrays[0].is_offloaded());
        side_by_side(arrays).map(|(array, layout)| (array.0.id, self.flow.view(input, layout))).collect()
    }
}

impl Function {
    /// The plan. To count bytes before anything is allocated, captured arrays may still lack their values, and `joins`
    /// may name some that are to be taken as joined; such a plan cannot be run.
    pub(super) fn lower(&self, joins: &[Vec<&Array>]) -> Result<Lowered> {
        let queue = self.device.queue()?;
        let Built { flow, ids, inputs, mut is_offloaded, captured } = self.build(joins);
        is_offloaded.extend(captured.are_offloaded());
        let (mut flow, renamed) = compiler::merge_products(&flow, queue.capabilities());
        let mut inputs: Vec<Id> = inputs.iter().chain(&captured.ids).map(|&id| renamed[id]).collect();
        let results = self.separate_results(&mut flow, |at| renamed[ids[at]]);

        let fixed = &inputs[self.placeholders.len()..];
        let constants = compiler::split_constants(&mut flow, fixed, &results, queue.capabilities());
        let lower = |constants| self.lower_constants(constants, fixed, &is_offloaded[self.placeholders.len()..]);
        let once = constants.as_ref().map(lower).transpose()?;
        inputs.extend(constants.iter().flat_map(|constants| &constants.replaced));

        let updates = self.results.iter().zip(&results).filter_map(|(&(_, replaces), &id)| Some((replaces?, id)));
        let updates: Vec<(Id, Id)> = updates.map(|(argument, id)| (inputs[argument], flow.base(id))).collect();
        let replaced: FxHashSet<Id> = updates.iter().map(|&(old, _)| old).collect();
        let ownership = Ownership {
            inputs: inputs.iter().map(|id| (*id, replaced.contains(id))).collect(),
            kept: results.iter().map(|&id| flow.base(id)).collect(),
            updates,
        };
        let schedule = compiler::schedule(&flow, &results, &ownership.updates, queue.capabilities());
        let copied_transposes = self.copied_transposes(&flow, &schedule, |at| renamed[ids[at]]);
        let executable = Executable::new(&self.device, &flow, schedule, &ownership, &is_offloaded)?;
        let layouts = results.iter().map(|&id| flow.layout(id)).collect();
        Ok(Lowered { executable, once, captured, copied_transposes, layouts })
    }

    fn lower_constants(
        &self,
        Constants { flow, results, .. }: &Constants,
        captured: &[Id],
        is_offloaded: &[bool],
    ) -> Result<Executable> {
        let inputs = captured.iter().map(|&id| (id, false)).collect();
        let ownership = Ownership { inputs, kept: results.clone(), updates: Vec::new() };
        let schedule = compiler::schedule(flow, results, &[], self.device.queue()?.capabilities());
        Executable::new(&self.device, flow, schedule, &ownership, is_offloaded)
    }

    fn copied_transposes(&self, flow: &Flow, schedule: &Schedule, vertex: impl Fn(usize) -> Id) -> Vec<usize> {
        let is_written = |id: Id| schedule.is_stored(id) && !flow.is_input(id);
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
            lock.stored_as(&Array::primitive(Op::Copy, &[&view], array.shape(), array.dtype())?, |_| true)
        };
        // Without room for the move, the plan simply keeps its copy.
        let Some(Ok(new)) = is_movable(weight).then(|| self.device.scope(transposed)) else { return };
        let mut axes: Vec<usize> = (0..order.len()).collect();
        axes.sort_by_key(|&axis| order[axis]);
        weight.0.storage().into_iter().for_each(|old| old.buffer.retire());
        weight.0.fill(Storage { layout: new.layout.select(axes), ..new });
    }

    /// The sets of captured weights that multiply one input, and that can be moved without being held twice.
    pub(super) fn weights_to_join(&self) -> Result<Vec<Vec<&Array>>> {
        let device = self.device.queue()?.capabilities();
        let Built { flow, ids, captured, .. } = self.build(&[]);
        drop(captured);
        let visits = self.visits.iter().zip(ids).filter(|(visit, _)| visit.op.is_none() && is_movable(&visit.array));
        let mut movable: FxHashMap<Id, &Array> = visits.map(|(visit, id)| (flow.base(id), &visit.array)).collect();
        let sets = compiler::sibling_weights(&flow, device).into_iter();
        let sets = sets.map(|weights| weights.iter().filter_map(|id| movable.remove(id)).collect::<Vec<_>>());
        let fits = |set: &[&Array]| set.iter().map(|weight| weight.nbytes()).sum::<usize>() <= device.max_allocation;
        Ok(sets.filter(|set| set.len() > 1 && fits(set)).collect())
    }

    fn build(&self, joins: &[Vec<&Array>]) -> Built {
        let mut built = Built::default();
        let mut known: FxHashMap<u64, Id> = FxHashMap::default();
        self.placeholders.iter().for_each(|placeholder| known.extend(built.add_input(&[placeholder])));
        joins.iter().for_each(|weights| known.extend(built.add_input(weights)));
        for Visit { array, op, inputs } in &self.visits {
            let id = match (known.get(&array.0.id), op, array.0.storage()) {
                (Some(&id), ..) => id,
                _ if array.size() == 0 => built.flow.add(&array.0, &Op::Iota, SmallVec::new(), false),
                // A captured array never changes and is held anyway, so it serves as its own copy.
                (_, Some(Op::Copy), _) if built.is_captured(built.ids[inputs[0]]) => built.ids[inputs[0]],
                (_, Some(op), _) => {
                    built.flow.add(&array.0, op, inputs.iter().map(|&at| built.ids[at]).collect(), false)
                }
                (_, None, Some(storage)) => built.captured.add(&mut built.flow, storage, array.dtype()),
                (_, None, None) => built.add_input(&[array])[0].1,
            };
            built.ids.push(id);
        }
        built
    }

    /// A vertex for each result that is the whole of a value which is no input and no other result.
    ///
    /// A caller who holds one result then never stands in the way of updating another in place.
    fn separate_results(&self, flow: &mut Flow, vertex: impl Fn(usize) -> Id) -> Vec<Id> {
        let mut results: Vec<Id> = self.results.iter().map(|&(at, _)| vertex(at)).collect();
        let mut order: Vec<usize> = (0..results.len()).collect();
        order.sort_by_key(|&index| self.results[index].1.is_none());
        let mut claimed = FxHashSet::default();
        for index in order {
            let base = flow.base(results[index]);
            if flow.whole(results[index]) != base || flow.is_input(base) || !claimed.insert(base) {
                results[index] = flow.copy(results[index]);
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

fn side_by_side<'a>(arrays: &'a [&Array]) -> impl Iterator<Item = (&'a Array, Layout)> {
    arrays.iter().scan(0, |end, &array| {
        let offset = std::mem::replace(end, *end + array.size() as i64);
        Some((array, Layout { offset, ..Layout::contiguous(array.shape()) }))
    })
}

/// Moves evaluated weights into one buffer, of which they become views. Their old buffers go back to the system.
pub(super) fn join(queue: &Queue, weights: &[&Array]) -> Result<()> {
    // Without room for the move, the products simply stay apart.
    let Ok(buffer) = queue.allocate(weights.iter().map(|weight| weight.nbytes()).sum()) else { return Ok(()) };
    let old: Vec<Storage> = weights.iter().filter_map(|weight| weight.0.storage()).collect();
    for ((weight, layout), old) in side_by_side(weights).zip(&old) {
        let offset = layout.offset as usize * weight.dtype().size();
        queue.backend.copy(&old.buffer.at(0), &buffer.at(offset), weight.nbytes())?;
        old.buffer.retire();
    }
    let fence = queue.backend.fence()?;
    queue.backend.wait(&fence)?;
    for (weight, layout) in side_by_side(weights) {
        weight.0.fill(Storage { buffer: buffer.clone(), layout, fence: fence.clone() });
    }
    Ok(())
}
