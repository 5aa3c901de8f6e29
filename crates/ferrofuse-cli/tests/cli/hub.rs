//! Downloads from a mock of the Hub into a fresh cache.

use std::path::PathBuf;
use std::process::Command;

use tempfile::TempDir;

use crate::mock_hub::{COMMIT, Fault, MODEL, MockHub};
use crate::run::{ask, assert_fails, json, read_json};

struct Machine {
    hub: MockHub,
    home: TempDir,
}

impl Machine {
    fn new() -> Machine {
        Machine { hub: MockHub::start(), home: TempDir::new().unwrap() }
    }

    fn ask(&self, model: &str) -> Command {
        let mut command = ask(model);
        command.env("HF_ENDPOINT", &self.hub.url).env("HF_HOME", self.home.path()).env("NO_PROXY", "127.0.0.1");
        command.env_remove("HF_HUB_OFFLINE").env_remove("HF_HUB_CACHE").env_remove("HF_TOKEN");
        command
    }

    fn cached(&self, path: &str) -> PathBuf {
        self.home.path().join("hub/models--tiny--chat").join(path)
    }

    fn cached_shards(&self) -> usize {
        let files = self.cached("snapshots").join(COMMIT).read_dir().unwrap();
        files.filter(|file| file.as_ref().unwrap().path().extension().unwrap() == "safetensors").count()
    }
}

#[track_caller]
fn assert_replies(command: &mut Command) {
    assert_eq!(json(command)["tokens"], read_json("chat/expected.json")["reply"]);
}

#[test]
fn a_model_is_downloaded_once_into_the_usual_layout() {
    let machine = Machine::new();
    assert_fails(machine.ask(MODEL).env("HF_HUB_OFFLINE", "1"), 1, "HF_HUB_OFFLINE");
    assert!(machine.hub.state().requests.is_empty());

    assert_replies(&mut machine.ask(MODEL));
    assert_eq!(std::fs::read_to_string(machine.cached("refs/main")).unwrap(), COMMIT);
    assert!(machine.cached_shards() > 1);

    machine.hub.state().requests.clear();
    assert_replies(&mut machine.ask(MODEL));
    assert_replies(machine.ask(MODEL).env("HF_HUB_OFFLINE", "1"));
    assert_replies(machine.ask(MODEL).env("HOME", machine.home.path()).env("HF_HOME", "~").env("HF_HUB_OFFLINE", "1"));
    assert!(machine.hub.state().requests.is_empty());
}

#[test]
fn a_cut_download_never_poses_as_whole_and_is_resumed() {
    let machine = Machine::new();
    machine.hub.state().fault = Some(Fault::Cut);
    assert_fails(&mut machine.ask(MODEL), 1, "run the command again");
    assert_eq!(machine.cached_shards(), 0);
    assert_fails(machine.ask(MODEL).env("HF_HUB_OFFLINE", "1"), 1, ".safetensors is not in the cache");

    machine.hub.state().fault = None;
    assert_replies(&mut machine.ask(MODEL));
    assert!(machine.hub.state().requests.iter().any(|request| request.contains("range: bytes=300-")));
}

#[test]
fn a_damaged_download_is_thrown_away() {
    let machine = Machine::new();
    machine.hub.state().fault = Some(Fault::Damaged);
    assert_fails(&mut machine.ask(MODEL), 1, "not those that the Hub announced");
    assert_eq!(machine.cached_shards(), 0);

    machine.hub.state().fault = None;
    assert_replies(&mut machine.ask(MODEL));
}

#[test]
fn a_gated_model_needs_a_token() {
    let machine = Machine::new();
    machine.hub.state().token = Some("secret");
    assert_fails(&mut machine.ask(MODEL), 1, "set HF_TOKEN");
    assert_replies(machine.ask(MODEL).env("HF_TOKEN", "secret"));
    let sent_to_storage = |request: &String| request.contains("/storage/") && request.contains("secret");
    assert!(!machine.hub.state().requests.iter().any(sent_to_storage));
}

#[test]
fn an_unknown_model_leaves_nothing_behind() {
    let machine = Machine::new();
    assert_fails(&mut machine.ask("tiny/typo"), 1, "check the name");
    assert_eq!(machine.home.path().read_dir().unwrap().count(), 0);
}

#[test]
fn two_downloads_at_once_both_succeed() {
    let machine = Machine::new();
    std::thread::scope(|scope| {
        scope.spawn(|| assert_replies(&mut machine.ask(MODEL)));
        assert_replies(&mut machine.ask(MODEL));
    });
}

#[test]
fn a_tag_picks_a_gguf_file_with_all_its_parts() {
    let machine = Machine::new();
    assert_fails(&mut machine.ask(&format!("{MODEL}:F16")), 1, "hybrid-Q8_0.gguf");
    assert_replies(&mut machine.ask(&format!("{MODEL}:bf16")));
    assert_eq!(machine.cached("snapshots").join(COMMIT).read_dir().unwrap().count(), 2);
    assert_replies(machine.ask(&format!("{MODEL}:BF16")).env("HF_HUB_OFFLINE", "1"));
}
