//! The kernels that each family's layers take in a decode step.

use ferrofuse::Device;
use ferrofuse_lm::{Model, Sampling, Session};
use serde_json::json;

use crate::fixtures::{copy, in_f32, read_json};

/// The kernels of one step on the CPU, with so many layers of a kind.
fn kernels_of_a_step(family: &str, (layers, kind): (usize, &str), packed: bool) -> u64 {
    let folder = copy(family);
    let path = folder.path().join("config.json");
    let mut whole = read_json(&path);
    let config = if whole.get("text_config").is_some() { &mut whole["text_config"] } else { &mut whole };
    config["num_hidden_layers"] = json!(layers);
    config["layer_types"] = json!([vec!["full_attention"], vec![kind; layers - 1]].concat());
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
        ("qwen3.5", "linear_attention", 7),
        ("qwen3.5-moe", "full_attention", 8),
        ("qwen3.5-moe", "linear_attention", 10),
    ];
    for packed in [false, true] {
        let found = expected.map(|(family, kind, _)| {
            let [fewer, more] = [3, 4].map(|layers| kernels_of_a_step(family, (layers, kind), packed));
            (family, kind, more - fewer)
        });
        assert_eq!(found, expected, "packed: {packed}");
    }
}
