//! Products of a few rows, which run at the speed at which memory delivers the weights.

use ferrofuse_ir::{Param, Product, Result, Tensor, Weight};

use crate::InstructionSet;
use crate::memory::{Address, Scratch};
use crate::packed;
use crate::pool::{self, Cost};
use crate::product::{Dots, Products};
use crate::program::Routine;
use crate::simd::MAX_LANES;
use crate::view::View;

/// With more rows than this, the tiles of a matrix product are quicker.
pub(crate) const MAX_ROWS: usize = 8;
/// About how many bytes of a matrix make one task.
const TASK_BYTES: usize = 128 << 10;

pub(crate) struct Plan {
    input: Tensor,
    weights: Vec<Weight>,
    products: &'static Products,
    /// For each weight, its matrix if that is packed.
    packed: Vec<Option<packed::Matrix>>,
}

/// Some rows, as words, that multiply the lines of a matrix.
pub(crate) struct Rows {
    products: &'static Products,
    words: Scratch,
    pub count: usize,
    length: usize,
}

impl Rows {
    /// Each of `rows` must hold `length` elements.
    pub unsafe fn new(
        products: &'static Products,
        rows: impl ExactSizeIterator<Item = Address>,
        length: usize,
    ) -> Rows {
        let (count, stride) = (rows.len(), products.padded_words(length));
        let words = Scratch::new(count * stride * size_of::<f32>());
        for (i, row) in rows.enumerate() {
            // SAFETY: the caller's promise, and the scratch memory has room.
            unsafe { (products.to_words)(row, length, words.start().at((i * stride) as i64)) };
        }
        Rows { products, words, count, length }
    }

    /// Writes each row's products with `lines` lines of a matrix, `matrix_stride` elements apart, to `sums`.
    pub unsafe fn dots(&self, matrix: Address, matrix_stride: i64, lines: usize, sums: *mut f32, sums_stride: usize) {
        let Rows { products, count: rows, length, .. } = *self;
        let (input, input_stride) = (self.words.start().at(0), products.padded_words(length));
        let dots = Dots { input, input_stride, rows, matrix, matrix_stride, lines, length, sums, sums_stride };
        // SAFETY: the caller vouches for the matrix and the sums.
        unsafe { (products.dots)(&dots) }
    }

    /// The same, rounded to elements. `out` gives the address of each row's results.
    pub unsafe fn multiply(&self, matrix: Address, stride: i64, lines: usize, out: impl Fn(usize) -> Address) {
        let padded = lines.next_multiple_of(MAX_LANES);
        let (_scratch, [sums]) = Scratch::with_parts([self.count * padded]);
        // SAFETY: the caller vouches for the matrix and the results, and the scratch memory has room.
        unsafe {
            self.dots(matrix, stride, lines, sums, padded);
            (0..self.count).for_each(|row| (self.products.narrow)(sums.add(row * padded), lines, out(row)));
        }
    }
}

/// How many of some lines, of so many bytes each, make one task.
pub(crate) fn lines_per_task(lines: usize, line_bytes: usize) -> usize {
    (TASK_BYTES / line_bytes).min(lines.div_ceil(pool::wanted_tasks())).clamp(1, 1024).next_multiple_of(MAX_LANES)
}

impl Plan {
    pub fn new(op: &Product, params: &[Param], set: InstructionSet) -> Result<Plan> {
        let products = Products::new(set, params[op.input.param].dtype);
        let packed = |weight: &Weight| {
            weight
                .packing
                .as_ref()
                .map(|packing| packed::Matrix::new(&weight.matrix, packing, params, products, set))
                .transpose()
        };
        Ok(Plan {
            input: op.input.clone(),
            weights: op.weights.clone(),
            products,
            packed: op.weights.iter().map(packed).collect::<Result<_>>()?,
        })
    }
}

impl Routine for Plan {
    fn cost(&self) -> Cost {
        let [rows, length] = self.input.dims();
        self.products.cost(self.weights.iter().map(|weight| weight.matrix.layout.shape[0] * length).sum(), rows)
    }

    unsafe fn run(&self, params: &[Address]) {
        let Plan { input, weights, products, .. } = self;
        let input = View::<2>::new(input, params, products.size);
        let [count, length] = input.dims;
        let starts = || (0..count).map(|row| input.at([row, 0]));
        // SAFETY: the input has these rows.
        let (dense_rows, packed_rows) = unsafe {
            let dense = self.packed.iter().any(Option::is_none).then(|| Rows::new(products, starts(), length));
            (dense, self.packed.iter().flatten().next().map(|matrix| matrix.input(starts())))
        };
        let line_bytes = self.packed.iter().flatten().next().map_or(length * products.size, packed::Matrix::line_bytes);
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
            let out = |row: usize| params[*result].element((row * width + lines.start) as i64, products.size);
            // SAFETY: these lines lie in the matrix, and their results belong to this task.
            unsafe {
                if let (Some(matrix), Some(rows)) = (&self.packed[number], &packed_rows) {
                    matrix.multiply(params, rows, lines.clone(), &out);
                } else if let Some(rows) = &dense_rows {
                    let matrix = View::<2>::new(matrix, params, products.size);
                    rows.multiply(matrix.at([lines.start, 0]), matrix.strides[0], lines.len(), out);
                }
            }
        });
    }
}
