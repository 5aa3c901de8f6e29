//! Times compiled networks of published shapes on the current device, for `scripts/network_peers.py`.
//!
//! `networks NAME BATCH` prints the milliseconds and the kernels of one call as JSON. The names are `resnet`,
//! `resnet_gradient`, `depthwise`, `minilm`, `gpt2` and `lstm_gradient`. The CPU takes `f32` on one thread and is timed
//! by CPU time; a GPU takes `bf16`.

#[allow(dead_code, reason = "only the model is used")]
#[path = "../examples/resnet.rs"]
mod resnet;

use std::time::Instant;

use ferrofuse::fast::{AttentionOptions, scaled_dot_product_attention};
use ferrofuse::{Array, Arrays, ConvOptions, DType, Device, Result, Tree};
use ferrofuse::{async_eval, compile, compile_stateful, eval, grad, s, set_threads, shape};
use ferrofuse_nn::activations::{gelu, gelu_tanh};
use ferrofuse_nn::losses::{CrossEntropyOptions, cross_entropy};
use ferrofuse_nn::{Conv2d, LayerNorm, Linear, Lstm, Module, MultiHeadAttention, RecurrentOptions};
use resnet::ResNet;

const ROUNDS: usize = 7;
/// The tokens of each of MiniLM's texts, and those that GPT-2 has seen.
const TOKENS: usize = 128;

fn on_cpu() -> bool {
    Device::current() == Device::cpu()
}

fn dtype() -> DType {
    if on_cpu() { DType::F32 } else { DType::BF16 }
}

/// Values that keep a layer's results about as large as its inputs.
fn filled(shape: &[usize]) -> Array {
    let positions = (Array::arange(shape.iter().product()) % 8191).astype(DType::F32).reshape(shape);
    (positions.sin() / (shape[1..].iter().product::<usize>() as f64).sqrt()).astype(dtype())
}

/// The arrays in memory, with the matrices among them [`filled`].
fn stored<T: Tree>(mut arrays: T) -> Result<T> {
    arrays.visit_mut(&mut |array| *array = if array.ndim() > 1 { filled(array.shape()) } else { array.copy() });
    eval(&arrays).map(|()| arrays)
}

/// The process's CPU time in seconds, where the system tells it.
fn cpu_seconds() -> Option<f64> {
    unsafe extern "C" {
        safe fn clock() -> std::ffi::c_long;
    }
    cfg!(unix).then(|| clock() as f64 / 1e6)
}

/// The median milliseconds of `work`, and its kernels.
fn measure<T: Arrays>(mut work: impl FnMut() -> T) -> Result<(f64, u64)> {
    let (calls, start) = (if on_cpu() { 1 } else { 50 }, Instant::now());
    let now = || cpu_seconds().filter(|_| on_cpu()).unwrap_or_else(|| start.elapsed().as_secs_f64());
    (0..3).try_for_each(|_| eval(&work()))?;
    let (before, mut times) = (Device::current().counters().launches, Vec::new());
    for _ in 0..ROUNDS {
        let started = now();
        (1..calls).try_for_each(|_| async_eval(&work()))?;
        eval(&work())?;
        times.push(1e3 * (now() - started) / calls as f64);
    }
    times.sort_by(f64::total_cmp);
    Ok((times[ROUNDS / 2], (Device::current().counters().launches - before) / (ROUNDS * calls) as u64))
}

fn forward(input: &[usize], network: impl Fn(&Array) -> Array) -> Result<(f64, u64)> {
    let (compiled, input) = (compile(network), stored(filled(input))?);
    measure(|| compiled.call(&input))
}

fn resnet_gradient(batch: usize) -> Result<(f64, u64)> {
    let (model, images) = stored((ResNet::new(dtype()), filled(&[batch, 224, 224, 3])))?;
    let loss =
        |model: &ResNet| cross_entropy(&model.forward(&images), &Array::arange(batch), &CrossEntropyOptions::new());
    let compiled = compile(|model: &ResNet| grad(|chosen| loss(&model.with(chosen)))(&model.trainable()));
    measure(|| compiled.call(&model))
}

