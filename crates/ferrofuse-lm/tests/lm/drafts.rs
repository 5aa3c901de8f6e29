//! Speculative decoding changes no reply: each is compared with that of an engine without drafts.

use ferrofuse::{Array, Device, io};
use ferrofuse_lm::{
    Batch, Cache, CacheSize, Draft, DraftKind, DraftModel, Engine, EngineOptions, GrammarCompiler, Model, Output,
    Request, Sampling, Session, Tokenizer,
};
use serde_json::json;

use crate::engine::{engine, prompt, request, run, run_one, tokens};
use crate::fixtures::{self, assert_close, assert_fails, folder, in_f32, model, reference, spoilt_by};

fn drafting(model: &Model, draft: &Draft, sequences: usize, cache_bytes: u64) -> Engine {
    let options = EngineOptions::new().cache_bytes(cache_bytes).max_sequences(sequences).draft(draft.clone());
    Engine::new(model, &options).unwrap()
}

fn drafted_by(name: &str, target: &Model) -> Draft {
    Draft::Model(DraftModel::load(folder(name), target, None).unwrap())
}

/// A request whose bias leaves three tokens, so that its reply repeats itself in part and any guess may be right.
pub fn repetitive(seed: u32, length: u32, max_tokens: usize) -> Request {
    let mut request = request(prompt(seed, length), max_tokens);
    (request.logit_bias, request.logprobs) = ([3, 4, 5].map(|token| (token, 30.0)).into(), Some(2));
    if seed % 2 == 1 {
        (request.sampling.temperature, request.sampling.seed) = (0.8, Some(seed.into()));
    }
    request
}

#[track_caller]
pub fn assert_same(replies: &[Vec<Output>], expected: &[Vec<Output>]) {
    let chosen = |reply: &[Output]| -> Vec<f32> {
        reply.iter().filter_map(|output| Some(output.logprobs.as_ref()?.chosen)).chain([1.0]).collect()
    };
    for (reply, expected) in replies.iter().zip(expected) {
        assert_eq!(tokens(reply), tokens(expected));
        assert_eq!(reply.last().unwrap().finish_reason, expected.last().unwrap().finish_reason);
        assert_close(&chosen(reply), &chosen(expected));
    }
}

#[track_caller]
pub fn assert_some_right_and_some_wrong(engine: &Engine) {
    let stats = engine.stats();
    assert!(0 < stats.accepted_tokens && stats.accepted_tokens < stats.drafted_tokens, "{stats:?}");
}

#[test]
fn replies_are_the_same_in_every_kind_of_model_alone_and_in_batches() {
    let pairs = [
        ("llama", "qwen3.5"),
        ("mistral", "llama"),
        ("qwen3-moe", "mistral"),
        ("qwen3.5", "llama"),
        ("qwen3.5-moe", "qwen3.5"),
        ("gemma4", "llama"),
        ("gpt-oss", "llama"),
        ("glm4-moe-lite", "llama"),
        ("lfm3", "llama"),
        ("inkling2-loop", "lfm2"),
        ("qwen4", "llama"),
    ];
    for (name, small) in pairs {
        let (model, requests) =
            (model(name), [0, 1, 2, 3, 5].map(|seed| repetitive(seed, 30 + 7 * seed, 50 + 9 * seed as usize)));
        let expected = run(&mut engine(&model, None), &requests);
        for (draft, sequences) in [(Draft::Lookup, 1), (Draft::Lookup, 3), (drafted_by(small, &model), 2)] {
            println!("{name} with {draft:?} in batches of {sequences}");
            let mut engine = drafting(&model, &draft, sequences, 4 << 20);
            assert_same(&run(&mut engine, &requests), &expected);
            assert_some_right_and_some_wrong(&engine);
        }
    }
}

