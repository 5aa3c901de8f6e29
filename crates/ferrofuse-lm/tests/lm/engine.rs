//! The engine against a session that runs each request alone, and against transformers' logits.

use std::collections::BTreeMap;

use ferrofuse::Device;
use ferrofuse_lm::{Engine, EngineOptions, FinishReason, Model, Output, Request, Session};

use crate::fixtures::{assert_close, assert_fails, folder, in_f32, model, reference, spoilt_by};

pub fn engine(model: &Model, cache_bytes: Option<u64>) -> Engine {
    let options = EngineOptions::new().cache_bytes(cache_bytes.unwrap_or(4 << 20)).max_sequences(16);
    Engine::new(model, &options).unwrap()
}

/// Tokens of the tiny vocabulary. Different seeds differ from the first token on.
pub fn prompt(seed: u32, length: u32) -> Vec<u32> {
    (0..length).map(|at| (seed + at * (seed + 3) + at * at / 5) % 37).collect()
}

pub fn request(prompt: Vec<u32>, max_tokens: usize) -> Request {
    Request::new(prompt).max_tokens(max_tokens)
}

pub fn run(engine: &mut Engine, requests: &[Request]) -> Vec<Vec<Output>> {
    let add = |request: &Request| (engine.add(request.clone()).unwrap(), Vec::new());
    let mut replies: BTreeMap<_, _> = requests.iter().map(add).collect();
    while !engine.is_idle() {
        for (id, output) in engine.step().unwrap() {
            replies.get_mut(&id).unwrap().push(output.unwrap());
        }
    }
    assert_eq!(engine.stats().pages_in_use, 0);
    replies.into_values().collect()
}

pub fn run_one(engine: &mut Engine, request: &Request) -> Vec<Output> {
    run(engine, std::slice::from_ref(request)).remove(0)
}

pub fn tokens(reply: &[Output]) -> Vec<u32> {
    reply.iter().map(|output| output.token).collect()
}

pub fn alone(session: &mut Session, request: &Request) -> Vec<u32> {
    session.start(&[&request.prompt], std::slice::from_ref(&request.sampling), request.max_tokens.unwrap()).unwrap();
    std::iter::from_fn(|| session.next_tokens().unwrap()).flatten().collect()
}

/// Sixteen requests of many lengths. Some share a start, and some draw their tokens.
fn crowd() -> Vec<Request> {
    let one = |index: u32| {
        let shared = if index.is_multiple_of(3) { prompt(30, 70) } else { Vec::new() };
        let mut request = request([shared, prompt(index, 1 + index * 7 % 60)].concat(), 50 + 6 * index as usize);
        if index % 4 == 1 {
            let sampling = &mut request.sampling;
            (sampling.temperature, sampling.seed, sampling.repetition_penalty) = (1.0, Some(index.into()), 1.3);
        }
        request
    };
    (0..16).map(one).collect()
}

#[test]
fn requests_together_equal_each_alone_even_when_memory_is_short() {
    for (name, tight_bytes) in [("llama", 80 << 10), ("qwen3.5", 240 << 10)] {
        let (model, requests) = (model(name), crowd());
        let mut session = Session::new(&model, 1).unwrap();
        let expected: Vec<Vec<u32>> = requests.iter().map(|request| alone(&mut session, request)).collect();
        for bytes in [None, Some(tight_bytes)] {
            let mut engine = engine(&model, bytes);
            let replies: Vec<Vec<u32>> = run(&mut engine, &requests).iter().map(|reply| tokens(reply)).collect();
            assert_eq!(replies, expected, "{name} in {bytes:?}");
            assert_eq!(engine.stats().preemptions > 0, bytes.is_some(), "{name}: {:?}", engine.stats());
        }
    }
}

