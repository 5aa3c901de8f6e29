//! How many kernels plain array code becomes, and that it stays right.

use ferrofuse::fast::{AttentionOptions, layer_norm, scaled_dot_product_attention};
use ferrofuse::{Array, DType, Device, async_eval, compile, compile_stateful, concatenate, eval, s, shape, stack};

use crate::support::{assert_close, evaluated, floats, launches, noise, noisy, on_own_stream};

fn composed_rms_norm(x: &Array, weight: &Array) -> Array {
    x * (x.square().mean_keepdims(-1) + 1e-6).rsqrt() * weight
}

#[test]
fn a_composed_rms_norm_and_softmax_are_one_kernel_each() {
    on_own_stream(|_| {
        let (x, weight) = (noisy(&[5, 300], 1), noisy(&[300], 2));
        let normal = composed_rms_norm(&x, &weight);
        let powers = (&x - x.max_keepdims(-1)).exp();
        let softmax = &powers / powers.sum_keepdims(-1);
        assert_eq!((launches(&normal), launches(&softmax)), (1, 1));

        let (mut want_normal, mut want_softmax) = (Vec::new(), Vec::new());
        for row in noise(1500, 1).chunks(300) {
            let scale = (row.iter().map(|x| x * x).sum::<f32>() / 300.0 + 1e-6).sqrt();
            want_normal.extend(row.iter().zip(noise(300, 2)).map(|(x, w)| x / scale * w));
            want_softmax.extend(row.iter().map(|x| 300.0 * x.exp() / row.iter().map(|x| x.exp()).sum::<f32>()));
        }
        assert_close(&floats(&normal), &want_normal, 1e-5);
        assert_close(&floats(&(softmax * 300)), &want_softmax, 1e-5);
    });
}

#[test]
fn results_that_feed_each_other_share_a_kernel() {
    on_own_stream(|_| {
        let sum = noisy(&[40, 64], 1) + noisy(&[40, 64], 2);
        let normal = composed_rms_norm(&sum, &noisy(&[64], 3));
        assert_eq!(launches(&(&sum, &normal)), 1);
        let want: Vec<f32> = noise(2560, 1).iter().zip(noise(2560, 2)).map(|(a, b)| a + b).collect();
        assert_eq!(floats(&sum), want);
    });
}

#[test]
fn zeros_are_not_written_where_updates_cover_them_before_anything_reads_them() {
    on_own_stream(|_| {
        let (a, b) = (noisy(&[2, 3], 1), noisy(&[2, 1], 2));
        let (a_values, b_values) = (noise(6, 1), noise(2, 2));
        let rows = |last: [f32; 2]| [&a_values[..3], &last[..1], &a_values[3..], &last[1..]].concat();
        let joined = concatenate(&[&a, &b], 1);
        assert_eq!((launches(&joined), floats(&joined)), (2, rows([b_values[0], b_values[1]])));

        let first = || Array::zeros(&[2, 4], DType::F32).slice_update(s![.., ..3], &a);
        let with_a_gap = first().slice_update(s![.., 2..3], a.slice(s![.., 2..]));
        assert_eq!((launches(&with_a_gap), floats(&with_a_gap)), (3, rows([0.0; 2])));
        let read_early = first();
        let both = (read_early.slice_update(s![.., 3..], &b), read_early.slice(s![.., 3]) + 1.0);
        eval(&both).unwrap();
        assert_eq!(floats(&both.1), [1.0; 2]);
    });
}

#[test]
fn an_expression_over_many_arrays_is_split_at_the_limit() {
    let arrays: Vec<Array> = (0..64).map(|value| Array::from_slice(&[value; 7], &[7])).collect();
    let chain = arrays.iter().fold(Array::zeros(&[7], DType::I32), |sum, array| sum + array);
    let mut level = arrays;
    while level.len() > 1 {
        level = level.chunks(2).map(|pair| &pair[0] + &pair[1]).collect();
    }
    assert_eq!(chain.to_vec::<i32>().unwrap(), [2016; 7]);
    assert_eq!(level[0].to_vec::<i32>().unwrap(), [2016; 7]);
}

const WIDTH: usize = 64;
const HEAD: usize = 16;

/// A transformer layer from public ops alone, with its RMSNorm and RoPE composed of primitives.
struct Layer([Array; 9]);

/// A layer of a decoder with a KV cache of `KV_HEADS` heads.
trait DecoderLayer {
    const KV_HEADS: usize;

    fn new(seed: u64) -> Self;

    /// `after` sees each intermediate result, and can evaluate it to keep it from being fused.
    fn forward(&self, x: &Array, position: &Array, cache: &mut (Array, Array), after: fn(Array) -> Array) -> Array;
}

impl DecoderLayer for Layer {
    const KV_HEADS: usize = 2;

