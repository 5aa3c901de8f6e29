//! Steps, checkpoints and the adapter that a run leaves.

use std::fs;
use std::path::Path;

use ferrofuse::{DType, s};
use ferrofuse_lm::finetune::{Dataset, Existing, RunFolder, Settings, Trainer};
use ferrofuse_lm::{LoadOptions, Model, Result};
use serde_json::json;
use tempfile::TempDir;

use super::{PLAIN, base, load_for};
use crate::fixtures::{
    assert_close, assert_fails, copy, edit, edit_tensor, folder, in_f32, model, read_json, reference,
};

/// The start of a model's reference tokens as an example, once for each length.
fn prefixes(name: &str, lengths: &[usize]) -> Dataset {
    let tokens = reference(name).0;
    let lines: Vec<String> = lengths.iter().map(|&length| json!({"input_ids": tokens[..length]}).to_string()).collect();
    load_for(&folder(name), lines.join("\n")).unwrap()
}

/// The loss of a row of logits, given the token that follows.
fn surprise((row, &next): (&[f32], &u32)) -> f32 {
    row.iter().map(|x| x.exp()).sum::<f32>().ln() - row[next as usize]
}

fn quick(batch: usize) -> Settings {
    let mut settings = Settings::default();
    (settings.batch, settings.learning_rate) = (batch, 0.01);
    settings
}

#[test]
fn the_first_loss_follows_from_transformers_logits_whatever_the_padding() {
    let others = [
        "mixtral",
        "ministral3",
        "phi3",
        "qwen3-next",
        "qwen4",
        "qwen4-moe",
        "qwen4-exp",
        "lfm2",
        "lfm2-moe",
        "lfm3",
        "glm4-moe-lite",
        "inkling2",
    ];
    for name in ["llama", "qwen3.5", "qwen3.5-moe", "gemma4-moe", "gpt-oss", "gpt2"].into_iter().chain(others) {
        let (model, (tokens, logits), lengths) = (model(name), reference(name), [5, 40]);
        let each: Vec<f32> = logits.chunks(model.vocabulary()).zip(&tokens[1..]).map(surprise).collect();
        let counted: Vec<f32> = lengths.iter().flat_map(|length| &each[..length - 1]).copied().collect();

        let mut trainer = Trainer::new(&model, prefixes(name, &lengths), &quick(2)).unwrap();
        let losses: Vec<f32> = (0..12).map(|_| trainer.step().unwrap().loss).collect();
        assert_close(&losses[..1], &[counted.iter().sum::<f32>() / counted.len() as f32]);
        assert!(losses[11] < 0.8 * losses[0], "{name}: {losses:?}");
    }
}

/// With random weights, its loss jumps whenever a token changes experts, so only small steps are sure to lower it.
#[test]
fn a_model_with_a_loop_starts_at_transformers_loss_and_descends() {
    let (model, (tokens, logits), mut settings) = (model("inkling2-loop"), reference("inkling2-loop"), quick(1));
    settings.learning_rate = 1e-5;
    let mut trainer = Trainer::new(&model, prefixes("inkling2-loop", &[20]), &settings).unwrap();
    let losses: Vec<f32> = (0..3).map(|_| trainer.step().unwrap().loss).collect();
    let each = logits.chunks(model.vocabulary()).zip(&tokens[1..20]).map(surprise);
    assert_close(&losses[..1], &[each.sum::<f32>() / 19.0]);
    assert!(losses.is_sorted_by(|before, after| after < before), "{losses:?}");
}

#[test]
fn half_and_quantised_models_learn() {
    let wide = copy("llama");
    edit(&wide, "config.json", json!({"hidden_size": 64, "intermediate_size": 64}));
    for (dtype, bits) in [(DType::BF16, None), (DType::F16, None), (DType::BF16, Some(4))] {
        let mut options = LoadOptions::default();
        (options.dtype, options.bits, options.random_weights) = (Some(dtype), bits, true);
        let model = Model::load(wide.path(), &options).unwrap();
        let mut trainer = Trainer::new(&model, prefixes("llama", &[16]), &quick(1)).unwrap();
        let losses: Vec<f32> = (0..20).map(|_| trainer.step().unwrap().loss).collect();
        assert!(losses[19] < 0.5 * losses[0], "{dtype} {bits:?}: {losses:?}");
    }
}

#[test]
fn a_saved_adapter_gives_the_loss_that_training_had_reached() {
    let (mut options, out) = (in_f32(), TempDir::new().unwrap());
    options.adapter = Some(folder("adapters/llama"));
    let start = |options: &LoadOptions| {
        Trainer::new(&Model::load(folder("llama"), options).unwrap(), prefixes("llama", &[16]), &quick(1)).unwrap()
    };
    let mut trainer = start(&options);
    let run = RunFolder::open(out.path(), Existing::Refuse, &mut trainer).unwrap();
    assert_fails(RunFolder::open(out.path(), Existing::Overwrite, &mut trainer), "another run is using");
    trainer.step().unwrap();
    run.save(&trainer, "llama").unwrap();
    options.adapter = Some(out.path().to_owned());
    assert_close(&[start(&options).step().unwrap().loss], &[trainer.step().unwrap().loss]);
}

