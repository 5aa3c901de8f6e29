//! Which commit and which files an id means.

use ferrofuse_lm::hub::{Hub, HubOptions};
use ferrofuse_lm::{LoadOptions, Model};

use super::mock::{COMMIT, Fault, Files, MODEL, files};
use super::{Machine, NEWER, assert_replies, edited};
use crate::run::{assert_fails, json, text};

/// The chat model with a template that fails, so that a run shows which commit it has.
fn other_commit() -> Files {
    let mut files = files("chat");
    files.insert("chat_template.jinja".to_owned(), b"{{ raise_exception('the other commit') }}".to_vec());
    files
}

#[test]
fn a_revision_is_a_branch_a_commit_or_part_of_a_url() {
    let machine = Machine::serving(other_commit());
    machine.hub.push("refs/pr/1", NEWER, files("chat"));
    for revision in ["refs/pr/1", NEWER, &NEWER[..8]] {
        assert_replies(machine.ask(MODEL).args(["--revision", revision]));
    }
    assert_replies(machine.ask("https://huggingface.co/tiny/chat/tree/refs%2Fpr%2F1").env("HF_HUB_OFFLINE", "1"));
    assert_fails(&mut machine.ask("hf.co/tiny/chat"), 1, "the other commit");
    assert_eq!(machine.cached_weights(), 2);

    assert_fails(machine.ask(MODEL).arg("--revision=v9"), 1, "no such branch, tag or commit");
    assert_fails(machine.ask(MODEL).arg("--revision=../main"), 2, "not the name of a branch");
    assert_fails(machine.ask("hf.co/tiny/chat/tree/v1").arg("--revision=v2"), 2, "names the revision v1");
    assert_fails(machine.ask("chat").arg("--revision=main"), 2, "is a path");
}

#[test]
fn only_a_pull_that_succeeds_moves_to_a_newer_commit() {
    let machine = Machine::new();
    assert_replies(&mut machine.ask(MODEL));
    machine.hub.push("main", &"f".repeat(40), edited("config.json", "\"llama\"", "\"no_such_family\""));
    assert_fails(&mut machine.run("pull MODEL"), 1, "no_such_family");
    machine.hub.push("main", NEWER, other_commit());
    machine.hub.set_faults(|request| request.path.ends_with(".jinja").then_some(Fault::Damaged));
    assert_fails(&mut machine.run("pull MODEL"), 1, "chat_template.jinja");
    assert_fails(machine.run("pull MODEL").env("HF_HUB_OFFLINE", "1"), 1, "HF_HUB_OFFLINE");
    assert_replies(&mut machine.ask(MODEL));

    machine.hub.set_faults(|_| None);
    machine.hub.take_requests();
    assert!(text(&mut machine.run("pull MODEL")).trim_end().ends_with(NEWER));
    assert!(cfg!(windows) || !machine.hub.take_requests().iter().any(|request| request.path.contains(".safetensors")));
    assert_fails(&mut machine.ask(MODEL), 1, "the other commit");
    assert_replies(machine.ask(MODEL).args(["--revision", COMMIT]).env("HF_HUB_OFFLINE", "1"));
}

#[test]
fn a_tag_picks_a_gguf_file_with_all_its_parts() {
    let machine =
        Machine::serving(files("gguf").into_iter().map(|(name, bytes)| (format!("a b/{name}"), bytes)).collect());
    assert_fails(&mut machine.ask("tiny/chat:F16"), 1, "its tags are BF16, Q8_0, sentencepiece");
    assert_replies(&mut machine.ask("hf.co/tiny/chat:bf16"));
    assert_eq!(machine.cached_weights(), 2);
    let url = "https://huggingface.co/tiny/chat/blob/main/a%20b/chat-BF16-00002-of-00002.gguf";
    assert_replies(machine.ask(url).env("HF_HUB_OFFLINE", "1"));
}