/// A reply's tokens, and whether a pass over its end token was queued before the host had read that token.
///
/// An accelerator does that in a plain step, but neither before nor in a round of drafts.
fn run_to_end_token(model: &Model, engine: &mut Engine, request: &Request) -> (Vec<u32>, bool) {
    engine.add(request.clone()).unwrap();
    let (mut reply, mut has_run_ahead) = (Vec::new(), false);
    while !engine.is_idle() {
        let (launches, drafted) = (model.device().counters().launches, engine.stats().drafted_tokens);
        reply.extend(engine.step().unwrap().into_iter().map(|(_, output)| output.unwrap().token));
        has_run_ahead = model.device().counters().launches > launches && engine.stats().drafted_tokens == drafted;
    }
    (reply, has_run_ahead)
}

#[test]
fn drafts_leave_a_cache_that_later_prompts_reuse_even_when_memory_is_short() {
    for (name, bytes) in [("llama", 80 << 10), ("qwen3.5", 124 << 10), ("qwen2", 90 << 10)] {
        // On a stream of its own, no other test's launches are counted.
        let model = Device::current().new_stream().scope(|| model(name));
        let mut first = [0, 1, 2].map(|seed| repetitive(seed, 50, 140));
        let mut plain = engine(&model, None);
        // This reply ends in the middle of a draft.
        (first[2].end_tokens, first[2].min_tokens) = (vec![3, 4, 5], 133);
        first[2].logit_bias.insert(6, 20.0);
        let expected = run(&mut plain, &first);
        for draft in [Draft::Lookup, drafted_by(name, &model)] {
            println!("{name} with {draft:?}");
            let mut engine = drafting(&model, &draft, 3, bytes);
            assert_same(&run(&mut engine, &first), &expected);
            assert!(engine.stats().preemptions > 0 && engine.stats().accepted_tokens > 0, "{:?}", engine.stats());

            let mut next = first[2].clone();
            let (earlier, has_run_ahead) = run_to_end_token(&model, &mut engine, &next);
            assert!(!has_run_ahead || model.device().is_accelerator());
            let computed = next.prompt.len() + earlier.len() - usize::from(!has_run_ahead);
            next.prompt = [next.prompt.clone(), earlier, vec![7, 8]].concat();
            (next.max_tokens, next.min_tokens) = (Some(20), 10);
            let reply = run_one(&mut engine, &next);
            assert_eq!(reply[0].cached_tokens, computed);
            assert_same(&[reply], &[run_one(&mut plain, &next)]);
        }
    }
}

#[test]
fn penalties_and_grammars_apply_to_each_token_of_a_draft() {
    let (model, tokenizer) = (model("chat"), Tokenizer::load(folder("chat")).unwrap());
    let compiler = GrammarCompiler::new(&tokenizer, model.vocabulary(), &[0]).unwrap();
    let mut requests = [0, 1, 2, 3].map(|seed| repetitive(seed, 20, 80));
    (requests[0].frequency_penalty, requests[0].presence_penalty) = (0.3, 0.5);
    requests[1].sampling.repetition_penalty = 1.5;
    for request in &mut requests[2..] {
        request.grammar = Some(compiler.lark("start: /(xqxq[jz]-){20}/").unwrap());
        request.logit_bias.clear();
    }
    let expected = run(&mut engine(&model, None), &requests);
    for (request, expected) in requests.iter().zip(expected) {
        // The masks of several choices are computed in the background.
        for choices in [1, 2] {
            let mut engine = drafting(&model, &Draft::Lookup, 2, 4 << 20);
            let (ids, mut replies) = (engine.add_group(vec![request.clone(); choices]).unwrap(), Vec::new());
            while !engine.is_idle() {
                let outputs = engine.step().unwrap().into_iter().filter(|(id, _)| *id == ids[0]);
                replies.extend(outputs.map(|(_, output)| output.unwrap()));
            }
            assert_same(&[replies], std::slice::from_ref(&expected));
            assert!(engine.stats().accepted_tokens > 0);
        }
    }
}

