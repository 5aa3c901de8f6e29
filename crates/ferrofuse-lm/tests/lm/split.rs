//! Models with weights offloaded to the host. If the current device cannot offload, the interpreter stands in.

use ferrofuse::Device;
use ferrofuse_lm::{Draft, DraftKind, Engine, EngineOptions, Error, LoadOptions, Model, Session};
use serde_json::json;

use crate::engine::{alone, prompt, request, run, tokens};
use crate::fixtures::{assert_close, assert_fails, copy, edit, folder, in_f32, logits_of, read_json, reference};

/// Options for a stream of its own, on which nothing else counts against a limit.
fn limited(context: usize, limit: Option<u64>) -> LoadOptions {
    let (mut options, current) = (in_f32(), Device::current());
    let device = if current.can_offload() { current } else { Device::interpreter() }.new_stream();
    limit.into_iter().for_each(|bytes| device.set_memory_limit(bytes as usize));
    (options.device, options.context, options.room_for_engine) = (Some(device), Some(context), false);
    options
}

#[test]
fn every_split_gives_the_right_logits_within_its_limit() {
    let mut kinds = Vec::new();
    // Llama's weights are small beside the scratch that fetching them takes, so its limits lie closer together.
    for (name, steps) in [("qwen3-moe", 5), ("llama", 10), ("gpt-oss-mxfp4.gguf", 5), ("qwen3.5-moe", 5)] {
        let (text, expected) = match name.ends_with(".gguf") {
            true => (prompt(1, 12), logits_of(folder(name), &in_f32(), &prompt(1, 12))),
            false => reference(name),
        };
        let (context, whole) = (text.len(), Model::plan(folder(name), &limited(text.len(), None)).unwrap());
        let (mut limit, mut splits, mut reply) = (whole.total_bytes(), Vec::new(), None);
        let refusal = loop {
            let options = limited(context, Some(limit));
            let model = match Model::load(folder(name), &options) {
                Ok(model) => model,
                Err(error) => break error,
            };
            let (host, device) = (model.host_weights(), model.device());
            assert_eq!(device.memory().offloaded > 0, limit < whole.total_bytes(), "{name} in {limit} bytes");
            // Whatever passes the limit fails.
            let own = alone(&mut Session::new(&model, 1).unwrap(), &request(text[..context - 4].to_vec(), 5));
            assert_eq!(reply.get_or_insert(own.clone()), &own, "{name} with {host:?}");
            device.set_memory_limit(usize::MAX);
            assert_close(&Session::new(&model, 1).unwrap().logits(&[&text]).unwrap().to_vec().unwrap(), &expected);
            splits.push([host.table_bytes, host.expert_bytes, host.layer_bytes].map(|bytes| bytes > 0));
            limit -= whole.weight_bytes / steps;
        };
        assert!(matches!(refusal, Error::TooLarge { offloaded: 1.., .. }), "{name}: {refusal}");
        assert!(splits.len() > 2, "{name}: {splits:?}");
        kinds.push(splits.into_iter().reduce(|a, b| [0, 1, 2].map(|kind| a[kind] | b[kind])).unwrap());
    }
    // Llama's table is its head too.
    assert_eq!(kinds[..2], [[true, true, true], [false, false, true]]);
}

#[test]
fn a_small_model_whose_scratch_does_not_fit_is_refused() {
    // The MLP's activations for a prefill chunk take many times the weights and the cache.
    let path = copy("llama");
    edit(&path, "config.json", json!({"intermediate_size": 2048}));
    let options = |limit| {
        let mut options = limited(2048, limit);
        options.random_weights = true;
        options
    };
    let plan = Model::plan(&path, &options(None)).unwrap();
    assert!(plan.scratch_bytes > 8 * (plan.weight_bytes + plan.cache_bytes), "{plan:?}");
    let outcome = Model::load(&path, &options(Some(5 * (plan.weight_bytes + plan.cache_bytes))));
    assert!(matches!(outcome, Err(Error::TooLarge { .. })));
    let mut any_context = options(Some(plan.total_bytes() / 3));
    any_context.context = None;
    assert!(Model::load(&path, &any_context).unwrap().context() < 2048);
    assert_fails(Model::plan(&path, &options(Some(12))), "0.01 KiB free; raise --gpu-memory");
    assert!(Model::load(&path, &options(Some(plan.total_bytes()))).is_ok());
}

