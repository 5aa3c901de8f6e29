//! Traces one step of a loop on stand-ins, and makes the loop of it.

use std::sync::Arc;

use super::body::{Graph, Value};
use super::{Loop, Steps};
use crate::graph::{Trace, TraceGuard};
use crate::transforms::grad::is_differentiating;
use crate::{Array, DType, Device, Result};

/// An input of a loop, and what stands for it in a step.
struct Input {
    whole: Array,
    stand_in: Array,
}

pub(super) struct Step {
    pub trace: TraceGuard,
    steps: Steps,
    device: Device,
    carries: Vec<Input>,
    sequences: Vec<Input>,
}

impl Step {
    pub fn begin(steps: Steps, device: Device) -> Step {
        Step { trace: Trace::begin(), steps, device, carries: Vec::new(), sequences: Vec::new() }
    }

    pub fn placeholder(&self, shape: &[usize], dtype: DType) -> Result<Array> {
        Array::placeholder(shape, dtype, self.device.clone(), &self.trace.0)
    }

    /// Adds a carry that starts as `init`, and returns its stand-in.
    pub fn carry(&mut self, init: &Array) -> Result<Array> {
        let stand_in = self.placeholder(init.shape(), init.dtype())?;
        self.carry_as(init, &stand_in);
        Ok(stand_in)
    }

    pub fn carry_as(&mut self, init: &Array, stand_in: &Array) {
        self.carries.push(Input { whole: init.clone(), stand_in: stand_in.clone() });
    }

    /// Adds a sequence, and returns the stand-in for a slice of it.
    pub fn slice(&mut self, sequence: &Array) -> Result<Array> {
        let stand_in = self.placeholder(&sequence.shape()[1..], sequence.dtype())?;
        self.slice_as(sequence, &stand_in);
        Ok(stand_in)
    }

    /// Has each step read `stand_in` from a sequence, however that array was made.
    pub fn slice_as(&mut self, sequence: &Array, stand_in: &Array) {
        self.sequences.push(Input { whole: sequence.clone(), stand_in: stand_in.clone() });
    }

    pub fn carries(&self) -> Vec<Array> {
        self.carries.iter().map(|input| input.stand_in.clone()).collect()
    }

    pub fn slices(&self) -> Vec<Array> {
        self.sequences.iter().map(|input| input.stand_in.clone()).collect()
    }

    /// The last carries and the stacked outputs of a loop in which each step gives `next` and `outputs`.
    pub fn repeat(self, next: &[Array], outputs: &[Array]) -> Result<(Vec<Array>, Vec<Array>)> {
        let Step { trace, steps, device, carries, sequences } = self;
        let stacked = |output: &Array| [&[steps.length], output.shape()].concat();
        let empty = |output: &Array| device.scope(|| Array::literal(0, &stacked(output), output.dtype()));
        let mut last: Vec<Array> = carries.iter().map(|carry| carry.whole.clone()).collect();
        if steps.length == 0 {
            return Ok((last, outputs.iter().map(empty).collect::<Result<_>>()?));
        }

        // A carry that every step passes on is a constant, and so is not saved for the gradient.
        let (moving, still): (Vec<usize>, Vec<usize>) =
            (0..carries.len()).partition(|&at| next[at].size() > 0 && next[at].0.id != carries[at].stand_in.0.id);
        let all: Vec<&Input> = carries.iter().chain(&sequences).collect();
        let roots = moving.iter().map(|&at| &next[at]).chain(outputs.iter().filter(|output| output.size() > 0));
        let stand_ins = all.iter().map(|input| &input.stand_in);
        let graph = Graph::new(&trace.0, &stand_ins.collect::<Vec<_>>(), &roots.collect::<Vec<_>>());
        let is_read = |&at: &usize| graph.uses(at);
        let read: Vec<usize> = (carries.len()..all.len()).filter(is_read).collect();
        let chosen: Vec<usize> = moving.iter().chain(&read).copied().chain(still.into_iter().filter(is_read)).collect();
        let parameters: Vec<(usize, &Array)> = chosen.iter().map(|&at| (at, &all[at].stand_in)).collect();
        let (body, mut results, captured) = graph.into_body(&parameters, &device)?;
        drop(trace);

        let inputs: Vec<Array> = chosen.iter().map(|&at| all[at].whole.clone()).chain(captured).collect();
        let stored: Vec<Value> = results.drain(moving.len()..).map(|value| body.before_reshapes(value)).collect();
        let (body, device) = (Arc::new(body), device.clone());
        let mut looped = Loop { body, results, carries: moving.len(), sequences: read.len(), steps, device };
        looped.store(&stored);
        if is_differentiating() {
            looped.store(&looped.likely_residuals(&inputs));
        }
        let computed = if looped.results.is_empty() { Vec::new() } else { looped.clone().apply(&inputs)? };

        moving.iter().zip(&computed).for_each(|(&at, carry)| last[at] = carry.clone());
        let mut stacks = stored.iter().map(|&value| looped.stack_of(value, &inputs, &computed));
        let stack = |output: &Array| match output.size() {
            0 => empty(output),
            _ => stacks.next().flatten().expect("each output is stored").reshaped(&stacked(output)),
        };
        Ok((last, outputs.iter().map(stack).collect::<Result<_>>()?))
    }
}

impl Loop {
    /// Adds those of the values to the outputs that have no stack yet.
    pub(super) fn store(&mut self, values: &[Value]) {
        for value in values {
            if !self.slices().contains(value) && !self.outputs().contains(value) {
                self.results.push(*value);
            }
        }
    }

    /// A value in all steps, if that is among the loop's inputs or results.
    pub(super) fn stack_of<'a>(&self, value: Value, inputs: &'a [Array], results: &'a [Array]) -> Option<&'a Array> {
        if self.slices().contains(&value) {
            return Some(&inputs[value]);
        }
        self.outputs().iter().position(|&output| output == value).map(|at| &results[self.carries + at])
    }
}
