//! Checkpoints as they are found: odd but valid ones load, and broken ones get an error that names the cause.

use std::fs;

use ferrofuse_lm::{Error, Model, Result, Session};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::fixtures::{self, assert_close, assert_fails, copy, edit, in_f32, read_json};

fn load(folder: &TempDir) -> Result<Model> {
    Model::load(folder, &in_f32())
}

fn load_with(name: &str, fields: Value) -> Result<Model> {
    let folder = copy(name);
    edit(&folder, "config.json", fields);
    load(&folder)
}

#[track_caller]
fn assert_is(name: &str, model: Result<Model>) {
    let (tokens, expected) = fixtures::reference(name);
    assert_close(&Session::new(&model.unwrap(), 1).unwrap().logits(&[&tokens]).unwrap().to_vec().unwrap(), &expected);
}

#[test]
fn a_mistral_config_may_list_the_layers_that_slide() {
    let listing = |kind: &str| load_with("mistral", json!({"layer_types": [kind, kind]}));
    assert_is("mistral", listing("sliding_attention"));
    let logits = |model: Result<Model>| {
        let mut session = Session::new(&model.unwrap(), 1).unwrap();
        session.logits(&[&fixtures::reference("mistral").0]).unwrap().to_vec::<f32>().unwrap()
    };
    assert_close(&logits(listing("full_attention")), &logits(load_with("mistral", json!({"sliding_window": null}))));
}

#[test]
fn a_missing_or_misshapen_tensor_is_named() {
    assert_fails(load_with("llama", json!({"tie_word_embeddings": false})), "`lm_head.weight` is missing");
    assert_fails(load_with("llama", json!({"intermediate_size": 28})), "model.layers.0.mlp.gate_proj.weight");
}

#[test]
fn a_config_with_too_few_layers_is_refused() {
    assert_fails(load_with("llama", json!({"num_hidden_layers": 1})), "model.layers.1.");
}

#[test]
fn a_missing_or_short_shard_is_named() {
    let folder = copy("chat");
    let name = "model-00001-of-00002.safetensors";
    let shard = folder.path().join(name);
    let bytes = fs::read(&shard).unwrap();
    for kept in [bytes.len() - 1, 20, 0] {
        fs::write(&shard, &bytes[..kept]).unwrap();
        assert_fails(load(&folder), name);
    }
    fs::remove_file(&shard).unwrap();
    assert_fails(load(&folder), name);
}

#[test]
fn only_the_shards_in_the_index_are_read() {
    let folder = copy("chat");
    fs::write(folder.path().join("consolidated.safetensors"), "not a model").unwrap();
    assert_eq!(load(&folder).unwrap().weight_bytes(), fixtures::model("chat").weight_bytes());

    edit(&folder, "model.safetensors.index.json", json!({"weight_map": {"x": "../elsewhere.safetensors"}}));
    assert_fails(load(&folder), "is not a file in this folder");
}

#[test]
fn a_bad_field_is_named() {
    let cases = [
        ("llama", "hidden_size", json!(0)),
        ("llama", "hidden_size", json!(null)),
        ("llama", "vocab_size", json!(-3)),
        ("llama", "head_dim", json!("six")),
        ("llama", "head_dim", json!(7)),
        ("llama", "num_key_value_heads", json!(3)),
        ("llama", "num_hidden_layers", json!(1_000_000)),
        ("llama", "rms_norm_eps", json!(-1)),
        ("llama", "hidden_act", json!("xielu")),
        ("mistral", "sliding_window", json!(0)),
        ("qwen3-moe", "num_experts_per_tok", json!(6)),
        ("qwen3.5-moe", "linear_num_key_heads", json!(3)),
        ("qwen3.5-moe", "layer_types", json!(["linear_attention"])),
    ];
    for (name, field, value) in cases {
        assert_fails(load_with(name, json!({field: value})), &format!("`{field}`"));
    }
    assert_fails(load_with("llama", json!({"head_dim": null, "hidden_size": 21})), "`num_attention_heads` is 4");
    assert_fails(load_with("llama", json!({"model_type": "t5"})), "`t5` is not supported; these are: ");
}

#[test]
fn a_config_may_have_a_byte_order_mark() {
    let folder = copy("llama");
    let path = folder.path().join("config.json");
    let text = format!("\u{feff}{}", fs::read_to_string(&path).unwrap().replace('\n', "\r\n"));
    for bytes in [text.clone().into_bytes(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
        fs::write(&path, bytes).unwrap();
        assert_is("llama", load(&folder));
    }
}

#[test]
fn every_spelling_of_the_rope_scaling_is_read() {
    let parameters = read_json(&fixtures::folder("llama/config.json"))["rope_parameters"].clone();
    for key in ["type", "rope_type"] {
        let mut scaling = parameters.as_object().unwrap().clone();
        let (kind, theta) = (scaling.remove("rope_type").unwrap(), scaling.remove("rope_theta"));
        scaling.insert(key.to_owned(), kind);
        for overridden in [json!(null), json!({"rope_type": "default"})] {
            let fields = json!({"rope_parameters": overridden, "rope_scaling": scaling, "rope_theta": theta});
            assert_is("llama", load_with("llama", fields));
        }
    }
    assert_fails(load_with("llama", json!({"rope_parameters": {"rope_type": "spiral"}})), "spiral");
}

#[test]
fn a_run_that_cannot_fit_is_refused_with_the_context_that_would() {
    let mut options = in_f32();
    (options.context, options.batch) = (Some(1 << 30), 64);
    let outcome = Model::load(fixtures::folder("llama"), &options);
    assert!(matches!(outcome, Err(Error::TooLarge { fits: Some(1000..), .. })));

    // With the stored weights, their shapes would be refused first.
    let (huge, mut options) = (copy("llama"), in_f32());
    edit(&huge, "config.json", json!({"hidden_size": 1 << 20, "intermediate_size": 1 << 20}));
    options.random_weights = true;
    assert!(matches!(Model::load(&huge, &options), Err(Error::TooLarge { fits: None, .. })));
}
