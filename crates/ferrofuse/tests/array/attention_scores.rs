//! Score bodies, sinks, the log-sum-exp and quantised keys and values, against loops in `f64`.

use ferrofuse::fast::{AttentionOptions, Score, attention_with_logsumexp, scaled_dot_product_attention};
use ferrofuse::kernel::Value;
use ferrofuse::{Array, DType, eval, grad, s, stack, vmap_axes};

use crate::oracle::{assert_near, check_gradients, doubles_of, float_types, second_derivative};
use crate::support::{assert_close, floats, launches, noisy, on_own_stream};

const HEADS: usize = 2;
const DISTANCES: usize = 3;
const VALUE_SIZE: usize = 3;
const LENGTHS: [usize; 2] = [9, 2];

/// Causal attention with a sink for each query, in which a capped score is scaled by its query's position and gets a
/// bias that grows with the logarithm of the distance. The first query of the second sequence sees no key.
#[derive(Clone, Copy)]
struct Case {
    queries: usize,
    keys: usize,
    size: usize,
}

const CASES: [Case; 3] = [
    Case { queries: 3, keys: 10, size: 8 },
    Case { queries: 3, keys: 10, size: 580 },
    Case { queries: 260, keys: 262, size: 2 },
];

impl Case {
    /// `[q, k, v, sinks, biases]`.
    fn inputs(self, dtype: DType) -> Vec<Array> {
        let Case { queries, keys, size } = self;
        let shapes: [&[usize]; 5] = [
            &[2, HEADS, queries, size],
            &[2, 1, keys, size],
            &[2, 1, keys, VALUE_SIZE],
            &[2, HEADS, queries],
            &[HEADS, 1, DISTANCES],
        ];
        shapes.into_iter().zip(1..).map(|(shape, seed)| (noisy(shape, seed) * 2).astype(dtype)).collect()
    }

    fn lengths(self) -> [usize; 2] {
        LENGTHS.map(|length| length + self.keys - 10)
    }

    fn run(self, x: &[Array]) -> Vec<Array> {
        let lengths = Array::from(self.lengths().map(|length| length as i32));
        let options = AttentionOptions::new().causal().lengths(&lengths).sinks(&x[3]).score_mod(|score| {
            let growth = (score.query_position % 4 + 1).astype(DType::F32);
            let spread = (score.distance() + 1).astype(DType::F32).log();
            (score.value / 2.0).tanh() * growth + score.look_up(&x[4], score.distance()) * spread
        });
        let (out, log_sum_exp) = attention_with_logsumexp(&x[0], &x[1], &x[2], &options);
        vec![out, log_sum_exp]
    }

    /// The elements of both results by the definition.
    fn by_loops(self, x: &[Vec<f64>]) -> Vec<f64> {
        let Case { queries, keys, size } = self;
        let (mut out, mut log_sum_exps) = (Vec::new(), Vec::new());
        for (row, q) in x[0].chunks(size).enumerate() {
            let (sequence, head) = (row / queries / HEADS, row / queries % HEADS);
            let seen = (self.lengths()[sequence] + row % queries + 1).saturating_sub(queries);
            let weight = |key: usize| {
                let (position, distance) = (seen - 1, seen - 1 - key);
                let product: f64 = q.iter().zip(&x[1][(sequence * keys + key) * size..]).map(|(q, k)| q * k).sum();
                let bias = x[4][head * DISTANCES + distance.min(DISTANCES - 1)] * (distance as f64).ln_1p();
                ((product / (size as f64).sqrt() / 2.0).tanh() * (position % 4 + 1) as f64 + bias).exp()
            };
            let weights: Vec<f64> = (0..seen).map(weight).collect();
            let total = weights.iter().sum::<f64>() + x[3][row].exp();
            let values = x[2][sequence * keys * VALUE_SIZE..].chunks(VALUE_SIZE);
            let mix = |at: usize| weights.iter().zip(values.clone()).map(|(w, v)| w * v[at] / total).sum::<f64>();
            out.extend((0..VALUE_SIZE).map(mix));
            log_sum_exps.push(total.ln());
        }
        [out, log_sum_exps].concat()
    }
}

#[test]
fn results_and_gradients_equal_the_definition() {
    for case in CASES {
        let types = float_types([1e-12, 1e-5, 2e-3, 1e-2]).zip(float_types([1e-6, 1e-4, 5e-3, 3e-2]));
        for ((dtype, tolerance), (_, of_gradients)) in
            types.filter(|((dtype, _), _)| case.size == 8 || !dtype.is_half())
        {
            let inputs = case.inputs(dtype);
            let (got, want) = (case.run(&inputs), case.by_loops(&doubles_of(&inputs)));
            let (out, log_sum_exp) = want.split_at(got[0].size());
            assert_near(&got[0], out, tolerance);
            assert_near(&got[1], log_sum_exp, tolerance);
            check_gradients(&inputs, |x| case.run(x), |x| case.by_loops(x), of_gradients);
        }
    }
}

#[test]
fn all_of_it_is_one_kernel_at_the_widest_heads() {
    on_own_stream(|_| {
        let case = Case { size: 576, ..CASES[0] };
        let inputs = case.inputs(DType::BF16);
        eval(&inputs).unwrap();
        assert_eq!(launches(&case.run(&inputs)), 1);
    });
}

#[test]
fn second_derivatives_pass_through_a_body_a_sink_and_the_log_sum_exp() {
    let fused = |x: &Array| {
        let options = AttentionOptions::new().scale(1.0).sinks(&x.sum(-1)).score_mod(|score| score.value.tanh());
        attention_with_logsumexp(x, x, x, &options).1
    };
    let written = |x: &Array| (x.matmul(&x.swapaxes(2, 3)).tanh().exp().sum(-1) + x.sum(-1).exp()).log();
    let x = noisy(&[1, 2, 5, 4], 1);
    assert_close(&floats(&second_derivative(fused, &x)), &floats(&second_derivative(written, &x)), 1e-4);
}

