//! One step of a loop as plain data. It holds no array, and can be applied to any that fit.

use std::ops::Range;

use ferrofuse_ir::{BinaryOp, Dims};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use crate::error::ensure;
use crate::graph::{GraphLock, Mark, Op, Origin, Trace, Visit};
use crate::ordering::sort_indices;
use crate::{Array, DType, Device, Result};

/// The number of a parameter, or of something that an instruction computes. Parameters come first.
pub(super) type ValueId = usize;

pub(super) struct LoopBody {
    types: Vec<(Dims, DType)>,
    instructions: Vec<Instruction>,
}

struct Instruction {
    op: Op,
    inputs: SmallVec<[ValueId; 3]>,
    results: Range<ValueId>,
    /// Whether the results are [`Op::Output`]s of it.
    is_multi_output: bool,
    origin: Origin,
}

/// The graph from some arrays that differ from step to step to some results.
pub(super) struct StepGraph {
    visits: Vec<Visit>,
    results: Vec<usize>,
    /// The visit of each parameter that a result depends on.
    parameters: Vec<Option<usize>>,
    /// For each visit, whether a result needs it, and whether it is computed in the loop.
    is_needed: Vec<bool>,
    is_inside: Vec<bool>,
}

impl StepGraph {
    /// Loop-invariant work stays outside the loop, except for views and constants, which take no memory.
    pub fn new(trace: &Trace, parameters: &[&Array], results: &[&Array]) -> StepGraph {
        let numbers: FxHashMap<u64, usize> = parameters.iter().enumerate().map(|(n, x)| (x.0.id, n)).collect();
        let (visits, results) = GraphLock::take().walk(results, |node, state| {
            !trace.began_after(node) && state.storage.is_none() && !numbers.contains_key(&node.id)
        });
        let (mut varies, mut is_inside) = (Vec::<bool>::new(), Vec::new());
        for Visit { array, op, inputs } in &visits {
            let follows = op.as_ref().is_some_and(Op::is_ordered) || inputs.iter().any(|&at| varies[at]);
            varies.push(follows || numbers.contains_key(&array.0.id));
            is_inside.push(follows || op.as_ref().is_some_and(takes_no_memory));
        }
        let (mut is_needed, mut indices) = (vec![false; visits.len()], vec![None; parameters.len()]);
        results.iter().for_each(|&at| is_needed[at] = true);
        for (at, visit) in visits.iter().enumerate().rev() {
            if is_needed[at] && is_inside[at] {
                visit.inputs.iter().for_each(|&input| is_needed[input] = true);
            } else if let Some(&number) = numbers.get(&visit.array.0.id).filter(|_| is_needed[at]) {
                indices[number] = Some(at);
            }
        }
        StepGraph { visits, results, parameters: indices, is_needed, is_inside }
    }

    /// Whether a result depends on the parameter with this number.
    pub fn uses(&self, parameter: usize) -> bool {
        self.parameters[parameter].is_some()
    }

    /// The body, the value of each result, and the arrays that it takes from outside.
    ///
    /// Its parameters are `chosen`, each with its number here, and then those arrays. They include all that are used.
    pub fn into_body(
        self,
        chosen: &[(usize, &Array)],
        device: &Device,
    ) -> Result<(LoopBody, Vec<ValueId>, Vec<Array>)> {
        let (mut types, mut values) = (Vec::new(), vec![None::<ValueId>; self.visits.len()]);
        for &(number, array) in chosen {
            if let Some(at) = self.parameters[number] {
                values[at] = Some(types.len());
            }
            types.push((array.0.shape.clone(), array.dtype()));
        }
        let (mut inside, outside): (Vec<usize>, _) =
            (0..self.visits.len()).filter(|&at| self.is_needed[at]).partition(|&at| self.is_inside[at]);
        let mut captured = Vec::new();
        for at in outside {
            let array = &self.visits[at].array;
            if values[at].is_none() {
                values[at] = Some(types.len());
                types.push((array.0.shape.clone(), array.dtype()));
                captured.push(array.clone());
            }
        }

        let (parameters, mut instructions) = (types.len(), Vec::new());
        sort_indices(&mut inside, &|at| self.visits[at].array.0.id);
        for at in inside {
            let Visit { array, op: Some(op), inputs } = &self.visits[at] else { continue };
            let stays = array.device() == device && *op != Op::Transfer;
            ensure!(stays, Transform, "a loop must keep all of its work on one stream of {device}");
            let mut inputs: SmallVec<[ValueId; 3]> = inputs.iter().filter_map(|&input| values[input]).collect();
            if let Op::Output(index) = op {
                values[at] = Some(inputs[0] + index);
                continue;
            }
            if let Op::Mark(Mark::Call { results, pullback: None }) = op {
                // A checkpoint's gradient goes to its arguments alone, and a part of its work may now be a parameter.
                let arguments = &inputs[..inputs.len() - 1 - results];
                let others: Vec<ValueId> = (0..parameters).filter(|value| !arguments.contains(value)).collect();
                inputs.insert_many(0, others);
            }
            let (first, outputs) = (types.len(), array.0.results.get());
            match outputs {
                Some(results) => types.extend(results.iter().map(|result| (result.shape.clone(), result.dtype))),
                None => types.push((array.0.shape.clone(), array.dtype())),
            }
            values[at] = Some(first);
            let (op, results, origin) = (op.clone(), first..types.len(), array.0.origin.clone());
            instructions.push(Instruction { op, inputs, results, is_multi_output: outputs.is_some(), origin });
        }
        let results = self.results.iter().filter_map(|&at| values[at]).collect();
        Ok((LoopBody { types, instructions }, results, captured))
    }
}

