//! Adapters and their gradients against PEFT's, which `scripts/make_adapter_fixtures.py` records.

use std::fs;
use std::path::Path;

use ferrofuse::{Array, io, value_and_grad};
use ferrofuse_lm::{ChatOptions, Generator, LoadOptions, Message, Model, Session, convert};
use ferrofuse_nn::{Module, Parameters};
use serde_json::json;
use tempfile::TempDir;

use crate::fixtures::{
    self, assert_close, assert_fails, copy, edit, edit_tensor, folder, in_f32, logits_of, reference, unwatched,
};

/// The last two adapters have factors for the head, which the last model ties to its embedding.
const MODELS: [&str; 8] = ["llama", "qwen3.5", "gemma4-small", "gemma4-moe", "gpt-oss", "gpt2", "qwen3", "qwen3.5-moe"];
const WEIGHTS: &str = "adapter_model.safetensors";
const SAVED_HEAD: &str = "base_model.model.lm_head.base_layer.weight";
const SHORT_NAMES: [&str; 7] = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"];
/// The tokens that the loss does not count.
const PROMPT: usize = 9;

fn with_adapter(adapter: &Path) -> LoadOptions {
    let mut options = in_f32();
    options.adapter = Some(adapter.to_owned());
    options
}

/// The options that load a model's adapter, and what PEFT makes of the two.
fn case(name: &str) -> (LoadOptions, Parameters) {
    let adapter = folder("adapters").join(name);
    (with_adapter(&adapter), io::load_safetensors(adapter.join("expected.safetensors")).unwrap())
}

fn values(array: &Array) -> Vec<f32> {
    array.to_vec().unwrap()
}

#[test]
fn logits_equal_pefts_beside_the_weights_and_merged_into_them() {
    for name in MODELS {
        let ((options, expected), (tokens, _), merged) = (case(name), reference(name), TempDir::new().unwrap());
        convert(folder(name), merged.path(), &options, unwatched).unwrap();
        for model in [Model::load(folder(name), &options), Model::load(merged.path(), &in_f32())] {
            let mut session = Session::new(&model.unwrap(), 1).unwrap();
            let passes = tokens.chunks(tokens.len() - 1).flat_map(|pass| values(&session.logits(&[pass]).unwrap()));
            assert_close(&passes.collect::<Vec<_>>(), &values(&expected["logits"]));
        }
    }
}

#[test]
fn the_head_is_the_adapters_own_if_it_has_one_and_else_the_models() {
    for name in ["qwen3", "qwen3.5-moe"] {
        let (adapter, expected) = (copy(&format!("adapters/{name}")), case(name).1);
        let logits = || {
            let model = Model::load(folder(name), &with_adapter(adapter.path())).unwrap();
            values(&Session::new(&model, 1).unwrap().logits(&[&reference(name).0]).unwrap())
        };
        for tensor in [SAVED_HEAD, "base_model.model.lm_head.lora_B.weight"] {
            edit_tensor(&adapter.path().join(WEIGHTS), tensor, |weight| weight * 2.0);
        }
        assert_close(&logits(), &values(&(&expected["logits"] * 2.0)));

        let mut tensors = io::load_safetensors(folder("adapters").join(name).join(WEIGHTS)).unwrap();
        assert!(tensors.remove(SAVED_HEAD).is_some());
        io::save_safetensors(adapter.path().join(WEIGHTS), tensors).unwrap();
        assert_close(&logits(), &values(&expected["logits"]));
    }
}

