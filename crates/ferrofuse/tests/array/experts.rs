//! A mixture of experts in plain array code: its routing, its results and its kernels.

use ferrofuse::{Array, DType, Device, compile, grad};

use crate::support::{assert_close, evaluated, floats, launches, noise, noisy, on_own_stream};

const WIDTH: usize = 64;
const HIDDEN: usize = 32;
const EXPERTS: usize = 40;
const ACTIVE: usize = 4;

/// The positions of the `k` largest, by the documented order.
fn largest(row: &[f32], k: usize) -> Vec<usize> {
    let mut order: Vec<usize> = (0..row.len()).collect();
    order.sort_by(|&a, &b| row[b].partial_cmp(&row[a]).unwrap_or(row[b].is_nan().cmp(&row[a].is_nan())));
    order[..k].to_vec()
}

#[test]
fn topk_keeps_ties_in_order_and_puts_nans_first() {
    let special = [-0.0, f32::NEG_INFINITY, 0.0, f32::NAN, -0.0, f32::INFINITY, -f32::NAN, -1.5];
    for (length, k) in [(8, 8), (33, 2), (128, 8), (512, 16), (513, 16), (100, 17)] {
        let mut values: Vec<f32> = noise(3 * length, 1).iter().map(|x| (8.0 * x).round() / 8.0).collect();
        values[..length].fill(f32::NEG_INFINITY);
        values[..8].copy_from_slice(&special);
        let positions: Vec<usize> = values.chunks(length).flat_map(|row| largest(row, k)).collect();
        for dtype in [DType::F32, DType::BF16] {
            let columns = Array::from_slice(&values, &[3, length]).astype(dtype).t();
            let (found, at) = columns.topk(k, 0);
            assert!(
                at.t().to_vec::<i32>().unwrap().into_iter().eq(positions.iter().map(|&at| at as i32)),
                "{k} of {length}"
            );
            for (index, (found, at)) in floats(&found.t().astype(DType::F32)).into_iter().zip(&positions).enumerate() {
                let wanted = values[index / k * length + at];
                assert!(found == wanted || found.is_nan() && wanted.is_nan(), "{found} for {wanted}");
            }
        }
    }
}

#[test]
fn the_gradient_of_topk_goes_to_the_selected_elements() {
    let x = Array::from([[3.0f32, 9.0, 1.0, 7.0], [5.0, 2.0, 6.0, 0.0]]);
    let weighted = |x: &Array| (x.topk(2, -1).0 * Array::from([10.0f32, 1.0])).sum(..);
    assert_eq!(floats(&grad(weighted)(&x)), [0.0, 10.0, 0.0, 1.0, 1.0, 0.0, 10.0, 0.0]);
}

fn route(logits: &Array) -> (Array, Array) {
    let (weights, experts) = logits.softmax(-1).topk(ACTIVE, -1);
    (&weights / weights.sum_keepdims(-1), experts)
}

#[test]
fn a_routing_is_one_kernel() {
    // The interpreter has room for all the arrays of that kernel, whatever device the other tests use.
    Device::interpreter().new_stream().scope(|| {
        for tokens in [1, 5] {
            assert_eq!(launches(&route(&noisy(&[tokens, EXPERTS], 1))), 1, "with {tokens} tokens");
        }
    });
}

const SHAPES: [&[usize]; 4] =
    [&[EXPERTS, WIDTH], &[EXPERTS, HIDDEN, WIDTH], &[EXPERTS, HIDDEN, WIDTH], &[EXPERTS, WIDTH, HIDDEN]];

fn layer(x: &Array, [router, gate, up, down]: &[Array; 4]) -> Array {
    let normal = x * x.square().mean_keepdims(-1).rsqrt();
    let (weights, experts) = route(&normal.matmul(&router.t()));
    let project = |x: &Array, stack: &Array| x.gather_matmul(&stack.swapaxes(1, 2), &experts);
    let rows = normal.expand_dims(1).expand_dims(1);
    let gate = project(&rows, gate);
    let outputs = project(&(&gate * gate.sigmoid() * project(&rows, up)), down).squeeze(-2);
    x + (outputs * weights.expand_dims(-1)).sum(1)
}

/// [`layer`] for one token, number by number.
fn by_definition(x: &[f32], [router, gate, up, down]: &[Vec<f32>; 4]) -> Vec<f32> {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    let project = |x: &[f32], stack: &[f32], expert: usize, width: usize| -> Vec<f32> {
        stack.chunks(x.len()).skip(expert * width).take(width).map(|line| dot(line, x)).collect()
    };
    let normal: Vec<f32> = x.iter().map(|each| each / (dot(x, x) / WIDTH as f32).sqrt()).collect();
    let logits = project(&normal, router, 0, EXPERTS);
    let experts = largest(&logits, ACTIVE);
    let total: f32 = experts.iter().map(|&expert| logits[expert].exp()).sum();
    let mut result = x.to_vec();
    for expert in experts {
        let [gate, up] = [gate, up].map(|stack| project(&normal, stack, expert, HIDDEN));
        let hidden: Vec<f32> = gate.iter().zip(up).map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up).collect();
        for (sum, output) in result.iter_mut().zip(project(&hidden, down, expert, WIDTH)) {
            *sum += logits[expert].exp() / total * output;
        }
    }
    result
}

fn weights() -> [Array; 4] {
    std::array::from_fn(|index| evaluated(noisy(SHAPES[index], index as u64) * 0.25))
}

#[test]
fn a_layer_of_experts_equals_its_definition() {
    on_own_stream(|_| {
        let weights = weights();
        let (numbers, compiled) = (weights.each_ref().map(floats), compile(|x: &Array| layer(x, &weights)));
        for tokens in [1, 2, 9, 70] {
            let wanted: Vec<f32> =
                noise(tokens * WIDTH, 9).chunks(WIDTH).flat_map(|x| by_definition(x, &numbers)).collect();
            assert_close(&floats(&compiled.call(&noisy(&[tokens, WIDTH], 9))), &wanted, 2e-5);
        }
    });
}

#[test]
fn a_layer_of_experts_takes_four_kernels() {
    Device::interpreter().new_stream().scope(|| {
        let weights = weights();
        let compiled = compile(|x: &Array| layer(x, &weights));
        for tokens in [1, 3] {
            assert_eq!(launches(&compiled.call(&noisy(&[tokens, WIDTH], 9))), 4, "with {tokens} tokens");
        }
    });
}
