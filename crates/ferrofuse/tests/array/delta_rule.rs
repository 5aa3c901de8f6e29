//! The gated delta rule and its gradient against a loop over the tokens in `f64`.

use ferrofuse::fast::{gated_delta_rule, normalized_gated_delta_rule, normalized_gated_delta_rule_in_slots};
use ferrofuse::{Array, DType, concatenate, eval, grad, s};

use crate::oracle::{assert_near, check_gradients, doubles_of, float_types, second_derivative};
use crate::support::{assert_close, floats, noisy, on_own_stream};

const KEY_HEADS: usize = 2;
const VALUE_HEADS: usize = 4;

/// `[q, k, v, g, beta, state]` for two sequences, with unit keys.
fn inputs(tokens: usize, key_size: usize, value_size: usize, dtype: DType) -> Vec<Array> {
    let unit = |x: Array| (&x * x.square().sum_keepdims(-1).rsqrt()).astype(dtype);
    let [q, k] = [1, 2].map(|seed| unit(noisy(&[2, tokens, KEY_HEADS, key_size], seed)));
    let v = noisy(&[2, VALUE_HEADS, tokens, value_size], 3).swapaxes(1, 2).astype(dtype);
    let gate = |seed| noisy(&[2, tokens, VALUE_HEADS], seed);
    let rest = [gate(4).abs() * -0.1, gate(5).sigmoid(), noisy(&[2, VALUE_HEADS, key_size, value_size], 6)];
    let wide = if dtype == DType::F64 { dtype } else { DType::F32 };
    [q, k, v].into_iter().chain(rest.map(|x| x.astype(wide))).collect()
}

fn run(x: &[Array]) -> Vec<Array> {
    let (out, state) = gated_delta_rule(&x[0], &x[1], &x[2], &x[3], &x[4], &x[5]);
    vec![out, state]
}

/// The outputs and then the last state, for elements `x` of arrays like `inputs`.
fn token_loop(inputs: &[Array], x: &[Vec<f64>]) -> Vec<f64> {
    let (tokens, key_size, value_size) = (inputs[0].dim(1), inputs[0].dim(3), inputs[2].dim(3));
    let (mut out, mut states) = (Vec::new(), x[5].clone());
    for (at, v) in x[2].chunks(value_size).enumerate() {
        let [q, k] = [&x[0], &x[1]].map(|keys| &keys[at / (VALUE_HEADS / KEY_HEADS) * key_size..][..key_size]);
        let head = at / VALUE_HEADS / tokens * VALUE_HEADS + at % VALUE_HEADS;
        let state = &mut states[head * key_size * value_size..][..key_size * value_size];
        let (decay, beta) = (x[3][at].exp(), x[4][at]);
        state.iter_mut().for_each(|element| *element *= decay);
        for column in 0..value_size {
            let recall = |state: &[f64], key: &[f64]| -> f64 {
                state[column..].iter().step_by(value_size).zip(key).map(|(s, k)| s * k).sum()
            };
            let change = beta * (v[column] - recall(state, k));
            state[column..].iter_mut().step_by(value_size).zip(k).for_each(|(s, k)| *s += k * change);
            out.push(recall(state, q));
        }
    }
    [out, states].concat()
}

fn unit(x: &[f64]) -> Vec<f64> {
    let length = (x.iter().map(|x| x * x).sum::<f64>() + 1e-6).sqrt();
    x.iter().map(|x| x / length).collect()
}

#[track_caller]
fn check(inputs: &[Array], tolerance: f64) {
    let (got, want) = (run(inputs), token_loop(inputs, &doubles_of(inputs)));
    assert_near(&got[0], &want[..got[0].size()], tolerance);
    assert_near(&got[1], &want[got[0].size()..], tolerance);
}

#[track_caller]
fn check_gradient(inputs: &[Array], tolerance: f64) {
    check_gradients(inputs, run, |x| token_loop(inputs, x), tolerance);
}

#[test]
fn outputs_and_states_equal_the_token_loop() {
    for (dtype, tolerance) in float_types([1e-12, 2e-5, 4e-3, 2e-2]) {
        for tokens in [1, 63, 65, 79, 1281] {
            check(&inputs(tokens, 16, 8, dtype), tolerance);
        }
        for (key_size, value_size) in [(1, 1), (5, 67), (128, 128), (3, 260)] {
            check(&inputs(70, key_size, value_size, dtype), tolerance);
        }
    }
}