#[test]
fn the_cache_of_an_engine_for_one_sequence_grows_as_it_is_used() {
    for name in ["llama", "qwen3.5"] {
        let device = Device::current().new_stream();
        let (mut load, mut options) = (in_f32(), EngineOptions::default());
        (load.device, load.context, options.max_sequences) = (Some(device.clone()), Some(1 << 18), Some(1));
        let model = Model::load(folder(name), &load).unwrap();
        let mut engine = Engine::new(&model, &options).unwrap();
        assert!(engine.context() == 1 << 18 && device.memory().active < 4 << 20, "{:?}", device.memory());

        let first = request(prompt(1, 500), 20);
        let reply = tokens(&run_one(&mut engine, &first));
        let second = request([&first.prompt[..], &reply, &prompt(2, 600)].concat(), 8);
        let (next, mut session) = (run_one(&mut engine, &second), Session::new(&model, 1).unwrap());
        assert_eq!([reply, tokens(&next)], [&first, &second].map(|request| alone(&mut session, request)), "{name}");
        assert!(next[0].cached_tokens >= 499, "{name}");
    }
}

/// On any device but the CPU, a step is scheduled while the tokens of the last one are still in flight.
#[test]
fn overlapped_steps_give_the_same_replies() {
    let requests: Vec<Request> = (0..3).map(|index| request(prompt(index, 60 + index), 8)).collect();
    let expected: Vec<_> =
        requests.iter().map(|request| alone(&mut Session::new(&model("llama"), 1).unwrap(), request)).collect();
    let mut engine = engine(&Device::named("interpreter").scope(|| model("llama")), Some(62 << 10));
    assert_eq!(run(&mut engine, &requests).iter().map(|reply| tokens(reply)).collect::<Vec<_>>(), expected);
    assert!(engine.stats().preemptions > 0);
}

/// An overlapped step has already queued a pass over the end token by the time that the host reads it.
#[test]
fn an_end_token_is_cached_only_where_steps_overlap() {
    let first = request(prompt(2, 5), 9).logit_bias([(7, 1000.0), (8, 750.0)]).end_tokens(vec![7]).min_tokens(2);
    let next = request([&first.prompt[..], &[8, 8, 7, 1, 2]].concat(), 4);
    for name in ["llama", "qwen3.5"] {
        let expected = alone(&mut Session::new(&model(name), 1).unwrap(), &next);
        for (device, cached) in [("cpu", 7), ("interpreter", 8)] {
            let mut engine = engine(&Device::named(device).scope(|| model(name)), Some(240 << 10));
            assert_eq!(tokens(&run_one(&mut engine, &first)), [8, 8, 7]);
            let reply = run_one(&mut engine, &next);
            assert_eq!((&tokens(&reply), reply[0].cached_tokens), (&expected, cached), "{name} on {device}");
        }
    }
}

#[test]
fn log_probabilities_equal_transformers_in_every_family() {
    for name in ["llama", "mistral", "qwen2", "qwen3", "qwen3-moe", "qwen3.5", "qwen3.5-moe"] {
        let ((tokens, logits), lengths) = (reference(name), [1, 20, 40]);
        let requests = lengths.map(|length| {
            let mut request = request(tokens[..length].to_vec(), 1);
            request.logprobs = Some(5);
            request
        });
        for (reply, length) in run(&mut engine(&model(name), None), &requests).iter().zip(lengths) {
            let row = &logits[(length - 1) * 37..][..37];
            let total = row.iter().map(|logit| logit.exp()).sum::<f32>().ln();
            let mut expected: Vec<(u32, f32)> = (0..).zip(row.iter().map(|logit| logit - total)).collect();
            expected.sort_by(|a, b| b.1.total_cmp(&a.1));
            let logprobs = reply[0].logprobs.as_ref().unwrap();
            let (ids, values): (Vec<u32>, Vec<f32>) = logprobs.top.iter().copied().unzip();
            let (expected_ids, expected_values): (Vec<u32>, Vec<f32>) = expected[..5].iter().copied().unzip();
            assert_eq!((&ids, reply[0].token, logprobs.chosen), (&expected_ids, ids[0], values[0]), "{name}");
            assert_close(&values, &expected_values);
        }
    }
}

