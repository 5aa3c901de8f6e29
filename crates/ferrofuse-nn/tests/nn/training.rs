//! What training promises besides its numbers: memory, freezing, resuming, and errors that lose nothing.

use ferrofuse::{
    Array, Arrays, DType, Device, ErrorKind, Format, Quantized, Tree, compile, compile_stateful, eval, grad, io,
    random, s, value_and_grad,
};
use ferrofuse_nn::losses::{CrossEntropyOptions, Reduction, cross_entropy, cross_entropy_in_chunks, mse};
use ferrofuse_nn::optim::{Accumulator, Adam, AdamW, Optimizer, Schedule, Sgd};
use ferrofuse_nn::{BatchNorm, Dropout, Frozen, GroupNorm, Init, Linear, Module, Parameters, Pool, Sequential, Weight};

use crate::pytorch::{Network, assert_near, loss, network, recorded};

const F32: DType = DType::F32;

fn bytes(arrays: &impl Arrays) -> Vec<Vec<u8>> {
    arrays.arrays().into_iter().map(|array| array.to_bytes().unwrap()).collect()
}

fn normal(seed: u64, shape: &[usize]) -> Array {
    random::normal(&random::key(seed), shape, F32)
}

/// The most bytes that `work` adds to those in use on the current stream.
fn added_bytes(work: impl FnOnce()) -> usize {
    let device = Device::current();
    let before = device.memory().active;
    device.reset_peak();
    work();
    device.memory().peak - before
}

#[test]
fn a_compiled_step_replays_in_place() {
    Device::current().new_stream().scope(|| {
        let model = Linear::random(&random::key(0), 256, 256, true, F32);
        let (mut state, x) = ((Optimizer::new(AdamW::new(), 1e-3, &model), model), normal(1, &[4, 256]));
        let step = compile_stateful(|(optimizer, model): &mut (Optimizer, Linear), x: &Array| {
            optimizer.step(model, |model| mse(&model.forward(x), x, Reduction::Mean))
        });
        let mut run = || step.call(&mut state, &x).item::<f32>().unwrap();
        let (first, _) = (run(), run());
        let compilations = Device::current().counters().compilations;
        let added = added_bytes(|| (0..10).for_each(|_| assert!(run() < first)));
        assert!(added < 2 * 256 * 256 * 4, "{added} bytes are more than a gradient needs");
        assert_eq!(Device::current().counters().compilations, compilations);
    });
}

#[test]
fn frozen_parts_stay_as_they_are() {
    #[derive(Clone, Module)]
    struct Stack(Frozen<Linear>, Linear);

    let (batch, start) = (recorded("batch"), network());
    let mut stack = Stack(Frozen(start[0].clone()), start[1].clone());
    let mut optimizer = Optimizer::new(AdamW::new(), 0.1, &stack);
    optimizer.step(&mut stack, |stack| loss(&vec![stack.0.0.clone(), stack.1.clone()], &batch)).check().unwrap();
    assert_eq!(bytes(&stack.0), bytes(&start[0]));
    assert_ne!(bytes(&stack.1), bytes(&start[1]));

    let mut chosen = start.trainable();
    chosen.retain(|name, _| name.starts_with("1."));
    let mut optimizer = Optimizer::new(AdamW::new(), 0.1, &chosen);
    optimizer.step(&mut chosen, |chosen| loss(&start.with(chosen), &batch)).check().unwrap();
    assert_eq!(bytes(&start.with(&chosen)), bytes(&stack));
}

