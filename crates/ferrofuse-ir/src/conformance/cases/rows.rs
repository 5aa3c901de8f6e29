//! Bodies with row reductions.

use crate::BinaryOp::{Div, Eq, Ne, Or, Sub};
use crate::DType::{BF16, F16, F32, I32};
use crate::ReduceOp::{Max, Min, Prod, Sum};
use crate::conformance::{Builder, Case, Fill};
use crate::{Access, Capabilities, DType, Layout, Scalar, UnaryOp, Value};

/// Reductions of every kind and type, over rows of many shapes.
pub fn rows(capabilities: &Capabilities) -> Vec<Case> {
    let view = Layout::strided;
    let layouts = [
        ("rows of one", Layout::contiguous(&[70, 1]), 1),
        ("many tiny rows", Layout::contiguous(&[20_011, 3]), 1),
        ("one huge row", Layout::contiguous(&[300_007]), 1),
        ("a few long rows", Layout::contiguous(&[3, 40_000]), 1),
        ("columns", view(&[301, 517], &[1, 301], 0), 1),
        ("a few long columns", view(&[3, 20_001], &[1, 3], 0), 1),
        ("a middle axis", view(&[5, 33, 70], &[2310, 1, 33], 0), 1),
        ("several row axes", view(&[4, 3, 5, 7, 9], &[9, 1260, 252, 36, 1], 2), 3),
        ("reversed rows", view(&[9, 1000], &[1001, -1], 1000), 1),
        ("broadcast rows", view(&[9, 300], &[1, 0], 0), 1),
    ];
    let mut cases: Vec<Case> = layouts.iter().map(|(name, layout, axes)| summary(name, layout, *axes)).collect();
    cases.extend(capabilities.dtypes.iter().filter(|dtype| !dtype.is_half()).map(|&dtype| every_reduction(dtype)));
    for (dtype, shape) in [(F32, [300, 7]), (F32, [5, 1031]), (BF16, [33, 128]), (F16, [3, 4096]), (F32, [2, 49_152])] {
        cases.extend([softmax_case(dtype, shape), norm_case(dtype, shape), argmax(dtype, shape)]);
    }
    cases.extend([centre_in_place(), picked_logit()]);
    cases
}

/// Appends the softmax of a row, computed in `f32`.
pub fn softmax(b: &Builder, x: Value) -> Value {
    let wide = b.cast(F32, x);
    let weight = b.unary(UnaryOp::Exp, b.binary(Sub, wide, b.reduce(Max, wide)));
    b.cast(b.dtype(x), b.binary(Div, weight, b.reduce(Sum, weight)))
}

/// Appends the RMS norm of a row of `len` points, computed in `f32`.
pub fn rms_norm(b: &Builder, x: Value, gain: Value, len: usize) -> Value {
    let wide = b.cast(F32, x);
    let mean = b.binary(Div, b.reduce(Sum, b.mul(wide, wide)), b.constant(F32, len as f64));
    let scale = b.unary(UnaryOp::Rsqrt, b.add(mean, b.arg(F32, 1e-6)));
    b.mul(b.cast(b.dtype(x), b.mul(wide, scale)), gain)
}

/// A float sum, an exact integer sum that shows any point missed, and a maximum.
fn summary(name: &str, layout: &Layout, row_axes: usize) -> Case {
    let b = Builder::over(&layout.shape, row_axes);
    let x = b.view(F32, layout.offset, &layout.strides, Fill::uniform(-0.5, 1.0));
    b.emit_rows(b.reduce(Sum, x));
    b.emit_rows(b.reduce(Sum, b.cast(I32, b.mul(x, b.constant(F32, 1000.0)))));
    b.emit_rows(b.reduce(Max, x));
    b.map(name)
}

