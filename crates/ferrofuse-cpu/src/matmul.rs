//! Batched matrix products.
//!
//! A block of one operand is packed into panels that stay in the L2 cache, and the other is read where it lies. A
//! model's activations are the smaller operand, so they are packed and its weights are not.

use std::ops::Range;

use ferrofuse_ir::{Layout, Matmul, Param, Tensor};

use crate::InstructionSet;
use crate::matvec::{self, Rows};
use crate::memory::{Address, Scratch};
use crate::pool::{self, Cost};
use crate::product::{Panels, Products, TILE_ROWS, Tile};
use crate::program::Routine;

/// The most words of each line that are packed at a time.
const DEPTH: usize = 768;
/// The most lines that a task packs, and the most words.
const PACKED_LINES: usize = 256;
const PACKED_WORDS: usize = 96 << 10;
/// The lines of the other operand that are finished together: whole tiles and whole vectors.
const STRIP: usize = 48;
/// The most such lines in a task.
const TASK_LINES: usize = 12 * STRIP;

pub(crate) struct Plan {
    op: Matmul,
    products: &'static Products,
    /// The sizes `[m, k, n]`.
    sizes: [usize; 3],
    /// The first element of each matrix.
    lhs_batch: Layout,
    rhs_batch: Layout,
    /// The strides from line to line and along a line.
    lhs_strides: [i64; 2],
    rhs_strides: [i64; 2],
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

/// The first elements of some lines, and the stride along them. Unless that is 1, the lines lie side by side.
struct Lines {
    starts: Vec<Address>,
    step: i64,
}

impl Plan {
    pub fn new(op: &Matmul, params: &[Param], set: InstructionSet) -> Plan {
        let batch = |tensor: &Tensor| tensor.layout.select(0..tensor.layout.shape.len() - 2);
        let matrix = |tensor: &Tensor| {
            let (layout, rank) = (&tensor.layout, tensor.layout.shape.len());
            [rank - 2, rank - 1].map(|axis| (layout.shape[axis], layout.strides[axis]))
        };
        let ([(m, lhs_line), (k, lhs_step)], [(_, rhs_step), (n, rhs_line)]) = (matrix(&op.lhs), matrix(&op.rhs));
        Plan {
            op: op.clone(),
            products: Products::new(set, params[op.out].dtype),
            sizes: [m, k, n],
            lhs_batch: batch(&op.lhs),
            rhs_batch: batch(&op.rhs),
            lhs_strides: [lhs_line, lhs_step],
            rhs_strides: [rhs_line, rhs_step],
        }
    }

    /// For each product the position of its right-hand matrix and its own number, in the order of those.
    unsafe fn members(&self, params: &[Address]) -> Vec<(i64, usize)> {
        let matrix = |product: usize| match &self.op.choice {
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
        self.lhs_strides[1] == 1 && self.rhs_strides[1] == 1
    }

    fn has_few_rows(&self, group: &Group) -> bool {
        self.both_contiguous() && group.rows <= matvec::MAX_ROWS
    }

    /// Whether the rows are packed, rather than the columns.
    fn packs_rows(&self, group: &Group) -> bool {
        let n = self.sizes[2];
        self.both_contiguous() && (group.rows <= 4 * n || n < self.products.panel)
    }

    /// The words of each line that are packed at a time. They alone decide the order of the sums.
    fn depth(&self) -> usize {
        let words = self.products.words(self.sizes[1]);
        words.div_ceil(words.div_ceil(DEPTH)).next_multiple_of(self.products.lanes)
    }

    /// The rows and the columns of each task of a group, if it should make about `wanted` tasks.
    fn task_size(&self, group: &Group, wanted: usize) -> [usize; 2] {
        let [_, k, n] = self.sizes;
        if self.has_few_rows(group) {
            return [group.rows, matvec::lines_per_task(self.products, k)];
        }
        let (packed, other) = if self.packs_rows(group) { (group.rows, n) } else { (n, group.rows) };
        let panel = self.products.panel;
        let room = PACKED_WORDS * self.products.lanes.max(8) / 16 / self.depth();
        let blocks = packed.div_ceil(room.min(PACKED_LINES) / panel * panel);
        let parts = wanted.div_ceil(blocks).max(other.div_ceil(TASK_LINES));
        let packed = packed.div_ceil(blocks).next_multiple_of(panel);
        let other = other.div_ceil(parts).next_multiple_of(STRIP).max(2 * STRIP);
        if self.packs_rows(group) { [packed, other] } else { [other, packed] }
    }

    fn tasks<'a>(&self, groups: &'a [Group]) -> Vec<Task<'a>> {
        let (n, wanted) = (self.sizes[2], (4 * pool::threads()).div_ceil(groups.len()));
        let mut tasks = Vec::new();
        for group in groups {
            let [height, width] = self.task_size(group, wanted);
            for column in (0..n).step_by(width) {
                for row in (0..group.rows).step_by(height) {
                    let (rows, columns) = (row..group.rows.min(row + height), column..n.min(column + width));
                    tasks.push(Task { group, rows, columns });
                }
            }
        }
        tasks
    }