#[test]
fn a_reused_prefix_gives_the_reply_of_a_cold_run() {
    // Before the branch, a dense model resumes after a whole page, and a hybrid one has no state to resume from.
    for (name, reused) in [("llama", [150, 150, 161, 145, 64]), ("qwen3.5", [150, 150, 161, 140, 0])] {
        let model = model(name);
        let (mut engine, mut session) = (engine(&model, None), Session::new(&model, 1).unwrap());
        let mut first = request(prompt(1, 150), 12);
        first.branches = vec![140];
        let reply = tokens(&run_one(&mut engine, &first));
        let other = |token: u32| vec![(token + 1) % 37; 9];
        let later = [
            [&first.prompt[..], &other(reply[0])].concat(),
            first.prompt.clone(),
            [&first.prompt[..], &reply, &[5, 6]].concat(),
            [&first.prompt[..145], &other(first.prompt[145])].concat(),
            [&first.prompt[..100], &other(first.prompt[100])].concat(),
        ];
        for (prompt, reused) in later.into_iter().zip(reused) {
            let request = request(prompt, 8);
            let reply = run_one(&mut engine, &request);
            assert_eq!((tokens(&reply), reply[0].cached_tokens), (alone(&mut session, &request), reused), "{name}");
        }
    }
}

#[test]
fn a_branch_outlasts_the_steps_of_a_tool_loop() {
    let (model, mut options) = (model("qwen3.5"), EngineOptions::default());
    options.max_sequences = Some(1);
    let (mut engine, history) = (Engine::new(&model, &options).unwrap(), prompt(1, 400));
    for length in (100..400).step_by(30) {
        let mut step = request([&history[..length], &[1, 2, 3]].concat(), 4);
        step.branches = vec![100, length];
        assert_eq!(run_one(&mut engine, &step)[0].cached_tokens, if length == 100 { 0 } else { length - 30 });
    }
    let next_turn = request([&history[..100], &[(history[100] + 1) % 37; 9]].concat(), 8);
    let reply = run_one(&mut engine, &next_turn);
    assert_eq!(
        (tokens(&reply), reply[0].cached_tokens),
        (alone(&mut Session::new(&model, 1).unwrap(), &next_turn), 100)
    );
}

#[test]
fn cancelling_at_any_step_frees_the_slot_and_leaves_the_others_alone() {
    let (model, requests) = (model("qwen3.5"), crowd());
    let (mut engine, mut session) = (engine(&model, Some(240 << 10)), Session::new(&model, 1).unwrap());
    for steps in 0..8 {
        let ids: Vec<_> = requests[..4].iter().map(|request| engine.add(request.clone()).unwrap()).collect();
        (0..steps).for_each(|_| drop(engine.step().unwrap()));
        ids.into_iter().for_each(|id| engine.cancel(id));
        let next = &requests[steps % 4];
        assert_eq!(tokens(&run_one(&mut engine, next)), alone(&mut session, next));
    }
}

#[test]
fn biases_penalties_and_end_tokens_steer_a_reply() {
    let mut engine = engine(&model("llama"), None);
    let mut steered = request(prompt(2, 5), 5);
    steered.logit_bias = [(7, 1000.0), (8, 750.0)].into();
    let [mut frequent, mut present, mut ended] = [(); 3].map(|()| steered.clone());
    (frequent.frequency_penalty, present.presence_penalty, ended.end_tokens) = (100.0, 400.0, vec![7]);
    let replies = run(&mut engine, &[steered, frequent, present, ended]);
    let expected = [&[7, 7, 7, 7, 7][..], &[7, 7, 7, 8, 7], &[7, 8, 7, 7, 7], &[7]];
    assert_eq!(replies.iter().map(|reply| tokens(reply)).collect::<Vec<_>>(), expected);
    let reasons = (replies[0][4].finish_reason, replies[3][0].finish_reason);
    assert_eq!(reasons, (Some(FinishReason::Length), Some(FinishReason::Stop)));
}

