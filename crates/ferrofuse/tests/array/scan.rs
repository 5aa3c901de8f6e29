//! `scan` against the same loop unrolled, under each transform.

use ferrofuse::{
    Array, Arrays, DType, ErrorKind, Tree, checkpoint, compile, compile_stateful, custom_vjp, eval, grad, jvp, s, scan,
    stack, vmap, vmap_axes,
};

use crate::support::{added_peak, assert_close, floats, noisy, on_own_stream};

type Pair = (Array, Array);
/// From a captured array, the carry and a slice, to the next carry and an output.
type Step = fn(&Array, &Pair, &Array) -> (Pair, Array);
/// The captured array, the first carry and the sequence.
type Input = (Array, Pair, Array);
type Loop = fn(Step, &Input) -> (Pair, Array);

fn scanned(step: Step, (w, init, xs): &Input) -> (Pair, Array) {
    scan(|carry, x| step(w, carry, x), init, xs)
}

fn unrolled(step: Step, (w, init, xs): &Input) -> (Pair, Array) {
    let (mut carry, mut outputs) = (init.clone(), Vec::new());
    for at in 0..xs.dim(0) {
        let (next, output) = step(w, &carry, &xs.slice(s![at]));
        carry = next;
        outputs.push(output);
    }
    (carry, stack(&outputs, 0))
}

const STEPS: [Step; 8] = [
    // A weight that is used twice, transposed and not, and a reduction.
    |w, (h, c), x| {
        let next = (h.matmul(&w.t()) + x.matmul(w)).tanh();
        ((next.clone(), c * next.softmax(-1) + w.sum(0)), next)
    },
    // Carries that swap, and an output that is the slice itself.
    |w, (a, b), x| ((b * x + w.slice(s![0]), a.clone()), x.flatten()),
    // A carry that is passed on, and one that is never read.
    |w, (a, _), x| ((a.clone(), (a * x).matmul(w)), a.sum(..)),
    // An output that is the same in every step, and a slice that is not read.
    |w, (a, b), _| ((a.sin(), b + a), w.exp()),
    // A checkpoint, within which there is work on the captured array alone.
    |w, (a, b), x| ((checkpoint(|a: &Array| a.matmul(&(w * w)).tanh() * x)(a), b + a), b.cos()),
    // A custom VJP, a constant carry and an op with several results.
    |w, (a, b), x| {
        let doubled = custom_vjp(|x: &Array| x.sin(), |_, g: &Array, y: &Array| g * y * 2.0);
        ((doubled(&(a + x)) * w.mean(..), b.ones_like()), (a * b).topk(2, -1).0)
    },
    // A loop in a loop.
    |w, (a, b), x| {
        let (last, all) = scan(|h: &Array, row: &Array| ((h.matmul(w) + row).tanh(), h * row), &a.slice(s![0]), x);
        ((all + b, b * last), a.clone())
    },
    // An update in place, and a gradient that is stopped.
    |w, (a, b), x| ((a.slice_update(s![0], x.slice(s![1]).matmul(w)), b.stop_gradient() * a), a * b),
];

fn input(batch: &[usize]) -> Input {
    let array = |shape: &[usize], seed| noisy(&[batch, shape].concat(), seed);
    (array(&[3, 3], 1), (array(&[2, 3], 2), array(&[2, 3], 3)), array(&[4, 2, 3], 4))
}

fn loss(result: &impl Arrays) -> Array {
    result.arrays().into_iter().fold(Array::scalar(0f32), |sum, array| sum + array.sin().sum(..))
}

/// Checks that `transformed` gives the same with either kind of loop, for each of some steps.
#[track_caller]
fn assert_like_unrolled<O: Arrays>(steps: &[Step], transformed: impl Fn(Loop, Step) -> O) {
    for &step in steps {
        let (got, want) = (transformed(scanned, step), transformed(unrolled, step));
        eval(&(&got, &want)).unwrap();
        for (got, want) in got.arrays().into_iter().zip(want.arrays()) {
            assert_close(&floats(got), &floats(want), 2e-5);
            assert_eq!(got.shape(), want.shape());
        }
    }
}

#[test]
fn values_compiled_and_not() {
    assert_like_unrolled(&STEPS, |run, step| run(step, &input(&[])));
    assert_like_unrolled(&STEPS, |run, step| {
        let compiled = compile(|input: &Input| run(step, input));
        [1.0, 0.5, -1.0, 2.0].map(|factor| compiled.call(&input(&[]).map_arrays(|array| array * factor)))
    });
}

#[test]
fn gradients_compiled_and_not() {
    assert_like_unrolled(&STEPS, |run, step| {
        let gradient = grad(|input: &Input| loss(&run(step, input)));
        (gradient(&input(&[])), compile(&gradient).call(&input(&[])))
    });
}

#[test]
fn gradients_of_a_part_by_a_part() {
    assert_like_unrolled(&STEPS, |run, step| {
        let (w, init, xs) = input(&[]);
        let by_weight = grad(|w: &Array| loss(&run(step, &(w.clone(), init.clone(), xs.clone())).0.0));
        let by_sequence = grad(|xs: &Array| loss(&run(step, &(w.clone(), init.clone(), xs.clone())).1));
        (by_weight(&w), by_sequence(&xs))
    });
}