#[test]
fn a_saved_run_goes_on_with_the_same_bits() {
    let (folder, batch) = (tempfile::tempdir().unwrap(), recorded("batch"));
    let paths = ["optimizer", "model"].map(|name| folder.path().join(name));
    let fresh = || {
        let model = network().map_arrays(|array| array.astype(DType::BF16));
        (Optimizer::new(AdamW::new(), 0.01, &model), model)
    };
    let train = |(optimizer, model): &mut (Optimizer, Network)| {
        (0..3).for_each(|_| eval(&(optimizer.step(model, |model| loss(model, &batch)), &*optimizer, &*model)).unwrap());
    };
    let (mut unbroken, mut resumed) = (fresh(), fresh());
    train(&mut unbroken);
    unbroken.0.save(&paths[0]).and(unbroken.1.save(&paths[1])).unwrap();
    resumed.0.load(&paths[0]).and(resumed.1.load(&paths[1])).unwrap();
    train(&mut unbroken);
    train(&mut resumed);
    assert_eq!(bytes(&resumed), bytes(&unbroken));
    assert_eq!(resumed.0.steps().item::<i32>().unwrap(), 6);
    assert!(resumed.1.load(&paths[0]).unwrap_err().message().contains("`0.weight` is missing"));
}

/// Users' files hold these names.
#[test]
fn the_state_of_an_optimizer_keeps_its_names() {
    let optimizer = Optimizer::new(Adam::new(), 0.1, &Linear::zeros(2, 2, false, DType::BF16));
    let names: Vec<String> = optimizer.parameters().into_iter().map(|(name, _)| name).collect();
    let kept = ["state.weight.master", "state.weight.moments.0", "state.weight.moments.1"];
    assert_eq!(names, [&["steps", "learning_rate"], &kept[..]].concat());
}

#[test]
fn a_saved_optimizer_brings_the_rate_that_was_set_and_may_lack_one() {
    let (file, model) = (tempfile::NamedTempFile::new().unwrap(), network());
    let loaded_rate = || {
        let mut optimizer = Optimizer::new(Adam::new(), 0.5, &model);
        optimizer.load(file.path()).unwrap();
        optimizer.learning_rate().item::<f32>().unwrap()
    };
    let mut saved = Optimizer::new(Adam::new(), 0.1, &model);
    saved.save(file.path()).unwrap();
    assert_eq!(loaded_rate(), 0.5);
    saved.set_learning_rate(0.25).and(saved.save(file.path())).unwrap();
    assert_eq!(loaded_rate(), 0.25);
    let without_rate = saved.parameters().into_iter().filter(|(name, _)| name != "learning_rate");
    io::save_safetensors(file.path(), without_rate).unwrap();
    assert_eq!(loaded_rate(), 0.5);
}

#[test]
fn a_schedule_of_ones_own_warms_up_and_cannot_spoil_the_weights() {
    let schedule = Schedule::from_fn(|step| 4.0 / step).warm_up(2);
    assert_eq!(schedule.at(&Array::from([0, 1, 2, 8])).to_vec::<f32>().unwrap(), [0.0, 1.0, 2.0, 0.5]);
    for curve in [|step: &Array| 1.0 / step, |step: &Array| step - 1.0] {
        let mut weight = Array::scalar(1.0f32);
        let loss = Optimizer::new(Sgd::new(), Schedule::from_fn(curve), &weight).step(&mut weight, Array::clone);
        assert!(loss.item::<f32>().unwrap().is_nan() && weight.item::<f32>().unwrap() == 1.0);
    }
}

#[test]
fn a_sequential_trains_with_dropout_and_batch_statistics() {
    let (key, x) = (random::key(0), normal(1, &[64, 2]) + 3.0);
    let mut norm = BatchNorm::new(2, 1e-5, 0.1, F32);
    let inner = Sequential::new().then(Frozen(norm.clone())).then(norm.clone());
    let mut network = Sequential::new().then(inner).then(Dropout::new(0.5));
    let frozen = norm.forward(&x);
    assert_eq!(bytes(&network.forward(&x)), bytes(&norm.forward(&frozen)));

    let ((y, statistics), (normalized, seen)) = (network.forward_training(&x, &key), norm.forward_training(&frozen));
    assert_near("what is kept", &y, &(normalized * 2.0 * y.not_equal(0)));
    assert!((0.3..0.7).contains(&y.equal(0).mean(..).item::<f32>().unwrap()));
    network.track(&statistics);
    norm.track(&seen);
    assert_eq!(bytes(&network)[4..], bytes(&norm));
    assert_eq!(network.trainable().into_keys().collect::<Vec<_>>(), ["0.1.bias", "0.1.weight"]);
}