#[test]
fn a_reply_may_fill_the_whole_cache_and_bad_requests_are_refused() {
    let model = model("llama");
    let mut engine = engine(&model, Some(32 << 10));
    let context = engine.context();
    assert_eq!(run_one(&mut engine, &Request::new(prompt(1, 30))).len(), context - 30);
    assert_fails(engine.add(Request::new(vec![1; context])), "context");
    assert_fails(engine.add(Request::new(Vec::new())), "empty");
    assert_fails(engine.add(Request::new(vec![37])), "vocabulary");
    let mut options = EngineOptions::default();
    options.cache_bytes = Some(100);
    assert_fails(Engine::new(&model, &options), "too small");
}

#[test]
fn a_cancelled_request_leaves_no_nan_behind() {
    for name in ["qwen3", "qwen2", "qwen3.5-moe"] {
        let model = spoilt_by(36, name);
        let mut session = Session::new(&model, 1).unwrap();
        let start: Vec<u32> = (0..70).map(|at| at % 36).collect();
        // It is cancelled after its whole prompt, and after the first and the second chunk of a long one.
        for (length, steps) in [(9, 1), (400, 1), (400, 2)] {
            let mut engine = engine(&model, None);
            // Prefill chunks are short in steps that also decode.
            let other_request = engine.add(request(vec![5, 6, 7], 9)).unwrap();
            engine.step().unwrap();
            let id = engine.add(request([start.clone(), vec![36; length]].concat(), 9)).unwrap();
            (0..steps).for_each(|_| drop(engine.step().unwrap()));
            engine.cancel(id);
            engine.cancel(other_request);
            for later in [request([&start[..], &[1]].concat(), 1), request(vec![9, 8, 7], 2)] {
                let reply = run_one(&mut engine, &later);
                assert_eq!((tokens(&reply), reply[0].cached_tokens), (alone(&mut session, &later), 0), "{name}");
            }
        }
    }
}

#[test]
fn a_nan_that_is_still_in_flight_reaches_no_later_request() {
    let (spoilt, later) = (request(vec![1, 2, 3, 4, 5, 36], 2), request(vec![9, 8], 2));
    let expected = alone(&mut Session::new(&spoilt_by(36, "llama"), 1).unwrap(), &later);
    // The cache has one page, and a step is scheduled while the last one is in flight.
    let mut engine = engine(&Device::named("interpreter").scope(|| spoilt_by(36, "llama")), Some(20 << 10));
    assert_eq!(engine.stats().pages, 1);
    let id = engine.add(spoilt).unwrap();
    engine.step().unwrap();
    engine.cancel(id);
    assert_eq!(tokens(&run_one(&mut engine, &later)), expected);
}

#[test]
fn logits_that_are_not_finite_end_only_their_request() {
    for name in ["qwen3", "qwen2", "qwen3.5-moe"] {
        let model = spoilt_by(36, name);
        let (mut engine, mut session) = (engine(&model, None), Session::new(&model, 1).unwrap());
        let start: Vec<u32> = (0..70).map(|at| at % 36).collect();
        let other_request = request(vec![5, 6, 7], 2);
        let ids = [request([&start[..], &[36; 9]].concat(), 9), other_request.clone()]
            .map(|request| engine.add(request).unwrap());
        let mut outputs = Vec::new();
        while !engine.is_idle() {
            outputs.extend(engine.step().unwrap());
        }
        let (mut failed, others): (Vec<_>, Vec<_>) = outputs.into_iter().partition(|&(id, _)| id == ids[0]);
        assert_eq!((failed.len(), engine.stats().pages_in_use), (1, 0));
        assert_fails(failed.remove(0).1, "--dtype bf16 or f32");
        let others: Vec<u32> = others.into_iter().map(|(_, output)| output.unwrap().token).collect();
        assert_eq!(others, alone(&mut session, &other_request));

        // What it left in the cache harms neither a request that gets its pages, nor one that starts as it did.
        for later in [request(vec![9, 8, 7], 2), request([&start[..], &[1]].concat(), 1)] {
            assert_eq!(tokens(&run_one(&mut engine, &later)), alone(&mut session, &later));
        }
    }
}
