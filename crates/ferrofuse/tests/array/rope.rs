//! Rotary position embedding against a rotation in `f64`, and the kernels and memory that it takes.

use ferrofuse::fast::{RopeOptions, RopeScaling, YarnOptions, rms_norm, rope, rope_table, rope_with_table};
use ferrofuse::{Array, DType, ErrorKind, compile, eval, grad, s, shape};

use crate::support::{assert_close, floats, launches, noisy, on_own_stream};

/// `x` rotated in `f64`. `angle` takes the sequence, the token and the pair.
fn rotated(x: &Array, dims: usize, adjacent: bool, angle: impl Fn(usize, usize, usize) -> f64) -> Vec<f32> {
    let mut values = floats(x);
    for (row, head) in values.chunks_mut(x.dim(3)).enumerate() {
        for pair in 0..dims / 2 {
            let (i, j) = if adjacent { (2 * pair, 2 * pair + 1) } else { (pair, pair + dims / 2) };
            let (sin, cos) = angle(row / x.dim(2) / x.dim(1), row % x.dim(2), pair).sin_cos();
            let (a, b) = (f64::from(head[i]), f64::from(head[j]));
            (head[i], head[j]) = ((a * cos - b * sin) as f32, (b * cos + a * sin) as f32);
        }
    }
    values
}

fn frequency(pair: usize, dims: usize, base: f32) -> f64 {
    (1.0 / base.powf((2 * pair) as f32 / dims as f32)).into()
}

#[test]
fn unit_vectors_are_exact_up_to_position_one_million() {
    let positions: Vec<i32> = (0..200).map(|step| 1_000_000 - step * 5003).chain([0, 1]).collect();
    let x = Array::zeros(shape![1, 1, positions.len(), 128], DType::F32).slice_update(s![.., .., .., ..64], 1.0);
    let got = rope(&x, Array::from_slice(&positions, shape![1, positions.len()]), &RopeOptions::new(128, 1e6));
    let want = rotated(&x, 128, false, |_, token, pair| f64::from(positions[token]) * frequency(pair, 128, 1e6));
    assert_close(&floats(&got), &want, 2e-6);
}

#[test]
fn the_table_form_is_exact_up_to_position_one_million() {
    let (options, x) = (RopeOptions::new(4, 1e4), Array::from_slice(&[1.0f32, 1.0, 0.0, 0.0].repeat(9), &[1, 1, 9, 4]));
    let (cos, sin) = rope_table(1_000_001, &options);
    let want = rotated(&x, 4, false, |_, token, pair| (999_992 + token) as f64 * frequency(pair, 4, 1e4));
    assert_close(&floats(&rope_with_table(&x, 999_992, &cos, &sin, &options)), &want, 2e-6);
}

#[test]
fn bf16_keeps_neighbouring_positions_apart() {
    let x = Array::from_slice(&[1.0f32, 0.0].repeat(3), &[1, 1, 3, 2]).astype(DType::BF16);
    let turned = rope(&x, Array::from_slice(&[256, 257, 15962], &[1, 3]), &RopeOptions::with_frequencies(vec![1.0]));
    assert_eq!(turned.dtype(), DType::BF16);
    assert_close(&floats(&turned.slice(s![.., .., .., ..1])), &[-0.040, 0.819, -0.908], 3e-3);
}

#[test]
fn every_pairing_and_part_of_a_strided_head() {
    let starts = [7, 90];
    for (size, dims) in [(16, 16), (16, 8), (16, 4), (10, 6), (7, 2), (2, 2)] {
        for adjacent in [false, true] {
            let x = noisy(&[2, 5, 3, size], 1).swapaxes(1, 2);
            let plain = RopeOptions::new(dims, 100.0);
            let options = if adjacent { plain.adjacent_pairs() } else { plain };
            let angle = |sequence: usize, token, pair| (starts[sequence] + token) as f64 * frequency(pair, dims, 100.0);
            let (want, starts) = (rotated(&x, dims, adjacent, angle), Array::from_slice(&[7u8, 90], &[2]));
            let (cos, sin) = rope_table(95, &options);
            assert_close(&floats(&rope(&x, &starts, &options)), &want, 2e-6);
            assert_close(&floats(&rope_with_table(&x, &starts, &cos, &sin, &options)), &want, 2e-6);
        }
    }
}

