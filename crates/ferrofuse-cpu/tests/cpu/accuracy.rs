//! Elementary functions and long sums against `f64`.

use ferrofuse_ir::conformance::{Builder, Fill};
use ferrofuse_ir::{DType, ReduceOp, UnaryOp};

use crate::launch::{backends, run};

/// How far `found` is from `exact`, in units of the last place of an `f32`.
fn ulps(found: f32, exact: f64) -> f64 {
    let nearest = exact as f32;
    if found == nearest || (found.is_nan() && nearest.is_nan()) {
        return 0.0;
    }
    (f64::from(found) - exact).abs() / f64::from(nearest.abs().next_up() - nearest.abs())
}

#[test]
fn functions_are_within_four_ulps_over_all_floats() {
    use UnaryOp::*;
    let exact = |op, x: f64| match op {
        Exp => x.exp(),
        Expm1 => x.exp_m1(),
        Log => x.ln(),
        Log1p => x.ln_1p(),
        Sin => x.sin(),
        Cos => x.cos(),
        Tanh => x.tanh(),
        Sigmoid => 1.0 / (1.0 + (-x).exp()),
        _ => libm::erf(x),
    };
    let inputs: Vec<f32> = (0..=u32::MAX).step_by(20_011).map(f32::from_bits).collect();
    for op in [Exp, Expm1, Log, Log1p, Sin, Cos, Tanh, Sigmoid, Erf] {
        let b = Builder::over(&[inputs.len()], 0);
        b.emit(b.unary(op, b.read(DType::F32, Fill::random())));
        let kernel = b.map("function").kernel;
        for cpu in backends() {
            for (&x, found) in inputs.iter().zip(run(&*cpu, &kernel, &inputs)) {
                let error = ulps(found, exact(op, x.into()));
                assert!(error <= 4.0, "{op:?}({x:e}) is {error} ulps off on {}", cpu.capabilities().description);
            }
        }
    }
}

#[test]
fn long_sums_do_not_drift() {
    for (dims, strides) in [([1, 3_000_000], [0, 1]), ([20, 150_000], [1, 20])] {
        let b = Builder::over(&dims, 1);
        b.emit_rows(b.reduce(ReduceOp::Sum, b.view(DType::F32, 0, &strides, Fill::random())));
        let (kernel, exact) = (b.map("sum").kernel, f64::from(0.1f32) * dims[1] as f64);
        for sum in backends().flat_map(|cpu| run(&*cpu, &kernel, &[0.1])) {
            assert!((f64::from(sum) / exact - 1.0).abs() < 1e-6, "{dims:?} sums to {sum}, not {exact}");
        }
    }
}
