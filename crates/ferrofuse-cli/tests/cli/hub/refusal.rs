//! A model that cannot run is refused before its weights are fetched.

use super::mock::{Files, MODEL, files};
use super::{Machine, assert_replies, edited, replace};
use crate::run::{assert_fails, ferrofuse, json, text};

#[track_caller]
fn assert_refused(files: Files, arguments: &str, mention: &str) {
    let machine = Machine::serving(files);
    assert_fails(&mut machine.run(arguments), 1, mention);
    assert_eq!(machine.cached_weights(), 0);
    assert!(
        !machine
            .hub
            .take_requests()
            .iter()
            .any(|request| request.is_get && request.path.starts_with("/storage/") && request.range.is_none())
    );
}

fn gguf_with(from: &[u8], to: &[u8]) -> Files {
    let mut files = files("gguf");
    replace(files.get_mut("hybrid-Q8_0.gguf").unwrap(), from, to);
    files
}

#[test]
fn by_its_type() {
    let machine = Machine::serving(edited("config.json", "\"llama\"", "\"no_such_family\""));
    assert_fails(&mut machine.ask(MODEL), 1, "no_such_family");
    assert!(!machine.hub.take_requests().iter().any(|request| request.path.contains(".safetensors")));
    assert_refused(gguf_with(b"qwen35", b"rwkv99"), "pull MODEL:Q8_0", "rwkv99");
}

#[test]
fn by_a_tensor() {
    let shard = "model-00002-of-00002.safetensors";
    assert_refused(edited(shard, "\"BF16\"", "\"I16\" "), "pull MODEL", "not floats");
    assert_refused(
        edited("config.json", "\"vocab_size\": ", "\"vocab_size\": 1"),
        "pull MODEL",
        "the config calls for",
    );

    // In the table of tensors a name is followed by the number of axes, their sizes and the type. 15 is Q8_K.
    let mut files = files("gguf");
    let (file, name) = (files.get_mut("hybrid-Q8_0.gguf").unwrap(), b"blk.0.ffn_gate_exps.weight");
    let axes = file.windows(name.len()).position(|window| window == name).unwrap() + name.len();
    let kind = axes + 4 + 8 * usize::from(file[axes]);
    file[kind] = 15;
    assert_refused(files, "pull MODEL:Q8_0", "tiny/chat");
}

#[test]
fn by_its_size_unless_it_need_not_run_here() {
    assert_refused(files("chat"), "generate MODEL --prompt hi --context 1000000000 --dtype f32", "of memory");
    assert_refused(files("gguf"), "pull MODEL:BF16 --context 1000000000 --dtype f32", "of memory");
    text(&mut Machine::new().run("pull MODEL --context 1000000000 --dtype f32 --any-size"));
}

#[test]
fn by_a_file_that_it_lacks() {
    let without = |part: &str| files("chat").into_iter().filter(|(name, _)| !name.contains(part)).collect::<Files>();
    assert_refused(without("00002-of"), "pull MODEL", "model-00002-of-00002.safetensors");
    assert_refused(without("safetensors"), "pull MODEL", "no weights in safetensors or GGUF files");
    assert_refused(without("tokenizer.json"), "pull MODEL", "tokenizer.json");
    json(&mut Machine::serving(without("tokenizer.json")).run("bench MODEL --prompt-tokens 2 --new-tokens 2 --runs 1"));
}

#[test]
fn a_refusal_is_not_remembered() {
    let machine = Machine::serving(edited("config.json", "\"llama\"", "\"no_such_family\""));
    assert_fails(&mut machine.ask(MODEL), 1, "no_such_family");
    machine.hub.push("main", super::NEWER, files("chat"));
    assert_replies(&mut machine.ask(MODEL));
}

#[test]
fn a_plan_needs_no_weights() {
    let machine = Machine::serving(files("chat").into_iter().chain(files("gguf")).collect());
    // This leaves the index in the cache, without its shards.
    assert_fails(&mut machine.run("pull MODEL --context 1000000000 --dtype f32"), 1, "of memory");
    for (id, path) in
        [("", "chat"), (":Q8_0", "gguf/hybrid-Q8_0.gguf"), (":BF16", "gguf/chat-BF16-00001-of-00002.gguf")]
    {
        assert_eq!(json(&mut machine.run(&format!("plan MODEL{id}"))), json(&mut ferrofuse(&format!("plan {path}"))));
    }
    json(&mut machine.run("bench MODEL:BF16 --random-weights --prompt-tokens 2 --new-tokens 2 --runs 1"));
    assert_eq!(machine.cached_weights(), 0);
}

#[test]
fn a_rotation_that_is_stored_among_the_weights_is_read_for_the_check() {
    // The data of this part starts at byte 7,264, with the rotation's 12 bytes. They move behind the other tensors.
    let (mut files, name, data) = (files("gguf"), b"rope_freqs.weight", 7264);
    let file = files.get_mut("chat-BF16-00001-of-00002.gguf").unwrap();
    let offset = file.windows(name.len()).position(|window| window == name).unwrap() + name.len() + 4 + 8 + 4;
    let end = (file.len() - data) as u64;
    file[offset..offset + 8].copy_from_slice(&end.to_le_bytes());
    file.extend_from_within(data..data + 32);
    assert_replies(&mut Machine::serving(files).ask("tiny/chat:BF16"));
}
