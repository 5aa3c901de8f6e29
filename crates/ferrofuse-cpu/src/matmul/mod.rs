//! Batched matrix products (GEMM).
//!
//! A block of one operand is packed into panels that stay in the L2 cache, and the other is read in place. A model's
//! activations are the smaller operand, so they go into panels and its weights do not.

mod blocks;
mod transposed;

use std::ops::Range;

use ferrofuse_ir::{Layout, Matmul, Param, Product, Result, Tensor, Weight};

use crate::dense::{DenseLoops, MAX_ROWS, Rows, STRIP};
use crate::matvec;
use crate::memory::Address;
use crate::output::Output;
use crate::packed::{self, QuantizedRows};
use crate::pool::{self, Cost};
use crate::routine::Routine;
use crate::simd::InstructionSet;
pub(crate) use blocks::{Blocks, Broadcast, Pack};
use blocks::{Lines, PackedLines};
use transposed::Columns;

/// The most rows and columns of a task whose rows are quantised. It unpacks each of its columns once.
const QUANTIZED_TASK_ROWS: usize = 128;
const QUANTIZED_TASK_COLUMNS: usize = 32 * STRIP;

pub(crate) struct MatmulRoutine {
    op: Matmul,
    output: Output,
    loops: &'static DenseLoops,
    /// The right-hand operand, if it is packed. Its positions then count lines.
    packed: Option<packed::Matrix>,
    m: usize,
    k: usize,
    n: usize,
    /// The first element of each matrix.
    lhs_batch: Layout,
    rhs_batch: Layout,
    lhs_strides: LineStrides,
    rhs_strides: LineStrides,
}

#[derive(Clone, Copy)]
struct LineStrides {
    /// From one line to the next.
    line: i64,
    /// Along a line.
    step: i64,
}

/// The products that share one right-hand matrix, as one product with all of their rows.
struct Group<'a> {
    /// The matrix's position, and the number of a product, for each of them.
    members: &'a [(i64, usize)],
    rows: usize,
}

/// Some rows and columns of a group.
struct Task<'a> {
    group: &'a Group<'a>,
    rows: Range<usize>,
    columns: Range<usize>,
}

impl MatmulRoutine {
    /// The product with one weight.
    pub fn new(
        op: &Product,
        weight: &Weight,
        output: Output,
        params: &[Param],
        set: InstructionSet,
    ) -> Result<MatmulRoutine> {
        let Some(packing) = &weight.packing else {
            return Ok(MatmulRoutine::dense(&op.matmul(weight), output, params, set));
        };
        let (shape, width) = (&weight.matrix.layout.shape, weight.width());
        let mut layout = Layout::contiguous(&[]);
        for &experts in &shape[..shape.len() - 2] {
            layout.push(experts, width as i64);
        }
        layout.push(op.depth(), 1);
        layout.push(width, 1);
        let lines = Matmul { rhs: Tensor { param: weight.matrix.param, layout }, ..op.matmul(weight) };
        let plan = MatmulRoutine::dense(&lines, output, params, set);
        Ok(MatmulRoutine {
            packed: Some(packed::Matrix::new(&weight.matrix, packing, params, plan.loops, set)?),
            ..plan
        })
    }

    fn dense(op: &Matmul, output: Output, params: &[Param], set: InstructionSet) -> MatmulRoutine {
        let batch = |tensor: &Tensor| tensor.layout.select(0..tensor.layout.shape.len() - 2);
        let matrix = |tensor: &Tensor| {
            let (layout, rank) = (&tensor.layout, tensor.layout.shape.len());
            [(layout.shape[rank - 2], layout.strides[rank - 2]), (layout.shape[rank - 1], layout.strides[rank - 1])]
        };
        let ([(m, lhs_line), (k, lhs_step)], [(_, rhs_step), (n, rhs_line)]) = (matrix(&op.lhs), matrix(&op.rhs));
        MatmulRoutine {
            op: op.clone(),
            output,
            loops: DenseLoops::new(set, params[op.out].dtype),
            packed: None,
            m,
            k,
            n,
            lhs_batch: batch(&op.lhs),
            rhs_batch: batch(&op.rhs),
            lhs_strides: LineStrides { line: lhs_line, step: lhs_step },
            rhs_strides: LineStrides { line: rhs_line, step: rhs_step },
        }
    }