/// `[q, k, v, key scales, value scales, page table, sinks, biases]`, with three pages of four slots.
fn quantized_inputs(size: usize, seed: u64) -> Vec<Array> {
    let [k, v] = [1, 2].map(|part| (noisy(&[3, 1, 4, size], seed + part) * 127).astype(DType::I8));
    let [key_scales, value_scales] = [3, 4].map(|part| noisy(&[3, 1, 4], seed + part) / 50);
    let table = (Array::from_slice(&[2, 0, 1, 2], &[2, 2]) + seed as i32) % 3;
    let (sinks, biases) = (noisy(&[HEADS], seed + 5), noisy(&[2, 1, 1, 8], seed + 6));
    vec![noisy(&[2, HEADS, 3, size], seed), k, v, key_scales, value_scales, table, sinks, biases]
}

fn paged_options(x: &[Array]) -> AttentionOptions {
    let options = AttentionOptions::new().causal().page_table(&x[5]).sinks(&x[6]);
    options.score_mod(|score| score.value + score.look_up(&x[7], score.key_position))
}

fn quantized(x: &[Array]) -> Array {
    scaled_dot_product_attention(&x[0], &x[1], &x[2], &paged_options(x).scales(&x[3], &x[4]))
}

#[test]
fn quantized_keys_and_values_equal_their_products_with_the_scales() {
    let dequantized = |x: &[Array]| {
        let [k, v] = [1, 2].map(|input| &x[input] * x[input + 2].expand_dims(3));
        scaled_dot_product_attention(&x[0], &k, &v, &paged_options(x))
    };
    for size in [24, 580] {
        let x = quantized_inputs(size, 1);
        assert_close(&floats(&quantized(&x)), &floats(&dequantized(&x)), 1e-5);
        let got = grad(|x: &Vec<Array>| quantized(x).square().sum(..))(&x);
        let want = grad(|x: &Vec<Array>| dequantized(x).square().sum(..))(&x);
        for input in [0, 3, 4, 6, 7] {
            assert_near(&got[input], &doubles_of(&want)[input], 1e-4);
        }
    }
}

#[test]
fn vmap_over_any_one_input_equals_a_loop() {
    let (first, second) = (quantized_inputs(8, 1), quantized_inputs(8, 20));
    let both = |x: &Vec<Array>| {
        let (out, log_sum_exp) = attention_with_logsumexp(&x[0], &x[1], &x[2], &paged_options(x).scales(&x[3], &x[4]));
        out + log_sum_exp.expand_dims(3)
    };
    for mapped in 0..first.len() {
        let with = |input: Array| {
            let mut inputs = first.clone();
            inputs[mapped] = input;
            inputs
        };
        let axes: Vec<Option<i32>> = (0..first.len()).map(|input| (input == mapped).then_some(0)).collect();
        let got = vmap_axes(both, &axes, &[0])(&with(stack(&[&first[mapped], &second[mapped]], 0)));
        let want = stack(&[both(&first), both(&with(second[mapped].clone()))], 0);
        assert_close(&floats(&got), &floats(&want), 1e-5);
    }
}

#[test]
fn without_keys_the_log_sum_exp_is_the_sink() {
    let (q, keys) = (noisy(&[1, 2, 1, 4], 1), noisy(&[1, 1, 3, 4], 2));
    let hidden = AttentionOptions::new().score_mod(|score| score.value * 0.0 + f64::NEG_INFINITY);
    for (keys, options) in [(keys.slice(s![.., .., ..0]), AttentionOptions::new()), (keys, hidden)] {
        let (out, log_sum_exp) = attention_with_logsumexp(&q, &keys, &keys, &options);
        assert_eq!((floats(&out), floats(&log_sum_exp)), (vec![0.0; 8], vec![f32::NEG_INFINITY; 2]));
        let (out, log_sum_exp) =
            attention_with_logsumexp(&q, &keys, &keys, &options.sinks(&Array::from([1.5f32, -2.0])));
        assert_eq!((floats(&out), floats(&log_sum_exp)), (vec![0.0; 8], vec![1.5, -2.0]));
    }
}

#[test]
fn bad_arguments_are_errors_that_name_the_cause() {
    let (x, new) = (noisy(&[1, 4, 2, 8], 1), AttentionOptions::new);
    let body = |function: fn(Score<'_>) -> Value<'_>| new().score_mod(function);
    let table = |shape: &[usize]| new().score_mod(|score| score.look_up(&noisy(shape, 1), 0));
    let bad = [
        (new().sinks(&noisy(&[3], 1)), "the sinks"),
        (new().sinks(&Array::arange(4)), "the sinks must be floats"),
        (new().scales(&x.sum(-1), &x.sum(-1)), "k and v must be i8"),
        (body(|score| score.distance()), "a score must be f32"),
        (body(|score| score.value + score.distance()), "f32 meets i32"),
        (body(|score| score.value.row_sum()), "no rows"),
        (new().score_mod(|score| score.look_up(&x, score.value)), "must be i32"),
        (table(&[3, 5]), "a table"),
        (table(&[2, 0]), "at least one entry"),
        (table(&[]), "at least one entry"),
    ];
    for (options, cause) in bad {
        let error = scaled_dot_product_attention(&x, &x, &x, &options).check().unwrap_err();
        assert!(error.message().contains(cause), "{error}");
    }
}
