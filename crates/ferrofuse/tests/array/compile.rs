//! Compiled functions: tracing, replay and state.

use std::cell::Cell;

use ferrofuse::{Array, DType, ErrorKind, compile, compile_stateful, eval, s};

use crate::support::{added_peak, assert_close, evaluated, floats, launches, noisy, on_own_stream};

fn vector(values: &[f32]) -> Array {
    Array::from_slice(values, &[values.len()])
}

#[test]
fn each_shape_is_traced_once() {
    let (traces, offset) = (Cell::new(0), vector(&[10.0]) * 2);
    let f = compile(|x: &Array| {
        traces.set(traces.get() + 1);
        x.cumsum(0) + &offset
    });
    for length in [1, 2, 3, 4, 0, 4, 3, 2, 1] {
        let want: Vec<f32> = (1..=length).map(|count| 20.0 + count as f32).collect();
        assert_eq!(floats(&f.call(&Array::ones(&[length], DType::F32))), want);
    }
    assert_eq!(traces.get(), 5);
}

#[test]
fn the_cache_of_traces_is_bounded() {
    let traces = Cell::new(0);
    let f = compile(|x: &Array| {
        traces.set(traces.get() + 1);
        x + 1
    });
    (1..=200).chain([200, 1]).for_each(|length| _ = f.call(&Array::ones(&[length], DType::F32)));
    assert_eq!(traces.get(), 201);
}

#[test]
fn lists_of_other_lengths_trace_again() {
    let f = compile(|(a, _): &(Vec<Array>, Vec<Array>)| a.iter().fold(Array::scalar(0f32), |sum, x| sum + x));
    let one = || Array::scalar(1f32);
    assert_eq!(floats(&f.call(&(vec![one(), one()], vec![]))), [2.0]);
    assert_eq!(floats(&f.call(&(vec![one()], vec![one()]))), [1.0]);
}

#[test]
fn replays_leave_held_results_alone() {
    for length in [3, 300_000] {
        let f = compile(|x: &Array| (x * 2, x.clone(), x.slice(s![..;-1]) + 1));
        let results: Vec<_> = (0..8).map(|call| f.call(&Array::full(&[length], call as f32))).collect();
        results.iter().for_each(|result| eval(result).unwrap());
        for (call, (doubled, same, next)) in results.iter().enumerate() {
            let got = [doubled, same, next].map(|array| floats(&array.slice(s![-1]))[0]);
            assert_eq!(got, [2 * call, call, call + 1].map(|value| value as f32));
        }
    }
}

#[test]
fn arguments_may_be_views() {
    let (f, x) = (compile(|x: &Array| x * 2), evaluated(Array::arange(12).reshape(&[3, 4])));
    for column in 0..4 {
        assert_eq!(f.call(&x.slice(s![.., column])).to_vec::<i32>().unwrap(), [0, 8, 16].map(|v| v + 2 * column));
    }
}

#[test]
fn state_is_updated_in_place() {
    on_own_stream(|_| {
        let step = compile_stateful(|(cache, row): &mut (Array, Array), value: &Array| {
            *cache = cache.put(0, &[row], &value.broadcast_to(&[1, 65_536]));
            *row += 1;
            row.clone()
        });
        let mut state = (evaluated(Array::zeros(&[64, 65_536], DType::F32)), Array::scalar(0));
        let mut rows = Vec::new();
        let added = added_peak(|| {
            rows.extend((0..64).map(|row| evaluated(step.call(&mut state, &Array::scalar(row as f32)))));
        });
        assert!(added < 1 << 20, "{added} bytes were added");
        assert!(rows.iter().map(|row| row.item::<i32>().unwrap()).eq(1..=64));
        assert!(floats(&state.0.min(1)).into_iter().eq((0..64).map(|row| row as f32)));
    });
}

#[test]
fn state_that_is_held_or_swapped_stays_right() {
    let fibonacci = compile_stateful(|(a, b): &mut (Array, Array), (): &()| {
        let old = a.clone();
        (*a, *b) = (b.clone(), &old + &*b);
        old
    });
    let one = vector(&[1.0]);
    let (mut state, mut seen) = ((one.clone(), one.clone()), Vec::new());
    for step in 0..10 {
        let held = (step % 4 == 0).then(|| state.1.clone());
        seen.extend(floats(&fibonacci.call(&mut state, &())));
        if let Some(held) = held {
            assert_eq!(floats(&held), floats(&state.0));
        }
    }
    assert_eq!(seen, [1.0, 1.0, 2.0, 3.0, 5.0, 8.0, 13.0, 21.0, 34.0, 55.0]);
    assert_eq!(floats(&one), [1.0]);
}

#[test]
fn state_may_change_its_shape_or_its_structure() {
    let double = compile_stateful(|x: &mut Array, (): &()| *x = ferrofuse::concatenate(&[&*x, &*x], 0));
    let push = compile_stateful(|list: &mut Vec<Array>, x: &Array| list.push(x + list.len()));
    let (mut x, mut list) = (vector(&[1.0]), Vec::new());
    for _ in 0..3 {
        double.call(&mut x, &());
        push.call(&mut list, &vector(&[0.5]));
    }
    assert_eq!(floats(&x), [1.0; 8]);
    assert_eq!(list.iter().flat_map(floats).collect::<Vec<_>>(), [0.5, 1.5, 2.5]);
}

