//! Scans (cumulative sums, products, minima and maxima) along an axis.

use std::ops::Range;

use ferrofuse_ir::{DType, Param, ReduceOp, Scan};

use crate::element::{Element, Lane, with_element};
use crate::memory::Address;
use crate::pool::{self, Cost};
use crate::routine::Routine;
use crate::view::View;

/// The most columns of a task.
const COLUMNS: usize = 256;

pub(crate) struct ScanRoutine {
    op: Scan,
    dtype: DType,
}

impl ScanRoutine {
    pub fn new(op: &Scan, params: &[Param]) -> ScanRoutine {
        ScanRoutine { op: op.clone(), dtype: params[op.out].dtype }
    }
}

impl Routine for ScanRoutine {
    fn cost(&self) -> Cost {
        self.op.input.layout.size()
    }

    unsafe fn run(&self, params: &[Address]) {
        let input = View::<3>::new(&self.op.input, params, self.dtype.size());
        let [outer, length, inner] = input.dims;
        // A verified scan is not of a half type.
        let scan = with_element!(self.dtype, E => scan::<E> as unsafe fn(_, &_, _, _, _);
            U16 u16, U32 u32, U64 u64, I8 i8, I16 i16, I32 i32, I64 i64, F32 f32, F64 f64);
        let blocks = inner.div_ceil(COLUMNS);
        pool::for_each(outer * blocks, self.cost(), &|task| {
            let (outer, first) = (task / blocks, task % blocks * COLUMNS);
            let out = params[self.op.out].element((outer * length * inner) as i64, self.dtype.size());
            // SAFETY: these columns are in the input, and their results belong to this task.
            unsafe { scan(self.op.op, &input, outer, first..inner.min(first + COLUMNS), out) }
        });
    }
}

unsafe fn scan<E: Element>(op: ReduceOp, input: &View<3>, outer: usize, columns: Range<usize>, out: Address) {
    let [_, length, inner] = input.dims;
    let advance = |total: <E::Lane as Lane>::Total, step: usize, column: usize| {
        // SAFETY: the caller vouches for these columns of the input and the result.
        unsafe {
            let value = input.get::<E>([outer, step, column]).widen().to_total();
            let total = if step == 0 { value } else { total.combine(op, value) };
            *out.at((step * inner + column) as i64) = E::narrow(Lane::from_total(total));
            total
        }
    };
    if columns.len() == 1 {
        let mut total = Default::default();
        for step in 0..length {
            total = advance(total, step, columns.start);
        }
        return;
    }
    let mut totals = [Default::default(); COLUMNS];
    for step in 0..length {
        for (i, total) in totals[..columns.len()].iter_mut().enumerate() {
            *total = advance(*total, step, columns.start + i);
        }
    }
}