    fn new(seed: u64) -> Layer {
        let shapes: [&[usize]; 9] = [
            &[WIDTH],
            &[64, WIDTH],
            &[32, WIDTH],
            &[32, WIDTH],
            &[WIDTH, 64],
            &[WIDTH],
            &[96, WIDTH],
            &[96, WIDTH],
            &[WIDTH, 96],
        ];
        let weights = std::array::from_fn(|index| noisy(shapes[index], seed + index as u64) * 0.3);
        eval(&weights).unwrap();
        Layer(weights)
    }

    fn forward(&self, x: &Array, position: &Array, cache: &mut (Array, Array), after: fn(Array) -> Array) -> Array {
        let [norm, q, k, v, out, mlp_norm, gate, up, down] = &self.0;
        let batch = x.dim(0);
        let linear = |x: &Array, weight: &Array| after(x.matmul(&weight.t()));
        let heads = |x: Array| x.reshape(shape![batch, -1, 1, HEAD]);
        let angle = position.reshape(&[-1, 1, 1, 1]) * (Array::arange(HEAD / 2) * -0.5).exp();
        let rotate = |x: Array| {
            let (low, high) = (x.slice(s![.., .., .., ..HEAD / 2]), x.slice(s![.., .., .., HEAD / 2..]));
            let (cos, sin) = (angle.cos(), angle.sin());
            after(concatenate(&[&low * &cos - &high * &sin, &high * &cos + &low * &sin], -1))
        };
        let normal = after(composed_rms_norm(x, norm));
        let slot = position.reshape(&[-1, 1, 1, 1]);
        cache.0 = cache.0.put(2, &[&slot], &rotate(heads(linear(&normal, k))));
        cache.1 = cache.1.put(2, &[&slot], &heads(linear(&normal, v)));
        let seen = AttentionOptions::new().lengths(&(position + 1));
        let mixed = scaled_dot_product_attention(&rotate(heads(linear(&normal, q))), &cache.0, &cache.1, &seen);
        let x = after(x + linear(&mixed.reshape(shape![batch, -1]), out));
        let normal = after(composed_rms_norm(&x, mlp_norm));
        let gate = linear(&normal, gate);
        &x + linear(&after(&gate * gate.sigmoid() * linear(&normal, up)), down)
    }
}

/// GPT-2's layer as it is stored: weights of `[in, out]` with biases, and one projection for q, k and v.
struct Gpt2Layer {
    norms: [(Array, Array); 2],
    projections: [(Array, Array); 4],
}

impl DecoderLayer for Gpt2Layer {
    const KV_HEADS: usize = WIDTH / HEAD;

    fn new(seed: u64) -> Gpt2Layer {
        let mut seeds = seed..;
        let mut pair = |shape: &[usize], scale: f64| {
            let mut drawn = |shape: &[usize]| evaluated(noisy(shape, seeds.next().unwrap()) * scale);
            (drawn(shape), drawn(&shape[shape.len() - 1..]))
        };
        let shapes = [[WIDTH, 3 * WIDTH], [WIDTH, WIDTH], [WIDTH, 96], [96, WIDTH]];
        Gpt2Layer { norms: [(); 2].map(|()| pair(&[WIDTH], 1.0)), projections: shapes.map(|shape| pair(&shape, 0.2)) }
    }

    fn forward(&self, x: &Array, position: &Array, cache: &mut (Array, Array), after: fn(Array) -> Array) -> Array {
        let ([first, second], [qkv, out, up, down]) = (&self.norms, &self.projections);
        let norm = |x: &Array, (weight, bias): &(Array, Array)| after(layer_norm(x, weight, bias, 1e-5));
        let linear = |x: &Array, (weight, bias): &(Array, Array)| after(after(x.matmul(weight)) + bias);
        let joined = linear(&norm(x, first), qkv);
        let [q, k, v] = [0, WIDTH, 2 * WIDTH]
            .map(|start| joined.slice(s![.., start..start + WIDTH]).reshape(shape![x.dim(0), -1, 1, HEAD]));
        let slot = position.reshape(&[-1, 1, 1, 1]);
        *cache = (cache.0.put(2, &[&slot], &k), cache.1.put(2, &[&slot], &v));
        let seen = AttentionOptions::new().lengths(&(position + 1));
        let mixed = scaled_dot_product_attention(&q, &cache.0, &cache.1, &seen);
        let x = after(x + linear(&mixed.reshape(shape![x.dim(0), -1]), out));
        let wide = linear(&norm(&x, second), up);
        let gelu = 0.5 * &wide * (1.0 + (0.797_884_560_8 * (&wide + 0.044_715 * &wide * &wide * &wide)).tanh());
        &x + linear(&after(gelu), down)
    }
}