#[test]
fn a_compiled_function_tells_the_functions_of_sequentials_apart() {
    let apply = compile(|(network, x): &(Sequential, Array)| network.forward(x));
    for factor in [2.0, 3.0] {
        let input = (Sequential::new().then_fn(move |x| x * factor), Array::scalar(1.0f32));
        assert_eq!(apply.call(&input).item::<f32>().unwrap(), factor);
    }
}

#[test]
fn a_quantised_weight_loads_only_into_its_own_format() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let packed = |byte: u8, format| Weight::from(Quantized::from_blocks(Array::full(&[2, 144], byte), format));
    let (saved, mut same) = (packed(7, Format::Q4_0), packed(0, Format::Q4_0));
    saved.save(file.path()).and(same.load(file.path())).unwrap();
    assert_eq!(bytes(&same), bytes(&saved));
    let error = packed(0, Format::Q4_K).load(file.path()).unwrap_err();
    assert!(error.message().contains("`weight` is packed as Q4_0, not as Q4_K"), "{error}");
}

#[test]
fn steps_too_small_for_a_half_type_add_up() {
    let mut weight = Array::ones(&[], DType::BF16);
    let mut optimizer = Optimizer::new(Sgd::new(), 1.0 / 1024.0, &weight);
    (0..64).for_each(|_| optimizer.step(&mut weight, Array::clone).check().unwrap());
    assert_eq!((weight.dtype(), weight.astype(F32).item::<f32>().unwrap()), (DType::BF16, 1.0 - 64.0 / 1024.0));
}

#[test]
fn accumulated_parts_give_the_gradient_of_the_whole_batch() {
    let (batch, model) = (recorded("batch"), network());
    let gradient = |batch: &Parameters| grad(|model: &Network| loss(model, batch))(&model);
    let mut sum = Accumulator::new(&model);
    for _ in 0..2 {
        for (part, weight) in [(s![..3], 3), (s![3..], 5)] {
            sum.add(&gradient(&batch.map_arrays(|array| array.slice(part))), weight);
        }
        let (got, want) = (sum.take(), gradient(&batch));
        got.arrays().into_iter().zip(want.arrays()).for_each(|(got, want)| assert_near("the sum", got, want));
    }
}

#[test]
fn cross_entropy_in_chunks_holds_few_logits_and_reaches_the_head() {
    // A chunk of 8 rows is a matvec on every device, and one of 16 on some.
    for (rows, classes) in [(16, 2048), (8, 4096)] {
        Device::current().new_stream().scope(|| {
            let input = (normal(1, &[2, 16 * rows, rows]), normal(2, &[classes, rows]));
            let targets = random::randint(&random::key(3), &[2, 16 * rows], 0..classes as i32);
            eval(&(&input, &targets)).unwrap();
            let options = CrossEntropyOptions::new().chunk_rows(rows).reduction(Reduction::Sum);
            let whole = |(x, w): &(Array, Array)| cross_entropy(&x.matmul(&w.t()), &targets, &options);
            let chunked =
                |(x, w): &(Array, Array)| cross_entropy_in_chunks(|x| x.matmul(&w.t()), x, &targets, &options);
            let (got, want) = (value_and_grad(chunked)(&input), value_and_grad(whole)(&input));
            let (added, all_logits) = (added_bytes(|| eval(&got).unwrap()), targets.size() * classes * 4);
            assert!(added < all_logits / 4, "{added} bytes for chunks of {rows}");
            let pairs = got.arrays().into_iter().zip(want.arrays());
            pairs.for_each(|(got, want)| assert_near("in chunks", got, want));
        });
    }
}

