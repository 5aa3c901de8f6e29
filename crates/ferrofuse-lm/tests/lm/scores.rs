//! The log-probabilities of a prompt, and requests that allow no token or must have some.

use ferrofuse::{Array, Device};
use ferrofuse_lm::{Engine, EngineOptions, FinishReason, Model, Output, Request};

use crate::engine::{engine, prompt, request, run, run_one, tokens};
use crate::fixtures::{assert_close, assert_fails, folder, in_f32, model, reference, spoilt_by};

pub fn scoring(prompt: Vec<u32>, max_tokens: usize, top: usize) -> Request {
    let mut request = request(prompt, max_tokens);
    request.prompt_logprobs = Some(top);
    request
}

pub fn scores(output: &Output) -> Vec<f32> {
    output.prompt_logprobs.iter().map(|logprobs| logprobs.chosen).collect()
}

/// The log-probabilities of all tokens but the first, from one pass without a cache.
pub fn scores_without_cache(model: &Model, tokens: &[u32]) -> Vec<f32> {
    let (decoder, count) = (model.decoder(), tokens.len() - 1);
    let logits = decoder.logits(&decoder.forward(&Array::from_slice(&tokens[..count], &[1, count])));
    logits.log_softmax(-1).take_along_axis(&Array::from_slice(&tokens[1..], &[1, count, 1]), -1).to_vec().unwrap()
}

#[test]
fn a_prompts_log_probabilities_equal_transformers_also_when_it_is_cached() {
    for name in ["llama", "mistral", "qwen2", "qwen3.5-moe"] {
        let ((tokens, logits), mut engine) = (reference(name), engine(&model(name), None));
        run_one(&mut engine, &request(tokens.clone(), 1));
        let lengths = [tokens.len(), 1, 2, 23];
        let requests = lengths.map(|length| scoring(tokens[..length].to_vec(), length % 2 * 3, 3));
        for (reply, length) in run(&mut engine, &requests).iter().zip(lengths) {
            assert_eq!(reply[0].prompt_logprobs.len(), length - 1);
            assert!(reply[1..].iter().all(|later| later.prompt_logprobs.is_empty()));
            for ((found, row), &next) in reply[0].prompt_logprobs.iter().zip(logits.chunks(37)).zip(&tokens[1..]) {
                let total = row.iter().map(|logit| logit.exp()).sum::<f32>().ln();
                let mut order: Vec<u32> = (0..37).collect();
                order.sort_by(|&a, &b| row[b as usize].total_cmp(&row[a as usize]));
                let (ids, values): (Vec<u32>, Vec<f32>) = found.top.iter().copied().unzip();
                assert_eq!(ids, order[..3], "{name}");
                let expected: Vec<f32> = ids.iter().chain([&next]).map(|&id| row[id as usize] - total).collect();
                assert_close(&[&values[..], &[found.chosen]].concat(), &expected);
            }
        }
    }
}

/// The prompts have many lengths and share passes with each other and with a reply.
#[test]
fn ragged_passes_score_each_prompt_as_one_pass_without_a_cache_does() {
    for (name, device, longest) in [
        ("llama", "cpu", 900),
        ("qwen2", "cpu", 900),
        ("qwen3.5", "cpu", 900),
        ("gemma4-small", "cpu", 900),
        ("gpt-oss", "cpu", 900),
        ("gpt2", "cpu", 70),
        ("qwen2", "interpreter", 140),
    ] {
        let mut engine = engine(&Device::named(device).scope(|| model(name)), None);
        let decoding = engine.add(request(vec![5, 6], 400)).unwrap();
        let requests = [3, 17, 17, 40, longest, 64].map(|length| scoring(prompt(length % 30, length), 0, 0));
        engine.step().unwrap();
        let mut ids = engine.add_group(requests.to_vec()).unwrap().into_iter().zip(&requests).collect::<Vec<_>>();
        while !ids.is_empty() {
            for (id, output) in engine.step().unwrap().into_iter().filter(|&(id, _)| id != decoding) {
                let (_, request) = ids.remove(ids.iter().position(|&(own, _)| own == id).unwrap());
                assert_close(&scores(&output.unwrap()), &scores_without_cache(&model(name), &request.prompt));
            }
        }
    }
}

#[test]
fn a_preempted_prompt_is_scored_once_and_whole() {
    let mut load = in_f32();
    (load.device, load.context) = (Some(Device::cpu()), Some(4096));
    for name in ["llama", "qwen2", "qwen3.5"] {
        let (model, mut options) = (Model::load(folder(name), &load).unwrap(), EngineOptions::default());
        (options.cache_bytes, options.max_sequences) = (Some(4 << 20), Some(2));
        let mut engine = Engine::new(&model, &options).unwrap();
        // The second of the group has its first chunk prefilled, and is then preempted for a new request.
        let shorter = scoring(prompt(2, 700), 0, 0);
        let ids = engine.add_group(vec![request(prompt(1, 2000), 20), shorter.clone()]).unwrap();
        engine.step().unwrap();
        engine.add(request(vec![5], 2)).unwrap();
        engine.step().unwrap();
        let mut outputs = std::iter::repeat_with(|| engine.step().unwrap()).flatten();
        let output = outputs.find(|&(id, _)| id == ids[1]).unwrap().1.unwrap();
        assert_eq!(engine.stats().preemptions, 1, "{name}");
        assert_close(&scores(&output), &Device::cpu().scope(|| scores_without_cache(&model, &shorter.prompt)));
    }
}

#[test]
fn without_a_reply_a_prompt_may_fill_the_context_and_stays_cached() {
    let mut engine = engine(&model("llama"), Some(32 << 10));
    let whole = prompt(1, engine.context() as u32);
    for cached in [0, whole.len()] {
        let reply = run_one(&mut engine, &request(whole.clone(), 0));
        let found: Vec<_> = reply.iter().map(|one| (one.token, one.finish_reason, one.cached_tokens)).collect();
        assert_eq!(found, [(Output::NO_TOKEN, Some(FinishReason::Length), cached)]);
    }
    assert_eq!(engine.stats().generated_tokens, 0);
    assert_fails(engine.add(request([whole, vec![1]].concat(), 0)), "context");
    assert_fails(engine.add(scoring(vec![1], 0, 21)), "at most 20");
}

#[test]
fn scores_that_are_not_finite_are_an_error() {
    let mut engine = engine(&spoilt_by(36, "llama"), None);
    engine.add(scoring(vec![1, 36, 2], 0, 0)).unwrap();
    let (_, output) = std::iter::repeat_with(|| engine.step().unwrap()).flatten().next().unwrap();
    assert_fails(output, "not finite");
}

#[test]
fn an_end_token_waits_for_min_tokens() {
    let mut ending = request(prompt(2, 5), 9);
    (ending.logit_bias, ending.end_tokens, ending.min_tokens) = ([(7, 1000.0), (8, 750.0)].into(), vec![7], 3);
    for device in ["cpu", "interpreter"] {
        let mut engine = engine(&Device::named(device).scope(|| model("llama")), Some(64 << 10));
        assert_eq!(tokens(&run_one(&mut engine, &ending)), [8, 8, 8, 7]);
    }
}