/// The kernels of one compiled step of a model, whose results must equal those of running it op by op.
fn kernels_of_a_step<L: DecoderLayer>(layers: usize, batch: usize) -> u64 {
    let layers: Vec<L> = (0..layers).map(|index| L::new(20 * index as u64)).collect();
    let run = |caches: &mut Vec<(Array, Array)>, (x, position): &(Array, Array), after| {
        layers.iter().zip(caches).fold(x.clone(), |x, (layer, cache)| layer.forward(&x, position, cache, after))
    };
    let step = compile_stateful(|caches: &mut Vec<_>, input: &_| run(caches, input, |array| array));
    let empty = || evaluated(Array::zeros(&[batch, L::KV_HEADS, 8, HEAD], DType::F32));
    let [mut fused, mut plain] = [(); 2].map(|()| layers.iter().map(|_| (empty(), empty())).collect::<Vec<_>>());
    let mut count = 0;
    for position in 0..6 {
        let input = (noisy(&[batch, WIDTH], position as u64), Array::from_slice(&vec![position; batch], &[batch]));
        let got = step.call(&mut fused, &input);
        count = launches(&got);
        assert_close(&floats(&got), &floats(&run(&mut plain, &input, evaluated)), 2e-5);
    }
    count
}

fn kernels_of_a_layer<L: DecoderLayer>(batch: usize) -> u64 {
    kernels_of_a_step::<L>(4, batch) - kernels_of_a_step::<L>(3, batch)
}

#[test]
fn a_decode_step_takes_five_kernels_a_layer() {
    on_own_stream(|_| {
        for batch in [1, 2] {
            assert_eq!(kernels_of_a_layer::<Layer>(batch), 5, "with a batch of {batch}");
        }
    });
}

#[test]
fn gpt2s_layer_as_it_is_stored_takes_five_kernels_too() {
    on_own_stream(|_| {
        for batch in [1, 2] {
            assert_eq!(kernels_of_a_layer::<Gpt2Layer>(batch), 5, "with a batch of {batch}");
        }
    });
}

#[test]
fn a_fused_qkv_projection_takes_its_bias_and_cache_writes_as_epilogues() {
    on_own_stream(|_| {
        let (weight, bias) = (noisy(&[3 * WIDTH, WIDTH], 1), noisy(&[3 * WIDTH], 2));
        let attend = |cache: &mut (Array, Array), (x, position): &(Array, Array), after: fn(Array) -> Array| {
            let joined = after(x.matmul(&weight.t()) * 0.1 + &bias);
            let part =
                |at: usize| joined.slice(s![.., at * WIDTH..(at + 1) * WIDTH]).reshape(shape![x.dim(0), -1, 1, HEAD]);
            let slot = position.reshape(&[-1, 1, 1, 1]);
            *cache = (cache.0.put(2, &[&slot], &part(1)), cache.1.put(2, &[&slot], &part(2)));
            scaled_dot_product_attention(&part(0), &cache.0, &cache.1, &AttentionOptions::new())
        };
        for batch in [1, 2] {
            let step = compile_stateful(|cache: &mut _, input: &_| attend(cache, input, |array| array));
            let caches = || (noisy(&[batch, WIDTH / HEAD, 8, HEAD], 3), noisy(&[batch, WIDTH / HEAD, 8, HEAD], 4));
            let input = (noisy(&[batch, WIDTH], 5), evaluated(Array::from_slice(&vec![3; batch], &[batch])));
            let got = step.call(&mut caches(), &input);
            assert_eq!(launches(&got), 2, "with a batch of {batch}");
            assert_close(&floats(&got), &floats(&attend(&mut caches(), &input, evaluated)), 2e-5);
        }
    });
}

#[test]
fn the_input_of_a_product_may_be_used_again_by_what_follows_it() {
    let weight = noisy(&[8, 16], 1);
    let followers: [fn(&Array, &Array) -> Array; 3] = [
        |input, product| input.put(1, &[&Array::arange(8).reshape(&[1, 8])], product),
        |input, product| input.slice(s![.., 8..]) * product,
        |input, product| input * product.sum_keepdims(-1),
    ];
    for (rows, follow) in [1, 3].into_iter().flat_map(|rows| followers.map(|follow| (rows, follow))) {
        let run = |after: fn(Array) -> Array| {
            let input = after(noisy(&[rows, 16], 2).tanh());
            floats(&follow(&input, &after(input.matmul(&weight.t()))))
        };
        assert_close(&run(|array| array), &run(evaluated), 2e-5);
    }
}