#[test]
fn calls_chain_lazily_and_nest() {
    let inner = compile(|x: &Array| x + 1);
    let outer = compile(|x: &Array| inner.call(&(x * 1)) + inner.call(&Array::scalar(0)));
    let end = (0..5000).fold(Array::scalar(0), |x, _| outer.call(&x));
    assert_eq!(end.item::<i32>().unwrap(), 10_000);

    let scaled = compile(|x: &Array| compile(|y: &Array| y * x).call(&Array::scalar(3)));
    assert_eq!([2, 5].map(|x| scaled.call(&Array::scalar(x)).item::<i32>().unwrap()), [6, 15]);
}

#[test]
fn memory_is_known_before_anything_is_allocated() {
    on_own_stream(|stream| {
        let f = compile(|x: &Array| x.matmul(x).tanh().matmul(x).sum(0));
        let x = Array::ones(&[256, 256], DType::F32);
        let planned = f.memory(&x).unwrap();
        assert_eq!(stream.memory().peak, 0);
        eval(&x).unwrap();
        assert_eq!(added_peak(|| eval(&f.call(&x)).unwrap()), planned);
    });
}

#[test]
fn errors_come_out_and_leave_the_state_alone() {
    let step = compile_stateful(|total: &mut Array, x: &Array| {
        *total += x;
        total.clone()
    });
    let mut total = vector(&[1.0, 2.0]);
    let error = step.call(&mut total, &vector(&[1.0; 3])).check().unwrap_err();
    assert_eq!((error.kind(), error.op()), (ErrorKind::Shape, Some("add")));
    let error = step.call(&mut total, &vector(&[1.0]).reshape(&[2])).check().unwrap_err();
    assert_eq!(error.op(), Some("reshape"));
    assert_eq!(floats(&total), [1.0, 2.0]);

    let peek = compile(|x: &Array| x.to_vec::<f32>().map_or_else(Array::failed, |_| x.clone()));
    assert_eq!(peek.call(&total).check().unwrap_err().kind(), ErrorKind::Transform);
}

#[test]
fn a_failed_trace_is_not_kept() {
    on_own_stream(|stream| {
        let (f, x) = (compile(|x: &Array| x + vector(&[1.0])), vector(&[2.0]));
        stream.set_memory_limit(0);
        assert_eq!(f.call(&x).check().unwrap_err().kind(), ErrorKind::OutOfMemory);
        stream.set_memory_limit(usize::MAX);
        assert_eq!(floats(&f.call(&x)), [3.0]);
    });
}

#[test]
fn a_failure_leaves_state_alone_whose_structure_would_have_changed() {
    let push = compile_stateful(|list: &mut Vec<Array>, x: &Array| {
        list[0] += x;
        list.push(x.clone());
        x.clone()
    });
    let mut list = vec![vector(&[1.0, 2.0])];
    assert!(push.call(&mut list, &vector(&[1.0; 3])).check().is_err());
    assert_eq!(list.iter().flat_map(floats).collect::<Vec<_>>(), [1.0, 2.0]);
}

#[test]
fn empty_arrays_may_pass_through_other_transforms() {
    let captured = vector(&[]);
    let f = compile(|(x, empty): &(Array, Array)| {
        let double = ferrofuse::checkpoint(|(x, a, b): &(Array, Array, Array)| (x * 2, a.clone(), b.clone()));
        double(&(x.clone(), empty.clone(), captured.clone())).0
    });
    assert_eq!(floats(&f.call(&(vector(&[1.5]), vector(&[])))), [3.0]);
}

#[test]
fn small_results_of_captured_arrays_are_computed_once() {
    on_own_stream(|_| {
        let (variance, weight, x) = (evaluated(noisy(&[64], 1).abs()), noisy(&[512, 64], 2), noisy(&[512, 64], 3));
        let plain = |x: &Array| x * (&variance + 1e-3).rsqrt() + weight.square().sum_keepdims(-1).sqrt();
        let f = compile(plain);
        assert_eq!(floats(&f.call(&x)), floats(&plain(&x)));
        assert_eq!((launches(&f.call(&x)), launches(&plain(&x)) > 1), (1, true));
        // A result, and the start of an update, belong to the caller and cannot be kept.
        let updated = compile(|x: &Array| (variance.exp(), variance.sqrt().slice_update(s![..1], x.slice(s![0, ..1]))));
        let [first, second] = [&x, &weight].map(|x| updated.call(x));
        assert_eq!(floats(&(second.0 + 1.0)), floats(&(first.0 + 1.0)));
        assert_eq!([first.1, second.1].map(|updated| floats(&updated)[0]), [floats(&x)[0], floats(&weight)[0]]);
    });
}

#[test]
fn a_captured_weight_is_never_held_twice() {
    on_own_stream(|stream| {
        let (weight, other, x) = (noisy(&[256, 16, 8], 1), noisy(&[128, 256], 2), noisy(&[16, 128], 3));
        let values = floats(&weight);
        let transposed = |x: &Array| x.matmul(&weight.transpose([2, 1, 0]).reshape(&[128, 256]));
        let copied = |x: &Array| x.matmul(&other.t().copy().t());
        let scaled = |x: &Array| x.matmul(&other.exp());
        type Plain<'a> = &'a dyn Fn(&Array) -> Array;
        let cases: [(Plain, bool); 3] = [(&transposed, true), (&copied, true), (&scaled, false)];
        for (plain, is_done_once) in cases {
            let (f, want, before) = (compile(plain), floats(&plain(&x)), stream.memory().active);
            let each_time = launches(&plain(&x));
            assert_close(&floats(&f.call(&x)), &want, 2e-5);
            assert_eq!(launches(&f.call(&x)) < each_time, is_done_once);
            assert!(!is_done_once || stream.memory().active < before + weight.nbytes());
        }
        assert_eq!(floats(&weight), values);
    });
}
