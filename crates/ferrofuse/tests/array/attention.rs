//! Attention and its gradient against loops in `f64`, and the memory that they take.

use ferrofuse::fast::{AttentionOptions, scaled_dot_product_attention};
use ferrofuse::{Array, Arrays, DType, Device, eval, grad, s, r#where};

use crate::oracle::{assert_near, check_gradients, doubles_of, float_types, second_derivative};
use crate::support::{assert_close, floats, noisy, on_own_stream};

const BATCH: usize = 2;
const HEADS: usize = 4;
const KV_HEADS: usize = 2;
const VALUE_SIZE: usize = 3;

#[derive(Clone, Copy, Default)]
struct Case {
    queries: usize,
    keys: usize,
    size: usize,
    causal: bool,
    window: Option<usize>,
    lengths: Option<[usize; BATCH]>,
    /// Whether there is an additive mask, which hides some keys and the whole second row.
    bias: bool,
}

fn cases() -> Vec<Case> {
    let small = Case { queries: 5, keys: 12, size: 8, ..Case::default() };
    let long = Case { queries: 270, keys: 280, size: 2, causal: true, ..small };
    vec![
        small,
        Case { causal: true, ..small },
        Case { causal: true, keys: 3, ..small },
        Case { window: Some(4), ..small },
        Case { causal: true, window: Some(3), lengths: Some([9, 2]), ..small },
        Case { lengths: Some([0, 12]), bias: true, ..small },
        Case { causal: true, bias: true, size: 260, ..small },
        Case { causal: true, size: 580, ..small },
        Case { window: Some(20), ..long },
        Case { lengths: Some([275, 100]), bias: true, ..long },
    ]
}

impl Case {
    /// `[q, k, v, bias]`.
    fn inputs(self, dtype: DType) -> Vec<Array> {
        let Case { queries, keys, size, .. } = self;
        let bias = noisy(&[queries, keys], 4);
        let bias = r#where(&bias.less(-0.7), f32::NEG_INFINITY, &bias).slice_update(s![1..2], f32::NEG_INFINITY);
        let q = noisy(&[BATCH, queries, HEADS, size], 1).swapaxes(1, 2) * 2;
        let (k, v) = (noisy(&[BATCH, KV_HEADS, keys, size], 2), noisy(&[BATCH, KV_HEADS, keys, VALUE_SIZE], 3));
        [q, k, v, bias].iter().map(|x| x.astype(dtype)).collect()
    }

    fn options(self, bias: &Array) -> AttentionOptions {
        let mut options = AttentionOptions::new().window(self.window);
        options = if self.causal { options.causal() } else { options };
        options = if self.bias { options.mask(bias) } else { options };
        let lengths = self.lengths.map(|lengths| Array::from_slice(&lengths.map(|length| length as u32), &[BATCH]));
        lengths.iter().fold(options, AttentionOptions::lengths)
    }

    fn run(self, inputs: &[Array]) -> Array {
        scaled_dot_product_attention(&inputs[0], &inputs[1], &inputs[2], &self.options(&inputs[3]))
    }

    fn sees(self, sequence: usize, query: usize, key: usize) -> bool {
        let length = self.lengths.map_or(self.keys, |lengths| lengths[sequence]);
        let age = (length + query) as i64 - (self.queries + key) as i64;
        key < length && (!self.causal || age >= 0) && self.window.is_none_or(|window| age < window as i64)
    }

    /// The result by the definition, from the row-major elements of the inputs.
    fn by_loops(self, inputs: &[Vec<f64>]) -> Vec<f64> {
        let Case { queries, keys, size, .. } = self;
        let mut out = Vec::new();
        for (row, q) in inputs[0].chunks(size).enumerate() {
            let (query, first_key) = (row % queries, row / queries / (HEADS / KV_HEADS) * keys);
            let weight = |key: usize| {
                let product: f64 = q.iter().zip(&inputs[1][(first_key + key) * size..]).map(|(q, k)| q * k).sum();
                (product / (size as f64).sqrt() + if self.bias { inputs[3][query * keys + key] } else { 0.0 }).exp()
            };
            let seen = (0..keys).filter(|&key| self.sees(row / queries / HEADS, query, key));
            let weights: Vec<(usize, f64)> = seen.map(|key| (first_key + key, weight(key))).collect();
            let total = weights.iter().map(|(_, weight)| weight).sum::<f64>().max(f64::MIN_POSITIVE);
            let mix =
                |at: usize| weights.iter().map(|(key, w)| w * inputs[2][key * VALUE_SIZE + at] / total).sum::<f64>();
            out.extend((0..VALUE_SIZE).map(mix));
        }
        out
    }
}

/// Pages of four slots in reverse order, and their table.
fn paged(run: &Array) -> (Array, Array) {
    let by_page = run.reshape(&[BATCH, KV_HEADS, run.dim(2) / 4, 4, run.dim(3)]).swapaxes(1, 2);
    let pages = by_page.flatten_axes(0, 1).flip(0);
    let table = Array::arange(pages.dim(0)).flip(0).reshape(&[BATCH as i32, -1]);
    (pages, table)
}

/// [`Case::run`] on pages whose slots past each length hold NaN.
fn run_paged(case: Case, inputs: &[Array]) -> Array {
    let lengths = Array::from_slice(&case.lengths.unwrap_or([case.keys; 2]).map(|n| n as i32), &[BATCH, 1, 1, 1]);
    let unused = Array::arange(case.keys).expand_dims(-1).greater_equal(lengths);
    let [(k, table), (v, _)] = [1, 2].map(|input| paged(&r#where(&unused, f32::NAN, &inputs[input])));
    scaled_dot_product_attention(&inputs[0], &k, &v, &case.options(&inputs[3]).page_table(&table))
}

#[test]
fn kernels_and_the_decomposition_equal_the_definition() {
    for case in cases() {
        for (dtype, tolerance) in float_types([1e-12, 1e-5, 2e-3, 1e-2]) {
            let inputs = case.inputs(dtype);
            let want = case.by_loops(&doubles_of(&inputs));
            assert_near(&case.run(&inputs), &want, tolerance);
            if case.keys.is_multiple_of(4) {
                assert_near(&run_paged(case, &inputs), &want, tolerance);
            }
        }
    }
}

#[test]
fn gradients_equal_finite_differences_of_the_definition() {
    for case in cases() {
        for (dtype, tolerance) in float_types([1e-6, 1e-4, 5e-3, 3e-2]) {
            let run = |x: &[Array]| if case.queries == 5 && case.keys == 12 { run_paged(case, x) } else { case.run(x) };
            check_gradients(&case.inputs(dtype), |x| vec![run(x)], |x| case.by_loops(x), tolerance);
        }
    }
}

#[test]
fn sequences_that_share_a_page_add_their_gradients() {
    let (q, page) = (noisy(&[2, 2, 3, 8], 1), noisy(&[1, 1, 4, 8], 2));
    let loss =
        |kv: &Array, options: &AttentionOptions| scaled_dot_product_attention(&q, kv, kv, options).square().sum(..);
    let shared = AttentionOptions::new().page_table(&Array::zeros(&[2, 1], DType::I32));
    let got = grad(|page: &Array| loss(page, &shared))(&page);
    let want = grad(|page: &Array| loss(&page.broadcast_to(&[2, 1, 4, 8]), &AttentionOptions::new()))(&page);
    assert_close(&floats(&got), &floats(&want), 1e-5);
}

#[test]
fn second_derivatives_equal_those_of_written_out_attention() {
    let hidden = Array::arange(6).expand_dims(-1).less(Array::arange(6));
    let fused = |x: &Array| scaled_dot_product_attention(x, x, x, &AttentionOptions::new().causal().scale(0.7));
    let written = |x: &Array| r#where(&hidden, -1e9, x.matmul(&x.swapaxes(2, 3)) * 0.7).softmax(-1).matmul(x);
    let x = noisy(&[1, 2, 6, 4], 1);
    assert_close(&floats(&second_derivative(fused, &x)), &floats(&second_derivative(written, &x)), 1e-4);
}

#[test]
fn a_row_with_every_key_masked_gives_zeros() {
    let mask = Array::from_slice(&[false, false, true, false], &[2, 2]);
    for size in [4, 600] {
        let x = noisy(&[1, 1, 2, size], 1);
        let out = floats(&scaled_dot_product_attention(&x, &x, &x, &AttentionOptions::new().mask(&mask)));
        assert_eq!(out, [&vec![0.0; size], &floats(&x)[..size]].concat());
    }
}

#[test]
fn empty_inputs() {
    let run = |q: &[usize], k: &[usize], value_size: usize| {
        let v = Array::ones(&[k[0], k[1], k[2], value_size], DType::F32);
        floats(&scaled_dot_product_attention(&noisy(q, 1), &noisy(k, 2), &v, &AttentionOptions::new()))
    };
    assert_eq!(run(&[1, 2, 1, 4], &[1, 1, 0, 4], 2), [0.0; 4]);
    assert_eq!(run(&[1, 2, 1, 0], &[1, 1, 2, 0], 2), [1.0; 4]);
    assert_eq!(run(&[1, 2, 0, 4], &[1, 1, 3, 4], 2), [0.0; 0]);
    assert_eq!(run(&[0, 0, 1, 4], &[0, 0, 3, 4], 2), [0.0; 0]);
    assert_eq!(run(&[1, 2, 1, 4], &[1, 1, 3, 4], 0), [0.0; 0]);
}

#[test]
fn bad_arguments_are_errors_that_name_the_cause() {
    let (q, new) = (noisy(&[1, 4, 2, 8], 1), AttentionOptions::new);
    let bad: [(&[usize], AttentionOptions, &str); 11] = [
        (&[4, 2, 8], new(), "[batch, heads, tokens, size]"),
        (&[1, 4, 2, 6], new(), "size 8, but the keys 6"),
        (&[1, 3, 2, 8], new(), "3 key heads do not divide 4"),
        (&[1, 0, 2, 8], new(), "0 key heads"),
        (&[2, 4, 2, 8], new(), "batch of 1"),
        (&[1, 4, 2, 8], new().window(0), "window"),
        (&[1, 4, 2, 8], new().scale(f32::NAN), "scale"),
        (&[1, 4, 2, 8], new().mask(&noisy(&[3, 3], 1)), "the mask"),
        (&[1, 4, 2, 8], new().mask(&Array::arange(2)), "bools or floats"),
        (&[1, 4, 2, 8], new().lengths(&noisy(&[1], 1)), "the lengths must be integers"),
        (&[1, 4, 2, 8], new().page_table(&Array::arange(2)), "page table"),
    ];
    for (shape, options, cause) in bad {
        let error = scaled_dot_product_attention(&q, &noisy(shape, 2), &noisy(shape, 3), &options).check().unwrap_err();
        assert!(error.message().contains(cause), "{error}");
    }
}

/// The most memory that evaluating `arrays` adds.
fn added_bytes(arrays: &impl Arrays) -> usize {
    let device = Device::current();
    device.reset_peak();
    let before = device.memory().active;
    eval(arrays).unwrap();
    device.memory().peak - before
}

#[test]
fn long_attention_holds_no_score_matrix_and_composed_attention_only_one() {
    on_own_stream(|_| {
        let inputs = [[1, 16, 256, 256], [1, 2, 4096, 256]].map(|shape| noisy(&shape, 1).astype(DType::BF16));
        eval(&inputs).unwrap();
        let ([q, kv], scores) = (&inputs, 16 * 256 * 4096 * 2);
        let fused = scaled_dot_product_attention(q, kv, kv, &AttentionOptions::new().causal());
        let added = added_bytes(&fused);
        assert!(added < scores / 4, "{added} bytes");

        let (q, kv) = (q.reshape(&[1, 2, 8, 256, 256]), kv.expand_dims(2));
        let seen = (Array::arange(256).expand_dims(-1) + 3840).greater_equal(Array::arange(4096));
        let masked = r#where(&seen, q.matmul(&kv.swapaxes(-1, -2)) / 16, f32::NEG_INFINITY);
        let composed = masked.softmax(-1).matmul(&kv);
        drop(masked);
        let added = added_bytes(&composed);
        assert!(added < scores * 3 / 2, "{added} bytes");
        assert_close(&floats(&composed), &floats(&fused), 1e-2);
    });
}

#[test]
fn the_gradient_of_long_attention_holds_no_whole_score_matrix() {
    on_own_stream(|_| {
        let inputs = Vec::from([1, 2, 3].map(|seed| noisy(&[1, 1, 4096, 8], seed)));
        let causal = AttentionOptions::new().causal();
        let loss = |x: &Vec<Array>| scaled_dot_product_attention(&x[0], &x[1], &x[2], &causal).square().sum(..);
        let (added, scores) = (added_bytes(&grad(loss)(&inputs)), 4096 * 4096 * 4);
        assert!(added < scores / 3, "{added} bytes");
    });
}
