//! Plans a product with the fallback kernels, where cuBLASLt cannot take it.

use ferrofuse_ir::{DType, Tensor};

use super::Product;
use crate::kernels::sequence;
use crate::plan::{Arg, Dispatch, Place, Step};

const THREADS: usize = 256;

impl Product<'_> {
    pub(super) fn with_fallback_kernel(&self) -> Step {
        let Product { m, n, .. } = *self;
        let (entry, blocks, vector) = if m <= 8 && self.lhs_steps[1] == 1 && self.rhs_steps[0] == 1 {
            ("multiply_thin", m * n.div_ceil(THREADS / 32), self.vector())
        } else {
            ("multiply_tiled", m.div_ceil(64) * n.div_ceil(64), 1)
        };
        let constants = [("VECTOR", vector), ("BATCH_AXES", self.batch.len())];
        let source =
            sequence::source(self.dtype, &constants, &[include_str!("product.cu"), include_str!("fallback.cu")]);
        let (grid, args) = ([blocks * self.count(), 1, 1], vec![self.arg()]);
        Step::Dispatch(Dispatch { source, entry, grid, threads: THREADS, shared_bytes: 0, args })
    }

    /// The `Product` of `product.cu`.
    fn arg(&self) -> Arg {
        let Product { op, dtype, m, n, k, lhs_steps, rhs_steps, .. } = *self;
        let routing = op.routing.as_ref().map_or(Arg::NULL, |routing| Place::of(routing, DType::I32).into());
        let mut fields = vec![Place::of(&op.lhs, dtype).into(), Place::of(&op.rhs, dtype).into()];
        fields.extend([Place::Param(op.out, 0).into(), routing]);
        fields.extend([Arg::int(op.rhs.layout.shape[0]), Arg::int(op.rhs.layout.strides[0])]);
        fields.extend([m, n, k].map(Arg::int).into_iter().chain(lhs_steps.into_iter().chain(rhs_steps).map(Arg::int)));
        fields.extend(self.batch.iter().flat_map(|axis| [axis.size as i64, axis.left, axis.right].map(Arg::int)));
        Arg::Struct(fields)
    }

    /// The widest load along k that every line of both factors is aligned for.
    fn vector(&self) -> usize {
        let starts = |tensor: &Tensor, from_end: usize| {
            let others =
                tensor.layout.axes().rev().enumerate().filter(|&(axis, (size, _))| axis != from_end && size > 1);
            others.fold(tensor.layout.offset, |bits, (_, (_, stride))| bits | stride)
        };
        let bits = starts(&self.op.lhs, 0) | starts(&self.op.rhs, 1) | (self.k | (16 / self.dtype.size())) as i64;
        1 << bits.trailing_zeros()
    }
}
