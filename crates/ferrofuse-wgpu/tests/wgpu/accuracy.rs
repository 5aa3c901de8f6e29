//! The library's own functions against the standard library's, far more closely than the conformance suite asks.

use ferrofuse_ir::conformance::{Builder, Fill, Rng};
use ferrofuse_ir::{Backend, BinaryOp, Binding, DType, Launch, UnaryOp, Value};

use crate::open;

const SAMPLES: usize = 1 << 14;

/// The results of an operation on pairs of `f32`s.
fn run(backend: &dyn Backend, pairs: &[[f32; 2]], op: &dyn Fn(&Builder, Value, Value) -> Value) -> Vec<f32> {
    let b = Builder::over(&[pairs.len()], 0);
    let [x, y] = [(); 2].map(|()| b.read(DType::F32, Fill::random()));
    b.emit(op(&b, x, y));
    let program = backend.compile(&[&b.map("").kernel]).unwrap().remove(0);

    let bytes = (4 * pairs.len()).next_multiple_of(Binding::ALIGNMENT);
    let bindings: Vec<Binding> = (0..3).map(|_| backend.allocate(bytes).unwrap().into()).collect();
    for side in 0..2 {
        let operands: Vec<f32> = pairs.iter().map(|pair| pair[side]).collect();
        backend.write(&bindings[side], bytemuck::cast_slice(&operands)).unwrap();
    }
    backend.launch(&Launch { program, bindings: bindings.clone(), workspace: None }).unwrap();
    let mut results = vec![0.0; pairs.len()];
    backend.read(&bindings[2], &backend.fence().unwrap(), bytemuck::cast_slice_mut(&mut results)).unwrap();
    results
}

/// Numbers of both signs, whose logarithms are spread evenly between those of two bounds.
fn samples(first: [f64; 2], second: [f64; 2]) -> Vec<[f32; 2]> {
    let mut rng = Rng(7);
    let mut draw =
        |[low, high]: [f64; 2]| (rng.uniform(low.ln(), high.ln()).exp() * rng.uniform(-1.0, 1.0).signum()) as f32;
    (0..SAMPLES).map(|_| [draw(first), draw(second)]).collect()
}

/// Holds each result whose true value is a normal `f32` within `units` in its last place.
fn assert_within(units: f64, name: &str, pairs: &[[f32; 2]], results: &[f32], truth: impl Fn(f64, f64) -> f64) {
    let mut compared = 0;
    for (&[x, y], &found) in pairs.iter().zip(results) {
        let expected = truth(x.into(), y.into());
        assert_eq!(found.is_nan(), expected.is_nan(), "{name}({x}, {y}) is {found}");
        if (expected as f32).is_normal() {
            let unit = f64::from(f32::EPSILON) * expected.abs().log2().floor().exp2();
            let error = (f64::from(found) - expected).abs() / unit;
            assert!(error <= units, "{name}({x}, {y}) is {found}, not {expected}: off by {error:.2} units");
            compared += 1;
        }
    }
    assert!(compared > SAMPLES / 8, "{name} was hardly tested");
}

#[test]
#[ignore = "needs an adapter"]
fn functions_of_one_value_are_within_three_units_in_the_last_place() {
    use UnaryOp::*;
    let backend = open("");
    let check = |op: UnaryOp, range: [f64; 2], truth: fn(f64) -> f64| {
        let pairs = samples(range, range);
        let results = run(&*backend, &pairs, &|b, x, _| b.unary(op, x));
        assert_within(3.0, &format!("{op:?}"), &pairs, &results, |x, _| truth(x));
    };
    check(Exp, [1e-4, 88.0], f64::exp);
    check(Expm1, [1e-9, 88.0], f64::exp_m1);
    check(Log, [1e-37, 1e38], f64::ln);
    check(Log, [0.5, 2.0], f64::ln);
    check(Log1p, [1e-9, 1e3], f64::ln_1p);
    check(Rsqrt, [1e-30, 1e30], |x| x.sqrt().recip());
    check(Tanh, [1e-6, 100.0], f64::tanh);
    check(Sigmoid, [1e-3, 100.0], |x| (1.0 + (-x).exp()).recip());
    for range in [[1e-3, 1e2], [1e2, 1e38]] {
        check(Sin, range, f64::sin);
        check(Cos, range, f64::cos);
    }
}

#[test]
#[ignore = "needs an adapter"]
fn functions_of_two_values_are_close_and_division_is_exact() {
    let backend = open("");
    let check = |op: BinaryOp, units: f64, pairs: Vec<[f32; 2]>, truth: fn(f64, f64) -> f64| {
        let results = run(&*backend, &pairs, &|b, x, y| b.binary(op, x, y));
        assert_within(units, &format!("{op:?}"), &pairs, &results, truth);
    };
    check(BinaryOp::Div, 0.5, samples([1e-15, 1e38], [1e-15, 1e38]), |x, y| x / y);
    check(BinaryOp::Pow, 4.0, samples([0.1, 10.0], [0.01, 200.0]), f64::powf);
    check(BinaryOp::Atan2, 3.0, samples([1e-3, 1e3], [1e-3, 1e3]), f64::atan2);
}

#[test]
#[ignore = "needs an adapter"]
fn arguments_that_break_the_built_in_functions() {
    let backend = open("");
    let unary = |op, x| run(&*backend, &[[x, 0.0]], &|b, x, _| b.unary(op, x))[0];
    assert_eq!([50.0, -500.0].map(|x| unary(UnaryOp::Tanh, x)), [1.0, -1.0]);
    assert!((unary(UnaryOp::Sin, 1e5) - 0.035_748_8).abs() < 1e-7);
    let powers =
        run(&*backend, &[[-2.0, 3.0], [3.0, 2.0], [10.0, 7.0], [-5.0, -0.0]], &|b, x, y| b.binary(BinaryOp::Pow, x, y));
    assert_eq!(powers, [-8.0, 9.0, 1e7, 1.0]);
    let differs = |b: &Builder, x, _| b.cast(DType::F32, b.binary(BinaryOp::Ne, x, x));
    assert_eq!(run(&*backend, &[[f32::NAN, 0.0], [f32::INFINITY, 0.0]], &differs), [1.0, 0.0]);
}
