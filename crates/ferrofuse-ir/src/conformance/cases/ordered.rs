//! Scans, sorts and scatters.

use super::special_values;
use crate::DType::{BF16, Bool, F16, F32, F64, I8, I32, I64, U8, U32};
use crate::ReduceOp::{Max, Min, Prod, Sum};
use crate::conformance::{Builder, Case, Fill};
use crate::{Anchor, Capabilities, DType, Layout, ReduceOp, Scalar, Scan, Scatter, Sort};

/// Values whose long sums and products stay in range, with a NaN among those that are compared.
fn combinable(op: Option<ReduceOp>, dtype: DType) -> Fill {
    match op {
        Some(Prod) if dtype.is_float() => Fill::uniform(0.9, 1.1),
        Some(Prod) => Fill::each(|_, rng| 2.0 * rng.uniform(-4.0, 4.0).floor() + 1.0),
        Some(Sum) if dtype.is_float() => Fill::uniform(-0.5, 1.0),
        Some(Min | Max) if dtype.is_float() => {
            Fill::each(|at, rng| if at == 500 { f64::NAN } else { rng.uniform(-9.0, 9.0) })
        }
        _ => Fill::random(),
    }
}

/// Each running combination, along short, long and strided axes.
pub fn scan(_: &Capabilities) -> Vec<Case> {
    let case = |op: ReduceOp, dtype: DType, layout: Layout| {
        let b = Builder::default();
        let name = format!("{op:?} of {dtype} {:?}", layout.shape);
        let out = b.output(dtype, layout.size());
        let input = b.tensor(dtype, layout, combinable(Some(op), dtype));
        b.finish(name, Anchor::Scan(Box::new(Scan { op, input, out })))
    };
    let mut cases = Vec::new();
    for dtype in [F32, I32] {
        cases.extend([Sum, Prod, Min, Max].map(|op| case(op, dtype, Layout::contiguous(&[3, 300, 1]))));
        let shapes = [[1, 1, 1], [1, 50_001, 1], [700, 5, 1], [2, 131, 67]];
        cases.extend(shapes.map(|shape| case(Sum, dtype, Layout::contiguous(&shape))));
        cases.push(case(Sum, dtype, Layout::strided(&[2, 1100, 3], &[1, -2, 2200], 2199)));
    }
    let others = [(Max, Bool), (Min, Bool), (Sum, U8), (Min, I8), (Max, U32), (Sum, I64), (Sum, F64)];
    cases.extend(others.map(|(op, dtype)| case(op, dtype, Layout::contiguous(&[5, 1027, 1]))));
    cases
}

/// Rows of each type with ties and special values, and rows of many lengths.
pub fn sort(capabilities: &Capabilities) -> Vec<Case> {
    let case = |dtype: DType, layout: Layout| {
        let fill = Fill::with(|param, rng| {
            let special = special_values(param.dtype);
            let value =
                |_| special.get(rng.bits() as usize % (3 * special.len())).copied().unwrap_or(rng.scalar(param.dtype));
            let mut values: Vec<_> = (0..param.len).map(value).collect();
            if param.dtype.is_float() {
                values[param.len / 2] = Scalar::from_bits(param.dtype, u64::MAX);
            }
            values
        });
        let b = Builder::default();
        let name = format!("{dtype} {:?}", layout.shape);
        let op = Sort { order: b.output(I32, layout.size()), input: b.tensor(dtype, layout, fill) };
        b.finish(name, Anchor::Sort(Box::new(op)))
    };
    let mut cases: Vec<Case> =
        capabilities.dtypes.iter().map(|&dtype| case(dtype, Layout::contiguous(&[3, 301]))).collect();
    let shapes = [[4, 1], [1000, 4], [2, 1024], [3, 2049], [2, 50_000]];
    cases.extend(shapes.map(|shape| case(F32, Layout::contiguous(&shape))));
    cases.push(case(BF16, Layout::contiguous(&[1, 50_000])));
    cases.push(case(F32, Layout::strided(&[5, 77], &[1, -5], 383)));
    cases
}

/// Each way to combine, with indices that repeat and some that are out of range.
pub fn scatter(_: &Capabilities) -> Vec<Case> {
    let case = |combine: Option<ReduceOp>, dtype: DType, index_type: DType, indices: Layout, extent: usize| {
        let b = Builder::default();
        let shape = indices.shape.clone();
        let far = [4_294_967_297.0, -4_294_967_296.0];
        let positions = Fill::each(move |at, rng| match at % 17 {
            16 => far[at % 2],
            _ => rng.uniform(-2.0, extent as f64 + 2.0),
        });
        let op = Scatter {
            combine,
            indices: b.tensor(index_type, indices, positions),
            updates: b.tensor(
                dtype,
                Layout::contiguous(&[shape[0], shape[2], shape[1]]).select([0, 2, 1]),
                combinable(combine, dtype),
            ),
            target: b.input(dtype, shape[0] * extent * shape[2], Fill::random()),
            extent,
        };
        b.finish(format!("{combine:?} of {dtype} {shape:?} by {index_type}"), Anchor::Scatter(Box::new(op)))
    };
    let block = Layout::contiguous(&[3, 50, 7]);
    let mut cases = Vec::new();
    for dtype in [F32, I32] {
        let combines = [None, Some(Sum), Some(Prod), Some(Min), Some(Max)];
        cases.extend(combines.map(|combine| case(combine, dtype, I32, block.clone(), 11)));
    }
    let others = [(None, BF16), (Some(Max), F16), (None, Bool), (Some(Sum), U8), (Some(Min), I64), (Some(Sum), F64)];
    cases.extend(others.map(|(combine, dtype)| case(combine, dtype, I32, block.clone(), 11)));
    cases.extend([
        case(Some(Sum), F32, I64, block, 11),
        case(Some(Sum), F32, I32, Layout::strided(&[1, 300, 130], &[0, 1, 0], 0), 1000),
        case(Some(Sum), I32, I32, Layout::contiguous(&[1, 20_000, 1]), 5),
        case(None, F32, I32, Layout::contiguous(&[1, 5000, 1]), 3000),
    ]);
    cases
}