/// Dropping the rest of a draft because a mask is late would let timing decide how a reply is rounded.
#[test]
fn a_lone_group_waits_for_the_mask_after_every_token_of_a_draft() {
    let (model, tokenizer) = (model("chat"), Tokenizer::load(folder("chat")).unwrap());
    let grammar = GrammarCompiler::new(&tokenizer, model.vocabulary(), &[0]).unwrap().lark("start: /[ -~]*/").unwrap();
    // The model drafts for itself and the grammar allows what it chooses, so no draft is wrong.
    let mut engine = drafting(&model, &drafted_by("chat", &model), 2, 4 << 20);
    // The masks of several choices are computed in the background.
    engine.add_group(vec![repetitive(0, 20, 40).grammar(grammar); 2]).unwrap();
    while !engine.is_idle() {
        engine.step().unwrap();
    }
    let stats = engine.stats();
    assert!(stats.accepted_tokens == stats.drafted_tokens && stats.drafted_tokens > 40, "{stats:?}");
}

#[test]
fn a_model_that_drafts_for_itself_is_always_right_and_soon_goes_deepest() {
    for name in ["llama", "mistral", "qwen3.5"] {
        let (model, mut request) = (model(name), request(prompt(1, 40), 160));
        let sampling = &mut request.sampling;
        (sampling.temperature, sampling.seed, sampling.repetition_penalty) = (1.0, Some(7), 1.2);
        let (mut engine, mut steps) = (drafting(&model, &drafted_by(name, &model), 1, 4 << 20), 0);
        engine.add(request).unwrap();
        while !engine.is_idle() {
            steps += usize::from(!engine.step().unwrap().is_empty());
        }
        let stats = engine.stats();
        assert!(stats.accepted_tokens == stats.drafted_tokens && steps <= 24, "{name}: {steps} steps, {stats:?}");
    }
}

#[test]
fn few_tokens_are_drafted_where_they_are_wrong_or_the_batch_is_large() {
    let (model, mut request) = (model("llama"), request(prompt(1, 10), 200));
    // The draft model knows nothing of `min_tokens`, and so keeps to a token that the reply may not choose.
    (request.logit_bias, request.end_tokens, request.min_tokens) = ([(5, 50.0)].into(), vec![5], 200);
    let mut engine = drafting(&model, &drafted_by("qwen3", &model), 16, 8 << 20);
    // A GPU verifies more tokens in a pass than the CPU.
    run(&mut engine, &vec![request.clone(); if model.device().is_accelerator() { 9 } else { 5 }]);
    assert_eq!(engine.stats().drafted_tokens, 0);
    run_one(&mut engine, &request);
    assert!((1..30).contains(&engine.stats().drafted_tokens), "{:?}", engine.stats());
}

#[test]
fn auto_takes_the_head_where_there_is_one_and_else_lookup() {
    let mut options = in_f32();
    options.draft = DraftKind::Auto;
    let dropped = fixtures::copy("qwen3.5-mtp");
    let mut tensors = io::load_safetensors(folder("qwen3.5-mtp/model.safetensors")).unwrap();
    tensors.retain(|name, _| !name.starts_with("mtp."));
    io::save_safetensors(dropped.path().join("model.safetensors"), tensors).unwrap();
    let paths = ["qwen3.5-mtp", "qwen3.5-mtp.gguf", "qwen3-moe"].map(folder);
    for (path, has_head) in paths.into_iter().chain([dropped.path().to_owned()]).zip([true, true, false, false]) {
        let mut engine = drafting(&Model::load(&path, &options).unwrap(), &Draft::Auto, 1, 4 << 20);
        // Nothing repeats in so few tokens, so only a head guesses.
        run_one(&mut engine, &request(vec![1], 3));
        assert_eq!(engine.stats().drafted_tokens > 0, has_head, "{path:?}");
        run_one(&mut engine, &repetitive(0, 4, 36));
        assert!(engine.stats().accepted_tokens > 0, "{path:?}");
    }
}

