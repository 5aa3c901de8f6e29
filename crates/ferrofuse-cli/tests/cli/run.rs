//! Starts the binary and reads what it prints.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../ferrofuse-lm/tests/fixtures").join(name)
}

pub fn read_json(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(fixture(name)).unwrap()).unwrap()
}

pub fn copy(name: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    for file in std::fs::read_dir(fixture(name)).unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), folder.path().join(file.file_name())).unwrap();
    }
    folder
}

/// The chat model with another template.
pub fn with_template(template: &str) -> TempDir {
    let folder = copy("chat");
    std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    folder
}

/// A fixture with some fields of its config changed.
pub fn changed(name: &str, fields: Value) -> TempDir {
    let (folder, mut config) = (copy(name), read_json(&format!("{name}/config.json")));
    config.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    folder
}

/// The binary with some arguments, separated by spaces. It runs among the fixtures and never uses the network.
pub fn ferrofuse(arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ferrofuse"));
    command.args(arguments.split(' ')).current_dir(fixture("")).env("HF_HUB_OFFLINE", "1");
    command
}

/// A greedy reply of the chat model, wherever that is kept, to the question that transformers answered.
pub fn ask(model: &str) -> Command {
    let mut command = ferrofuse(&format!("generate {model} --dtype f32 --max-tokens 24 --prompt"));
    command.arg(read_json("chat/expected.json")["question"].as_str().unwrap());
    command
}

#[track_caller]
pub fn text(command: &mut Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[track_caller]
pub fn json(command: &mut Command) -> Value {
    serde_json::from_str(&text(command.arg("--json"))).unwrap()
}

#[track_caller]
pub fn assert_fails(command: &mut Command, status: i32, mention: &str) {
    let output = command.output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{message}");
    assert!(message.contains(mention), "{message:?} does not mention {mention:?}");
    assert_eq!((message.matches("error:").count(), output.stdout.len()), (1, 0), "{message}");
}
