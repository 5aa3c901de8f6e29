//! A lowered body, and how its blocks are shared among tasks.

use std::ops::Range;

use smallvec::SmallVec;

use super::pattern::AccessPattern;
use super::register::{CHUNK, Register};
use super::space::{Cursor, Space};
use super::step::{Frame, Step, StepFn};
use crate::memory::{Address, Scratch};
use crate::pool::{self, Cost};
use crate::routine::Routine;

/// About how many points make one task.
const TASK_POINTS: usize = 8 << 10;

/// A compiled [`Body`](ferrofuse_ir::Body).
pub(crate) struct Bytecode {
    pub(super) space: Space,
    pub(super) steps: Vec<Step>,
    pub(super) patterns: Vec<AccessPattern>,
    /// The steps whose results are the same for all blocks.
    pub(super) setup: Vec<Step>,
    pub(super) passes: Vec<Pass>,
    pub(super) register_bytes: usize,
}

/// One pass over a row.
pub(super) struct Pass {
    /// The steps that run once, first.
    pub once: Range<usize>,
    /// The steps that run for each block of the row.
    pub each: Range<usize>,
    pub accumulators: Vec<Accumulator>,
}

/// A register that accumulates a reduction over the blocks of a row.
pub(super) struct Accumulator {
    pub register: Register,
    /// A register of the same kind, for the result of another segment of the row.
    pub other: Register,
    /// Combines a step's two operands as the reduction does.
    pub combine: StepFn,
}

impl Accumulator {
    /// Combines the copy of its register at `partial` into that register.
    fn merge(&self, partial: Address, frame: &Frame) {
        let Accumulator { register, other, combine } = *self;
        let bytes = register.bytes(frame.block.lanes.saturating_sub(CHUNK));
        // SAFETY: the copy and the other register have the size of this one.
        unsafe { frame.address::<u8>(other).copy_from_nonoverlapping(partial.0, bytes) };
        combine(&Step { run: combine, out: register, args: [register, other, Register::default()], data: 0 }, frame);
    }
}

impl Bytecode {
    /// Runs the first `points` of a pointwise body that is a single block, on this thread.
    pub unsafe fn run_first(&self, params: &[Address], points: usize) {
        debug_assert!(self.space.outer.count * self.space.inner.count == 1 && points <= self.space.width);
        let (_registers, mut frame) = self.frame(params);
        frame.block.lanes = points;
        self.execute(&(0..self.steps.len()), &frame);
    }

    /// A frame for this thread in which the setup has run, and the memory of its registers, which must outlive it.
    pub(super) fn frame<'a>(&'a self, params: &'a [Address]) -> (Scratch, Frame<'a>) {
        let registers = Scratch::new(self.register_bytes);
        let block = Cursor { point: SmallVec::from_elem(0, self.space.rank), lanes: 1 };
        let frame = Frame { registers: registers.start(), params, patterns: &self.patterns, block };
        for step in &self.setup {
            (step.run)(step, &frame);
        }
        (registers, frame)
    }

    pub(super) fn execute(&self, steps: &Range<usize>, frame: &Frame) {
        for step in &self.steps[steps.clone()] {
            (step.run)(step, frame);
        }
    }

    fn run_pass(&self, pass: &Pass, blocks: Range<usize>, frame: &mut Frame) {
        self.execute(&pass.once, frame);
        if !pass.each.is_empty() {
            for block in blocks {
                self.space.inner.seek(block, &mut frame.block);
                self.execute(&pass.each, frame);
            }
        }
    }

    /// Gives each task whole rows.
    fn run_whole(&self, params: &[Address]) {
        let Space { outer, inner, width, .. } = &self.space;
        let per_task = TASK_POINTS.div_ceil(inner.count * width);
        pool::for_each(outer.count.div_ceil(per_task), self.cost(), &|task| {
            let (_registers, mut frame) = self.frame(params);
            for block in task * per_task..outer.count.min((task + 1) * per_task) {
                self.space.start_rows(block, &mut frame.block);
                for pass in &self.passes {
                    self.run_pass(pass, 0..inner.count, &mut frame);
                }
            }
        });
    }

    /// Gives each task one segment of a row for one pass. Later passes merge the segments' partial results in order.
    fn run_split(&self, params: &[Address]) {
        let Space { outer, inner, segments, width, .. } = &self.space;
        let tasks = outer.count * segments;
        let mut task_bytes = 0;
        for pass in &self.passes {
            task_bytes += pass.accumulators.iter().map(|each| each.register.bytes(*width)).sum::<usize>();
        }
        let partials = Scratch::new(tasks * task_bytes);
        let start = partials.start();
        for (number, pass) in self.passes.iter().enumerate() {
            pool::for_each(tasks, self.cost(), &|task| {
                let (block, segment) = (task / segments, task % segments);
                if pass.each.is_empty() && (segment > 0 || number + 1 < self.passes.len()) {
                    return;
                }
                let (_registers, mut frame) = self.frame(params);
                self.space.start_rows(block, &mut frame.block);
                // The next accumulator's partial result for the row's first segment.
                let mut partial = start.element((block * segments) as i64, task_bytes);
                for earlier in &self.passes[..number] {
                    self.execute(&earlier.once, &frame);
                    for accumulator in &earlier.accumulators {
                        for segment in 0..*segments {
                            accumulator.merge(partial.element(segment as i64, task_bytes), &frame);
                        }
                        partial = partial.element(1, accumulator.register.bytes(*width));
                    }
                }
                let blocks = inner.count * segment / segments..inner.count * (segment + 1) / segments;
                self.run_pass(pass, blocks, &mut frame);
                for Accumulator { register, .. } in &pass.accumulators {
                    let (to, bytes) = (partial.element(segment as i64, task_bytes), register.bytes(*width));
                    // SAFETY: this partial result belongs to this task, and has the register's size.
                    unsafe { to.0.copy_from_nonoverlapping(frame.address(*register), bytes) };
                    partial = partial.element(1, bytes);
                }
            });
        }
    }
}

impl Routine for Bytecode {
    fn cost(&self) -> Cost {
        let blocks = self.space.outer.count.saturating_mul(self.space.inner.count);
        blocks.saturating_mul(self.steps.len() * (4 + self.space.width / 16))
    }

    unsafe fn run(&self, params: &[Address]) {
        if self.space.segments > 1 { self.run_split(params) } else { self.run_whole(params) }
    }
}
