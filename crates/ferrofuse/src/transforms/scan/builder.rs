//! Traces one step of a loop on placeholders, and makes the loop of it.

use std::sync::Arc;

use super::body::{StepGraph, ValueId};
use super::{Loop, Steps};
use crate::graph::{Trace, TraceGuard};
use crate::transforms::grad::is_differentiating;
use crate::{Array, DType, Device, Result};

/// An input of a loop, and its placeholder in a step.
struct Input {
    whole: Array,
    placeholder: Array,
}

pub(super) struct LoopBuilder {
    pub trace: TraceGuard,
    steps: Steps,
    device: Device,
    carries: Vec<Input>,
    sequences: Vec<Input>,
}

impl LoopBuilder {
    pub fn begin(steps: Steps, device: Device) -> LoopBuilder {
        LoopBuilder { trace: Trace::begin(), steps, device, carries: Vec::new(), sequences: Vec::new() }
    }

    pub fn placeholder(&self, shape: &[usize], dtype: DType) -> Result<Array> {
        Array::placeholder(shape, dtype, self.device.clone(), &self.trace.0)
    }

    /// Adds a carry that starts as `init`, and returns its placeholder.
    pub fn carry(&mut self, init: &Array) -> Result<Array> {
        let placeholder = self.placeholder(init.shape(), init.dtype())?;
        self.carry_as(init, &placeholder);
        Ok(placeholder)
    }

    pub fn carry_as(&mut self, init: &Array, placeholder: &Array) {
        self.carries.push(Input { whole: init.clone(), placeholder: placeholder.clone() });
    }

    /// Adds a sequence, and returns the placeholder for a slice of it.
    pub fn slice(&mut self, sequence: &Array) -> Result<Array> {
        let placeholder = self.placeholder(&sequence.shape()[1..], sequence.dtype())?;
        self.slice_as(sequence, &placeholder);
        Ok(placeholder)
    }

    /// Makes each step read `placeholder` from a sequence, however that array was made.
    pub fn slice_as(&mut self, sequence: &Array, placeholder: &Array) {
        self.sequences.push(Input { whole: sequence.clone(), placeholder: placeholder.clone() });
    }

    pub fn carries(&self) -> Vec<Array> {
        self.carries.iter().map(|input| input.placeholder.clone()).collect()
    }

    pub fn slices(&self) -> Vec<Array> {
        self.sequences.iter().map(|input| input.placeholder.clone()).collect()
    }

    /// The last carries and the stacked outputs of a loop in which each step gives `next` and `outputs`.
    pub fn finish(self, next: &[Array], outputs: &[Array]) -> Result<(Vec<Array>, Vec<Array>)> {
        let LoopBuilder { trace, steps, device, carries, sequences } = self;
        let stacked = |output: &Array| [&[steps.length], output.shape()].concat();
        let empty = |output: &Array| device.scope(|| Array::literal(0, &stacked(output), output.dtype()));
        let mut last: Vec<Array> = carries.iter().map(|carry| carry.whole.clone()).collect();
        if steps.length == 0 {
            return Ok((last, outputs.iter().map(empty).collect::<Result<_>>()?));
        }

        // A carry that every step returns unchanged is a constant, and so is not saved for the gradient.
        let (changing, invariant): (Vec<usize>, Vec<usize>) =
            (0..carries.len()).partition(|&at| next[at].size() > 0 && next[at].0.id != carries[at].placeholder.0.id);
        let all: Vec<&Input> = carries.iter().chain(&sequences).collect();
        let roots = changing.iter().map(|&at| &next[at]).chain(outputs.iter().filter(|output| output.size() > 0));
        let placeholders = all.iter().map(|input| &input.placeholder);
        let graph = StepGraph::new(&trace.0, &placeholders.collect::<Vec<_>>(), &roots.collect::<Vec<_>>());
        let is_read = |&at: &usize| graph.uses(at);
        let read: Vec<usize> = (carries.len()..all.len()).filter(is_read).collect();
        let chosen: Vec<usize> =
            changing.iter().chain(&read).copied().chain(invariant.into_iter().filter(is_read)).collect();
        let parameters: Vec<(usize, &Array)> = chosen.iter().map(|&at| (at, &all[at].placeholder)).collect();
        let (body, mut results, captured) = graph.into_body(&parameters, &device)?;
        drop(trace);

        let inputs: Vec<Array> = chosen.iter().map(|&at| all[at].whole.clone()).chain(captured).collect();
        let stored: Vec<ValueId> = results.drain(changing.len()..).map(|value| body.before_reshapes(value)).collect();
        let (body, device) = (Arc::new(body), device.clone());
        let mut scan_loop = Loop { body, results, carries: changing.len(), sequences: read.len(), steps, device };
        scan_loop.store(&stored);
        if is_differentiating() {
            scan_loop.store(&scan_loop.likely_residuals(&inputs));
        }
        let computed = if scan_loop.results.is_empty() { Vec::new() } else { scan_loop.clone().apply(&inputs)? };

        changing.iter().zip(&computed).for_each(|(&at, carry)| last[at] = carry.clone());
        let mut stacks = stored.iter().map(|&value| scan_loop.stack_of(value, &inputs, &computed));
        let stack = |output: &Array| match output.size() {
            0 => empty(output),
            _ => stacks.next().flatten().expect("each output is stored").reshaped(&stacked(output)),
        };
        Ok((last, outputs.iter().map(stack).collect::<Result<_>>()?))
    }
}

impl Loop {
    /// Adds those of the values to the outputs that have no stack yet.
    pub(super) fn store(&mut self, values: &[ValueId]) {
        for value in values {
            if !self.slices().contains(value) && !self.outputs().contains(value) {
                self.results.push(*value);
            }
        }
    }

    /// A value in all steps, if that is among the loop's inputs or results.
    pub(super) fn stack_of<'a>(&self, value: ValueId, inputs: &'a [Array], results: &'a [Array]) -> Option<&'a Array> {
        if self.slices().contains(&value) {
            return Some(&inputs[value]);
        }
        self.outputs().iter().position(|&output| output == value).map(|at| &results[self.carries + at])
    }
}
