//! The kernels that a step launches, and those that a warm engine has yet to compile.

use ferrofuse::Device;
use ferrofuse_lm::{Engine, EngineOptions, Model, Sampling, Session};
use serde_json::json;

use crate::engine::{engine, prompt, request, run, run_one, tokens};
use crate::fixtures::{copy, in_f32, model, read_json};

/// The kernels of one step on the CPU, with so many layers of a kind.
fn kernels_of_a_step(family: &str, (layers, kind): (usize, &str), packed: bool) -> u64 {
    let folder = copy(family);
    let path = folder.path().join("config.json");
    let mut whole = read_json(&path);
    let config = if whole.get("text_config").is_some() { &mut whole["text_config"] } else { &mut whole };
    config["num_hidden_layers"] = json!(layers);
    config["layer_types"] = json!([vec!["full_attention"], vec![kind; layers - 1]].concat());
    config["mlp_layer_types"] = json!(vec!["sparse"; layers]);
    config["n_layers_per_attn_res_block"] = json!(6);
    if let Some(core) = config.get_mut("loop_config") {
        (core["core_start"], core["core_end"]) = (json!(1), json!(layers));
        config["n_layers_per_attn_res_block"] = json!(1);
    }
    config["ple_layer_ids"] = json!([]);
    // A multiple of the rotated key's size, as in real models.
    config["kv_lora_rank"] = json!(12);
    config["mlp_only_layers"] = json!([]);
    config["decoder_sparse_step"] = json!(1);
    // Sizes that are whole groups, so that every matrix can be packed.
    for size in ["hidden_size", "intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"] {
        config[size] = json!(64);
    }
    std::fs::write(path, whole.to_string()).unwrap();

    let (device, mut options) = (Device::cpu().new_stream(), in_f32());
    (options.device, options.random_weights) = (Some(device.clone()), true);
    (options.bits, options.group_size) = (packed.then_some(4), 32);
    let mut session = Session::new(&Model::load(folder.path(), &options).unwrap(), 1).unwrap();
    let mut launches = |tokens: usize| {
        let before = device.counters().launches;
        session.start(&[&[1, 2, 3]], &[Sampling::default()], tokens).unwrap();
        while session.next_tokens().unwrap().is_some() {}
        device.counters().launches - before
    };
    launches(8);
    launches(8) - launches(7)
}

#[test]
fn each_family_keeps_its_count_of_kernels_a_layer() {
    let expected = [
        ("llama", "full_attention", 5),
        ("qwen3", "full_attention", 5),
        ("qwen3-moe", "full_attention", 7),
        ("qwen3.5", "full_attention", 5),
        ("qwen3.5", "linear_attention", 5),
        ("qwen3.5-moe", "full_attention", 8),
        ("qwen3.5-moe", "linear_attention", 8),
        ("gemma3", "sliding_attention", 5),
        ("gemma4", "full_attention", 6),
        ("gemma4-moe", "full_attention", 10),
        ("gpt-oss", "full_attention", 7),
        ("gpt-oss", "sliding_attention", 7),
        ("mixtral", "full_attention", 7),
        ("ministral3", "full_attention", 5),
        // With LongRoPE on a part of each head.
        ("phi3", "full_attention", 11),
        ("qwen3-next", "linear_attention", 9),
        ("qwen3-next", "full_attention", 8),
        ("qwen4", "linear_attention", 11),
        ("qwen4", "full_attention", 23),
        ("qwen4-moe", "linear_attention", 14),
        ("qwen4-exp", "full_attention", 26),
        ("lfm2", "conv", 4),
        ("lfm2-moe", "conv", 6),
        ("lfm2", "full_attention", 5),
        ("lfm3", "conv", 5),
        ("lfm3", "sliding_attention", 5),
        ("inkling2", "hybrid_sliding", 11),
        ("inkling2", "hybrid", 16),
        // This layer runs three times, and is a block of its own for the attention over earlier blocks.
        ("inkling2-loop", "hybrid", 70),
        ("glm4-moe-lite", "full_attention", 13),
    ];
    let found = [false, true].map(|packed| {
        expected.map(|(family, kind, _)| {
            let [fewer, more] = [3, 4].map(|layers| kernels_of_a_step(family, (layers, kind), packed));
            (family, kind, more - fewer)
        })
    });
    assert_eq!(found, [expected; 2], "dense, and then packed");
}

#[test]
fn a_steady_step_launches_five_kernels_beside_its_layers_and_one_more_for_a_repetition_penalty() {
    let device = Device::cpu().new_stream();
    let mut session = Session::new(&device.scope(|| model("llama")), 1).unwrap();
    for (penalty, expected) in [(1.0, 5), (1.3, 6)] {
        let mut sampling = Sampling::default();
        sampling.repetition_penalty = penalty;
        session.start(&[&[1, 2, 3]], &[sampling], 40).unwrap();
        let mut launches_after = |tokens| {
            (0..tokens).for_each(|_| drop(session.next_tokens().unwrap()));
            device.counters().launches
        };
        let before = launches_after(4);
        assert_eq!(launches_after(20) - before, 20 * (2 * 5 + expected));
    }
}

#[test]
fn prompts_and_replies_share_one_pass() {
    let device = Device::cpu().new_stream();
    let model = device.scope(|| model("llama"));
    let launches_of_a_step = |lengths: &[u32]| {
        let mut engine = engine(&model, None);
        engine.add(request(vec![5, 6], 9)).unwrap();
        engine.step().unwrap();
        lengths.iter().for_each(|&length| _ = engine.add(request(prompt(length, length), 9)).unwrap());
        let before = device.counters().launches;
        engine.step().unwrap();
        assert_eq!(engine.step().unwrap().len(), 1 + lengths.len());
        device.counters().launches - before
    };
    assert_eq!(launches_of_a_step(&[3, 9, 20, 33]), launches_of_a_step(&[70]));
}

#[test]
#[ignore = "needs a GPU or software Vulkan"]
fn a_warm_engine_compiles_no_kernel_for_its_first_requests() {
    for name in ["qwen2", "qwen3.5"] {
        let (device, mut options) = (Device::named("wgpu"), EngineOptions::default());
        (options.cache_bytes, options.max_sequences) = (Some(8 << 20), Some(8));
        let mut warm = Engine::new(&device.scope(|| model(name)), &options).unwrap();
        warm.warm_up(&[Sampling::default()]).unwrap();
        assert_eq!((warm.stats().prompt_tokens, warm.is_idle()), (0, true));

        let compiled = device.counters().compilations;
        let mut requests = [5, 70, 300, 41].map(|length| request(prompt(length % 30, length), 4 + length as usize % 7));
        requests[1].sampling.temperature = 0.7;
        let alone = run_one(&mut warm, &request(prompt(7, 90), 5));
        let together = run(&mut warm, &requests);
        assert_eq!(device.counters().compilations, compiled, "{name}");

        let mut on_cpu = engine(&Device::cpu().scope(|| model(name)), None);
        assert_eq!(tokens(&alone), tokens(&run_one(&mut on_cpu, &request(prompt(7, 90), 5))), "{name}");
        assert_eq!(tokens(&together[2]), tokens(&run_one(&mut on_cpu, &requests[2])), "{name}");
    }
}