    /// The addresses of a task's rows in the left operand and in the result.
    fn rows(&self, task: &Task, params: &[Address]) -> (Vec<Address>, Vec<Address>) {
        let ([m, _, n], size) = (self.sizes, self.products.size);
        let (mut lhs, mut out) = (Vec::with_capacity(task.rows.len()), Vec::with_capacity(task.rows.len()));
        for member in task.rows.start / m..task.rows.end.div_ceil(m) {
            let product = task.group.members[member].1;
            let matrix = self.lhs_batch.position(product);
            for row in task.rows.start.saturating_sub(member * m)..m.min(task.rows.end - member * m) {
                lhs.push(params[self.op.lhs.param].element(matrix + row as i64 * self.lhs_strides[0], size));
                out.push(params[self.op.out].element(((product * m + row) * n + task.columns.start) as i64, size));
            }
        }
        (lhs, out)
    }

    unsafe fn run_task(&self, task: &Task, params: &[Address]) {
        let (products, [line, step]) = (self.products, self.rhs_strides);
        let (rows, out) = self.rows(task, params);
        let matrix = params[self.op.rhs.param].element(task.group.members[0].0, products.size);
        let column = |column: usize| matrix.element(column as i64 * line, products.size);
        // SAFETY: all lines lie in their operands, and these results belong to this task.
        unsafe {
            if self.has_few_rows(task.group) {
                let rows = Rows::new(products, rows.into_iter(), self.sizes[1]);
                return rows.multiply(column(task.columns.start), line, task.columns.len(), |row| out[row]);
            }
            let rows = Lines { starts: rows, step: self.lhs_strides[1] };
            let columns = Lines { starts: task.columns.clone().map(column).collect(), step };
            if self.packs_rows(task.group) {
                let mut to = out;
                self.multiply(&rows, &columns, &mut |sums, stride, strip| {
                    (products.narrow_columns)(sums, stride, strip.len(), &to);
                    to.iter_mut().for_each(|row| *row = row.element(strip.len() as i64, products.size));
                });
            } else {
                self.multiply(&columns, &rows, &mut |sums, stride, strip| {
                    for (i, &to) in out[strip].iter().enumerate() {
                        (products.narrow)(sums.add(i * stride), task.columns.len(), to);
                    }
                });
            }
        }
    }

