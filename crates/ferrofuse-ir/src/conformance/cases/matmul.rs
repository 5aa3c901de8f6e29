//! Batched matrix products.

use super::PRODUCT_TYPES;
use crate::conformance::{Builder, Case, Fill};
use crate::{Anchor, Capabilities, DType, Layout, Matmul};

/// Products of many sizes, with transposed, padded, offset, broadcast and chosen operands.
pub fn matmul(_: &Capabilities) -> Vec<Case> {
    let (dense, view) = (Layout::contiguous, Layout::strided);
    let transposed = |rows, columns| dense(&[columns, rows]).select([1, 0]);
    let operands = [
        (dense(&[1, 1]), dense(&[1, 1])),
        (dense(&[64, 128]), dense(&[128, 96])),
        (dense(&[67, 131]), dense(&[131, 45])),
        (dense(&[130, 256]), transposed(256, 136)),
        (dense(&[13, 301]), transposed(301, 70)),
        (transposed(35, 70), dense(&[70, 129])),
        (transposed(17, 33), transposed(33, 19)),
        (dense(&[1, 577]), dense(&[577, 130])),
        (dense(&[7, 43]), view(&[43, 1100], &[1103, 1], 2)),
        (dense(&[1, 576]), transposed(576, 131)),
        (dense(&[75, 90]), dense(&[90, 1])),
        (dense(&[40, 1]), dense(&[1, 50])),
        (dense(&[3, 4099]), dense(&[4099, 5])),
        (view(&[20, 32], &[37, 1], 3), view(&[32, 24], &[1, 41], 1)),
        (dense(&[5, 9, 16]), dense(&[5, 16, 11])),
        (dense(&[3, 18, 40]), view(&[3, 40, 24], &[0, 1, 40], 0)),
        (view(&[2, 3, 7, 10], &[0, -70, 10, 1], 140), view(&[2, 3, 10, 6], &[6, 0, 12, 1], 0)),
        (view(&[2, 4, 9, 16], &[576, 16, 64, 1], 0), view(&[2, 4, 16, 9], &[576, 16, 1, 64], 0)),
    ];
    let chosen =
        [(dense(&[7, 1, 64]), view(&[4, 64, 40], &[2560, 1, 64], 0)), (dense(&[2, 3, 19, 21]), dense(&[4, 21, 35]))];
    let mut cases = Vec::new();
    for dtype in PRODUCT_TYPES {
        cases.extend(operands.iter().map(|(lhs, rhs)| matmul_case(dtype, lhs, rhs, false)));
        cases.extend(chosen.iter().map(|(lhs, rhs)| matmul_case(dtype, lhs, rhs, true)));
    }
    cases
}

/// The product of two random operands. With `choose`, some choices are out of range.
pub fn matmul_case(dtype: DType, lhs: &Layout, rhs: &Layout, choose: bool) -> Case {
    let b = Builder::default();
    let (rank, columns) = (lhs.shape.len(), rhs.shape[rhs.shape.len() - 1]);
    let op = Matmul {
        lhs: b.tensor(dtype, lhs.clone(), Fill::random()),
        rhs: b.tensor(dtype, rhs.clone(), Fill::random()),
        routing: choose
            .then(|| b.dense(DType::I32, &lhs.shape[..rank - 2], Fill::cycle([2.0, 0.0, -1.0, 1.0, 99.0, 2.0]))),
        out: b.output(dtype, lhs.size() / lhs.shape[rank - 1] * columns),
    };
    b.finish(format!("{dtype} {:?} by {:?}", lhs.shape, rhs.shape), Anchor::Product(Box::new(op.into())))
}
