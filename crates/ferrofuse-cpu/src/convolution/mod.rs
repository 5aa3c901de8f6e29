//! Convolutions as implicit GEMM: the loops of a matrix product, fed with lines that are gathered a few at a time.

mod depthwise;
mod gather;
mod task;

use ferrofuse_ir::{Addressing, Convolution, Param, Product};

use crate::dense::DenseLoops;
use crate::matmul::Blocks;
use crate::memory::Address;
use crate::output::Output;
use crate::pool::{self, Cost};
use crate::routine::Routine;
use crate::simd::InstructionSet;
use gather::{Lines, Operand};
use task::Task;

pub(crate) struct ConvolutionRoutine {
    /// The input and the matrix.
    operands: [Addressing; 2],
    groups: usize,
    rows: usize,
    /// The columns of one group.
    columns: usize,
    depth: usize,
    is_depthwise: bool,
    loops: &'static DenseLoops,
    output: Output,
}

impl ConvolutionRoutine {
    pub fn new(op: &Product, convolution: &Convolution, params: &[Param], set: InstructionSet) -> ConvolutionRoutine {
        let [rows, columns, depth] = convolution.sizes();
        ConvolutionRoutine {
            operands: convolution.addressing(op),
            groups: convolution.groups,
            rows,
            columns,
            depth,
            is_depthwise: convolution.is_depthwise(op),
            loops: DenseLoops::new(set, params[op.input.param].dtype),
            output: Output::of(op, params, set),
        }
    }

    fn blocks(&self) -> Blocks {
        Blocks::new(self.loops, self.depth, 1)
    }

    /// Whether the rows go into panels, rather than the columns.
    fn packs_rows(&self) -> bool {
        let Self { rows, columns, .. } = *self;
        self.operands.iter().all(Addressing::is_depth_major) && (rows <= columns || columns < self.loops.lanes / 2)
    }

    /// The groups, the rows and the columns of each task.
    fn task_size(&self) -> [usize; 3] {
        let (rows, columns, wanted) = (self.rows, self.columns, pool::wanted_tasks().div_ceil(self.groups));
        if self.is_depthwise {
            depthwise::task_size(self.groups, rows, columns)
        } else if self.packs_rows() {
            let [rows, columns] = self.blocks().task_size(rows, columns, wanted);
            [1, rows, columns]
        } else {
            let [columns, rows] = self.blocks().task_size(columns, rows, wanted);
            [1, rows, columns]
        }
    }

    unsafe fn run_task(&self, task: &Task, params: &[Address]) {
        let (loops, width) = (self.loops, self.columns);
        let bind = |operand| Operand::new(operand, params, task.groups.start, loops.size);
        let operands = [bind(&self.operands[0]), bind(&self.operands[1])];
        let columns = task.groups.start * width + task.columns.start..(task.groups.end - 1) * width + task.columns.end;
        let mut tile = self.output.start_tile(params, &Vec::from_iter(task.rows.clone()), columns);
        // SAFETY: the kernel is verified, and these results belong to this task.
        unsafe {
            if self.is_depthwise {
                depthwise::multiply(loops, &operands, task, self.depth, &tile.rows);
            } else {
                let rows = Lines::new(&operands[0], task.rows.clone());
                let columns = Lines::new(&operands[1], task.columns.clone());
                if self.packs_rows() {
                    self.blocks().by_rows(&rows, &columns, &mut tile.rows)
                } else {
                    self.blocks().by_columns(&rows, &columns, &tile.rows)
                }
            }
            self.output.finish_tile(params, tile);
        }
    }
}

impl Routine for ConvolutionRoutine {
    fn cost(&self) -> Cost {
        let Self { rows, columns, depth, .. } = *self;
        self.loops.cost(depth.saturating_mul((self.groups * columns).max(self.loops.lanes)), rows) + 200
    }

    unsafe fn run(&self, params: &[Address]) {
        let [groups, rows, columns] = self.task_size();
        let (row_tasks, column_tasks) = (self.rows.div_ceil(rows), self.columns.div_ceil(columns));
        let part = |number: usize, length: usize, whole: usize| number * length..whole.min((number + 1) * length);
        pool::for_each(self.groups.div_ceil(groups) * column_tasks * row_tasks, self.cost(), &|number| {
            let task = Task {
                groups: part(number / row_tasks / column_tasks, groups, self.groups),
                rows: part(number % row_tasks, rows, self.rows),
                columns: part(number / row_tasks % column_tasks, columns, self.columns),
            };
            // SAFETY: the caller vouches for the parameters.
            unsafe { self.run_task(&task, params) }
        });
    }
}