fn minilm(batch: usize) -> Result<(f64, u64)> {
    let (key, norm) = (ferrofuse::random::key(0), || LayerNorm::new(384, 1e-12, dtype()));
    let layer = |_| {
        let (up, down) = (Linear::zeros(384, 1536, true, dtype()), Linear::zeros(1536, 384, true, dtype()));
        ((MultiHeadAttention::random(&key, 384, 12, true, dtype()), norm()), (up, down, norm()))
    };
    let layers = stored(Vec::from_iter((0..6).map(layer)))?;
    let (words, positions, first_norm) = stored((filled(&[30_522, 384]), filled(&[TOKENS, 384]), norm()))?;
    let compiled = compile(|tokens: &Array| {
        let embedded = first_norm.forward(&(words.take(tokens, 0) + &positions));
        layers.iter().fold(embedded, |x, ((attention, norm), (up, down, last_norm))| {
            let x = norm.forward(&(attention.forward(&x, &x, &x, &AttentionOptions::new()) + &x));
            last_norm.forward(&(down.forward(&gelu(&up.forward(&x))) + x))
        })
    });
    let tokens = Array::arange(batch * TOKENS).reshape(&[batch, TOKENS]).copy();
    eval(&tokens)?;
    measure(|| compiled.call(&tokens))
}

/// One step of decoding, with weights of `[in, out]` and q, k and v joined, as GPT-2's checkpoint has them.
fn gpt2(batch: usize) -> Result<(f64, u64)> {
    let affine = |inputs, outputs| (filled(&[inputs, outputs]), Array::zeros(&[outputs], dtype()));
    let apply = |(weight, bias): &(Array, Array), x: &Array| x.matmul(weight) + bias;
    let norm = || LayerNorm::new(768, 1e-5, dtype());
    let layer = |_| ((norm(), affine(768, 2304), affine(768, 768)), (norm(), affine(768, 3072), affine(3072, 768)));
    let layers = stored(Vec::from_iter((0..12).map(layer)))?;
    let (words, positions, last_norm) = stored((filled(&[50_257, 768]), filled(&[1024, 768]), norm()))?;
    let compiled = compile_stateful(|cache: &mut Vec<(Array, Array)>, (tokens, position): &(Array, Array)| {
        let mut x = words.take(tokens, 0) + positions.take(position, 0);
        let options = AttentionOptions::new().lengths(&(position + 1).broadcast_to(&[batch]));
        for (((norm, qkv, out), (mlp_norm, up, down)), (keys, values)) in layers.iter().zip(cache) {
            let heads = apply(qkv, &norm.forward(&x)).reshape(shape![batch, 3, 12, 1, 64]);
            let [q, k, v] = [0, 1, 2].map(|part| heads.slice(s![.., part]));
            (*keys, *values) = (keys.slice_update_at(2, position, k), values.slice_update_at(2, position, v));
            x = apply(out, &scaled_dot_product_attention(&q, keys, values, &options).reshape(&[batch, 768])) + x;
            x = apply(down, &gelu_tanh(&apply(up, &mlp_norm.forward(&x)))) + x;
        }
        last_norm.forward(&x).matmul(&words.t())
    });
    let pages = || filled(&[batch, 12, 2 * TOKENS, 64]).copy();
    let mut cache = Vec::from_iter((0..12).map(|_| (pages(), pages())));
    let input = (Array::arange(batch).copy(), Array::from([TOKENS as i32]));
    eval(&(&cache, &input))?;
    measure(|| compiled.call(&mut cache, &input))
}

/// 100 steps of 128 inputs and 256 hidden units.
fn lstm_gradient(batch: usize) -> Result<(f64, u64)> {
    let lstm = Lstm::random(&ferrofuse::random::key(0), 128, 256, RecurrentOptions::new(), dtype());
    let input = stored((lstm, filled(&[batch, 100, 128])))?;
    let compiled =
        compile(|(lstm, x): &(Lstm, Array)| grad(|lstm: &Lstm| lstm.forward(x, None).0.square().mean(..))(lstm));
    measure(|| compiled.call(&input))
}

fn main() -> Result<()> {
    let words: Vec<String> = std::env::args().skip(1).filter(|word| word != "--bench").collect();
    let batch = words.get(1).and_then(|batch| batch.parse().ok()).unwrap_or(1);
    set_threads(1);
    let (ms, kernels) = match words.first().map(String::as_str) {
        Some("resnet_gradient") => resnet_gradient(batch)?,
        Some("depthwise") => {
            let options = ConvOptions::new().padding([1, 1]).groups(96);
            let layer = stored(Conv2d::zeros(1, 96, [3, 3], false, dtype()).options(options))?;
            forward(&[batch, 56, 56, 96], |x| layer.forward(x))?
        }
        Some("lstm_gradient") => lstm_gradient(batch)?,
        Some("minilm") => minilm(batch)?,
        Some("gpt2") => gpt2(batch)?,
        _ => {
            let model = stored(ResNet::new(dtype()))?;
            forward(&[batch, 224, 224, 3], |images| model.forward(images))?
        }
    };
    println!("{{\"ms\": {ms:.4}, \"kernels\": {kernels}}}");
    Ok(())
}