#[test]
fn the_default_gguf_file_does_not_depend_on_what_is_cached() {
    let renamed = |(name, bytes): (String, Vec<u8>)| (name.replace("BF16", "Q4_K_M"), bytes);
    let machine = Machine::serving(files("gguf").into_iter().map(renamed).collect());
    json(&mut machine.run("bench MODEL:Q8_0 --prompt-tokens 2 --new-tokens 2 --runs 1"));
    assert_fails(machine.ask(MODEL).env("HF_HUB_OFFLINE", "1"), 1, "Q4_K_M-00001-of-00002.gguf is not in the cache");
    assert_replies(&mut machine.ask(MODEL));
}

#[test]
fn a_pull_keeps_the_other_files_that_did_not_change() {
    let machine = Machine::serving(files("gguf"));
    text(&mut machine.run("pull MODEL:BF16"));
    machine.hub.push("main", NEWER, files("gguf"));
    text(&mut machine.run("pull MODEL:Q8_0"));
    assert_replies(machine.ask("tiny/chat:BF16").env("HF_HUB_OFFLINE", "1"));
}

#[test]
fn an_adapter_beside_the_weights_is_not_passed_over() {
    let machine = Machine::serving(files("adapters/llama").into_iter().chain(files("llama")).collect());
    let logits = |model: &str, adapter: &[&str]| {
        let out = machine.home.path().join("logits.npy");
        text(machine.run(&format!("logits {model} --tokens 1,2,3 --out")).arg(&out).args(adapter));
        std::fs::read(out).unwrap()
    };
    assert_fails(&mut machine.run("pull MODEL"), 1, "both a model and an adapter");
    let with_adapter = logits(MODEL, &["--adapter", machine.snapshot().to_str().unwrap()]);
    assert_eq!(with_adapter, logits("llama", &["--adapter", "adapters/llama"]));
    assert_ne!(with_adapter, logits("llama", &[]));
}

#[test]
fn text_files_are_fetched_when_a_command_needs_them() {
    let (mut files, template) = (files("chat"), "additional_chat_templates/tool_use.jinja");
    files.insert(template.to_owned(), files["chat_template.jinja"].clone());
    files.insert("onnx/tokenizer.json".to_owned(), files["tokenizer.json"].clone());
    let machine = Machine::serving(files);
    json(&mut machine.run("bench MODEL --prompt-tokens 2 --new-tokens 2 --runs 1"));
    assert_fails(machine.ask(MODEL).env("HF_HUB_OFFLINE", "1"), 1, "is not in the cache");
    assert_replies(&mut machine.ask(MODEL));
    text(&mut machine.run("pull MODEL"));
    assert!(machine.snapshot().join(template).is_file() && !machine.snapshot().join("onnx").exists());
}

#[test]
fn a_program_loads_by_id() {
    let machine = Machine::new();
    let (mut options, load) = (HubOptions::new(machine.home.path().join("hub")), LoadOptions::default());
    options.endpoint = machine.hub.url.clone();
    let path = Hub::new(options).fetch(&MODEL.parse().unwrap(), &load).unwrap();
    assert_eq!(path, machine.snapshot());
    Model::load(path, &load).unwrap();
}

#[test]
fn an_mmproj_file_is_fetched_for_the_first_image_and_goes_with_its_model() {
    let mut files = files("qwen3.5-vision-gguf");
    files.insert("mmproj-Q8_0.gguf".to_owned(), Vec::new());
    let (machine, options) = (Machine::serving(files), "--dtype f32 --max-tokens 4 --image-tokens 50 -p What?");
    text(&mut machine.run(&format!("generate MODEL {options}")));
    assert_eq!(machine.cached_weights(), 1);
    let reply = |model: &str| json(&mut machine.run(&format!("generate {model} {options} --image images/rgb.png")));
    assert_eq!(reply("MODEL"), reply("qwen3.5-vision"));
    assert_eq!((machine.cached_weights(), text(&mut machine.run("list")).matches(MODEL).count()), (2, 1));
    text(&mut machine.run("remove MODEL:BF16"));
    assert_eq!(machine.cached_weights(), 0);
}
