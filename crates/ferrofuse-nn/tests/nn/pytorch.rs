//! Optimizers, layers, activations and losses against what `scripts/make_training_fixture.py` recorded of PyTorch.

use std::cell::Cell;
use std::sync::LazyLock;

use ferrofuse::fast::AttentionOptions;
use ferrofuse::{Array, ConvOptions, DType, compile_stateful, io, random, vjp};
use ferrofuse_nn::activations::*;
use ferrofuse_nn::losses::{self, CrossEntropyOptions, Reduction};
use ferrofuse_nn::optim::{Adafactor, Adam, AdamW, Lion, Muon, Optimizer, RmsProp, Rule, Schedule, Sgd};
use ferrofuse_nn::{
    BatchNorm, Conv1d, Conv2d, GroupNorm, InstanceNorm, LayerNorm, Linear, Module, MultiHeadAttention, Parameters, Pool,
};

const F32: DType = DType::F32;

/// The recorded arrays whose names start with `prefix` and a dot, without that.
pub fn recorded(prefix: &str) -> Parameters {
    const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/pytorch.safetensors");
    static ALL: LazyLock<Parameters> = LazyLock::new(|| io::load_safetensors(PATH).unwrap());
    let prefix = format!("{prefix}.");
    ALL.iter().filter_map(|(name, array)| Some((name.strip_prefix(&prefix)?.to_owned(), array.clone()))).collect()
}

/// Asserts that each element is within 1e-5, relative to itself if it is above 1.
#[track_caller]
pub fn assert_near(what: &str, got: &Array, want: &Array) {
    let (found, expected) = (got.to_vec::<f32>().unwrap(), want.to_vec::<f32>().unwrap());
    assert_eq!(got.shape(), want.shape(), "{what}");
    for (got, want) in found.into_iter().zip(expected) {
        assert!((got - want).abs() <= 1e-5 * want.abs().max(1.0), "{what}: {got} is not {want}");
    }
}

pub type Network = Vec<Linear>;

pub fn network() -> Network {
    vec![Linear::zeros(4, 5, true, F32), Linear::zeros(5, 3, true, F32)].with(&recorded("start"))
}

pub fn loss(network: &Network, batch: &Parameters) -> Array {
    let logits = network[1].forward(&network[0].forward(&batch["x"]).tanh());
    losses::cross_entropy(&logits, &batch["y"], &CrossEntropyOptions::new())
}

fn optimizer(rule: impl Rule, rate: impl Into<Schedule>) -> Optimizer {
    Optimizer::new(rule, rate, &network())
}

#[test]
fn twenty_steps_of_each_optimizer_compiled_and_not() {
    let tuned = AdamW::new().betas(0.8, 0.95).eps(1e-6).weight_decay(0.1);
    let centered = RmsProp::new().alpha(0.9).eps(1e-6).weight_decay(0.01).momentum(0.5).centered();
    let mut matrices = network().trainable();
    matrices.retain(|_, parameter| parameter.ndim() == 2);
    let with_muon = |muon| optimizer(AdamW::new(), 0.002).rule_for(&matrices, muon);
    let halving = Schedule::from_fn(|step| ((step / 5.0).floor() * 0.5f64.ln()).exp() * 0.02);
    let optimizers = [
        ("rms_prop", optimizer(RmsProp::new(), 0.01)),
        ("centered", optimizer(centered, 0.002)),
        ("lion", optimizer(Lion::new().weight_decay(0.1), 0.01)),
        ("adafactor", optimizer(Adafactor::new().weight_decay(0.01), 0.3)),
        ("muon", with_muon(Muon::new())),
        ("muon_as_adamw", with_muon(Muon::new().nesterov(false).match_adamw())),
        ("set", optimizer(Adam::new(), halving)),
        ("sgd", optimizer(Sgd::new(), 0.1)),
        ("momentum", optimizer(Sgd::new().momentum(0.9).weight_decay(0.01), 0.1)),
        ("nesterov", optimizer(Sgd::new().momentum(0.9).nesterov(), 0.1)),
        ("adam", optimizer(Adam::new().weight_decay(0.01), 0.01)),
        ("adamw", optimizer(AdamW::new(), 0.01)),
        ("scheduled", optimizer(tuned, Schedule::cosine(0.02, 20).warm_up(4)).clip_norm(0.3)),
    ];
    let step = |(optimizer, network): &mut (Optimizer, Network), batch: &Parameters| {
        optimizer.step(network, |network| loss(network, batch))
    };
    let (compiled, batch) = (compile_stateful(step), recorded("batch"));
    for ((name, optimizer), is_compiled) in optimizers.iter().flat_map(|entry| [(entry, false), (entry, true)]) {
        let mut state = (optimizer.clone(), network());
        let next = |_| if is_compiled { compiled.call(&mut state, &batch) } else { step(&mut state, &batch) };
        let losses: Vec<Array> = (0..20).map(next).collect();
        let want = recorded(name);
        assert_near(name, &ferrofuse::stack(&losses, 0), &want["losses"]);
        state.1.parameters().iter().for_each(|(key, got)| assert_near(name, got, &want[&format!("end.{key}")]));
    }
}

