//! The cache: its layout, what other programs left in it, and `list` and `remove`.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use super::mock::{COMMIT, Fault, Files, MODEL, etag, files};
use super::{Machine, NEWER, assert_replies, edited};
use crate::run::{assert_fails, json, text};

fn write(path: &Path, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

fn both_formats() -> Files {
    files("chat").into_iter().chain(files("gguf")).collect()
}

impl Machine {
    /// Fills the cache as a program would that saves no list of files.
    fn fill(&self, files: &Files) {
        write(&self.cached("refs/main"), COMMIT);
        files.iter().for_each(|(name, bytes)| write(&self.snapshot().join(name), bytes));
    }

    fn list(&self) -> Vec<Value> {
        json(self.run("list").env("HF_HUB_OFFLINE", "1"))["models"].as_array().unwrap().clone()
    }

    fn listed_ids(&self) -> Vec<String> {
        let id =
            |model: &Value| format!("{} {}", model["model"].as_str().unwrap(), model["revision"].as_str().unwrap());
        self.list().iter().map(id).collect()
    }
}

#[test]
fn a_model_is_downloaded_once_into_the_usual_layout() {
    let machine = Machine::new();
    assert_fails(machine.ask(MODEL).env("HF_HUB_OFFLINE", "1"), 1, "HF_HUB_OFFLINE");
    assert!(machine.hub.take_requests().is_empty());

    assert_replies(&mut machine.ask(MODEL));
    assert_eq!(fs::read_to_string(machine.cached("refs/main")).unwrap(), COMMIT);
    assert!(!machine.snapshot().join("expected.json").exists());
    let config = &files("chat")["config.json"];
    let tree: Value =
        serde_json::from_slice(&fs::read(machine.cached(&format!("trees/{COMMIT}.json"))).unwrap()).unwrap();
    assert_eq!(tree["format_version"], 1);
    assert_eq!(tree["files"]["config.json"], json!({"size": config.len(), "blob_id": etag("config.json", config)}));

    machine.hub.take_requests();
    assert_replies(&mut machine.ask(MODEL));
    assert_replies(machine.ask(MODEL).env("HOME", machine.home.path()).env("HF_HOME", "~").env("HF_HUB_OFFLINE", "1"));
    assert!(machine.hub.take_requests().is_empty());
}

#[test]
fn a_cache_without_a_list_of_files_is_used_with_or_without_the_hub() {
    for id in [MODEL, "tiny/chat:BF16"] {
        let machine = Machine::serving(both_formats());
        machine.fill(&both_formats());
        assert_replies(machine.ask(id).env("HF_HUB_OFFLINE", "1"));
        machine.hub.set_faults(|_| Some(Fault::Reply("503 Service Unavailable".to_owned())));
        assert_replies(&mut machine.ask(id));
        assert_eq!(machine.hub.take_requests().len(), 1);

        machine.hub.set_faults(|_| None);
        assert_replies(&mut machine.ask(id));
        assert!(machine.hub.take_requests().iter().all(|request| request.path.contains("/tree/")));
        assert_replies(&mut machine.ask(id));
        assert!(machine.hub.take_requests().is_empty());
    }
}

#[test]
fn a_file_that_was_wrongly_noted_as_absent_is_fetched() {
    let (machine, mut files) = (Machine::new(), files("chat"));
    files.remove("chat_template.jinja");
    machine.fill(&files);
    write(&machine.cached(&format!(".no_exist/{COMMIT}/chat_template.jinja")), "");
    assert_replies(&mut machine.ask(MODEL));
}

#[test]
fn a_model_is_not_converted_while_its_template_may_be_missing_from_the_cache() {
    let (machine, mut files) = (Machine::new(), files("chat"));
    files.remove("chat_template.jinja");
    machine.fill(&files);
    let out = machine.home.path().join("converted");
    let convert = || {
        let mut command = machine.run("convert MODEL --dense --out");
        command.arg(&out);
        command
    };
    assert_fails(convert().env("HF_HUB_OFFLINE", "1"), 1, "no chat template");
    machine.hub.set_faults(|_| Some(Fault::Reply("503 Service Unavailable".to_owned())));
    assert_fails(&mut convert(), 1, "no chat template");
    assert!(!out.exists());
    machine.hub.set_faults(|_| None);
    json(&mut convert());
    assert!(out.join("chat_template.jinja").is_file());
}

#[test]
fn shards_are_fetched_although_the_index_names_others() {
    let mut files = files("chat");
    let index = br#"{"weight_map": {"x": "model-00001-of-00009.safetensors"}}"#;
    files.insert("model.safetensors.index.json".to_owned(), index.to_vec());
    assert_replies(&mut Machine::serving(files).ask(MODEL));
}

/// Windows cannot follow a link with forward slashes, as other systems cannot follow one with backslashes.
#[cfg(unix)]
#[test]
fn links_that_cannot_be_followed_are_made_again_without_a_download() {
    let machine = Machine::new();
    assert_replies(&mut machine.ask(MODEL));
    for link in machine.snapshot().read_dir().unwrap().map(|entry| entry.unwrap().path()) {
        let target = link.read_link().unwrap().to_str().unwrap().replace('/', "\\");
        fs::remove_file(&link).unwrap();
        std::os::unix::fs::symlink(target, link).unwrap();
    }
    machine.hub.set_faults(|request| (request.is_get && request.path.ends_with(".json")).then_some(Fault::Dropped));
    assert_replies(&mut machine.ask(MODEL));
}

#[test]
fn list_gives_each_model_with_its_size_and_why_it_cannot_run() {
    let machine = Machine::serving(both_formats());
    assert!(machine.list().is_empty());
    machine.hub.push("broken", NEWER, edited("config.json", "\"llama\"", "\"no_such_family\""));
    text(&mut machine.run("pull MODEL"));
    text(&mut machine.run("pull MODEL:BF16"));
    assert_fails(&mut machine.run("pull MODEL --revision broken"), 1, "no_such_family");
    write(&machine.cached("blobs/abc.incomplete"), [0; 7]);

    let ids = ["tiny/chat main", "tiny/chat:BF16 main", &format!("tiny/chat {NEWER}"), "tiny/chat main"];
    assert_eq!(machine.listed_ids(), ids);
    let size = |name, wanted: fn(&str) -> bool| {
        json!(files(name).iter().filter(|(name, _)| wanted(name)).map(|(_, bytes)| bytes.len()).sum::<usize>())
    };
    let models = machine.list();
    assert_eq!(
        (&models[0]["bytes"], &models[0]["problem"]),
        (&size("chat", |name| name != "expected.json"), &Value::Null)
    );
    assert_eq!(
        (&models[1]["bytes"], &models[1]["problem"]),
        (&size("gguf", |name| name.contains("BF16")), &Value::Null)
    );
    assert!(models[2]["problem"].as_str().unwrap().contains("no_such_family"));
    assert_eq!((&models[3]["bytes"], &models[3]["problem"]), (&json!(7), &json!("a download is unfinished")));
    assert_eq!(text(&mut machine.run("list")).lines().filter(|line| line.ends_with("  runs")).count(), 2);
}

#[test]
fn remove_deletes_what_is_named_and_keeps_what_the_rest_needs() {
    let machine = Machine::serving(both_formats());
    machine.hub.push("v1", NEWER, both_formats());
    for model in ["MODEL", "MODEL:BF16", "MODEL --revision v1"] {
        text(&mut machine.run(&format!("pull {model}")));
    }
    for absent in ["MODEL:Q8_0", "MODEL --revision v2", "tiny/other", "chat"] {
        assert_fails(&mut machine.run(&format!("remove {absent}")), 1, "is not in the cache");
    }
    text(&mut machine.run("remove MODEL --revision v1"));
    assert_eq!(machine.listed_ids(), ["tiny/chat main", "tiny/chat:BF16 main"]);
    assert_replies(machine.ask("tiny/chat:BF16").env("HF_HUB_OFFLINE", "1"));

    let gguf_bytes = machine.list()[1]["bytes"].clone();
    assert_eq!(json(&mut machine.run("remove hf.co/MODEL:bf16"))["freed_bytes"], gguf_bytes);
    assert_replies(machine.ask(MODEL).env("HF_HUB_OFFLINE", "1"));
    text(&mut machine.run("remove MODEL"));
    assert!(!machine.cached("").exists());
}

#[cfg(unix)]
#[test]
fn remove_follows_no_link_out_of_the_repository() {
    for arguments in ["remove MODEL", "remove MODEL --revision main"] {
        let machine = Machine::new();
        text(&mut machine.run("pull MODEL"));
        let name = "model-00001-of-00002.safetensors";
        let (blob, shared) = (machine.snapshot().join(name).canonicalize().unwrap(), machine.home.path().join("store"));
        fs::create_dir(&shared).unwrap();
        fs::rename(&blob, shared.join(name)).unwrap();
        std::os::unix::fs::symlink(shared.join(name), blob).unwrap();
        std::os::unix::fs::symlink(&shared, machine.snapshot().join("folder")).unwrap();

        let said = String::from_utf8(machine.run(arguments).output().unwrap().stderr).unwrap();
        assert!(said.contains("hf cache prune"), "{said}");
        assert!(shared.join(name).exists() && !machine.cached("").exists());
    }
}

#[test]
fn a_pull_fetches_damaged_files_again() {
    let shard = "model-00002-of-00002.safetensors";
    for name in ["config.json", "chat_template.jinja", "model.safetensors.index.json", shard] {
        for newer in [None, Some(NEWER)] {
            let (machine, sound) = (Machine::new(), &files("chat")[name]);
            text(&mut machine.run("pull MODEL"));
            let mut damaged = sound.clone();
            *damaged.last_mut().unwrap() ^= 1;
            fs::write(machine.snapshot().join(name), damaged).unwrap();
            newer.iter().for_each(|commit| machine.hub.push("main", commit, files("chat")));
            let path = text(&mut machine.run("pull MODEL"));
            assert_eq!(&fs::read(Path::new(path.trim_end()).join(name)).unwrap(), sound, "{name}");
        }
    }
}

#[test]
fn without_the_hub_only_the_files_that_change_a_result_are_missed() {
    let further = ["added_tokens.json", "special_tokens_map.json", "chat_template.json", "processor_config.json"];
    let mut served = edited("tokenizer_config.json", "{", r#"{"added_tokens_decoder": {}, "#);
    served.extend(further.into_iter().chain(["generation_config.json"]).map(|name| (name.to_owned(), b"{}".to_vec())));
    served.insert("additional_chat_templates/rag.jinja".to_owned(), b"{{ documents }}".to_vec());
    let machine = Machine::serving(served);
    assert_replies(&mut machine.ask(MODEL));
    let remove = |name: &str| fs::remove_file(machine.snapshot().join(name)).unwrap();
    let offline = || {
        let mut command = machine.ask(MODEL);
        command.env("HF_HUB_OFFLINE", "1");
        command
    };

    further.into_iter().chain(["additional_chat_templates/rag.jinja"]).for_each(remove);
    machine.hub.take_requests();
    assert_replies(&mut offline());
    assert_replies(&mut machine.ask(MODEL));
    assert!(machine.hub.take_requests().is_empty());

    remove("chat_template.jinja");
    assert_replies(offline().args(["--chat-template", "chat/chat_template.jinja"]));
    assert_fails(&mut offline(), 1, "chat_template.jinja is not in the cache");
    assert_replies(&mut machine.ask(MODEL));
    remove("generation_config.json");
    assert_fails(&mut offline(), 1, "generation_config.json is not in the cache");
}

#[test]
fn a_file_that_could_not_be_fetched_is_missed_offline_too() {
    let mut served = files("chat");
    served.insert("added_tokens.json".to_owned(), b"{}".to_vec());
    let machine = Machine::serving(served);
    machine.fill(&files("chat"));
    machine.hub.set_faults(|request| request.path.ends_with(".json").then(|| Fault::Reply("404 Not Found".to_owned())));
    assert_fails(&mut machine.ask(MODEL), 1, "added_tokens.json");
    assert_fails(machine.ask(MODEL).env("HF_HUB_OFFLINE", "1"), 1, "added_tokens.json is not in the cache");
}

#[test]
fn the_index_that_a_config_names_is_fetched() {
    let index = "best.safetensors.index.json";
    let mut served = edited("config.json", "{", &format!(r#"{{"transformers_weights": "{index}", "#));
    let shards = served.remove("model.safetensors.index.json").unwrap();
    served.extend([(index.to_owned(), shards), ("model.safetensors".to_owned(), b"another model".to_vec())]);
    assert_replies(&mut Machine::serving(served).ask(MODEL));
}

#[cfg(unix)]
#[test]
fn the_headers_of_a_killed_run_are_removed_and_those_of_a_live_one_are_not() {
    use std::sync::mpsc::channel;

    let (stalled, other, scratch) = (Machine::new(), Machine::serving(files("gguf")), tempfile::tempdir().unwrap());
    let ((arrive, arrived), (release, released)) = (channel(), channel::<()>());
    stalled.hub.set_faults(move |request| {
        (request.is_get && request.path.starts_with("/storage/")).then(|| {
            _ = arrive.send(());
            _ = released.recv();
            Fault::Dropped
        })
    });
    let mut run = stalled.run("pull MODEL").env("TMPDIR", scratch.path()).spawn().unwrap();
    arrived.recv().unwrap();
    let folders_after_a_plan = || {
        json(other.run("plan MODEL:Q8_0").env("TMPDIR", scratch.path()));
        scratch.path().read_dir().unwrap().count()
    };
    let while_alive = folders_after_a_plan();
    run.kill().unwrap();
    run.wait().unwrap();
    drop(release);
    assert_eq!((while_alive, folders_after_a_plan()), (1, 0));
}