#[test]
fn higher_and_forward_derivatives() {
    assert_like_unrolled(&STEPS, |run, step| {
        let second = grad(|input: &Input| loss(&grad(|input: &Input| loss(&run(step, input)))(input)));
        (second(&input(&[])), jvp(|input: &Input| run(step, input), &input(&[]), &input(&[])).1)
    });
}

#[test]
fn a_checkpoint_around_the_loop() {
    assert_like_unrolled(&STEPS[..2], |run, step| {
        grad(|input: &Input| loss(&checkpoint(|input: &Input| run(step, input))(input)))(&input(&[]))
    });
}

#[test]
fn batches_of_each_input_and_their_gradients() {
    for alone in 0..4 {
        assert_like_unrolled(&STEPS, |run, step| {
            let (axes, mut at) = ([0, 1, 2, 3].map(|at| (at == alone).then_some(0)), 0..);
            let input = input(&[5]).map_arrays(|x| if at.next() == Some(alone) { x.clone() } else { x.slice(s![0]) });
            vmap_axes(|input: &Input| run(step, input), &axes, &[0])(&input)
        });
    }
    assert_like_unrolled(&STEPS, |run, step| {
        let each = vmap(grad(|input: &Input| loss(&run(step, input))));
        let all = grad(|input: &Input| loss(&vmap(|input: &Input| run(step, input))(input)));
        (each(&input(&[5])), all(&input(&[5])))
    });
}

#[test]
fn integers_empty_arrays_and_no_steps() {
    let fibonacci = |(a, b): &Pair, _: &Array| ((b.clone(), a + b), (a.clone(), Array::zeros(&[0], DType::F32)));
    let init = (Array::scalar(0), Array::scalar(1));
    let ((last, _), (all, empty)) = scan(fibonacci, &init, &Array::arange(7));
    assert_eq!(all.to_vec::<i32>().unwrap(), [0, 1, 1, 2, 3, 5, 8]);
    assert_eq!((last.item::<i32>().unwrap(), empty.shape()), (13, &[7, 0][..]));
    let ((_, last), (all, _)) = scan(fibonacci, &init, &Array::arange(0));
    assert_eq!((last.item::<i32>().unwrap(), all.shape()), (1, &[0][..]));
}

#[test]
fn the_first_carry_and_compiled_state_are_left_right() {
    let step = compile_stateful(|total: &mut Array, xs: &Array| {
        let before = total.clone();
        *total = scan(|total: &Array, x: &Array| (total + x, ()), &before, xs).0;
        before
    });
    let (mut total, xs) = (Array::scalar(1f32), Array::from([1f32, 2.0, 3.0]));
    let before = [(); 4].map(|()| step.call(&mut total, &xs).item::<f32>().unwrap());
    assert_eq!(before, [1.0, 7.0, 13.0, 19.0]);
}

#[test]
fn a_gradient_stores_only_what_it_needs() {
    on_own_stream(|_| {
        let (init, xs) = ((noisy(&[4096], 1), noisy(&[4096], 2)), noisy(&[256], 3));
        let step = |(sum, same): &Pair, x: &Array| ((sum + same * x, same.clone()), ());
        let gradient = grad(|input: &(Pair, Array)| scan(step, &input.0, &input.1).0.0.sum(..))(&(init, xs));
        assert!(added_peak(|| eval(&gradient).unwrap()) < 16 * 4096 * 4);
    });
}

#[test]
fn mismatched_shapes_and_types_are_errors_at_the_callers_line() {
    let (x, xs) = (noisy(&[3], 1), noisy(&[4, 3], 2));
    let kind = |(carry, ()): (Array, ())| {
        let error = carry.check().unwrap_err();
        assert_eq!((error.op(), error.location().unwrap().file()), (Some("scan"), file!()));
        error.kind()
    };
    assert_eq!(kind(scan(|c: &Array, _: &Array| (c.sum(..), ()), &x, &xs)), ErrorKind::Shape);
    assert_eq!(kind(scan(|c: &Array, _: &Array| (c.greater(0), ()), &x, &xs)), ErrorKind::DType);
    assert_eq!(kind(scan(|c: &Array, _: &Pair| (c.clone(), ()), &x, &(xs.clone(), x.clone()))), ErrorKind::Shape);
    assert_eq!(kind(scan(|c: &Array, (): &()| (c.clone(), ()), &x, &())), ErrorKind::Shape);

    let leak = |init: &Array| {
        let mut leaked = init.clone();
        _ = scan(|c: &Array, _: &Array| (std::mem::replace(&mut leaked, c.exp()), ()), init, &xs);
        leaked
    };
    assert_eq!(eval(&leak(&x)).unwrap_err().kind(), ErrorKind::Transform);
    assert_eq!(eval(&compile(leak).call(&x)).unwrap_err().kind(), ErrorKind::Transform);
}