#[test]
fn a_rate_that_the_program_sets_needs_no_new_trace() {
    let (traces, batch) = (Cell::new(0), recorded("batch"));
    let step = compile_stateful(|(optimizer, network): &mut (Optimizer, Network), batch: &Parameters| {
        traces.set(traces.get() + 1);
        optimizer.step(network, |network| loss(network, batch))
    });
    let mut state = (optimizer(Adam::new(), 0.02), network());
    let next = |number: i32| {
        if number >= 5 {
            state.0.set_learning_rate(0.02 * 0.5f64.powi(number / 5)).unwrap();
        }
        step.call(&mut state, &batch)
    };
    assert_near("set", &ferrofuse::stack(&(0..20).map(next).collect::<Vec<_>>(), 0), &recorded("set")["losses"]);
    assert_eq!(traces.get(), 1);
    assert!(state.0.set_learning_rate(-1.0).is_err() && state.0.set_learning_rate(f64::NAN).is_err());
}

/// Checks the value and the gradient of a recorded case.
#[track_caller]
pub fn check(name: &str, f: impl Fn(&Array) -> Array) {
    let case = recorded(name);
    let (y, gradient) = vjp(f, &case["x"], &case["cotangent"]);
    assert_near(name, &y, &case["y"]);
    assert_near(&format!("the gradient of {name}"), &gradient, &case["gradient"]);
}

#[track_caller]
fn check_layer<M: Module + Clone>(name: &str, layer: M, forward: impl Fn(&M, &Array) -> Array) {
    let layer = layer.with(&recorded(&format!("{name}.module")));
    check(name, |x| forward(&layer, x));
}

#[test]
fn convolutions_pools_and_attention() {
    let (key, causal) = (random::key(0), AttentionOptions::new().causal());
    let options = ConvOptions::new().stride([2]).padding([1]).groups(2);
    check_layer("conv1d", Conv1d::random(&key, 2, 6, [3], true, F32).options(options), Conv1d::forward);
    let options = ConvOptions::new().padding([0, 1]).dilation([2, 1]);
    check_layer("conv2d", Conv2d::random(&key, 2, 3, [2, 3], true, F32).options(options), Conv2d::forward);
    check_layer("max_pool", Pool::max([3, 3]).stride([2, 2]).padding([1, 1]), Pool::forward);
    check_layer("mean_pool", Pool::mean([2, 3]).padding([1, 1]), Pool::forward);
    let attention = MultiHeadAttention::random(&key, 8, 2, false, F32);
    check_layer("attention", attention, |layer, x| layer.forward(x, x, x, &causal));
}

#[test]
fn norms() {
    check_layer("layer_norm", LayerNorm::new(5, 1e-5, F32), LayerNorm::forward);
    check_layer("group_norm", GroupNorm::new(2, 6, 1e-5, F32), GroupNorm::forward);
    check_layer("instance_norm", InstanceNorm::affine(3, 1e-5, F32), InstanceNorm::forward);
    check_layer("plain_instance_norm", InstanceNorm::new(1e-5), InstanceNorm::forward);
    let mut norm = BatchNorm::new(3, 1e-5, 0.1, F32);
    check_layer("batch_norm", norm.clone(), |norm, x| norm.forward_training(x).0);
    check_layer("batch_norm_after", norm.clone(), BatchNorm::forward);

    let case = recorded("batch_norm");
    norm.track(&norm.forward_training(&case["x"]).1);
    for (name, got) in norm.parameters().into_iter().filter(|(name, _)| name.starts_with("running")) {
        assert_near(&name, got, &case[&format!("module.{name}")]);
    }
    assert_eq!(norm.trainable().into_keys().collect::<Vec<_>>(), ["bias", "weight"]);
}

#[test]
fn activations() {
    check("relu", relu);
    check("relu6", relu6);
    check("leaky_relu", |x| leaky_relu(x, 0.01));
    check("elu", |x| elu(x, 1.0));
    check("gelu", gelu);
    check("gelu_tanh", gelu_tanh);
    check("silu", silu);
    check("softplus", softplus);
    check("mish", mish);
    check("hardswish", hardswish);
    check("glu", glu);
}

#[test]
fn losses() {
    let targets = recorded("targets");
    let (floats, classes) = (&targets["floats"], &targets["classes"]);
    check("mse", |x| losses::mse(x, floats, Reduction::Mean));
    check("l1", |x| losses::l1(x, floats, Reduction::Sum));
    check("binary", |x| losses::binary_cross_entropy(x, floats, Reduction::None));
    check("kl", |x| losses::kl_divergence(&x.log_softmax(-1), &floats.log_softmax(-1), Reduction::Mean));
    let smooth = CrossEntropyOptions::new().smoothing(0.1);
    check("cross_entropy", |x| losses::cross_entropy(x, classes, &smooth));
    check("huber", |x| losses::huber(x, floats, 1.5, Reduction::Mean));
    check("cosine", |x| losses::cosine(x, floats, Reduction::None));
    check("cosine_embedding", |x| losses::cosine_embedding(x, floats, classes, -0.2, Reduction::Mean));
    let soft = floats.softmax(-1);
    check("soft", |x| losses::cross_entropy(x, &soft, &smooth));
    check("soft", |x| losses::cross_entropy_in_chunks(Array::clone, x, &soft, &smooth.clone().chunk_rows(3)));
    let masked = smooth.clone().mask(&classes.greater_equal(0));
    check("cross_entropy", |x| losses::cross_entropy(x, &classes.abs(), &masked));
    check("cross_entropy", |x| {
        losses::cross_entropy_in_chunks(Array::clone, x, classes, &smooth.clone().chunk_rows(3))
    });
}