#[test]
fn a_failed_step_changes_nothing() {
    let (batch, mut model) = (recorded("batch"), network());
    let mut optimizer = Optimizer::new(Adam::new(), 0.1, &model);
    let before = bytes(&(&optimizer, &model));
    let misfit = optimizer.step(&mut model, |model| model[1].forward(&batch["x"]).sum(..));
    assert_eq!(misfit.check().unwrap_err().op(), Some("matmul"));
    assert!(optimizer.update(&mut model, &Parameters::new()).unwrap_err().message().contains("no gradient"));
    assert!(optimizer.update(&mut model[0], &network()[0]).unwrap_err().message().contains("other parameters"));
    let mut invalid = Optimizer::new(Adam::new().betas(0.9, 1.0), 0.1, &model);
    assert_eq!(invalid.update(&mut model, &network()).unwrap_err().kind(), ErrorKind::Value);
    let wrong = Parameters::from([("0.bias".into(), normal(0, &[5])), ("1.bias".into(), normal(0, &[5]))]);
    assert!(model.update(&wrong).unwrap_err().message().contains("`1.bias` has the shape [3]"));
    assert_eq!(bytes(&(&optimizer, &model)), before);
}

#[test]
fn a_step_starts_from_weights_that_changed_after_the_optimizer_was_made() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let filled = |values: [f32; 2]| Array::from(values).astype(DType::BF16);
    filled([3.0, -2.0]).save(file.path()).unwrap();
    let step = compile_stateful(|(optimizer, weight): &mut (Optimizer, Array), (): &()| {
        optimizer.step(weight, |weight| weight.sum(..))
    });
    let stepped = |state: &mut (Optimizer, Array)| {
        eval(&step.call(state, &())).unwrap();
        state.1.astype(F32).to_vec::<f32>().unwrap()
    };
    let mut state = (Optimizer::new(Sgd::new(), 0.5, &filled([0.0; 2])), filled([0.0; 2]));
    state.1.load(file.path()).unwrap();
    assert_eq!(stepped(&mut state), [2.5, -2.5]);
    // So does one after a part has been set in the middle of training.
    state.1 = state.1.slice_update(s![0], 8);
    assert_eq!(stepped(&mut state), [7.5, -3.0]);
}

#[test]
fn a_step_that_is_not_finite_shows_in_the_loss_and_changes_nothing() {
    type Loss = fn(&Array, &Array) -> Array;
    let (labels, zero) = (Array::from([0, 7]), Array::scalar(0.0f32));
    let cases: [(Loss, Array, Array); 4] = [
        (|y, labels| cross_entropy(y, labels, &CrossEntropyOptions::new()), Array::from([0, 2]), labels),
        // A finite loss with an infinite gradient, a gradient whose square overflows, and an infinite loss alone.
        (|y, at| (y - y.stop_gradient() + at).sqrt().sum(..), &zero + 1, zero.clone()),
        (|y, factor| (y * factor).sum(..), &zero + 1, &zero + 1e30),
        (|y, shift| y.sum(..) + shift, zero.clone(), &zero + f64::INFINITY),
    ];
    for (number, (loss, good, bad)) in cases.into_iter().enumerate() {
        for (dtype, clips, compiles) in [(F32, false, true), (DType::BF16, true, true), (DType::BF16, false, false)] {
            let (model, x) = (Linear::random(&random::key(0), 4, 3, true, dtype), normal(1, &[2, 4]).astype(dtype));
            let optimizer = Optimizer::new(AdamW::new(), 0.1, &model);
            let mut state = (if clips { optimizer.clip_norm(1.0) } else { optimizer }, model);
            let plain = |(optimizer, model): &mut (Optimizer, Linear), input: &Array| {
                optimizer.step(model, |model| loss(&model.forward(&x).astype(F32), input))
            };
            let compiled = compile_stateful(plain);
            let step = |state: &mut _, input| if compiles { compiled.call(state, input) } else { plain(state, input) };
            assert!(step(&mut state, &good).item::<f32>().unwrap().is_finite());
            let before = bytes(&state);
            assert!(step(&mut state, &bad).item::<f32>().unwrap().is_nan(), "case {number}");
            assert_eq!(bytes(&state), before, "case {number}");
            assert!(step(&mut state, &good).item::<f32>().unwrap().is_finite());
            assert_eq!(state.0.steps().item::<i32>().unwrap(), 2);
        }
    }
}

