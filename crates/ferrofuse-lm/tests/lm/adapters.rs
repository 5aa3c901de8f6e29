//! Adapters and their gradients against PEFT's, which `scripts/make_adapter_fixtures.py` records.

use std::path::Path;

use ferrofuse::{Array, io, value_and_grad};
use ferrofuse_lm::{LoadOptions, Model, Session, convert};
use ferrofuse_nn::{Module, Parameters};
use serde_json::json;
use tempfile::TempDir;

use crate::fixtures::{assert_close, assert_fails, copy, edit, edit_tensor, folder, in_f32, reference, unwatched};

/// The last two adapters have factors for the head, which the last model ties to its embedding.
const MODELS: [&str; 4] = ["llama", "qwen3.5", "qwen3", "qwen3.5-moe"];
const WEIGHTS: &str = "adapter_model.safetensors";
const SAVED_HEAD: &str = "base_model.model.lm_head.base_layer.weight";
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
        gradients.iter().for_each(|(name, gradient)| assert_close(&values(gradient), &values(&expected[name])));
    }
}

#[test]
fn an_adapter_that_would_run_wrongly_is_refused() {
    let changes = [
        (json!({"use_dora": true}), "`use_dora` is true"),
        (json!({"peft_type": "IA3"}), "`peft_type`"),
        (json!({"init_lora_weights": "pissa_niter_4"}), "`init_lora_weights`"),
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