/// Rows of 301 whose products neither vanish nor overflow. The first ones hold special values.
fn reduction_input() -> Fill {
    Fill::with(|param, rng| {
        let dtype = param.dtype;
        let value = |at: usize| match (at / 301, at % 301) {
            (0, 200) if dtype.is_float() => Scalar::from_f64(dtype, f64::NAN),
            (1, 300) | (2, _) => Scalar::from_f64(dtype, f64::INFINITY),
            (3, _) => Scalar::from_i128(dtype, 0),
            (4, _) if dtype.is_float() => Scalar::from_f64(dtype, rng.uniform(-1.1, -0.9)),
            _ if dtype.is_float() => Scalar::from_f64(dtype, rng.uniform(0.9, 1.1)),
            _ if dtype.is_integer() => Scalar::from_bits(dtype, rng.bits() | 1),
            _ => rng.scalar(dtype),
        };
        (0..param.len).map(value).collect()
    })
}

fn every_reduction(dtype: DType) -> Case {
    let b = Builder::over(&[11, 301], 1);
    let x = b.read(dtype, reduction_input());
    for op in [Sum, Prod, Min, Max].into_iter().filter(|op| op.binary().accepts(dtype)) {
        b.emit_rows(b.reduce(op, x));
    }
    b.map(format!("every reduction of {dtype}"))
}

fn softmax_case(dtype: DType, shape: [usize; 2]) -> Case {
    let b = Builder::over(&shape, 1);
    let logits = Fill::each(|at, rng| if at % 11 == 3 { f64::NEG_INFINITY } else { rng.uniform(95.0, 100.0) });
    b.emit(softmax(&b, b.read(dtype, logits)));
    b.map(format!("softmax of {dtype} {shape:?}"))
}

/// Adds a residual in place and stores its norm.
fn norm_case(dtype: DType, shape: [usize; 2]) -> Case {
    let b = Builder::over(&shape, 1);
    let residual = b.own(b.input(dtype, shape[0] * shape[1], Fill::random()));
    let sum = b.add(b.load(residual.clone()), b.read(dtype, Fill::random()));
    b.store(residual, sum);
    b.emit(rms_norm(&b, sum, b.view(dtype, 0, &[0, 1], Fill::random()), shape[1]));
    b.map(format!("residual and RMS norm of {dtype} {shape:?}"))
}

/// The first position of the maximum, where there are ties and a NaN.
fn argmax(dtype: DType, shape: [usize; 2]) -> Case {
    let b = Builder::over(&shape, 1);
    let values = Fill::each(|at, rng| if at == 5 { f64::NAN } else { rng.uniform(-200.0, -1.0).round() });
    let x = b.cast(F32, b.read(dtype, values));
    let largest = b.binary(Or, b.binary(Eq, x, b.reduce(Max, x)), b.binary(Ne, x, x));
    b.emit_rows(b.reduce(Min, b.select(largest, b.index(I32, 0, &[0, 1]), b.constant(I32, f64::INFINITY))));
    b.map(format!("argmax of {dtype} {shape:?}"))
}

/// Stores for each point, in place, and for each row, one of them in place too.
fn centre_in_place() -> Case {
    let b = Builder::over(&[13, 2500], 1);
    let data = b.own(b.input(F32, 13 * 2500, Fill::random()));
    let running = Access::strided(b.input(F32, 13, Fill::uniform(1.0, 2.0)), 0, &[1, 0]);
    let x = b.load(data.clone());
    let largest = b.add(b.reduce(Max, x), b.load(running.clone()));
    let centred = b.binary(Sub, x, largest);
    b.store(data, centred);
    b.store(running, largest);
    b.emit_rows(b.reduce(Min, centred));
    b.map("stores for points and for rows, in place")
}

/// Indirect accesses in a row body: a load by the result of a reduction, and a store for each row.
fn picked_logit() -> Case {
    let b = Builder::over(&[21, 700], 1);
    let logits = b.input(F32, 21 * 700, Fill::random());
    let label = b.reduce(Max, b.read(I32, Fill::uniform(-50_000.0, 750.0)));
    let picked = b.load(Access::strided(logits, 0, &[700, 0]).indexed(label, 1, 700));
    let margin = b.reduce(Max, b.binary(Sub, b.load(b.own(logits)), picked));
    let slot = b.index(I32, 18, &[-1, 0]);
    b.store(Access::strided(b.output(F32, 30), 0, &[0, 0]).indexed(slot, 1, 30), margin);
    b.map("indirect accesses around reductions")
}