/// Makes one more step on `data` in the folder `out`, and saves it.
fn train(base: &Path, data: &str, out: &Path, existing: Existing) -> Result<usize> {
    let mut trainer = Trainer::new(&Model::load(base, &in_f32())?, load_for(base, data)?, &quick(1))?;
    let run = RunFolder::open(out, existing, &mut trainer)?;
    trainer.step()?;
    run.save(&trainer, "base").map(|()| trainer.history().losses.len())
}

#[test]
fn an_adapter_for_a_nested_gemma_has_the_names_of_pefts_own() {
    let out = TempDir::new().unwrap();
    train(&folder("gemma4-small"), r#"{"input_ids": [5, 6, 7]}"#, out.path(), Existing::Refuse).unwrap();
    let names = |adapter: &Path| -> Vec<String> {
        let factors = ferrofuse::io::load_safetensors(adapter.join("adapter_model.safetensors")).unwrap();
        factors.into_keys().filter(|name| name.contains(".layers.")).collect()
    };
    assert_eq!(names(out.path()), names(&folder("adapters/gemma4-small")));
    let mut options = in_f32();
    options.adapter = Some(out.path().to_owned());
    Model::load(folder("gemma4-small"), &options).unwrap();
}

#[test]
fn a_run_is_resumed_only_on_the_same_weights_and_config() {
    let out = TempDir::new().unwrap();
    let resume = |base: &TempDir| train(base.path(), r#"{"input_ids": [5, 6, 7]}"#, out.path(), Existing::Resume);
    let configured = |fields| {
        let base = copy("llama");
        edit(&base, "config.json", fields);
        base
    };
    assert_eq!(resume(&copy("llama")).unwrap(), 1);
    assert_eq!(resume(&configured(json!({"transformers_version": "9", "use_cache": false, "new": null}))).unwrap(), 2);
    assert_fails(resume(&configured(json!({"rms_norm_eps": 0.5}))), "for the base's `rms_norm_eps`, not 0.5");
    assert_fails(resume(&configured(json!({"rope_scaling": {"type": "linear", "factor": 2}}))), "`rope_scaling`");

    let changed = copy("llama");
    let weights = changed.path().join("model.safetensors");
    edit_tensor(&weights, "model.embed_tokens.weight", |table| table.slice_update(s![-1, -1], 3.0));
    assert_fails(resume(&changed), "`model` had other weights");
}

#[test]
fn an_adapter_names_the_end_token_that_its_base_lacks() {
    let (out, row) = (TempDir::new().unwrap(), r#"{"prompt": "Q", "completion": "A"}"#);
    let (unstopped, config) = (base(&PLAIN.replace("</s>", "<turn>")), out.path().join("generation_config.json"));
    edit(&unstopped, "generation_config.json", json!({"do_sample": true, "temperature": 0.5}));
    train(unstopped.path(), row, out.path(), Existing::Refuse).unwrap();
    assert_eq!(read_json(&config), json!({"do_sample": true, "temperature": 0.5, "eos_token_id": [1, 2]}));

    // What the run before left must not stop the replies of one that replaces it.
    train(base(PLAIN).path(), row, out.path(), Existing::Overwrite).unwrap();
    assert!(!config.exists());
}

#[test]
fn text_files_that_are_no_adapters_are_never_replaced() {
    let (out, row) = (TempDir::new().unwrap(), r#"{"prompt": "Q", "completion": "A"}"#);
    fs::write(out.path().join("chat_template.jinja"), "Mine").unwrap();
    assert_fails(train(&folder("chat"), row, out.path(), Existing::Overwrite), "it holds chat_template.jinja");

    let own = base(PLAIN);
    assert_fails(train(own.path(), row, own.path(), Existing::Overwrite), "it holds a model");
}

#[test]
fn a_run_in_its_models_folder_resumes_and_leaves_the_model_as_it_is() {
    let (out, row) = (TempDir::new().unwrap(), r#"{"prompt": "Q", "completion": "A"}"#);
    let (own, config) = (base(&PLAIN.replace("</s>", "<turn>")), json!({"eos_token_id": 1}));
    edit(&own, "generation_config.json", config.clone());
    train(own.path(), row, out.path(), Existing::Refuse).unwrap();
    for name in ["training_state.safetensors", "adapter_model.safetensors", "adapter_config.json"] {
        fs::copy(out.path().join(name), own.path().join(name)).unwrap();
    }
    assert_eq!(train(own.path(), row, own.path(), Existing::Resume).unwrap(), 2);
    assert_eq!(read_json(&own.path().join("generation_config.json")), config);
    assert_fails(train(own.path(), row, own.path(), Existing::Overwrite), "it holds a model");
}
