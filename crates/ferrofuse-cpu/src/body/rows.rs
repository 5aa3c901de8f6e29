//! Bodies that their caller runs a few rows at a time, as a product does with its epilogue.

use std::ops::Range;

use ferrofuse_ir::{Body, Dims};

use super::bytecode::Bytecode;
use super::lower;
use crate::memory::Address;
use crate::simd::InstructionSet;

/// A compiled body without a reduction, whose last axis runs along a row and whose others number the rows.
pub(crate) struct RowBytecode {
    bytecode: Bytecode,
    row_dims: Dims,
}

impl RowBytecode {
    /// The body has at least two axes.
    pub fn new(body: &Body, set: InstructionSet) -> RowBytecode {
        RowBytecode { bytecode: lower::by_rows(body, set), row_dims: body.dims[..body.dims.len() - 1].into() }
    }

    /// Runs some rows on this thread. Their accesses must be in `params`, and no other thread may use what they write.
    pub unsafe fn run(&self, params: &[Address], mut rows: Range<usize>) {
        let (bytecode, last) = (&self.bytecode, self.row_dims.len() - 1);
        let (pass, height, columns) =
            (&bytecode.passes[0], bytecode.space.lane_axes[0].1, bytecode.space.lane_axes[1].1);
        let (_registers, mut frame) = bytecode.frame(params);
        frame.block.lanes = height * columns;
        bytecode.execute(&pass.once, &frame);
        while !rows.is_empty() {
            let (point, mut rest) = (&mut frame.block.point[..], rows.start);
            for (axis, &size) in self.row_dims.iter().enumerate().rev() {
                (rest, point[axis]) = (rest / size, (rest % size) as i64);
            }
            let count = height.min(rows.len()).min(self.row_dims[last] - point[last] as usize);
            frame.block.lanes = count * columns;
            bytecode.execute(&pass.each, &frame);
            rows.start += count;
        }
    }
}
