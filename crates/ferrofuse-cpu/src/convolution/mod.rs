//! Convolutions: the loops of a matrix product, fed with lines that are gathered a few at a time.

mod depthwise;
mod gather;

use std::ops::Range;

use ferrofuse_ir::{Addressing, Convolution, Param, Product};

use crate::InstructionSet;
use crate::matmul::Blocks;
use crate::memory::Address;
use crate::output::Output;
use crate::pool::{self, Cost};
use crate::product::Products;
use crate::program::Routine;
use gather::{Lines, Operand};

pub(crate) struct Plan {
    /// The input and the matrix.
    operands: [Addressing; 2],
    groups: usize,
    /// The rows, the columns of one group, and the depth.
    sizes: [usize; 3],
    is_depthwise: bool,
    products: &'static Products,
    output: Output,
}

/// Some rows and columns of some groups: either one group, or all columns.
struct Task {
    groups: Range<usize>,
    rows: Range<usize>,
    columns: Range<usize>,
}

impl Plan {
    pub fn new(op: &Product, convolution: &Convolution, params: &[Param], set: InstructionSet) -> Plan {
        Plan {
            operands: convolution.addressing(op),
            groups: convolution.groups,
            sizes: convolution.sizes(),
            is_depthwise: convolution.is_depthwise(op),
            products: Products::new(set, params[op.input.param].dtype),
            output: Output::of(op, params, set),
        }
    }

    fn blocks(&self) -> Blocks {
        Blocks::new(self.products, self.sizes[2], 1)
    }

    /// Whether the rows go into panels, rather than the columns.
    fn packs_rows(&self) -> bool {
        let [rows, columns, _] = self.sizes;
        self.operands.iter().all(Addressing::is_depth_major) && (rows <= columns || columns < self.products.lanes / 2)
    }

    /// The groups, the rows and the columns of each task.
    fn task_size(&self) -> [usize; 3] {
        let ([rows, columns, _], wanted) = (self.sizes, pool::wanted_tasks().div_ceil(self.groups));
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
        let (products, width) = (self.products, self.sizes[1]);
        let operands =
            self.operands.each_ref().map(|each| Operand::new(each, params, task.groups.start, products.size));
        let columns = task.groups.start * width + task.columns.start..(task.groups.end - 1) * width + task.columns.end;
        // SAFETY: the kernel is verified, and these results belong to this task.
        unsafe {
            self.output.write(params, task.rows.clone(), columns, |out| {
                if self.is_depthwise {
                    return depthwise::multiply(products, &operands, task, self.sizes[2], &out);
                }
                let rows = Lines::new(&operands[0], task.rows.clone());
                let columns = Lines::new(&operands[1], task.columns.clone());
                if self.packs_rows() {
                    self.blocks().by_rows(&rows, &columns, out)
                } else {
                    self.blocks().by_columns(&rows, &columns, &out)
                }
            })
        }
    }
}

impl Routine for Plan {
    fn cost(&self) -> Cost {
        let [rows, columns, depth] = self.sizes;
        self.products.cost(depth.saturating_mul((self.groups * columns).max(self.products.lanes)), rows) + 200
    }

    unsafe fn run(&self, params: &[Address]) {
        let (whole, each) = ([self.groups, self.sizes[0], self.sizes[1]], self.task_size());
        let counts = [0, 1, 2].map(|axis| whole[axis].div_ceil(each[axis]));
        pool::for_each(counts.iter().product(), self.cost(), &|task| {
            let part = |axis: usize, number: usize| number * each[axis]..whole[axis].min((number + 1) * each[axis]);
            let (rest, row) = (task / counts[1], task % counts[1]);
            let task =
                Task { groups: part(0, rest / counts[2]), rows: part(1, row), columns: part(2, rest % counts[2]) };
            // SAFETY: the caller vouches for the parameters.
            unsafe { self.run_task(&task, params) }
        });
    }
}