#[test]
fn gradients_equal_pefts() {
    for (name, recompute) in MODELS.into_iter().flat_map(|name| [(name, false), (name, true)]) {
        let (options, expected) = case(name);
        let model = Model::load(folder(name), &options).unwrap();
        let tokens: Vec<i32> = reference(name).0.into_iter().map(|token| token as i32).collect();
        let mut targets = [&tokens[1..], &[-1]].concat();
        targets[..PROMPT - 1].fill(-1);
        let [tokens, targets] = [tokens, targets].map(|ids| Array::from_slice(&ids, &[1, ids.len()]));

        let mut factors = model.decoder().trainable();
        factors.retain(|name, _| name.contains(".lora_"));
        let loss = |factors: &Parameters| model.decoder().with(factors).loss(&tokens, &targets, recompute);
        let (loss, gradients) = value_and_grad(loss)(&factors);
        ferrofuse::eval(&(&loss, &gradients)).unwrap();
        assert_close(&values(&loss), &values(&expected["loss"]));
        assert_eq!(gradients.len(), expected.len() - 2);
        for (factor, gradient) in &gradients {
            let error = fixtures::relative_error(&values(gradient), &values(&expected[factor]));
            assert!(error < 1e-4, "{name}: the gradient of {factor} is off by {error:e}");
        }
    }
}

#[test]
fn an_adapter_that_would_run_wrongly_is_refused() {
    let changes = [
        (json!({"use_dora": true}), "`use_dora` is true"),
        (json!({"peft_type": "IA3"}), "`peft_type`"),
        (json!({"init_lora_weights": "pissa_niter_4"}), "`init_lora_weights`"),
        (json!({"init_lora_weights": "astra"}), "\"astra\""),
        (json!({"init_lora_weights": "not-yet-invented"}), "`init_lora_weights`"),
        (json!({"kasa_config": {"beta": 0.1}}), "`kasa_config`"),
        (json!({"use_what_comes_next": true}), "`use_what_comes_next`"),
        (json!({"r": 4}), "rank 3, but `r` in adapter_config.json is 4"),
        (json!({"target_modules": ["q_proj"]}), "leaves it out"),
        (json!({"target_modules": ".*_proj", "exclude_modules": ["down_proj"]}), "leaves it out"),
        (json!({"target_modules": "proj"}), "leaves it out"),
        (json!({"target_modules": SHORT_NAMES, "layers_to_transform": 0}), "`model.layers.1."),
        (json!({"lora_alpha": null}), "adapter_config.json: `lora_alpha` is missing"),
        (json!({"alpha_pattern": {"(": 1}}), "`alpha_pattern`"),
        (json!({"peft_type": null, "lora_parameters": {"rank": 8}}), "mlx_lm.fuse"),
    ];
    for (fields, mention) in changes {
        let adapter = copy("adapters/llama");
        edit(&adapter, "adapter_config.json", fields);
        assert_fails(Model::load(folder("llama"), &with_adapter(adapter.path())), mention);
    }
    assert_fails(Model::load(folder("llama"), &case("qwen3.5").0), "adapter_model.safetensors");
    assert_fails(Model::load(folder("llama"), &with_adapter(&folder("llama"))), "adapter_config.json");
}

#[test]
fn settings_that_change_nothing_in_peft_change_nothing_here() {
    let (tokens, expected) = (reference("llama").0, values(&case("llama").1["logits"]));
    for fields in [
        json!({"init_lora_weights": "Gaussian", "use_what_comes_next": false, "lora_dropout": 0.1, "bias": "all"}),
        json!({"init_lora_weights": "eva", "eva_config": {"rho": 2.0}, "target_modules": "all-linear"}),
        json!({"target_modules": "(?!.*visual).*_proj", "exclude_modules": "lm_head"}),
        json!({"target_modules": SHORT_NAMES, "layers_to_transform": [0, 1]}),
        json!({"unsloth_training_method": "qlora", "merge_weights": true, "enable_lora": null}),
    ] {
        let adapter = copy("adapters/llama");
        edit(&adapter, "adapter_config.json", fields);
        assert_close(&logits_of(folder("llama"), &with_adapter(adapter.path()), &tokens), &expected);
    }
}