/// A model that drafts for itself is right but for the penalties that it does not know, so these decide deep in drafts.
#[test]
fn the_device_applies_penalties_and_ends_replies_inside_a_draft() {
    let (model, mut requests) = (model("qwen3.5"), [0, 1, 2, 3, 4].map(|seed| repetitive(seed, 20, 50)));
    (requests[0].frequency_penalty, requests[0].presence_penalty) = (0.02, 0.05);
    (requests[1].sampling.repetition_penalty, requests[1].frequency_penalty) = (1.3, -0.01);
    (requests[2].sampling.repetition_penalty, requests[2].penalty_window) = (1.3, Some(30));
    (requests[3].presence_penalty, requests[3].logit_bias) = (0.5, Default::default());
    (requests[4].logit_bias, requests[4].sampling.repetition_penalty) = (Default::default(), 1.5);
    let mut plain = engine(&model, None);
    let expected = run(&mut plain, &requests);
    for sequences in [1, 3] {
        let mut engine = drafting(&model, &drafted_by("qwen3.5", &model), sequences, 4 << 20);
        assert_same(&run(&mut engine, &requests), &expected);
        assert_some_right_and_some_wrong(&engine);
    }

    // The state that a later prompt resumes from must end with the reply, and not with the draft.
    let (mut engine, reply) = (drafting(&model, &drafted_by("qwen3.5", &model), 1, 4 << 20), tokens(&expected[4]));
    for end in (2..9).filter(|&end| !reply[..end].contains(&reply[end])) {
        let mut request = requests[4].clone();
        (request.end_tokens, request.cache_salt) = (vec![reply[end]], end.to_string());
        assert_eq!(tokens(&run_one(&mut engine, &request)), reply[..=end]);
        (request.prompt, request.max_tokens) = ([&request.prompt, &reply[..=end], &[7]].concat(), Some(2));
        let resumed = run_one(&mut engine, &request);
        assert_eq!(resumed[0].cached_tokens, request.prompt.len() - 2);
        assert_same(&[resumed], &[run_one(&mut plain, &request)]);
    }
}

#[test]
fn rounds_on_a_gpu_pad_their_rows_and_follow_a_warm_up() {
    let device = if Device::current().is_accelerator() { Device::current() } else { Device::interpreter() };
    let (mut options, mut requests) = (in_f32(), [0, 1, 2].map(|seed| repetitive(seed, 5 + seed, 14)));
    (options.device, options.context, options.draft) = (Some(device.new_stream()), Some(32), DraftKind::Head);
    let (headed, expected) = (
        Model::load(folder("qwen3.5-mtp"), &options).unwrap(),
        run(&mut engine(&model("qwen3.5-mtp"), None), &requests),
    );
    let mut engine = drafting(&headed, &Draft::Head, 4, 1 << 20);
    assert_same(&run(&mut engine, &requests), &expected);
    assert_some_right_and_some_wrong(&engine);

    let mut engine = drafting(&headed, &Draft::Head, 1, 1 << 20);
    engine.warm_up(&[]).unwrap();
    assert_eq!(engine.stats().drafted_tokens, 0);
    (requests[0].logit_bias, requests[0].logprobs) = Default::default();
    run_one(&mut engine, &requests[0]);
    assert!(engine.stats().drafted_tokens > 0);
}

/// On any device but the CPU, the host is a step behind when it decides to draft, and rows are rounded.
#[test]
fn drafts_take_turns_with_overlapped_steps() {
    for name in ["llama", "qwen3.5"] {
        let requests = [0, 1].map(|seed| repetitive(seed, 40, 30));
        let on_accelerator = Device::named("interpreter").scope(|| model(name));
        let mut drafting = drafting(&on_accelerator, &Draft::Lookup, 2, 1 << 20);
        assert_same(&run(&mut drafting, &requests), &run(&mut engine(&model(name), None), &requests));
        assert!(drafting.stats().accepted_tokens > 0);
    }
}

