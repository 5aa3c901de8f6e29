//! Plans a product with kernels of our own.

use ferrofuse_ir::{DType, Layout, Matmul, PackedMatmul, Tensor};

use super::Product;
use crate::kernels::sequence::{self, FRAGMENTS, PIECE};
use crate::plan::{Arg, Dispatch, Place, Plan, Target};

/// The struct that describes a product, which needs `T` and `BATCH_AXES`.
pub const PRODUCT: &str = include_str!("product.cu");

const THREADS: usize = 256;
/// The most matrices to choose from whose counts the grouping keeps in shared memory.
const MOST_GROUPS: usize = 4096;

/// The `Product` for a packed product, whose right factor is not to be used, and the number of its batch axes.
pub fn describe_packed(op: &PackedMatmul, dtype: DType) -> (Arg, usize) {
    let [_, depth, width] = op.sizes();
    let shape: Vec<_> = op.choice.iter().map(|_| op.matrix.layout.shape[0]).chain([depth, width]).collect();
    let rhs = Tensor { param: op.matrix.param, layout: Layout::contiguous(&shape) };
    let dense = Matmul { lhs: op.lhs.clone(), rhs, choice: op.choice.clone(), out: op.out };
    let product = Product::new(&dense, dtype);
    (product.arg(), product.batch.len())
}

impl Product<'_> {
    pub(super) fn by_kernel(&self, target: &Target) -> Plan {
        let Product { m, n, .. } = *self;
        let along_k = self.lhs_steps[1] == 1 && self.rhs_steps[0] == 1;
        if along_k && self.is_worth_grouping(target) {
            return self.grouped();
        }
        let (entry, blocks, vector) = if m <= 8 && along_k {
            ("multiply_thin", m * n.div_ceil(THREADS / 32), self.vector())
        } else {
            ("multiply_squares", m.div_ceil(64) * n.div_ceil(64), 1)
        };
        let source = self.source(&[("VECTOR", vector)], &[include_str!("plain.cu")]);
        let (grid, args) = ([blocks * self.count(), 1, 1], vec![self.arg()]);
        let mut plan = Plan::default();
        plan.dispatch(Dispatch { source, entry, grid, threads: THREADS, shared_bytes: 0, args });
        plan
    }

    /// Whether tensor cores take the operands, and several rows are likely to choose each matrix.
    fn is_worth_grouping(&self, target: &Target) -> bool {
        let (rows, groups) = (self.count() * self.m, self.op.rhs.layout.shape[0]);
        let suited = target.arch >= 80 && self.dtype.is_half() && self.vector() == PIECE;
        suited && self.op.choice.is_some() && groups <= MOST_GROUPS && (2 * groups..1 << 30).contains(&rows)
    }

    fn grouped(&self) -> Plan {
        const ROWS: usize = 64;
        const COLUMNS: usize = 128;
        const SLICE: usize = 64;
        const STAGES: usize = 3;
        let (rows, groups) = (self.count() * self.m, self.op.rhs.layout.shape[0]);
        let constants = [("ROWS", ROWS), ("COLUMNS", COLUMNS), ("SLICE", SLICE), ("STAGES", STAGES)];
        let source = self.source(&constants, &[FRAGMENTS, include_str!("grouped.cu")]);
        let (mut plan, tiles) = (Plan::default(), rows / ROWS + groups);
        let args = vec![self.arg(), Arg::int(rows), Arg::int(tiles), plan.scratch(4 * tiles * ROWS).into()];
        let launches = [
            ("group_rows", 1, 1024, 4 * groups),
            (
                "multiply_groups",
                tiles * self.n.div_ceil(COLUMNS),
                THREADS,
                STAGES * sequence::staged_bytes(ROWS + COLUMNS, SLICE),
            ),
        ];
        for (entry, blocks, threads, shared_bytes) in launches {
            let (source, args) = (source.clone(), args.clone());
            plan.dispatch(Dispatch { source, entry, grid: [blocks, 1, 1], threads, shared_bytes, args });
        }
        plan
    }

    fn source(&self, constants: &[(&str, usize)], files: &[&str]) -> String {
        let constants = [constants, &[("BATCH_AXES", self.batch.len())]].concat();
        sequence::source(self.dtype, &constants, &[&[PRODUCT], files].concat())
    }

    /// The `Product` of `product.cu`.
    fn arg(&self) -> Arg {
        let Product { op, dtype, m, n, k, lhs_steps, rhs_steps, .. } = *self;
        let choice = op.choice.as_ref().map_or(Arg::NULL, |choice| Place::of(choice, DType::I32).into());
        let mut fields = vec![Place::of(&op.lhs, dtype).into(), Place::of(&op.rhs, dtype).into()];
        fields.extend([Place::Param(op.out, 0).into(), choice]);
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