    /// For each product of the batch, the position of its right-hand matrix and its own number, sorted.
    unsafe fn members(&self, params: &[Address]) -> Vec<(i64, usize)> {
        let matrix = |product: usize| match &self.op.routing {
            // SAFETY: there is a choice for each product.
            Some(choice) => unsafe { *params[choice.param].at::<i32>(choice.layout.position(product)) }.max(0) as usize,
            None => product,
        };
        let last = self.rhs_batch.size() - 1;
        let member = |product| (self.rhs_batch.position(matrix(product).min(last)), product);
        let mut members: Vec<_> = (0..self.lhs_batch.size()).map(member).collect();
        members.sort_unstable();
        members
    }

    fn both_contiguous(&self) -> bool {
        self.lhs_strides.step == 1 && self.rhs_strides.step == 1
    }

    fn has_few_rows(&self, group: &Group) -> bool {
        self.both_contiguous() && group.rows <= MAX_ROWS
    }

    /// Whether a few rows multiply a matrix that is stored as `[in, out]`.
    fn is_transposed(&self, group: &Group) -> bool {
        self.lhs_strides.step == 1 && self.rhs_strides.line == 1 && !self.both_contiguous() && group.rows <= MAX_ROWS
    }

    /// Whether the rows go into panels, rather than the columns.
    fn packs_rows(&self, group: &Group) -> bool {
        let n = self.n;
        self.both_contiguous() && (self.packed.is_some() || group.rows <= 4 * n || n < self.loops.panel)
    }

    fn blocks(&self) -> Blocks {
        Blocks::new(self.loops, self.k, self.packed.as_ref().map_or(1, packed::Matrix::block_values))
    }

    /// The rows and the columns of each task of a group, which is one of `groups`.
    fn task_size(&self, group: &Group, groups: usize) -> [usize; 2] {
        let (k, n, wanted) = (self.k, self.n, pool::wanted_tasks().div_ceil(groups));
        if self.has_few_rows(group) {
            let line_bytes = self.packed.as_ref().map_or(k * self.loops.size, packed::Matrix::line_bytes);
            return [group.rows, matvec::lines_per_task(n * groups, line_bytes)];
        }
        if self.is_transposed(group) {
            return [group.rows, transposed::columns_per_task(n, self.loops.size)];
        }
        if let Some(packed) = self.packed.as_ref().filter(|packed| packed.quantizes()) {
            let blocks = group.rows.div_ceil(QUANTIZED_TASK_ROWS);
            let parts = wanted.div_ceil(blocks).max(n.div_ceil(QUANTIZED_TASK_COLUMNS));
            let rows = group.rows.div_ceil(blocks).next_multiple_of(packed.panel_rows());
            return [rows, n.div_ceil(parts).next_multiple_of(STRIP).max(2 * STRIP)];
        }
        let (packed, other) = if self.packs_rows(group) { (group.rows, n) } else { (n, group.rows) };
        let [packed, other] = self.blocks().task_size(packed, other, wanted);
        if self.packs_rows(group) { [packed, other] } else { [other, packed] }
    }

