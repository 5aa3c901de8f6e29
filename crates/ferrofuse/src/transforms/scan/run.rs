//! Runs a loop as one plan, again and again on the same memory.
//!
//! A counter on the device tells each run which slices to read and where to store its outputs, so the host waits for
//! nothing and every run is the same recording.

use ferrofuse_ir::{Binding, Param};

use super::{Loop, Scan};
use crate::graph::{Op, Trace};
use crate::ops::literal;
use crate::runtime::{Command, Function, Routine};
use crate::{Array, DType, Result};

/// The counter lies at the start of the workspace.
const COUNTER_BYTES: usize = Binding::ALIGNMENT;

impl Loop {
    /// One step as a function of the op's inputs and then the stacks. It updates the carries, the counter and the stacks.
    pub(super) fn step_function(&self) -> Result<Function> {
        let (trace, body) = (Trace::begin(), &self.body);
        let placeholder = |shape: &[usize], dtype| Array::placeholder(shape, dtype, self.device.clone(), &trace.0);
        let counter = placeholder(&[], DType::I32)?;
        let places = |shape: &[usize]| counter.spread(&[&[1], shape].concat());

        let (mut placeholders, mut parameters) = (Vec::new(), Vec::new());
        for value in 0..body.parameters() {
            let (shape, dtype) = (body.shape(value), body.dtype(value));
            if self.slices().contains(&value) {
                let (sequence, places) = (placeholder(&self.stacked(value), dtype)?, places(shape)?);
                let slice = Array::primitive(Op::Gather([0][..].into()), &[&sequence, &places], places.shape(), dtype)?;
                placeholders.push(sequence);
                parameters.push(slice.reshaped(shape)?);
            } else {
                placeholders.push(placeholder(shape, dtype)?);
                parameters.push(placeholders[value].clone());
            }
        }
        let values = body.apply(parameters)?;

        let mut updates: Vec<(Array, usize)> = Vec::new();
        placeholders.push(counter.clone());
        for &value in self.outputs() {
            let (stack, places) = (placeholder(&self.stacked(value), body.dtype(value))?, places(body.shape(value))?);
            let inputs = [&stack, &values[value].reshaped(places.shape())?, &places];
            let stored = Array::primitive(Op::Put([0][..].into()), &inputs, stack.shape(), stack.dtype())?;
            updates.push((stored, placeholders.len()));
            placeholders.push(stack);
        }
        // A carry can be updated in place only once it has been stored.
        updates.sort_by_key(|&(_, stack)| self.outputs()[stack - body.parameters() - 1]);
        updates.extend((0..self.carries).map(|at| (values[self.results[at]].clone(), at)));
        updates.push(((&counter + literal(if self.steps.is_reversed { -1 } else { 1 })).checked()?, body.parameters()));
        let results: Vec<(&Array, Option<usize>)> = updates.iter().map(|(new, old)| (new, Some(*old))).collect();
        Function::new(&trace.0, &placeholders, &results)
    }
}

pub(super) struct Repetition {
    step: Box<dyn Routine>,
    /// The placeholders of [`Loop::step_function`] that the step takes.
    arguments: Vec<usize>,
    inputs: Vec<Param>,
    carries: usize,
    length: usize,
}

impl Repetition {
    pub fn new(Scan { looped, step }: &Scan, inputs: &[Param]) -> Result<Repetition> {
        let (arguments, inputs) = (step.arguments.clone(), inputs.to_vec());
        Ok(Repetition {
            step: step.in_place()?,
            arguments,
            inputs,
            carries: looped.carries,
            length: looped.steps.length,
        })
    }
}

impl Routine for Repetition {
    fn workspace(&self) -> usize {
        COUNTER_BYTES + self.step.workspace()
    }

    fn launches(&self) -> usize {
        self.length * self.step.launches()
    }

    fn commands(&self, bindings: Vec<Binding>, workspace: Option<Binding>) -> Vec<Command> {
        let counter = workspace.expect("a workspace with the counter");
        let scratch = Binding { offset: counter.offset + COUNTER_BYTES, ..counter.clone() };
        let (inputs, results) = bindings.split_at(self.inputs.len());
        let (carries, stacks) = results.split_at(self.carries);
        let read = &inputs[self.carries..inputs.len() - 1];
        let places: Vec<&Binding> = carries.iter().chain(read).chain([&counter]).chain(stacks).collect();

        let start = |at: usize| Command::Copy {
            from: inputs[at].clone(),
            to: places[at].clone(),
            bytes: self.inputs[at].bytes(),
        };
        let step = self.step.commands(self.arguments.iter().map(|&at| places[at].clone()).collect(), Some(scratch));
        (0..self.carries).chain([inputs.len() - 1]).map(start).chain([Command::Repeat(self.length, step)]).collect()
    }
}