#[test]
fn sections_assign_the_pairs_to_three_axes() {
    let (x, plain) = (noisy(&[1, 2, 2, 16], 1), RopeOptions::new(16, 50.0));
    let places = [[3, 4], [20, 21], [50, 40]];
    let positions = Array::from_slice(places.as_flattened(), &[3, 1, 2]);
    let blocks = (plain.clone().sections([4, 2, 2]), [0, 0, 0, 0, 1, 1, 2, 2]);
    for (options, axes) in [blocks, (plain.interleaved_sections([4, 2, 2]), [0, 1, 2, 0, 1, 2, 0, 0])] {
        let angle = |_, token: usize, pair: usize| f64::from(places[axes[pair]][token]) * frequency(pair, 16, 50.0);
        let ((cos, sin), want) = (rope_table(64, &options), rotated(&x, 16, false, angle));
        assert_close(&floats(&rope(&x, &positions, &options)), &want, 2e-6);
        assert_close(&floats(&rope_with_table(&x, &positions, &cos, &sin, &options)), &want, 2e-6);
    }
}

#[test]
fn channels_past_the_rotated_part_keep_their_bits() {
    let x = noisy(&[1, 2, 3, 16], 1).slice_update(s![.., .., .., 9..10], f32::INFINITY);
    let options = RopeOptions::new(4, 1e4).interleaved_sections([1, 1, 0]);
    for positions in [Array::scalar(5), Array::arange(9).reshape(&[3, 1, 3])] {
        let rest = s![.., .., .., 4..];
        assert_eq!(floats(&rope(&x, positions, &options).slice(rest)), floats(&x.slice(rest)));
    }
}

#[test]
fn a_compiled_call_switches_frequencies_with_each_sequences_last_position() {
    let long_rope = RopeScaling::long_rope(1.0, 32, vec![1.0, 1.1, 1.2, 1.3], vec![1.5, 2.0, 4.0, 8.0]);
    for scaling in [RopeScaling::dynamic_ntk(2.0, 32), long_rope] {
        let (options, x) = (RopeOptions::new(8, 100.0).scaling(scaling), noisy(&[2, 1, 2, 8], 1));
        let turn = compile(|starts: &Array| rope(&x, starts, &options));
        for starts in [[0, 29], [30, 31], [45, 3], [77, 1000]] {
            let frequencies = starts.map(|start| options.frequencies(start + 2).unwrap());
            let angle =
                |row: usize, token, pair: usize| (starts[row] + token) as f64 * f64::from(frequencies[row][pair]);
            let got = turn.call(&Array::from_slice(&starts.map(|start| start as i32), &[2]));
            // A frequency that is found on the device is as close to the true one as an f32 is, but not the same.
            assert_close(&floats(&got), &rotated(&x, 8, false, angle), 1e-5);
        }
    }
}

#[test]
fn many_threads_make_one_table_which_outlives_them() {
    on_own_stream(|stream| {
        let ask = || stream.scope(|| rope_table(1024, &RopeOptions::new(64, 12_345.0)));
        let tables: Vec<_> = std::thread::scope(|threads| {
            let handles: Vec<_> = (0..64).map(|_| threads.spawn(ask)).collect();
            handles.into_iter().map(|handle| handle.join().unwrap()).collect()
        });
        eval(&tables).unwrap();
        let one_table = 2 * 1024 * 32 * 4;
        assert!((one_table..one_table + 4096).contains(&stream.memory().active), "{:?}", stream.memory());
        assert_close(&floats(&tables[63].1.slice(s![1..2, ..1])), &[1f32.sin()], 2e-6);
    });
}

