//! Runs a loop as one plan, again and again on the same memory.
//!
//! A counter on the device tells each run which slices to read and where to store its outputs, so the host waits for
//! nothing and every run is the same recording.

use ferrofuse_ir::{Binding, Param};

use super::{Loop, Scan};
use crate::graph::{Op, Trace};
use crate::ops::literal;
use crate::ordering::argsort;
use crate::runtime::{Command, Function, FunctionResult, Routine};
use crate::{Array, DType, Result};

/// The counter is at the start of the workspace.
const COUNTER_BYTES: usize = Binding::ALIGNMENT;

impl Loop {
    /// One step as a function of the op's inputs and then the stacks. It updates the carries, the counter and the stacks.
    pub(super) fn step_function(&self) -> Result<Function> {
        let (trace, body) = (Trace::begin(), &self.body);
        let placeholder = |shape: &[usize], dtype| Array::placeholder(shape, dtype, self.device.clone(), &trace.0);
        let counter = placeholder(&[], DType::I32)?;
        let indices = |shape: &[usize]| counter.spread(&[&[1], shape].concat());

        let (mut placeholders, mut parameters) = (Vec::new(), Vec::new());
        for value in 0..body.parameters() {
            let (shape, dtype) = (body.shape(value), body.dtype(value));
            if self.slices().contains(&value) {
                let (sequence, indices) = (placeholder(&self.stacked(value), dtype)?, indices(shape)?);
                let slice =
                    Array::primitive(Op::Gather([0][..].into()), &[&sequence, &indices], indices.shape(), dtype)?;
                placeholders.push(sequence);
                parameters.push(slice.reshaped(shape)?);
            } else {
                placeholders.push(placeholder(shape, dtype)?);
                parameters.push(placeholders[value].clone());
            }
        }
        let values = body.apply(parameters)?;

        placeholders.push(counter.clone());
        let mut stores = Vec::new();
        for &value in self.outputs() {
            let (stack, indices) = (placeholder(&self.stacked(value), body.dtype(value))?, indices(body.shape(value))?);
            let inputs = [&stack, &values[value].reshaped(indices.shape())?, &indices];
            let stored = Array::primitive(Op::Put([0][..].into()), &inputs, stack.shape(), stack.dtype())?;
            stores.push(FunctionResult { array: stored, replaces: Some(placeholders.len()) });
            placeholders.push(stack);
        }
        // A carry can be updated in place only once it has been stored, and carries have the lowest numbers.
        let numbers: Vec<u64> = self.outputs().iter().map(|&value| value as u64).collect();
        let mut results: Vec<FunctionResult> = argsort(&numbers).into_iter().map(|at| stores[at].clone()).collect();
        for (at, &next) in self.results[..self.carries].iter().enumerate() {
            results.push(FunctionResult { array: values[next].clone(), replaces: Some(at) });
        }
        let next_counter = (&counter + literal(if self.steps.is_reversed { -1 } else { 1 })).checked()?;
        results.push(FunctionResult { array: next_counter, replaces: Some(body.parameters()) });
        Function::new(&trace.0, &placeholders, &results)
    }
}

/// The plan of one step, repeated.
pub(super) struct LoopRoutine {
    step: Box<dyn Routine>,
    /// The placeholders of [`Loop::step_function`] that the step takes.
    arguments: Vec<usize>,
    inputs: Vec<Param>,
    carries: usize,
    length: usize,
}

impl LoopRoutine {
    pub fn new(Scan { scan_loop, step }: &Scan, inputs: &[Param]) -> Result<LoopRoutine> {
        let (arguments, inputs) = (step.arguments.clone(), inputs.to_vec());
        Ok(LoopRoutine {
            step: step.in_place()?,
            arguments,
            inputs,
            carries: scan_loop.carries,
            length: scan_loop.steps.length,
        })
    }
}

impl Routine for LoopRoutine {
    fn workspace(&self) -> usize {
        COUNTER_BYTES + self.step.workspace()
    }

    fn launches(&self) -> usize {
        self.length * self.step.launches()
    }

    fn labels(&self) -> Vec<&str> {
        self.step.labels()
    }

    fn commands(&self, bindings: Vec<Binding>, workspace: Option<Binding>) -> Vec<Command> {
        let counter = workspace.expect("a workspace with the counter");
        let scratch = Binding { offset: counter.offset + COUNTER_BYTES, ..counter.clone() };
        let (inputs, results) = bindings.split_at(self.inputs.len());
        let (carries, stacks) = results.split_at(self.carries);
        let read = &inputs[self.carries..inputs.len() - 1];
        let operands: Vec<&Binding> = carries.iter().chain(read).chain([&counter]).chain(stacks).collect();

        let initialize = |at: usize| Command::Copy {
            from: inputs[at].clone(),
            to: operands[at].clone(),
            bytes: self.inputs[at].bytes(),
        };
        let step = self.step.commands(self.arguments.iter().map(|&at| operands[at].clone()).collect(), Some(scratch));
        (0..self.carries)
            .chain([inputs.len() - 1])
            .map(initialize)
            .chain([Command::Repeat(self.length, step)])
            .collect()
    }
}
