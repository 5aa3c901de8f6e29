//! Products of a few rows (GEMV), which are bound by memory bandwidth.

use ferrofuse_ir::{Param, Product, Result, Tensor, Weight};

use crate::dense::{DenseLoops, Rows};
use crate::memory::Address;
use crate::packed;
use crate::pool::{self, Cost};
use crate::routine::Routine;
use crate::simd::{InstructionSet, MAX_LANES};
use crate::view::View;

/// About how many bytes of a matrix make one task.
const TASK_BYTES: usize = 512 << 10;

pub(crate) struct MatvecRoutine {
    input: Tensor,
    weights: Vec<Weight>,
    loops: &'static DenseLoops,
    /// For each weight, its matrix if that is packed.
    packed: Vec<Option<packed::Matrix>>,
}

/// The lines of each task, for a matrix with `lines` lines of `line_bytes` each.
pub(crate) fn lines_per_task(lines: usize, line_bytes: usize) -> usize {
    (TASK_BYTES / line_bytes).min(lines.div_ceil(pool::wanted_tasks())).clamp(1, 1024).next_multiple_of(MAX_LANES)
}

impl MatvecRoutine {
    pub fn new(op: &Product, params: &[Param], set: InstructionSet) -> Result<MatvecRoutine> {
        let loops = DenseLoops::new(set, params[op.input.param].dtype);
        let packed = |weight: &Weight| {
            weight
                .packing
                .as_ref()
                .map(|packing| packed::Matrix::new(&weight.matrix, packing, params, loops, set))
                .transpose()
        };
        Ok(MatvecRoutine {
            input: op.input.clone(),
            weights: op.weights.clone(),
            loops,
            packed: op.weights.iter().map(packed).collect::<Result<_>>()?,
        })
    }
}

impl Routine for MatvecRoutine {
    fn cost(&self) -> Cost {
        let [rows, length] = self.input.dims();
        self.loops.cost(self.weights.iter().map(|weight| weight.matrix.layout.shape[0] * length).sum(), rows)
    }

    unsafe fn run(&self, params: &[Address]) {
        let MatvecRoutine { input, weights, loops, .. } = self;
        let input = View::<2>::new(input, params, loops.size);
        let [count, length] = input.dims;
        let (start, first_packed) = (|row| input.at([row, 0]), self.packed.iter().find_map(Option::as_ref));
        // SAFETY: the input has these rows.
        let (dense_rows, packed_rows) = unsafe {
            let dense = self.packed.iter().any(Option::is_none).then(|| Rows::new(loops, count, length, &start));
            (dense, first_packed.map(|matrix| matrix.input((0..count).map(start).collect())))
        };
        let line_bytes = first_packed.map_or(length * loops.size, packed::Matrix::line_bytes);
        let each = lines_per_task(weights.iter().map(|weight| weight.matrix.layout.shape[0]).sum(), line_bytes);
        let tasks_of = |weight: &Weight| weight.matrix.layout.shape[0].div_ceil(each);
        pool::for_each(weights.iter().map(tasks_of).sum(), self.cost(), &|mut task| {
            let mut number = 0;
            while let Some(later) = task.checked_sub(tasks_of(&weights[number])) {
                (task, number) = (later, number + 1);
            }
            let Weight { matrix, result, .. } = &weights[number];
            let width = matrix.layout.shape[0];
            let lines = task * each..width.min((task + 1) * each);
            let out = |row: usize| params[*result].element((row * width + lines.start) as i64, loops.size);
            // SAFETY: these lines are in the matrix, and their results belong to this task.
            unsafe {
                if let (Some(matrix), Some(rows)) = (&self.packed[number], &packed_rows) {
                    matrix.multiply(params, rows, lines.clone(), &out);
                } else if let Some(rows) = &dense_rows {
                    let matrix = View::<2>::new(matrix, params, loops.size);
                    rows.multiply(matrix.at([lines.start, 0]), matrix.strides[0], lines.len(), &out);
                }
            }
        });
    }
}