#[test]
fn the_normalized_form_and_its_gradient_equal_the_token_loop_over_unit_vectors() {
    const KEY_SIZE: usize = 11;
    let run = |x: &[Array]| {
        let (out, state) = normalized_gated_delta_rule(&x[0], &x[1], &x[2], &x[3], &x[4], &x[5]);
        vec![out, state]
    };
    for tokens in [1, 5, 20] {
        let mut inputs = inputs(tokens, KEY_SIZE, 5, DType::F32);
        (inputs[0], inputs[1]) = (&inputs[0] * 0.5, &inputs[1] * 3.0);
        let expected = |x: &[Vec<f64>]| {
            let units = x[..2].iter().map(|keys| keys.chunks(KEY_SIZE).flat_map(unit).collect());
            token_loop(&inputs, &Vec::from_iter(units.chain(x[2..].iter().cloned())))
        };
        let (got, want) = (run(&inputs), expected(&doubles_of(&inputs)));
        assert_near(&got[0], &want[..got[0].size()], 2e-5);
        assert_near(&got[1], &want[got[0].size()..], 2e-5);
        check_gradients(&inputs, run, expected, 1e-4);
    }
}

#[test]
fn states_in_slots_and_their_gradients_equal_the_token_loop_and_padding_changes_nothing() {
    // The widest value is past the kernels' limit.
    for (tokens, value_size, slots) in [(1, 5, [2, 0]), (5, 5, [-1, 1]), (20, 8, [0, 3]), (3, 260, [-1, 1])] {
        let own = inputs(tokens, 4, value_size, DType::F32);
        let inputs = [&own[..5], &[noisy(&[3, VALUE_HEADS, 4, value_size], 7)]].concat();
        let run = |x: &[Array]| {
            let slots = Array::from(slots).astype(if tokens == 5 { DType::I64 } else { DType::I32 });
            let (out, states) = normalized_gated_delta_rule_in_slots(&x[0], &x[1], &x[2], &x[3], &x[4], &x[5], &slots);
            vec![out, states]
        };
        let expected = |x: &[Vec<f64>]| {
            let (out_size, state_size) = (x[2].len() / 2, x[5].len() / 3);
            let state = |slot: usize| slot * state_size..(slot + 1) * state_size;
            let gathered = slots.iter().flat_map(|&slot| x[5][state(slot.clamp(0, 2) as usize)].to_vec()).collect();
            let units = x[..2].iter().map(|keys| keys.chunks(4).flat_map(unit).collect());
            let plain = token_loop(&own, &Vec::from_iter(units.chain(x[2..5].iter().cloned()).chain([gathered])));
            let ((mut out, updated), mut states) =
                ((plain[..2 * out_size].to_vec(), &plain[2 * out_size..]), x[5].clone());
            for (sequence, slot) in slots.into_iter().enumerate() {
                match slot {
                    0..3 => states[state(slot as usize)].copy_from_slice(&updated[state(sequence)]),
                    _ => out[sequence * out_size..][..out_size].fill(0.0),
                }
            }
            [out, states].concat()
        };
        let (got, want) = (run(&inputs), expected(&doubles_of(&inputs)));
        assert_near(&got[0], &want[..got[0].size()], 2e-5);
        assert_near(&got[1], &want[got[0].size()..], 2e-5);
        check_gradients(&inputs, run, expected, 1e-4);
    }
}

/// Inputs at the edges: steep decay, none, and one key that is written again and again at full strength.
fn extremes(value_size: usize) -> Vec<Vec<Array>> {
    let plain = inputs(130, 8, value_size, DType::F32);
    let with = |changes: &[(usize, Array)]| {
        let mut inputs = plain.clone();
        changes.iter().for_each(|(input, value)| inputs[*input] = value.broadcast_to(plain[*input].shape()));
        inputs
    };
    let (steep, none) = (Array::scalar(1e-12f32.ln()), Array::scalar(0.0f32));
    vec![
        with(&[(3, steep)]),
        with(&[(3, none.clone())]),
        with(&[(3, plain[3].slice_update(s![.., 3..40], -1e4))]),
        with(&[(1, plain[1].slice(s![.., ..1])), (3, none), (4, Array::scalar(1.0f32))]),
    ]
}

