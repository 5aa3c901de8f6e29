//! Indexed updates that may collide. Each task owns some columns of the target, and takes their updates in order.

use std::ops::Range;

use ferrofuse_ir::{DType, Param, Scatter};

use crate::element::{Element, Lane, with_element};
use crate::memory::Address;
use crate::pool::{self, Cost};
use crate::routine::Routine;
use crate::view::View;

/// The most columns of a task.
const COLUMNS: usize = 256;

pub(crate) struct ScatterRoutine {
    op: Scatter,
    dtype: DType,
    index_size: usize,
}

impl ScatterRoutine {
    pub fn new(op: &Scatter, params: &[Param]) -> ScatterRoutine {
        ScatterRoutine {
            op: op.clone(),
            dtype: params[op.target].dtype,
            index_size: params[op.indices.param].dtype.size(),
        }
    }

    unsafe fn update<E: Element>(&self, params: &[Address], outer: usize, columns: Range<usize>) {
        let Scatter { combine, extent, .. } = self.op;
        let indices = View::<3>::new(&self.op.indices, params, self.index_size);
        let updates = View::<3>::new(&self.op.updates, params, size_of::<E>());
        let ([_, count, inner], target) = (updates.dims, params[self.op.target]);
        for step in 0..count {
            for column in columns.clone() {
                let at = [outer, step, column];
                // SAFETY: the inputs have this element, and the caller owns this column of the target.
                unsafe {
                    let index =
                        if self.index_size == 4 { indices.get::<i32>(at).into() } else { indices.get::<i64>(at) };
                    if (0..extent as i64).contains(&index) {
                        let to = target.at::<E>(((outer * extent + index as usize) * inner + column) as i64);
                        let update = updates.get::<E>(at);
                        *to = combine.map_or(update, |op| E::narrow((*to).widen().combine(op, update.widen())));
                    }
                }
            }
        }
    }
}

impl Routine for ScatterRoutine {
    fn cost(&self) -> Cost {
        self.op.updates.layout.size().saturating_mul(2)
    }

    unsafe fn run(&self, params: &[Address]) {
        let [outer, _, inner] = self.op.updates.dims();
        let blocks = inner.div_ceil(COLUMNS);
        pool::for_each(outer * blocks, self.cost(), &|task| {
            let first = task % blocks * COLUMNS;
            let columns = first..inner.min(first + COLUMNS);
            // SAFETY: the caller vouches for the parameters, and these columns belong to this task.
            unsafe { with_element!(self.dtype, E => self.update::<E>(params, task / blocks, columns)) }
        });
    }
}