/// On the interpreter, which merges products as CUDA does, whatever device the other tests use.
#[test]
fn large_products_of_one_input_become_one_without_holding_weights_twice() {
    let stream = Device::interpreter().new_stream();
    stream.scope(|| {
        let weights = [(16, 1), (8, 2), (24, 3)].map(|(width, seed)| noisy(&[width, 32], seed));
        let project = |x: &Array| {
            let [q, k, v] = weights.each_ref().map(|weight| x.matmul(&weight.t()).reshape(&[40, -1, 4]).swapaxes(0, 1));
            q.sum(0) * k.sum(0) + v.max(0)
        };
        let x = noisy(&[40, 32], 4);
        let plain = project(&x);
        let (separate, before) = (launches(&plain), stream.memory().active);
        let compiled = compile(project);
        let planned = compiled.memory(&x).unwrap();
        let merged = compiled.call(&x);
        assert_eq!(launches(&merged), separate - 2);
        assert_eq!(floats(&merged), floats(&plain));
        assert_eq!((stream.memory().active - before).div_ceil(256), planned.div_ceil(256));
        assert_eq!(floats(&weights[1]), noise(8 * 32, 2));
    });
}

#[test]
fn nested_concatenations_stay_small_and_may_leave_a_product_unread() {
    let doubled = (0..18).fold(Array::arange(3), |x, _| stack(&[&x, &x], -1).flatten());
    assert!(doubled.to_vec::<i32>().unwrap().into_iter().eq((0..3 << 18).map(|at| at >> 18)));

    let (a, b) = (noisy(&[1, 8], 1), noisy(&[1, 4], 2).matmul(&noisy(&[8, 4], 3).t()));
    let blocks = stack(&[stack(&[&a, &b], 0), stack(&[&a, &a], 0)], 0);
    assert_eq!(floats(&blocks.reshape(&[4, -1]).slice(s![..;3])), noise(8, 1).repeat(2));
}

#[test]
fn views_that_have_to_be_stored_count_against_the_limit_of_a_kernel() {
    let term = |index: usize| Array::arange(3 + index).slice(s![..3]).broadcast_to(&[4, 3]);
    let sum = (1..40).fold(term(0), |sum, index| sum + term(index));
    assert_eq!(sum.flatten().slice(s![1..]).to_vec::<i32>().unwrap(), [0, 40, 80].repeat(4)[1..]);
}

/// The count of compilations belongs to the whole device, so the test runs itself in a process of its own.
#[test]
fn scalars_and_offsets_that_vary_share_their_kernels() {
    const ALONE: &str = "FERROFUSE_TEST_ALONE";
    if std::env::var_os(ALONE).is_none() {
        let cache = tempfile::tempdir().unwrap();
        let mut alone = std::process::Command::new(std::env::current_exe().unwrap());
        alone.arg("scalars_and_offsets_that_vary").env(ALONE, "1").env("FERROFUSE_CACHE", cache.path());
        let output = alone.output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        return assert!(output.status.success() && report.contains("1 passed"), "{report}");
    }
    let (device, x) = (Device::current(), evaluated(Array::arange(6016)));
    let compiled_by = |offsets: std::ops::Range<i32>, window: &dyn Fn(i32) -> Array| {
        let before = device.counters().compilations;
        for offset in offsets {
            let window = window(offset);
            async_eval(&window).unwrap();
            if offset % 500 == 7 {
                assert!(window.to_vec::<i32>().unwrap().into_iter().eq(offset..offset + 16));
            }
        }
        device.counters().compilations - before
    };
    assert!(compiled_by(0..6000, &|offset| x.slice(s![..16]) + offset) <= 1);
    // A back end may have a variant for each alignment.
    let sliced = |offset: i32| x.slice(s![offset..offset + 16]).copy();
    compiled_by(0..16, &sliced);
    assert_eq!(compiled_by(16..6000, &sliced), 0);
    assert!(device.memory().peak + device.memory().cached < 1 << 16, "{:?}", device.memory());
}

#[test]
fn small_writes_merge_with_the_reduction_that_they_depend_on() {
    on_own_stream(|_| {
        let x = evaluated(Array::from_slice(&[1.0f32, -4.0, 2.0, 0.5, 0.25, -0.5], &[2, 3]));
        let rows = evaluated(Array::from_slice(&[2, 0], &[2, 1]));
        let [table, scales] = [3, 1].map(|width| evaluated(Array::zeros(&[3, width], DType::F32)));
        let largest = x.abs().max_keepdims(-1) / 2.0;
        let written = [table.put(0, &[&rows], &(&x / &largest)), scales.put(0, &[&rows], &largest)];
        drop((table, scales, largest));
        assert_eq!(launches(&written), 1);
        assert_eq!(floats(&written[0]), [2.0, 1.0, -2.0, 0.0, 0.0, 0.0, 0.5, -2.0, 1.0]);
        assert_eq!(floats(&written[1]), [0.25, 0.0, 2.0]);
    });
}