#[test]
fn a_session_drafts_between_steady_steps_up_to_the_end_of_the_context() {
    for name in ["llama", "mistral", "qwen3.5"] {
        let (mut options, mut sampling) = (in_f32(), Sampling::default());
        (options.context, sampling.suppressed_tokens, sampling.repetition_penalty) =
            (Some(128), (3..37).collect(), 1.1);
        let model = Model::load(folder(name), &options).unwrap();
        let replies = |draft: Draft| {
            let mut session = Session::new(&model, 2).unwrap();
            session.set_draft(&draft).unwrap();
            session.start(&[&prompt(1, 9), &prompt(2, 9)], &[sampling.clone(), sampling.clone()], 1000).unwrap();
            let tokens: Vec<_> = std::iter::from_fn(|| session.next_tokens().unwrap()).collect();
            assert_eq!((tokens.len(), session.stats().accepted_tokens > 0), (120, !matches!(draft, Draft::None)));
            tokens
        };
        for draft in [Draft::Lookup, drafted_by(name, &model)] {
            assert_eq!(replies(draft), replies(Draft::None), "{name}");
        }
    }
}

#[test]
fn a_wrong_draft_that_overflows_does_no_harm() {
    let mut never_verified = 0;
    for name in ["llama", "mistral"] {
        // The bias settles it for the model, but not for a draft model with far larger logits.
        let (spoilt, mut request, small) = (spoilt_by(36, name), request(vec![1, 2, 3], 60), fixtures::copy("llama"));
        request.logit_bias = [(5, 100.0)].into();
        request.sampling.suppressed_tokens = (0..36).filter(|&token| token != 5).collect();
        for scale in [1e6, -1e6] {
            let weights = small.path().join("model.safetensors");
            std::fs::copy(folder("llama/model.safetensors"), &weights).unwrap();
            fixtures::edit_tensor(&weights, "model.norm.weight", |weight| weight * scale);
            let draft = Draft::Model(DraftModel::load(&small, &spoilt, None).unwrap());
            let mut engine = drafting(&spoilt, &draft, 1, 4 << 20);
            assert_eq!(tokens(&run_one(&mut engine, &request)), [5; 60], "{name}");
            never_verified += usize::from(engine.stats().drafted_tokens == 0);
        }
    }
    assert!(never_verified >= 2, "with one sign or the other, the first draft overflows");
}

fn with_head(name: &str) -> ferrofuse_lm::Result<Model> {
    let mut options = in_f32();
    options.draft = DraftKind::Head;
    Model::load(folder(name), &options)
}

#[test]
fn the_heads_drafts_equal_those_of_transformers_layers() {
    let (tokens, expected) = reference("qwen3.5-mtp");
    let converted = ["qwen3.5-mtp", "qwen3.5-mtp.gguf"].map(|name| {
        let out = tempfile::TempDir::new().unwrap();
        ferrofuse_lm::convert(folder(name), &out, &in_f32(), fixtures::unwatched).unwrap();
        out
    });
    let converted = converted.iter().map(|out| out.path().to_str().unwrap());
    for name in ["qwen3.5-mtp", "qwen3.5-mtp.gguf"].into_iter().chain(converted) {
        let model = with_head(name).unwrap();
        let (mut cache, mut before, mut found) = (Cache::new(&model, CacheSize::new(3, 4, 1)), None, Vec::new());
        let batch = |length: usize| Batch::new(Array::from([length as i32]), Array::from_slice(&[2, 0, 1], &[1, 3]));
        let row = |range: std::ops::Range<usize>| Array::from_slice(&tokens[range.clone()], &[1, range.len()]);
        for range in [0..5, 5..6, 6..9] {
            let _ = model.decoder().forward_cached(&row(range.clone()), &batch(range.end), &mut cache);
        }
        for at in 9..12 {
            let (state, logits) =
                model.decoder().mtp_forward(&row(at..at + 1), before.as_ref(), &batch(at + 1), &mut cache);
            found.extend(logits.to_vec::<f32>().unwrap());
            before = Some(state);
        }
        assert_close(&found, &expected);
    }
    assert_fails(with_head("llama"), "`llama` has no multi-token prediction head");
    assert_fails(with_head("qwen3.5-moe"), "this checkpoint has no multi-token prediction head");
}