#[test]
fn extreme_decays_and_repeated_keys_stay_exact() {
    for inputs in extremes(8).iter().chain(&extremes(260)) {
        check(inputs, 2e-5);
    }
}

#[test]
fn passes_of_any_sizes_give_the_same_outputs_and_state() {
    let whole = inputs(8, 16, 16, DType::F32);
    let want = run(&whole);
    for ends in [&[0, 5, 8][..], &[0, 2, 3, 8], &[0, 0, 8]] {
        let (mut outs, mut state) = (Vec::new(), whole[5].clone());
        for pass in ends.windows(2) {
            let part: Vec<Array> =
                whole[..5].iter().map(|x| x.slice(s![.., pass[0]..pass[1]])).chain([state]).collect();
            let results = run(&part);
            outs.push(results[0].clone());
            state = results[1].clone();
        }
        assert_close(&floats(&concatenate(&outs, 1)), &floats(&want[0]), 1e-5);
        assert_close(&floats(&state), &floats(&want[1]), 1e-5);
    }
}

#[test]
fn gradients_equal_finite_differences_of_the_token_loop() {
    for (dtype, tolerance) in float_types([1e-6, 1e-4, 5e-3, 3e-2]) {
        for tokens in [1, 7, 130] {
            check_gradient(&inputs(tokens, 6, 5, dtype), tolerance);
        }
    }
    check_gradient(&inputs(1100, 4, 3, DType::F32), 1e-4);
    extremes(4).iter().for_each(|inputs| check_gradient(inputs, 1e-4));
}

#[test]
fn second_derivatives_equal_those_of_a_written_out_loop() {
    let gates = |x: &Array| (x.sum(-1).square() * -0.2, x.mean(-1).sigmoid());
    let start = noisy(&[1, 2, 4, 4], 2);
    let fused = |x: &Array| gated_delta_rule(x, x, &x.sin(), &gates(x).0, &gates(x).1, &start).0;
    let written = |x: &Array| {
        let (mut outs, mut state) = (Vec::new(), start.clone());
        for token in 0..x.dim(1) {
            let k = x.slice(s![.., token..token + 1]).swapaxes(1, 2);
            let (g, beta) = gates(&k);
            state *= g.exp().expand_dims(-1);
            state = &state + k.swapaxes(2, 3) * beta.expand_dims(-1) * (k.sin() - k.matmul(&state));
            outs.push(k.matmul(&state));
        }
        concatenate(&outs, 2)
    };
    let x = noisy(&[1, 5, 2, 4], 1) * 0.7;
    assert_close(&floats(&second_derivative(fused, &x)), &floats(&second_derivative(written, &x)), 1e-4);
}

#[test]
fn the_temporaries_of_the_gradient_do_not_grow_with_the_length() {
    let peak = |tokens: usize| {
        let mut peak = 0;
        on_own_stream(|stream| {
            let inputs = inputs(tokens, 4, 4, DType::F32);
            eval(&inputs).unwrap();
            eval(&grad(|x: &Vec<Array>| run(x)[0].square().sum(..))(&inputs)).unwrap();
            peak = stream.memory().peak;
        });
        peak
    };
    let (short, long) = (peak(1024), peak(4096));
    assert!(long < short * 3 / 2, "{short} bytes became {long}");
}

#[test]
fn wrong_shapes_are_errors_that_name_the_array() {
    for (input, name) in ["k", "v", "g", "beta", "the state"].into_iter().enumerate() {
        let mut inputs = inputs(3, 4, 4, DType::F32);
        inputs[input + 1] = inputs[input + 1].slice(s![.., ..2]);
        let error = run(&inputs)[1].check().unwrap_err();
        assert!(error.message().starts_with(&format!("{name} must be")), "{error}");
    }
    let mut inputs = inputs(3, 4, 4, DType::F32);
    inputs[..2].fill(noisy(&[2, 3, 3, 4], 1));
    assert!(run(&inputs)[0].check().unwrap_err().message().contains("no multiple of 3 key heads"));
}
