//! Bodies as register bytecode.
//!
//! The index space is cut into blocks of points (`space`). Each value of a block lives in a register that is small
//! enough for the L1 cache, and each step (`lower`) is one precompiled loop over registers (`arithmetic`, `access`).

mod access;
mod arithmetic;
mod convert;
mod lower;
mod machine;
mod registers;
mod rows;
mod space;

use std::ops::Range;

use ferrofuse_ir::Body;
use smallvec::SmallVec;

use crate::InstructionSet;
use crate::memory::{Address, Scratch};
use crate::pool::{self, Cost};
use crate::program::Routine;
use access::Walk;
use machine::{Frame, Run, Slot, Step};
pub(crate) use rows::RowBytecode;
use space::Space;

/// About how many points make one task.
const TASK_POINTS: usize = 8 << 10;

/// A compiled [`Body`].
pub(crate) struct Bytecode {
    space: Space,
    steps: Vec<Step>,
    walks: Vec<Walk>,
    /// The steps whose results are the same for all blocks.
    setup: Vec<Step>,
    stages: SmallVec<[Stage; 1]>,
    register_bytes: usize,
}

/// One pass over a row.
struct Stage {
    /// The steps that run once, first.
    once: Range<usize>,
    /// The steps that run for each block of the row.
    each: Range<usize>,
    totals: Vec<Total>,
}

/// A register that gathers a reduction over the blocks of a row.
struct Total {
    slot: Slot,
    /// A register of the same kind, for the total of another segment.
    spare: Slot,
    /// Combines a step's two operands as the reduction does.
    combine: Run,
}

impl Bytecode {
    pub fn new(body: &Body, set: InstructionSet) -> Bytecode {
        lower::lower(body, false, set)
    }

    /// Runs the first `points` of a pointwise body that is a single block, on this thread.
    pub unsafe fn run_first(&self, params: &[Address], points: usize) {
        debug_assert!(self.space.outer.count * self.space.inner.count == 1 && points <= self.space.width);
        self.with_frame(params, |frame| {
            frame.lanes = points;
            self.execute(&(0..self.steps.len()), frame);
        });
    }

    /// Calls `work` with a frame of this thread in which the setup has run.
    fn with_frame(&self, params: &[Address], work: impl FnOnce(&mut Frame)) {
        let registers = Scratch::new(self.register_bytes);
        let point = SmallVec::from_elem(0, self.space.rank);
        let mut frame = Frame { registers: registers.start(), params, walks: &self.walks, point, lanes: 1 };
        self.setup.iter().for_each(|step| (step.run)(step, &frame));
        work(&mut frame);
    }

    fn execute(&self, steps: &Range<usize>, frame: &Frame) {
        self.steps[steps.clone()].iter().for_each(|step| (step.run)(step, frame));
    }

    fn run_stage(&self, stage: &Stage, blocks: Range<usize>, frame: &mut Frame) {
        self.execute(&stage.once, frame);
        if !stage.each.is_empty() {
            for block in blocks {
                self.space.inner.seek(block, frame);
                self.execute(&stage.each, frame);
            }
        }
    }

    /// Gives each task whole rows.
    fn run_whole(&self, params: &[Address]) {
        let Space { outer, inner, width, .. } = &self.space;
        let each = TASK_POINTS.div_ceil(inner.count * width);
        pool::for_each(outer.count.div_ceil(each), self.cost(), &|task| {
            self.with_frame(params, |frame| {
                for block in task * each..outer.count.min((task + 1) * each) {
                    self.space.enter(block, frame);
                    self.stages.iter().for_each(|stage| self.run_stage(stage, 0..inner.count, frame));
                }
            })
        });
    }

    /// Gives each task one segment of a row for one stage. Later stages combine the segments' totals in order.
    fn run_split(&self, params: &[Address]) {
        let Space { outer, inner, segments, .. } = &self.space;
        let tasks = outer.count * segments;
        let bytes = self.stages.iter().flat_map(|stage| &stage.totals).map(|total| self.bytes_of(total)).sum::<usize>();
        let partials = Scratch::new(tasks * bytes);
        let start = partials.start();
        for (number, stage) in self.stages.iter().enumerate() {
            pool::for_each(tasks, self.cost(), &|task| {
                let (block, segment) = (task / segments, task % segments);
                if stage.each.is_empty() && (segment > 0 || number + 1 < self.stages.len()) {
                    return;
                }
                self.with_frame(params, |frame| {
                    self.space.enter(block, frame);
                    let mut partial = start.element((block * segments) as i64, bytes);
                    for earlier in &self.stages[..number] {
                        self.execute(&earlier.once, frame);
                        for total in &earlier.totals {
                            (0..*segments).for_each(|i| frame.combine(total, partial.element(i as i64, bytes)));
                            partial = partial.element(1, self.bytes_of(total));
                        }
                    }
                    let blocks = inner.count * segment / segments..inner.count * (segment + 1) / segments;
                    self.run_stage(stage, blocks, frame);
                    for total in &stage.totals {
                        let (to, size) = (partial.element(segment as i64, bytes), self.bytes_of(total));
                        // SAFETY: this part of the partial totals belongs to this task, and has the register's size.
                        unsafe { to.0.copy_from_nonoverlapping(frame.address(total.slot), size) };
                        partial = partial.element(1, size);
                    }
                })
            });
        }
    }

    fn bytes_of(&self, total: &Total) -> usize {
        total.slot.bytes(self.space.width)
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