#[test]
fn the_head_changes_no_reply_and_drafts_alike_after_a_reused_prefix() {
    let (headed, requests) =
        (with_head("qwen3.5-mtp").unwrap(), [0, 1, 2, 3].map(|seed| repetitive(seed, 50 + seed, 60)));
    let expected = run(&mut engine(&model("qwen3.5-mtp.gguf"), None), &requests);
    for sequences in [1, 2, 4] {
        let mut engine = drafting(&headed, &Draft::Head, sequences, 4 << 20);
        assert_same(&run(&mut engine, &requests), &expected);
        assert_some_right_and_some_wrong(&engine);
    }

    // A reply in rare tokens soon gets guesses among those.
    let (mut engine, mut rare) = (drafting(&headed, &Draft::Head, 1, 4 << 20), request(vec![1], 8));
    rare.logit_bias = [(200, 30.0)].into();
    assert_eq!((tokens(&run_one(&mut engine, &rare)), engine.stats().accepted_tokens), (vec![200; 8], 0));
    rare.prompt = vec![200; 9];
    assert_eq!((tokens(&run_one(&mut engine, &rare)), engine.stats().accepted_tokens > 3), (vec![200; 8], true));

    // The engine's guesses are the head's: a reply whose every draft is one token deep accepts just those.
    let mut engine = drafting(&headed, &Draft::Head, 1, 4 << 20);
    for length in 50..90 {
        let history = [prompt(2, 52), tokens(&expected[2])].concat();
        let (mut request, before) = (repetitive(2, 1, 3), engine.stats().accepted_tokens);
        request.prompt = history[..length].to_vec();
        let reply = tokens(&run_one(&mut engine, &request));
        let accepted = engine.stats().accepted_tokens - before;

        let mut cache = Cache::new(&headed, CacheSize::new(1, 128, 1));
        let batch = |length: usize| Batch::new(Array::from([length as i32]), Array::from_slice(&[0], &[1, 1]));
        let _ = headed.decoder().forward_cached(
            &Array::from_slice(&request.prompt, &[1, length]),
            &batch(length),
            &mut cache,
        );
        let (_, logits) = headed.decoder().mtp_forward(
            &Array::from_slice(&reply[..1], &[1, 1]),
            None,
            &batch(length + 1),
            &mut cache,
        );
        let logits = logits.to_vec::<f32>().unwrap();
        let is_right = (3..6).all(|other| logits[other] <= logits[reply[1] as usize]);
        assert_eq!(accepted, u64::from(is_right), "after {length} tokens");
    }
    assert!(engine.stats().cached_tokens > 0);
    assert_some_right_and_some_wrong(&engine);
}

#[test]
fn a_draft_model_that_does_not_match_is_refused_by_name() {
    let (chat, tokenizer) = (model("chat"), Tokenizer::load(folder("chat")).unwrap());
    let load = |path: &std::path::Path, tokenizer| DraftModel::load(path, &chat, tokenizer);
    assert_fails(
        load(&folder("llama"), None),
        "llama cannot draft for this model: its vocabulary has 37 tokens, not 275",
    );
    assert_fails(load(&folder("bert"), None), "bert cannot draft for this model: it gives embeddings");
    let respelled = fixtures::folder_with_tokens("", &["<other>"], true);
    assert_fails(load(respelled.path(), Some(&tokenizer)), "its token 259 is \"<other>\", not");

    // A shorter context only ends the drafts.
    let short = fixtures::copy("chat");
    fixtures::edit(&short, "config.json", json!({"max_position_embeddings": 30}));
    let mut drafting = drafting(&chat, &Draft::Model(load(short.path(), Some(&tokenizer)).unwrap()), 1, 4 << 20);
    let request = [request(prompt(1, 10), 60)];
    assert_same(&run(&mut drafting, &request), &run(&mut engine(&chat, None), &request));
    assert!((1..30).contains(&drafting.stats().accepted_tokens));
}