#[test]
fn patterns_match_the_names_in_the_adapters_file() {
    let (adapter, tokens) = (copy("adapters/qwen3.5"), reference("qwen3.5").0);
    let factors = io::load_safetensors(adapter.path().join(WEIGHTS)).unwrap().into_iter();
    let nested = factors.map(|(name, factor)| (name.replace(".layers.", ".language_model.layers."), factor));
    io::save_safetensors(adapter.path().join(WEIGHTS), nested).unwrap();
    let alpha = fixtures::read_json(&adapter.path().join("adapter_config.json"))["lora_alpha"].clone();
    edit(
        &adapter,
        "adapter_config.json",
        json!({"lora_alpha": 0, "alpha_pattern": {r"model\.language_model\..*": alpha}}),
    );
    let logits = logits_of(folder("qwen3.5"), &with_adapter(adapter.path()), &tokens);
    assert_close(&logits, &values(&case("qwen3.5").1["logits"]));
}

#[test]
fn an_adapter_in_the_models_own_folder_is_applied_only_if_it_is_named() {
    let (model, merged) = (copy("llama"), TempDir::new().unwrap());
    for name in [WEIGHTS, "adapter_config.json"] {
        fs::copy(folder("adapters/llama").join(name), model.path().join(name)).unwrap();
    }
    assert_fails(Model::load(&model, &in_f32()), "both a model and an adapter");
    convert(&model, &merged, &with_adapter(model.path()), unwatched).unwrap();
    for (path, options) in [(&model, with_adapter(model.path())), (&merged, in_f32())] {
        assert_close(&logits_of(path, &options, &reference("llama").0), &values(&case("llama").1["logits"]));
    }
    assert_fails(Model::load(folder("adapters/llama"), &in_f32()), "it holds an adapter");

    // The weights beside a training run are its base.
    fs::write(model.path().join("training_state.safetensors"), "").unwrap();
    assert_close(&logits_of(&model, &in_f32(), &reference("llama").0), &reference("llama").1);
}

#[test]
fn an_adapter_brings_its_own_template_tokenizer_and_end_tokens() {
    let adapter = copy("adapters/llama");
    let tokenizer = fs::read_to_string(folder("chat/tokenizer.json")).unwrap().replace("<turn>", "<stop>");
    fs::write(adapter.path().join("tokenizer.json"), tokenizer).unwrap();
    edit(&adapter, "tokenizer_config.json", json!({"eos_token": "<stop>", "chat_template": "the{{ eos_token }}"}));
    edit(&adapter, "generation_config.json", json!({"eos_token_id": 7, "do_sample": true, "top_k": 3}));
    for base in ["chat", "gguf-joined/chat-BF16.gguf"] {
        let (options, merged) = (with_adapter(adapter.path()), TempDir::new().unwrap());
        convert(folder(base), &merged, &options, unwatched).unwrap();
        for generator in [Generator::load(folder(base), &options).unwrap(), fixtures::generator(&merged)] {
            assert_eq!(generator.chat_prompt(&[Message::user("")], &ChatOptions::default()).unwrap(), [260, 2]);
            let defaults = generator.default_options();
            assert_eq!((defaults.end_tokens, defaults.sampling.top_k), (vec![7, 1, 2], 3));
        }
        assert_eq!(
            fixtures::read_json(&merged.path().join("generation_config.json"))["eos_token_id"],
            json!([7, 1, 2])
        );
    }

    // One that has a tokenizer and no template leaves the model's.
    edit(&adapter, "tokenizer_config.json", json!({"eos_token": "</s>", "chat_template": null}));
    let generator = Generator::load(folder("chat"), &with_adapter(adapter.path())).unwrap();
    let render = |generator: &Generator| generator.template().render(&[Message::user("?")], &ChatOptions::default());
    let base = fixtures::generator(folder("chat"));
    assert_eq!(render(&generator).unwrap(), render(&base).unwrap().replacen("<s>", "", 1));
}