    fn tasks<'a>(&self, groups: &'a [Group]) -> Vec<Task<'a>> {
        let (n, mut tasks) = (self.n, Vec::new());
        for group in groups {
            let [height, width] = self.task_size(group, groups.len());
            for column in (0..n).step_by(width) {
                for row in (0..group.rows).step_by(height) {
                    let (rows, columns) = (row..group.rows.min(row + height), column..n.min(column + width));
                    tasks.push(Task { group, rows, columns });
                }
            }
        }
        tasks
    }

    /// The addresses of a task's rows in the left operand, and their numbers in the result.
    fn rows(&self, task: &Task, params: &[Address]) -> (Vec<Address>, Vec<usize>) {
        let (m, size) = (self.m, self.loops.size);
        let (mut lhs, mut out) = (Vec::with_capacity(task.rows.len()), Vec::with_capacity(task.rows.len()));
        for member in task.rows.start / m..task.rows.end.div_ceil(m) {
            let product = task.group.members[member].1;
            let matrix = self.lhs_batch.position(product);
            for row in task.rows.start.saturating_sub(member * m)..m.min(task.rows.end - member * m) {
                lhs.push(params[self.op.lhs.param].element(matrix + row as i64 * self.lhs_strides.line, size));
                out.push(product * m + row);
            }
        }
        (lhs, out)
    }

    /// Quantises the rows ahead of the tasks, if several need each row. The many groups of a routed product have few
    /// tasks each, which quantise their own rows within the cache.
    unsafe fn shared_rows(&self, groups: &[Group], params: &[Address]) -> Option<QuantizedRows> {
        let ([group], Some(packed)) = (groups, &self.packed) else { return None };
        if !packed.quantizes() || self.has_few_rows(group) || self.task_size(group, 1)[1] >= self.n {
            return None;
        }
        let (rows, _) = self.rows(&Task { group, rows: 0..group.rows, columns: 0..self.n }, params);
        // SAFETY: the caller vouches for the parameters.
        Some(unsafe { QuantizedRows::new(packed, &rows) })
    }

    unsafe fn run_task(&self, task: &Task, params: &[Address], shared: Option<&QuantizedRows>) {
        let (rows, numbers) = self.rows(task, params);
        // SAFETY: the caller vouches for the parameters, and a product with an epilogue has one group.
        unsafe {
            let mut tile = self.output.start_tile(params, &numbers, task.columns.clone());
            self.multiply(task, params, rows, shared, &mut tile.rows);
            self.output.finish_tile(params, tile);
        }
    }

    /// `out` has the address of the results of each of `rows`.
    unsafe fn multiply(
        &self,
        task: &Task,
        params: &[Address],
        rows: Vec<Address>,
        shared: Option<&QuantizedRows>,
        out: &mut [Address],
    ) {
        let (loops, length, LineStrides { line, step }) = (self.loops, self.k, self.rhs_strides);
        let (matrix, count) = (task.group.members[0].0, task.columns.len());
        let column = |column: usize| params[self.op.rhs.param].element(matrix + column as i64 * line, loops.size);
        let packed = self.packed.as_ref().map(|packed| (packed, matrix as usize + task.columns.start));
        // SAFETY: all lines are in their operands, and these results belong to this task.
        unsafe {
            if self.has_few_rows(task.group) {
                let out = |row: usize| out[row];
                return match packed {
                    Some((packed, first)) => packed.multiply(params, &packed.input(rows), first..first + count, &out),
                    None => Rows::new(loops, rows.len(), length, &|row| rows[row]).multiply(
                        column(task.columns.start),
                        line,
                        count,
                        &out,
                    ),
                };
            }
            if self.is_transposed(task.group) {
                let columns = Columns { start: column(task.columns.start), stride: step, count, depth: length };
                return transposed::multiply(loops, &rows, &columns, out);
            }
            if let Some((packed, first)) = packed.filter(|(packed, _)| packed.quantizes()) {
                let lines = first..first + count;
                return match shared {
                    Some(all) => packed.multiply_in_panels(params, all, task.rows.start, lines, out),
                    None => packed.multiply_in_panels(params, &QuantizedRows::new(packed, &rows), 0, lines, out),
                };
            }
            let blocks = self.blocks();
            let rows = Lines { starts: rows, step: self.lhs_strides.step };
            let columns = || Lines { starts: task.columns.clone().map(column).collect(), step };
            if let Some((matrix, first)) = packed {
                let workspace = matrix.workspace(blocks.depth);
                blocks.by_rows(&rows, &PackedLines { matrix, params, lines: first..first + count, workspace }, out);
            } else if self.packs_rows(task.group) {
                blocks.by_rows(&rows, &columns(), out);
            } else {
                blocks.by_columns(&rows, &columns(), out);
            }
        }
    }
}

impl Routine for MatmulRoutine {
    fn cost(&self) -> Cost {
        let Self { m, k, n, .. } = *self;
        (self.loops.cost(k * n.max(self.loops.lanes), m) + 200).saturating_mul(self.lhs_batch.size())
    }

    unsafe fn run(&self, params: &[Address]) {
        // SAFETY: the caller vouches for the parameters.
        let members = unsafe { self.members(params) };
        let shared = members.chunk_by(|a, b| a.0 == b.0 && self.lhs_strides.step == 1);
        let groups: Vec<Group> = shared.map(|members| Group { members, rows: members.len() * self.m }).collect();
        let tasks = self.tasks(&groups);
        // SAFETY: the caller vouches for the parameters.
        unsafe {
            let rows = self.shared_rows(&groups, params);
            pool::for_each(tasks.len(), self.cost(), &|task| self.run_task(&tasks[task], params, rows.as_ref()));
        }
    }
}