#[test]
fn a_dropped_input_is_rotated_in_place() {
    for options in [RopeOptions::new(64, 1e4), RopeOptions::new(64, 1e4).adjacent_pairs(), RopeOptions::new(16, 1e4)] {
        on_own_stream(|stream| {
            let x = noisy(&[1, 64, 32, 64], 1);
            let (held, bytes) = (floats(&rope(&x, 3, &options)), x.nbytes());
            let turned = rope(&x, 3, &options);
            drop(x);
            stream.reset_peak();
            let before = stream.memory().active;
            assert_eq!(floats(&turned), held);
            assert!(stream.memory().peak - before < bytes / 4, "{options:?}");
        });
    }
}

/// The kernels that each further layer adds to a compiled pass, where `layer` takes its number and the positions.
fn kernels_a_layer(tokens: usize, layer: impl Fn(usize, &Array) -> Array) -> u64 {
    let [two, three] = [2, 3].map(|layers| {
        let pass = compile(|positions: &Array| (0..layers).map(|index| layer(index, positions)).collect::<Vec<_>>());
        let positions = Array::from_slice(&vec![5; tokens], shape![1, tokens]);
        eval(&pass.call(&positions)).unwrap();
        launches(&pass.call(&positions))
    });
    three - two
}

#[test]
fn a_norm_and_a_rotation_of_part_of_a_head_are_one_kernel() {
    on_own_stream(|_| {
        for (tokens, dims) in [(1, 64), (1, 256), (40, 64), (40, 256)] {
            let inputs = [1, 2, 3].map(|seed| noisy(&[1, tokens, 4, 512], seed));
            let (weight, options) = (noisy(&[256], 4), RopeOptions::new(dims, 1e7));
            let normal =
                |index: usize| rms_norm(&inputs[index].slice(s![.., .., .., ..256]), &weight, 1e-6).swapaxes(1, 2);
            assert_eq!(kernels_a_layer(tokens, |index, positions| rope(&normal(index), positions, &options)), 1);
            let want =
                rotated(&normal(0), dims, false, |_, token, pair| (9 + token) as f64 * frequency(pair, dims, 1e7));
            assert_close(&floats(&rope(&normal(0), 9, &options)), &want, 2e-6);
        }
    });
}

#[test]
fn a_rotation_goes_into_the_epilogue_of_a_product() {
    on_own_stream(|_| {
        let (x, weights) = (noisy(&[1, 64], 1), [2, 3, 4].map(|seed| noisy(&[128, 64], seed)));
        let inputs = [x.clone(), &x + 1, &x + 2];
        eval(&inputs).unwrap();
        for options in [RopeOptions::new(32, 1e4), RopeOptions::new(32, 1e4).adjacent_pairs(), RopeOptions::new(8, 1e4)]
        {
            let heads = |index: usize| inputs[index].matmul(&weights[index].t()).reshape(&[1, 4, 1, 32]);
            assert_eq!(
                kernels_a_layer(1, |index, positions| rope(&heads(index), positions, &options)),
                1,
                "{options:?}"
            );
        }
    });
}

#[test]
fn bad_arguments_are_errors_that_name_the_cause() {
    let x = noisy(&[2, 1, 3, 8], 1);
    let scaled = |scaling| RopeOptions::new(8, 1e4).scaling(scaling);
    let bad_options = [
        (RopeOptions::new(0, 1e4), "rotated size"),
        (RopeOptions::new(3, 1e4), "rotated size"),
        (RopeOptions::new(10, 1e4), "head of 8"),
        (RopeOptions::new(8, 0.0), "base"),
        (RopeOptions::new(8, f32::NAN), "base"),
        (RopeOptions::new(8, f32::INFINITY), "base"),
        (RopeOptions::with_frequencies(vec![f32::NAN]), "not finite"),
        (scaled(RopeScaling::linear(-1.0)), "factor"),
        (scaled(RopeScaling::dynamic_ntk(2.0, 0)), "trained length"),
        (scaled(RopeScaling::long_rope(2.0, 8, vec![1.0; 4], vec![1.0; 3])), "3 long factors"),
    ];
    for (options, cause) in bad_options {
        let error = rope(&x, 0, &options).check().unwrap_err();
        assert!(error.message().contains(cause) && error.op() == Some("rope"), "{error}");
    }
    let (options, kind) = (RopeOptions::new(8, 1e4), |array: Array| array.check().unwrap_err().kind());
    assert_eq!(kind(rope(&x, 0.5, &options)), ErrorKind::DType);
    assert_eq!(kind(rope(&x, Array::arange(3), &options)), ErrorKind::Shape);
    assert_eq!(kind(rope(&x, Array::zeros(&[3, 2, 3], DType::I32), &options)), ErrorKind::Shape);
    assert_eq!(kind(rope(&x, Array::zeros(&[3, 2, 3], DType::I32), &options.sections([1, 1, 1]))), ErrorKind::Value);
}

