//! Seeded random programs give the same results however they are run: fused or op by op, with inputs held or donated,
//! compiled or not, on the device or on the interpreter.

use ferrofuse::{Array, DType, Device, Slice, compile, compile_stateful, concatenate, eval, r#where};

use crate::support::{assert_close, evaluated, floats, noisy};

const SHAPES: [&[usize]; 8] = [&[24], &[4, 6], &[2, 12], &[2, 3, 4], &[1, 24], &[6, 6], &[2, 2, 6], &[3, 1, 8]];
const INPUTS: usize = 3;

/// The choices that make up one program.
struct Choices(u64);

impl Choices {
    fn below(&mut self, count: usize) -> usize {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 33) as usize % count
    }

    /// One of the arrays, most often a recent one.
    fn array(&mut self, arrays: &[Array]) -> Array {
        let reach = if self.below(3) == 0 { arrays.len() } else { 2 };
        arrays[arrays.len() - 1 - self.below(reach)].clone()
    }

    /// One of the arrays, made to fit `shape` by a reshape or a broadcast.
    fn shaped(&mut self, arrays: &[Array], shape: &[usize]) -> Array {
        let mut fitting = (0..6).map(|_| self.array(arrays)).flat_map(|x| [x.broadcast_to(shape), x.reshape(shape)]);
        fitting.find(|x| x.check().is_ok()).unwrap_or_else(|| arrays[0].mean(..).broadcast_to(shape))
    }

    fn window(&mut self, x: &Array) -> Vec<Slice> {
        let mut along = |size: usize| {
            let start = self.below(size.div_ceil(2));
            Slice::from(start..size - self.below((size - start).div_ceil(2))).step([1, 1, 1, -1, 2][self.below(5)])
        };
        x.shape().iter().map(|&size| if size % 3 == 0 { along(size) } else { Slice::from(..) }).collect()
    }

    fn op(&mut self, arrays: &[Array]) -> Array {
        let x = self.array(arrays);
        let axis = self.below(x.ndim());
        let mut other = || self.shaped(arrays, x.shape());
        let (y, z) = (other(), other());
        match self.below(21) {
            0 => x + y,
            1 => x * y,
            2 => x.tanh() * 1.5,
            3 => r#where(&Array::arange(x.dim(-1)).less(2), x, y - z),
            4 => x.swapaxes(axis, -1),
            5 => x.reshape(&[if x.size().is_multiple_of(2) { 2 } else { 1 }, -1]),
            6 => x.slice(&self.window(&x)),
            7 => x.sum_keepdims(axis) * 0.25,
            8 => &x - x.max_keepdims(axis),
            9 => x.softmax(axis),
            10 => &x * (x.square().mean_keepdims(-1) + 1).rsqrt(),
            11 => concatenate(&[x, y], axis),
            12 => concatenate(&[x.slice(&[Slice::from(..1)]), y, z], 0),
            13 | 14 => {
                let window = self.window(&x);
                x.slice_update(&window, self.shaped(arrays, x.slice(&window).shape()))
            }
            15 => x.take(&(Array::arange(4) * 3 % x.dim(axis)), axis),
            16 => {
                let backward = (-1 - Array::arange(x.dim(-1))).broadcast_to(x.shape());
                x.put(-1, &[&backward], &y)
            }
            17 => x.cumsum(axis) * 0.25,
            18 => x.matmul(&self.shaped(arrays, &[6, x.dim(-1)]).copy().t()) * 0.25,
            19 => {
                let [gate, up] = [1, 2].map(|seed| x.matmul(&noisy(&[4, x.dim(-1)], seed).t()));
                gate.sigmoid() * up
            }
            _ => x.astype(DType::F32).maximum(y.slice(&[Slice::from(..).step(-1)])),
        }
    }
}

fn inputs(seed: u64) -> Vec<Array> {
    let mut choices = Choices(seed);
    (0..INPUTS).map(|index| noisy(SHAPES[choices.below(SHAPES.len())], seed + index as u64)).collect()
}

/// The results of program `seed`. `after` sees the result of each op.
fn program(seed: u64, inputs: &[Array], after: fn(Array) -> Array) -> Vec<Array> {
    let (mut choices, mut arrays) = (Choices(seed), inputs.to_vec());
    for _ in 0..4 + choices.below(14) {
        let result = choices.op(&arrays);
        arrays.push(after(if result.size() > 600 { result.mean(0) } else { result }));
    }
    vec![arrays[arrays.len() - 1].clone(), choices.array(&arrays), choices.array(&arrays)]
}

fn values(results: Vec<Array>) -> Vec<f32> {
    eval(&results).unwrap();
    results.iter().flat_map(floats).collect()
}

fn check(seed: u64) {
    let fused = |inputs: &Vec<Array>| program(seed, inputs, |x| x);
    let want = Device::interpreter().scope(|| values(program(seed, &inputs(seed), evaluated)));
    let held_inputs = inputs(seed);
    let held = values(fused(&held_inputs));
    assert_close(&held, &want, 1e-4);

    let donating = fused(&inputs(seed));
    assert!(values(donating).iter().map(|x| x.to_bits()).eq(held.iter().map(|x| x.to_bits())), "donation changed bits");
    assert_eq!(values(held_inputs.clone()), values(inputs(seed)), "a held input changed");
    assert_close(&values(program(seed, &held_inputs, evaluated)), &want, 1e-4);
    assert_close(&Device::interpreter().scope(|| values(fused(&inputs(seed)))), &want, 1e-4);
    assert_close(&fused(&held_inputs).iter().flat_map(floats).collect::<Vec<_>>(), &want, 1e-4);

    let compiled = compile(fused);
    (0..4).for_each(|_| assert_close(&values(compiled.call(&held_inputs)), &want, 1e-4));
}

/// Feeds a program's results back into its inputs, as state.
fn check_state(seed: u64) {
    let step = |state: &mut Vec<Array>, (): &()| {
        let (results, mut choices) = (program(seed, state, |x| x), Choices(seed));
        let sources: Vec<Array> = state.iter().chain(&results).cloned().collect();
        state.iter_mut().for_each(|old| *old = choices.shaped(&sources, old.shape()));
        results
    };
    let compiled = compile_stateful(step);
    let (mut state, mut copy) = (inputs(seed), inputs(seed));
    for _ in 0..4 {
        let want = values(step(&mut copy, &()));
        assert_close(&values(compiled.call(&mut state, &())), &want, 1e-4);
        assert_close(&values(state.clone()), &values(copy.clone()), 1e-4);
        copy = state.iter().map(|x| evaluated(x.copy())).collect();
    }
}

/// `FERROFUSE_TEST_PROGRAMS` sets how many; a device that compiles its kernels gets fewer by default.
fn for_each_seed(check: fn(u64)) {
    let default = if Device::current() == Device::cpu() { 600 } else { 24 };
    let count = std::env::var("FERROFUSE_TEST_PROGRAMS").map_or(default, |count| count.parse().unwrap());
    std::thread::scope(|scope| {
        for first in 0..8 {
            scope.spawn(move || {
                for seed in (first..count).step_by(8) {
                    assert!(std::panic::catch_unwind(|| check(seed)).is_ok(), "program {seed} went wrong");
                }
            });
        }
    });
}

#[test]
fn every_way_to_run_a_program_agrees() {
    for_each_seed(check);
}

#[test]
fn a_compiled_program_updates_its_state_as_a_plain_one_does() {
    for_each_seed(check_state);
}
