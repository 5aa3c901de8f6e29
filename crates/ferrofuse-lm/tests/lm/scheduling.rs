//! No request keeps the others waiting. Time is counted in steps.

use std::collections::BTreeMap;

use ferrofuse::Device;
use ferrofuse_lm::{Engine, GrammarCompiler, Model, Request, RequestId, Tokenizer};

use crate::engine::{engine, prompt, request, run, run_one, tokens};
use crate::fixtures::{folder, in_f32, model};

fn long_engine(name: &str) -> Engine {
    let mut options = in_f32();
    options.context = Some(65_536);
    engine(&Model::load(folder(name), &options).unwrap(), Some(64 << 20))
}

/// The steps until a request's first token, with `each_step` run before every one.
fn steps_until(engine: &mut Engine, id: RequestId, mut each_step: impl FnMut(&mut Engine)) -> usize {
    let is_answered = |_: &usize| {
        each_step(engine);
        engine.step().unwrap().iter().any(|(answered, _)| *answered == id)
    };
    (1..100).find(is_answered).expect("an answer")
}

fn steps_for(engine: &mut Engine, request: Request) -> usize {
    let id = engine.add(request).unwrap();
    steps_until(engine, id, |_| {})
}

#[test]
fn a_short_request_passes_long_prompts() {
    // Twenty chunks of prefill.
    let long = if Device::current().is_accelerator() { 40_000 } else { 10_000 };
    for name in ["llama", "qwen3.5"] {
        let mut engine = long_engine(name);
        let turn = request(prompt(9, 1500), 1);
        run_one(&mut engine, &turn);
        // More requests than there are slots, and another prompt behind them that has not started.
        for seed in [1; 20].into_iter().chain([2]) {
            engine.add(request(prompt(seed, long), 1)).unwrap();
        }
        let next_turn = [&turn.prompt[..], &prompt(3, 30)].concat();
        let same_start = [prompt(2, 70), prompt(4, 9)].concat();
        for (short, most) in [(vec![5], 3), (vec![6], 3), (next_turn, 3), (same_start, 5)] {
            let (length, steps) = (short.len(), steps_for(&mut engine, request(short, 1)));
            assert!(steps <= most, "{name}: {length} tokens took {steps} steps");
        }
        assert_eq!(engine.stats().generated_tokens, 5);
    }
}

/// Copies of a request that draw their tokens with different seeds.
fn choices(request: &Request, count: u64) -> Vec<Request> {
    let choice = |seed| {
        let mut request = request.clone();
        (request.sampling.temperature, request.sampling.seed) = (1.0, Some(seed));
        request
    };
    (0..count).map(choice).collect()
}

/// Runs a group, with `other` added after some steps. Returns the group's replies, and the steps that `other` waited.
fn run_with_latecomer(engine: &mut Engine, group: &[Request], other: &Request, after: usize) -> (Vec<Vec<u32>>, usize) {
    let ids = engine.add_group(group.to_vec()).unwrap();
    let mut replies: BTreeMap<_, _> = ids.into_iter().map(|id| (id, Vec::new())).collect();
    let (mut step, mut waited) = (0, None);
    while step <= after || !engine.is_idle() {
        if step == after {
            engine.add(other.clone()).unwrap();
        }
        step += 1;
        for (id, output) in engine.step().unwrap() {
            match replies.get_mut(&id) {
                Some(reply) => reply.push(output.unwrap().token),
                None => waited = waited.or(Some(step - after)),
            }
        }
    }
    assert_eq!(engine.stats().pages_in_use, 0);
    (replies.into_values().collect(), waited.unwrap())
}

#[test]
fn a_large_group_is_preempted_for_another_request() {
    // The slots run out, or else the pages. The interpreter schedules a step while the last one is in flight, as a GPU
    // does.
    let (roomy, short) = (None, Some(80 << 10));
    for (name, device, bytes, length) in [
        ("llama", "cpu", roomy, 70),
        ("qwen3.5", "cpu", roomy, 70),
        ("llama", "cpu", short, 70),
        ("llama", "interpreter", short, 14),
    ] {
        let group = choices(&request(prompt(1, 9), length), if bytes == roomy { 20 } else { 6 });
        let expected: Vec<_> = run(&mut engine(&model(name), None), &group).iter().map(|reply| tokens(reply)).collect();
        let mut engine = engine(&Device::named(device).scope(|| model(name)), bytes);
        let (replies, waited) = run_with_latecomer(&mut engine, &group, &request(vec![5], 3), 3);
        assert!(waited <= 6 && engine.stats().preemptions > 0, "{name} on {device} in {bytes:?}: {waited} steps");
        assert_eq!(replies, expected, "{name} on {device} in {bytes:?}");
    }
}

#[test]
fn masks_from_the_background_give_the_same_replies() {
    let (on_cpu, tokenizer) = (model("chat"), Tokenizer::load(folder("chat")).unwrap());
    let compiler = GrammarCompiler::new(&tokenizer, on_cpu.vocabulary(), &[1]).unwrap();
    let mut masked = request(vec![5, 6], 40);
    (masked.grammar, masked.end_tokens) = (Some(compiler.lark("start: /([a-f][0-9]){3}/").unwrap()), vec![1]);
    for (device, count) in [("cpu", 18), ("interpreter", 2)] {
        let group = choices(&masked, count);
        let expected: Vec<_> = run(&mut engine(&on_cpu, None), &group).iter().map(|reply| tokens(reply)).collect();
        assert!(expected.iter().all(|reply| reply.len() == 7 && reply[6] == 1), "{expected:?}");
        let mut engine = engine(&Device::named(device).scope(|| model("chat")), Some(1 << 20));
        assert_eq!(run_with_latecomer(&mut engine, &group, &request(vec![7], 6), 6).0, expected, "{device}");
    }
}

#[test]
fn a_long_prompt_is_not_starved_by_a_stream_of_short_ones() {
    let alone = steps_for(&mut long_engine("llama"), request(prompt(1, 4096), 1));
    let (mut engine, mut count) = (long_engine("llama"), 0);
    let id = engine.add(request(prompt(1, 4096), 1)).unwrap();
    let add_short = |engine: &mut Engine| {
        count += 1;
        let mut short = request(prompt(2, 2048), 1);
        short.cache_salt = count.to_string();
        engine.add(short).unwrap();
    };
    assert!(steps_until(&mut engine, id, add_short) <= 2 * alone);
}

#[test]
fn prompts_that_arrive_together_prefill_their_common_prefix_once() {
    let requests: Vec<Request> = (1..6).map(|seed| request([prompt(9, 1300), prompt(seed, 40)].concat(), 2)).collect();
    // A hybrid model learns from the second prompt where to keep its state.
    for (name, expected) in [("llama", [0, 1280, 1280, 1280, 1280]), ("qwen3.5", [0, 0, 1280, 1280, 1280])] {
        let replies = run(&mut long_engine(name), &requests);
        assert_eq!(replies.iter().map(|reply| reply[0].cached_tokens).collect::<Vec<_>>(), expected, "{name}");
    }
}