impl LoopBody {
    pub fn parameters(&self) -> usize {
        self.instructions.first().map_or(self.types.len(), |first| first.results.start)
    }

    pub fn shape(&self, value: ValueId) -> &[usize] {
        &self.types[value].0
    }

    pub fn dtype(&self, value: ValueId) -> DType {
        self.types[value].1
    }

    /// The array of every value, on the current device.
    pub fn apply(&self, parameters: Vec<Array>) -> Result<Vec<Array>> {
        let mut values = parameters;
        for Instruction { op, inputs, results, is_multi_output, origin } in &self.instructions {
            let _origin = origin.enter();
            let inputs: Vec<&Array> = inputs.iter().map(|&input| &values[input]).collect();
            let types: Vec<(&[usize], DType)> = results.clone().map(|at| (self.shape(at), self.dtype(at))).collect();
            if *is_multi_output {
                let outputs = Array::primitives(op.clone(), &inputs, &types)?;
                values.extend(outputs);
            } else {
                let (shape, dtype) = types[0];
                let output = Array::primitive(op.clone(), &inputs, shape, dtype)?;
                values.push(output);
            }
        }
        Ok(values)
    }

    /// Which values depend on the `marked` parameters in one step, through values that `passes` takes.
    pub fn dependents(&self, marked: &[bool], passes: &dyn Fn(ValueId) -> bool) -> Vec<bool> {
        let mut reached = marked.to_vec();
        for Instruction { op, inputs, results, .. } in &self.instructions {
            let follows = inputs.iter().any(|&input| reached[input]);
            let is_call = matches!(op, Op::Mark(Mark::Call { .. }));
            reached.extend(results.clone().map(|value| follows && (is_call || passes(value))));
        }
        reached
    }

    /// The values that cost more to recompute than to read, such as products and reductions.
    ///
    /// The sum of a product and another value counts as one, if nothing else uses the product. The backward pass then
    /// reads one stack instead of both terms, such as the pre-activations of an LSTM's gates.
    pub fn costly_values(&self) -> Vec<ValueId> {
        let mut users = vec![0; self.types.len()];
        for instruction in &self.instructions {
            instruction.inputs.iter().for_each(|&input| users[input] += 1);
        }
        let (mut costly, mut is_product) = (Vec::new(), vec![false; self.types.len()]);
        for Instruction { op, inputs, results, .. } in &self.instructions {
            let is_cheap = match op {
                Op::Binary(BinaryOp::Add) => !inputs.iter().any(|&input| is_product[input] && users[input] == 1),
                Op::Copy | Op::Unary(_) | Op::Binary(_) | Op::Select | Op::Cast | Op::Bitcast => true,
                Op::Gather(_) | Op::Put(_) | Op::SliceUpdate(_) | Op::Mark(_) => true,
                _ => takes_no_memory(op),
            };
            is_product[results.start] = *op == Op::Matmul;
            if !is_cheap {
                costly.extend(results.clone());
            }
        }
        costly
    }

    /// The value that this one is a reshape of, or else itself.
    pub fn before_reshapes(&self, mut value: ValueId) -> ValueId {
        let producer = |value: ValueId| {
            self.instructions.binary_search_by_key(&value, |instruction| instruction.results.start).ok()
        };
        while let Some(at) = producer(value).filter(|&at| self.instructions[at].op == Op::Reshape) {
            value = self.instructions[at].inputs[0];
        }
        value
    }
}

fn takes_no_memory(op: &Op) -> bool {
    let is_view = matches!(op, Op::Reshape | Op::Transpose(_) | Op::Broadcast | Op::Slice(_));
    is_view || matches!(op, Op::Constant(_) | Op::Literal(_) | Op::Iota)
}