    /// Multiplies each line of `packed` by each of `other`. `finish` gets the sums of each strip of `other`, in order.
    unsafe fn multiply(&self, packed: &Lines, other: &Lines, finish: &mut dyn FnMut(*const f32, usize, Range<usize>)) {
        let (products, k, depth) = (self.products, self.sizes[1], self.depth());
        let (lanes, count) = (packed.starts.len(), other.starts.len());
        let stride = lanes.next_multiple_of(products.panel);
        let in_one_pass = products.words(k) <= depth;
        let held = if in_one_pass { STRIP } else { count.next_multiple_of(STRIP) };
        let (_scratch, [start, copies, sums]) = Scratch::with_parts([stride * depth, STRIP * depth, held * stride]);
        let panels = Panels { start, width: products.panel, stride: products.panel * depth };
        for first in (0..k).step_by(depth * products.per_word) {
            let part = first..k.min(first + depth * products.per_word);
            let words = products.words(part.len());
            // SAFETY: the caller vouches for the lines, and the scratch memory has room for each use.
            unsafe {
                packed.pack(0..lanes, &part, panels, products);
                for strip in (0..count).step_by(STRIP).map(|line| line..count.min(line + STRIP)) {
                    let sums = if in_one_pass { sums } else { sums.add(strip.start * stride) };
                    if other.step != 1 {
                        other.pack(strip.clone(), &part, Panels::one(copies, STRIP), products);
                    }
                    for line in strip.clone().step_by(TILE_ROWS) {
                        let (rows, step) = match other.step {
                            1 => (other.tile_rows(line, &part, copies, products), 1),
                            _ => (std::array::from_fn(|i| copies.add(line - strip.start + i).cast_const()), STRIP),
                        };
                        let upcoming = other.at(line + TILE_ROWS, first, products).0;
                        let (sums, add) = (sums.add((line - strip.start) * stride), first > 0);
                        (products.tile)(&Tile { rows, step, panels, lanes, words, sums, stride, add, upcoming });
                    }
                    if part.end == k {
                        finish(sums, stride, strip);
                    }
                }
            }
        }
    }
}

impl Lines {
    /// The address of an element of a line, or of the last line.
    fn at(&self, line: usize, element: usize, products: &Products) -> Address {
        self.starts[line.min(self.starts.len() - 1)].element(element as i64 * self.step, products.size)
    }

    unsafe fn pack(&self, lines: Range<usize>, part: &Range<usize>, to: Panels, products: &Products) {
        // SAFETY: the caller vouches for the lines and the panels.
        unsafe {
            if self.step == 1 {
                let starts: Vec<Address> = lines.map(|line| self.at(line, part.start, products)).collect();
                (products.pack_lines)(&starts, part.len(), to);
            } else {
                let steps: Vec<Address> = part.clone().map(|element| self.at(lines.start, element, products)).collect();
                (products.pack_steps)(&steps, lines.len(), to);
            }
        }
    }

    unsafe fn tile_rows(
        &self,
        line: usize,
        part: &Range<usize>,
        spare: *mut f32,
        products: &Products,
    ) -> [*const f32; TILE_ROWS] {
        let starts = std::array::from_fn(|i| self.at(line + i, part.start, products));
        // SAFETY: the caller vouches for the lines and the spare memory.
        unsafe { products.tile_rows(starts, part.len(), spare) }
    }
}

impl Routine for Plan {
    fn cost(&self) -> Cost {
        let [m, k, n] = self.sizes;
        (self.products.cost(k * n.max(self.products.lanes), m) + 200).saturating_mul(self.lhs_batch.size())
    }

    unsafe fn run(&self, params: &[Address]) {
        // SAFETY: the caller vouches for the parameters.
        let members = unsafe { self.members(params) };
        let shared = members.chunk_by(|a, b| a.0 == b.0 && self.lhs_strides[1] == 1);
        let groups: Vec<Group> = shared.map(|members| Group { members, rows: members.len() * self.sizes[0] }).collect();
        let tasks = self.tasks(&groups);
        // SAFETY: the caller vouches for the parameters.
        pool::for_each(tasks.len(), self.cost(), &|task| unsafe { self.run_task(&tasks[task], params) });
    }
}