#[test]
fn a_shortened_context_leaves_room_for_its_own_scratch() {
    // With this batch, weights are offloaded only for a context of 64, whose passes are shorter than a prefill chunk.
    let path = copy("llama");
    edit(&path, "config.json", json!({"intermediate_size": 2048}));
    let options = |context, limit| {
        let mut options = limited(1, limit);
        (options.context, options.batch, options.random_weights) = (context, 128, true);
        options
    };
    let needed = |context| Model::plan(&path, &options(Some(context), None)).unwrap().total_bytes();
    let limit = needed(2048) - 1;
    let context = Model::load(&path, &options(None, Some(limit))).unwrap().context();
    assert!((1024..2048).contains(&context) && needed(context) <= limit, "a context of {context} in {limit} bytes");
}

#[test]
fn the_plan_names_the_offloaded_weights_and_experts_go_before_layers() {
    let path = folder("qwen3.5-moe");
    let whole = Model::plan(&path, &limited(32, None)).unwrap();
    let limit = whole.total_bytes() - whole.weight_bytes / 20;
    let (plan, mut options) = (Model::plan(&path, &limited(32, Some(limit))).unwrap(), limited(32, Some(limit)));
    let host = plan.host_weights;
    assert!(plan.total_bytes() <= limit && host.expert_bytes > 0 && host.layer_bytes == 0, "{plan:?}");
    assert_eq!(Model::load(&path, &options).unwrap().host_weights(), host);
    options.random_weights = true;
    assert!(Model::load(&path, &options).unwrap().device().memory().peak as u64 <= limit);
}

#[test]
fn a_split_leaves_room_for_an_engine_that_drafts_and_reuses_prefixes() {
    // Wide enough that its weights outweigh the room.
    let (path, mut config) = (copy("qwen3.5-mtp"), read_json(&folder("qwen3.5-mtp/config.json")));
    config["text_config"]["hidden_size"] = 128.into();
    edit(&path, "config.json", config);
    let with_head = |limit| {
        let mut options = limited(16, limit);
        (options.draft, options.room_for_engine, options.random_weights) = (DraftKind::Auto, true, true);
        options
    };
    let requests = [0, 1].map(|seed| request(prompt(seed, 12), 4));
    let replies = |options: &LoadOptions| {
        let (model, mut own) = (Model::load(&path, options).unwrap(), EngineOptions::default());
        (own.max_sequences, own.draft) = (Some(1), Draft::Auto);
        let mut engine = Engine::new(&model, &own).unwrap();
        let replies: Vec<_> = run(&mut engine, &requests).iter().map(|reply| tokens(reply)).collect();
        assert!(engine.stats().drafted_tokens > 0);
        (replies, model.host_weights().total_bytes() > 0, model.device().memory().peak as u64)
    };
    let (expected, is_split, peak) = replies(&with_head(None));
    let (found, is_split_now, _) = replies(&with_head(Some(peak - 1)));
    assert_eq!((found, is_split, is_split_now), (expected, false, true));
}

#[test]
fn the_plan_covers_passes_that_mix_prefill_and_decode() {
    let mut options = limited(130, None);
    options.batch = 3;
    let (plan, model) =
        (Model::plan(folder("gemma4"), &options).unwrap(), Model::load(folder("gemma4"), &options).unwrap());
    let mut own = EngineOptions::default();
    (own.max_sequences, own.cache_bytes) = (Some(3), Some(1 << 20));
    let mut engine = Engine::new(&model, &own).unwrap();
    let before = model.device().memory().active;
    model.device().reset_peak();
    engine.add_group(vec![request(prompt(1, 2), 4), request(prompt(2, 2), 4)]).unwrap();
    engine.step().unwrap();
    engine.add(request(prompt(3, 129), 1)).unwrap();
    while !engine.is_idle() {
        engine.step().unwrap();
    }
    let used = (model.device().memory().peak - before) as u64;
    assert!(used <= plan.scratch_bytes, "{used} bytes, and {plan:?}");
}
