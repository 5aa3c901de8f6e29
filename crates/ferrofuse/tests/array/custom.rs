//! Ops that bring their own shape rule, host function, derivative and batching rule.

use std::sync::{Arc, Mutex};

use ferrofuse::{
    Array, Custom, DType, Error, ErrorKind, HostArray, Result, checkpoint, compile, compile_stateful, eval, grad, jvp,
    s, vmap,
};

use crate::support::{assert_close, floats, noisy};

/// The sine and the cosine, each of which is the other's derivative.
struct SinCos;

impl Custom for SinCos {
    fn name(&self) -> &'static str {
        "sin_cos"
    }

    fn results(&self, inputs: &[&Array]) -> Result<Vec<(Vec<usize>, DType)>> {
        Ok(vec![(inputs[0].shape().to_vec(), DType::F32); 2])
    }

    fn run(&self, inputs: &[HostArray<&[u8]>], results: &mut [HostArray<&mut [u8]>]) -> Result<()> {
        for (at, &x) in inputs[0].values::<f32>().iter().enumerate() {
            if x.is_nan() {
                return Err(Error::new(ErrorKind::Value, "no angle"));
            }
            (results[0].values_mut::<f32>()[at], results[1].values_mut::<f32>()[at]) = x.sin_cos();
        }
        Ok(())
    }

    fn vjp(&self, _: &[Array], y: &[Array], g: &[Option<Array>], _: &[bool]) -> Result<Vec<Option<Array>>> {
        let terms = [g[0].as_ref().map(|g| g * &y[1]), g[1].as_ref().map(|g| -g * &y[0])];
        Ok(vec![terms.into_iter().flatten().reduce(|a, b| a + b)])
    }

    fn vmap(&self, inputs: &[Array], _: &[bool]) -> Result<Vec<Array>> {
        Array::custom(SinCos, &[&inputs[0]])
    }
}

fn sine(x: &Array) -> Array {
    Array::op("sine", &[x], || Ok(Array::custom(SinCos, &[x])?.remove(0)))
}

/// Appends its number to a log, and gives the log's length.
struct Record(u8, Arc<Mutex<Vec<u8>>>);

impl Custom for Record {
    fn name(&self) -> &'static str {
        "record"
    }

    fn results(&self, _: &[&Array]) -> Result<Vec<(Vec<usize>, DType)>> {
        Ok(vec![(vec![], DType::F32)])
    }

    fn run(&self, _: &[HostArray<&[u8]>], results: &mut [HostArray<&mut [u8]>]) -> Result<()> {
        let mut log = self.1.lock().unwrap();
        log.push(self.0);
        results[0].values_mut()[0] = log.len() as f32;
        Ok(())
    }

    fn is_ordered(&self) -> bool {
        true
    }
}

#[test]
fn a_host_function_runs_between_kernels_eagerly_and_in_a_replayed_plan() {
    let step = |sine: fn(&Array) -> Array, total: &mut Array, x: &Array| {
        *total = &*total + sine(&(x * 2.0).t()).t().exp();
        sine(&total.slice(s![1])) + sine(&x.slice(s![0]))
    };
    let compiled = compile_stateful(|total: &mut Array, x: &Array| step(sine, total, x));
    let [mut planned, mut eager, mut expected] = [0; 3].map(|_| noisy(&[2, 3], 9));
    for seed in 0..6 {
        let x = noisy(&[2, 3], seed);
        let want = floats(&step(Array::sin, &mut expected, &x));
        assert_close(&floats(&compiled.call(&mut planned, &x)), &want, 1e-5);
        assert_close(&floats(&step(sine, &mut eager, &x)), &want, 1e-5);
    }
}

#[test]
fn its_rules_serve_every_transform_and_see_the_results_that_were_dropped() {
    let (x, total) = (noisy(&[2, 3], 1), |x: &Array| sine(x).sum(..));
    let (cosine, minus_sine) = (floats(&x.cos()), floats(&-x.sin()));
    assert_close(&floats(&grad(total)(&x)), &cosine, 1e-5);
    assert_close(&floats(&compile(grad(checkpoint(total))).call(&x)), &cosine, 1e-5);
    assert_close(&floats(&vmap(grad(total))(&x)), &cosine, 1e-5);
    assert_close(&floats(&grad(|x: &Array| vmap(total)(x).sum(..))(&x)), &cosine, 1e-5);
    assert_close(&floats(&jvp(sine, &x, &x.ones_like()).1), &cosine, 1e-5);
    assert_close(&floats(&grad(|x: &Array| grad(total)(x).sum(..))(&x)), &minus_sine, 1e-5);
}

#[test]
fn ordered_ops_run_once_each_in_the_order_of_the_program() {
    let log = Arc::new(Mutex::new(Vec::new()));
    let record = |number: u8, inputs: &[&Array]| Array::custom(Record(number, log.clone()), inputs).unwrap().remove(0);
    let program = |x: &Array| {
        let [first, unread, third, fourth] = [record(1, &[]), record(2, &[x]), record(3, &[&x.exp()]), record(4, &[])];
        (fourth * 100.0 + third * 10.0 + first).depends(&unread)
    };
    let (x, compiled) = (noisy(&[3], 1), compile(program));
    assert_eq!(floats(&program(&x)), [431.0]);
    for call in 1..5 {
        assert_eq!(floats(&compiled.call(&x)), [431.0 + 444.0 * call as f32]);
    }
    let (earlier, later) = (compiled.call(&x), record(5, &[]));
    eval(&[&later, &earlier]).unwrap();
    eval(&[&later, &earlier]).unwrap();
    assert_eq!(*log.lock().unwrap(), [[1, 2, 3, 4].repeat(6), vec![5]].concat());
}

#[test]
fn a_failure_ends_one_evaluation_only() {
    let (nan, compiled) = (Array::from([f32::NAN]), compile(sine));
    assert_eq!(eval(&sine(&nan)).unwrap_err().message(), "no angle");
    assert_eq!(eval(&compiled.call(&nan)).unwrap_err().message(), "no angle");
    assert_eq!(floats(&compiled.call(&Array::from([0.0f32]))), [0.0]);
    assert_eq!(sine(&Array::zeros(&[0], DType::F32)).check().unwrap_err().kind(), ErrorKind::Shape);
    let recorded = |x: &Array| Array::custom(Record(0, Arc::default()), &[x]).unwrap().remove(0);
    assert_eq!(grad(recorded)(&nan).check().unwrap_err().message(), "record has no derivative");
}

/// Reads an array of its own, instead of an input.
struct ReadsCaptured(Array);

impl Custom for ReadsCaptured {
    fn name(&self) -> &'static str {
        "reads_captured"
    }

    fn results(&self, _: &[&Array]) -> Result<Vec<(Vec<usize>, DType)>> {
        Ok(vec![(vec![], DType::F32)])
    }

    fn run(&self, _: &[HostArray<&[u8]>], results: &mut [HostArray<&mut [u8]>]) -> Result<()> {
        results[0].values_mut()[0] = self.0.item::<f32>()?;
        Ok(())
    }
}

#[test]
fn evaluating_inside_a_host_function_is_an_error_and_not_a_deadlock() {
    let captured = Array::scalar(2.0f32);
    let results = Array::custom(ReadsCaptured(captured.clone()), &[]).unwrap();
    assert!(eval(&results).unwrap_err().message().contains("pass them as its inputs"));
    assert_eq!(floats(&captured), [2.0]);
}
