//! The Hub and its cache, against a mock.

mod cache;
mod choice;
mod mock;
mod network;
mod refusal;

use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use self::mock::{COMMIT, Files, MODEL, MockHub, files};
use crate::run::{ask, ferrofuse, json, read_json};

const NEWER: &str = "89abcdef0123456789abcdef0123456789abcdef";

/// An empty cache, and a Hub.
struct Machine {
    hub: MockHub,
    home: TempDir,
}

impl Machine {
    fn new() -> Machine {
        Machine::serving(files("chat"))
    }

    fn serving(files: Files) -> Machine {
        Machine { hub: MockHub::start(files), home: TempDir::new().unwrap() }
    }

    fn ask(&self, model: &str) -> Command {
        self.connect(ask(model))
    }

    /// The binary with some arguments, where `MODEL` is the mock's.
    fn run(&self, arguments: &str) -> Command {
        self.connect(ferrofuse(&arguments.replace("MODEL", MODEL)))
    }

    fn connect(&self, mut command: Command) -> Command {
        for (name, _) in std::env::vars_os() {
            let upper = name.to_string_lossy().to_uppercase();
            if upper.starts_with("HF_") || upper.starts_with("HUGGINGFACE_") || upper.ends_with("_PROXY") {
                command.env_remove(name);
            }
        }
        command.env("HF_ENDPOINT", &self.hub.url).env("HF_HOME", self.home.path()).env_remove("HF_HUB_OFFLINE");
        command
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--tiny--chat").join(path)
    }

    fn snapshot(&self) -> PathBuf {
        self.cached("snapshots").join(COMMIT)
    }

    /// The number of files of weights among the blobs, whole or not.
    fn cached_weights(&self) -> usize {
        let blobs = self.cached("blobs").read_dir().into_iter().flatten().map(Result::unwrap);
        blobs.filter(|blob| blob.file_name().len() >= 64).count()
    }
}

/// The chat model, with one text replaced in one file.
fn edited(name: &str, from: &str, to: &str) -> Files {
    let mut files = files("chat");
    replace(files.get_mut(name).unwrap(), from.as_bytes(), to.as_bytes());
    files
}

#[track_caller]
fn replace(bytes: &mut Vec<u8>, from: &[u8], to: &[u8]) {
    let at = bytes.windows(from.len()).position(|window| window == from).unwrap();
    bytes.splice(at..at + from.len(), to.iter().copied());
}

#[track_caller]
fn assert_replies(command: &mut Command) {
    assert_eq!(json(command)["tokens"], read_json("chat/expected.json")["reply"]);
}