#[test]
fn an_accumulated_update_with_a_wrong_label_is_skipped() {
    let (mut model, x) = (Linear::random(&random::key(0), 4, 3, true, F32), normal(1, &[2, 4]));
    let (mut optimizer, mut sum) = (Optimizer::new(Adam::new(), 0.1, &model), Accumulator::new(&model));
    let masked = CrossEntropyOptions::new().mask(&Array::from([true, false]));
    for (options, steps) in [(CrossEntropyOptions::new(), 0), (masked, 1)] {
        let before = bytes(&model);
        sum.add(&grad(|model: &Linear| cross_entropy(&model.forward(&x), &Array::from([0, 7]), &options))(&model), 2);
        optimizer.update(&mut model, &sum.take()).unwrap();
        assert_eq!((optimizer.steps().item::<i32>().unwrap(), bytes(&model) == before), (steps, steps == 0));
    }
}

#[test]
fn a_bad_batch_leaves_running_statistics_alone() {
    let mut norm = BatchNorm::new(2, 1e-5, 0.5, F32);
    let before = bytes(&norm);
    for batch in [Array::from([[1.0, 2.0], [f32::NAN, 4.0]]), normal(0, &[2, 3])] {
        norm.track(&norm.forward_training(&batch).1);
        assert_eq!(bytes(&norm), before);
    }
}

#[test]
fn layers_and_losses_refuse_what_does_not_fit() {
    let (x, options) = (normal(0, &[2, 3, 4]), CrossEntropyOptions::new());
    let kind = |array: Array| array.check().unwrap_err().kind();
    assert_eq!(kind(mse(&x, &x.slice(s![0]), Reduction::Mean)), ErrorKind::Shape);
    assert_eq!(kind(cross_entropy(&x, &Array::from([0, 1]), &options)), ErrorKind::Shape);
    assert_eq!(kind(cross_entropy(&x, &x.sum(-1), &options)), ErrorKind::DType);
    assert_eq!(kind(GroupNorm::new(3, 4, 1e-5, F32).forward(&x)), ErrorKind::Value);
    assert_eq!(kind(Pool::max([4]).forward(&x)), ErrorKind::Shape);
    assert_eq!(kind(Dropout::new(1.0).forward(&x, None)), ErrorKind::Value);
    let of_class = |class: i32| cross_entropy(&x, &Array::full(&[2, 3], class), &options).item::<f32>().unwrap();
    assert!(of_class(4).is_nan() && of_class(-1) == 0.0);
}

#[test]
fn initialisers_and_dropout_have_the_stated_moments() {
    let (key, number) = (random::key(7), |array: Array| array.item::<f32>().unwrap());
    let (fan_in, fan_out) = (3.0 * 50.0, 200.0 * 3.0);
    let (glorot, he) = (2.0 / (fan_in + fan_out), 2.0 / fan_in);
    let cases = [
        (Init::Uniform(3.0), 3.0),
        (Init::Normal(0.5), 0.25),
        (Init::FanIn, 1.0 / (3.0 * fan_in)),
        (Init::GlorotUniform, glorot),
        (Init::GlorotNormal, glorot),
        (Init::HeUniform, he),
        (Init::HeNormal, he),
    ];
    for (init, variance) in cases {
        let square = number(init.sample(&key, &[200, 3, 50], F32).square().mean(..));
        assert!((square / variance - 1.0).abs() < 0.04, "{init:?} has the variance {square}");
    }
    let (dropout, ones) = (Dropout::new(0.25), Array::ones(&[30_000], F32));
    let dropped = dropout.forward(&ones, &key);
    assert!((number(dropped.mean(..)) - 1.0).abs() < 0.02 && (number(dropped.equal(0).mean(..)) - 0.25).abs() < 0.02);
    assert_eq!(number(dropout.forward(&ones, None).min(..)), 1.0);
}
