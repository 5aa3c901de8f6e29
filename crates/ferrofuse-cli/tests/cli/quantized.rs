//! `--bits`, `convert` and `perplexity`.

use std::fs;

use serde_json::json;
use tempfile::TempDir;

use crate::run::{assert_fails, changed, ferrofuse, fixture, json};

const MODEL: &str = "gguf/hybrid-Q8_0.gguf";

#[test]
fn a_converted_model_has_the_planned_size_and_the_perplexity_of_one_quantised_while_loading() {
    let out = TempDir::new().unwrap();
    let convert = || {
        let mut command = ferrofuse(&format!("convert {MODEL} --group-size 32 --out"));
        command.arg(out.path());
        command
    };
    let planned = json(&mut ferrofuse(&format!("plan {MODEL} --bits 4 --group-size 32 --context 64")));
    assert_eq!(json(&mut convert())["weight_bytes"], planned["weight_bytes"]);
    assert_fails(&mut convert(), 1, "not an empty folder");

    let converted = json(ferrofuse("perplexity --context 64").arg(out.path()).arg("template.jinja"));
    assert_eq!(
        converted,
        json(&mut ferrofuse(&format!("perplexity {MODEL} template.jinja --bits 4 --group-size 32 --context 64")))
    );
    assert!(converted["perplexity"].as_f64().unwrap() > 1.0);
}

#[test]
fn weights_that_stay_dense_are_reported() {
    let model = changed("llama", json!({"hidden_size": 64, "intermediate_size": 64, "head_dim": 16}));
    let warning = |group: usize| {
        let output = ferrofuse(&format!("plan --bits 4 --group-size {group}")).arg(model.path()).output().unwrap();
        String::from_utf8(output.stderr).unwrap()
    };
    fs::remove_file(model.path().join("model.safetensors")).unwrap();
    let message = warning(128);
    assert!(message.contains("100% of the weights") && message.contains("--group-size 64 leaves 0%"), "{message}");
    assert!(!warning(64).contains("of the weights"));
}

#[test]
fn perplexity_reads_a_text_however_it_was_saved() {
    let (folder, text) = (TempDir::new().unwrap(), fs::read_to_string(fixture("template.jinja")).unwrap());
    let score = |bytes: &[u8]| {
        fs::write(folder.path().join("text"), bytes).unwrap();
        let mut command = ferrofuse("perplexity chat --context 256");
        command.arg(folder.path().join("text"));
        command
    };
    let (expected, marked) = (json(&mut score(text.as_bytes())), format!("\u{feff}{text}"));
    let utf16: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(json(&mut score(marked.as_bytes())), expected);
    assert_eq!(json(&mut score(&utf16)), expected);
    assert_fails(&mut score(&utf16[2..]), 1, "save it as UTF-8");
    assert_fails(&mut score(b"caf\xe9"), 1, "save it as UTF-8");
}

#[test]
#[cfg(unix)]
fn a_conversion_that_a_signal_stops_leaves_nothing() {
    use std::io::Write;
    use std::os::unix::net::UnixStream;
    use std::os::unix::process::ExitStatusExt;
    use std::process::Command;

    for signal in [2, 15] {
        // With standard error full, the command waits at its first line of progress.
        let (folder, (mut reader, mut writer)) = (TempDir::new().unwrap(), UnixStream::pair().unwrap());
        writer.set_nonblocking(true).unwrap();
        while writer.write(&[0; 64]).is_ok() {}
        writer.set_nonblocking(false).unwrap();
        let stderr = std::os::fd::OwnedFd::from(writer);
        let mut child = ferrofuse("convert chat --dense --device cpu --out")
            .arg(folder.path().join("out"))
            .stderr(stderr)
            .spawn()
            .unwrap();
        let entries = || folder.path().read_dir().unwrap().count();
        while entries() == 0 && child.try_wait().unwrap().is_none() {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        crate::run::text(Command::new("sh").args(["-c", &format!("kill -{signal} {}", child.id())]));
        std::io::copy(&mut reader, &mut std::io::sink()).unwrap();
        assert_eq!((child.wait().unwrap().signal(), entries()), (Some(signal), 0));
    }
}

#[test]
#[cfg(unix)]
fn a_conversion_fills_an_empty_folder_without_replacing_it() {
    use std::os::unix::fs::MetadataExt;

    let out = TempDir::new().unwrap();
    let inode = || out.path().metadata().unwrap().ino();
    let before = inode();
    crate::run::text(ferrofuse("convert --dense --out .").arg(crate::run::fixture("chat")).current_dir(out.path()));
    assert_eq!(inode(), before);
    assert_eq!(json(&mut crate::run::ask(&out.path().to_string_lossy())), json(&mut crate::run::ask("chat")));
}

#[test]
fn bad_arguments_are_named() {
    assert_fails(&mut ferrofuse(&format!("plan {MODEL} --bits 7")), 2, "--bits");
    assert_fails(&mut ferrofuse("plan missing.gguf"), 1, "there is no file missing.gguf");
    assert_fails(&mut ferrofuse("plan template.jinja"), 1, "not a GGUF file");
    assert_fails(&mut ferrofuse(&format!("perplexity {MODEL} missing.txt")), 1, "missing.txt");
}
