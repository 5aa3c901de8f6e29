//! Files that the first release wrote still load, and give what they gave then. See `scripts/make_release_fixtures.sh`.

use std::process::Command;

use ferrofuse::io;
use tempfile::TempDir;

use crate::embed::assert_close;
use crate::run::{copy, ferrofuse, fixture, read_json, text};

#[track_caller]
fn assert_logits(mut command: Command, recorded: &str) {
    let folder = TempDir::new().unwrap();
    let out = folder.path().join("logits.npy");
    text(command.args(["--dtype", "f32", "--tokens", "5,9,200,3", "--out"]).arg(&out));
    let read = |path| io::load_npy(path).unwrap().to_vec::<f32>().unwrap();
    assert_close(&read(out), &read(fixture("first-release").join(recorded)));
}

#[test]
fn its_adapter_gives_the_same_logits() {
    assert_logits(ferrofuse("logits chat --adapter first-release/run"), "adapter-logits.npy");
}

#[test]
fn its_converted_folder_gives_the_same_logits() {
    assert_logits(ferrofuse("logits first-release/converted"), "converted-logits.npy");
}

#[test]
fn its_run_resumes_to_the_same_loss() {
    let out = copy("first-release/run");
    let settings = "--data fact.jsonl --dtype f32 --batch 2 --rank 1 --learning-rate 0.01";
    let mut resume = ferrofuse(&format!("finetune chat {settings} --steps 5 --resume --out"));
    let output = resume.arg(out.path()).arg("--json").output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("2 of 5 steps are done"), "{output:?}");
    let last_loss = |report: serde_json::Value| [report["last_loss"].as_f64().unwrap() as f32];
    let report = serde_json::from_slice(&output.stdout).unwrap();
    assert_close(&last_loss(report), &last_loss(read_json("first-release/five-steps.json")));
}