#[test]
fn no_tokens_give_no_tokens() {
    let options = RopeOptions::new(8, 1e4).scaling(RopeScaling::dynamic_ntk_for(16, 32));
    let (x, (cos, sin)) = (Array::zeros(&[2, 1, 0, 8], DType::F16), rope_table(0, &options));
    assert_eq!(rope(&x, 4, &options).shape(), x.shape());
    assert_eq!(rope_with_table(&x, 0, &cos, &sin, &options).shape(), x.shape());
}

#[test]
fn scalings_match_transformers() {
    let yarn = |options| RopeScaling::yarn(4.0, 64, options);
    let factors = |first: f32, step: f32| (0..8).map(|pair| first + step * pair as f32).collect();
    for line in include_str!("fixtures/rope_scalings.jsonl").lines() {
        let (name, length, numbers): (&str, usize, Vec<f64>) = serde_json::from_str(line).unwrap();
        let options = RopeOptions::new(16, 1000.0).scaling(match name {
            "linear" => RopeScaling::linear_for(64, 256),
            "proportional" => RopeScaling::proportional(2.0, 0.4),
            "dynamic" => RopeScaling::dynamic_ntk_for(64, 256),
            "llama3" => RopeScaling::llama3_for(64, 256),
            "yarn" => RopeScaling::yarn_for(64, 256),
            "yarn_betas" => yarn(YarnOptions::new().beta_fast(4.0).beta_slow(0.5).truncate(false)),
            "yarn_mscale" => yarn(YarnOptions::new().mscale(2.0, 0.7)),
            "yarn_given" => yarn(YarnOptions::new()).attention_factor(0.9),
            _ => RopeScaling::long_rope(4.0, 64, factors(1.0, 0.125), factors(2.0, 1.0)),
        });
        for (&got, want) in options.frequencies(length).unwrap().iter().zip(&numbers) {
            assert!((f64::from(got) - want).abs() <= 3e-7 * want, "{name} at {length}: {got} is not {want}");
        }
        let x = noisy(&[1, 1, length, 16], 1);
        let want = rotated(&(&x * numbers[8]), 16, false, |_, token, pair| token as f64 * numbers[pair]);
        let (cos, sin) = rope_table(length, &options);
        assert_close(&floats(&rope(&x, 0, &options)), &want, 1e-5);
        assert_close(&floats(&rope_with_table(&x, 0, &cos, &sin, &options)), &want, 1e-5);
    }
}

#[test]
fn ntk_keeps_the_fastest_pair_and_slows_the_slowest_by_its_factor() {
    let frequencies = RopeOptions::new(16, 1e4).scaling(RopeScaling::ntk_for(100, 800)).frequencies(0).unwrap();
    assert_close(&[frequencies[0], frequency(7, 16, 1e4) as f32 / frequencies[7]], &[1.0, 8.0], 1e-6);
}

#[test]
fn the_gradient_is_the_rotation_backward() {
    for (size, dims) in [(8, 8), (8, 4), (7, 4)] {
        let (options, weights) = (RopeOptions::new(dims, 100.0), noisy(&[1, 2, 3, size], 2));
        let got = grad(|x: &Array| (rope(x, 5, &options) * &weights).sum(..))(&noisy(weights.shape(), 1));
        let angle = |_, token: usize, pair| -((5 + token) as f64) * frequency(pair, dims, 100.0);
        assert_close(&floats(&got), &rotated(&weights, dims, false, angle), 2e-6);
    }
}
