//! `embed`: its inputs, its outputs and its warning.

use std::io::Write;

use ferrofuse::io;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::run::{assert_fails, changed, ferrofuse, json, read_json, text};

/// The chat model with the files of a recorded case, the texts, and sentence-transformers' vectors for them.
pub fn case(index: usize) -> (TempDir, Vec<String>, Vec<f32>) {
    let (folder, recorded) = (changed("chat", json!({})), read_json("embeddings.json"));
    std::fs::create_dir(folder.path().join("1_Pooling")).unwrap();
    for (name, content) in recorded["cases"][index]["files"].as_object().unwrap() {
        std::fs::write(folder.path().join(name), content.to_string()).unwrap();
    }
    let vectors: Vec<Vec<f32>> = serde_json::from_value(recorded["cases"][index]["vectors"].clone()).unwrap();
    (folder, serde_json::from_value(recorded["texts"].clone()).unwrap(), vectors.concat())
}

pub fn assert_close(actual: &[f32], expected: &[f32]) {
    assert_eq!(actual.len(), expected.len());
    assert!(actual.iter().zip(expected).all(|(a, b)| (a - b).abs() < 1e-4), "{actual:?}\n{expected:?}");
}

#[test]
fn each_text_gets_a_line_of_json_in_its_order() {
    let (folder, texts, expected) = case(0);
    let lines = text(ferrofuse("embed --dtype f32").arg(folder.path()).args(&texts));
    let vectors: Vec<Vec<f32>> = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert_close(&vectors.concat(), &expected);

    let short: Value = json(ferrofuse("embed --dimensions 3 --prompt-name document").arg(folder.path()).arg("a"));
    assert_eq!(short.as_array().unwrap().len(), 3);
    assert_fails(ferrofuse("embed --prompt-name other").arg(folder.path()).arg("a"), 1, "it has document, query");
    assert_fails(&mut ferrofuse("embed chat"), 1, "standard input is empty");
}

#[test]
fn lines_of_standard_input_go_to_an_npy_file_and_long_ones_are_cut_with_a_warning() {
    let ((folder, texts, expected), (input, mut writer)) = (case(2), std::io::pipe().unwrap());
    write!(writer, "\u{feff}{}\r\n", texts.join("\r\n")).unwrap();
    drop(writer);
    let out = folder.path().join("vectors.npy");
    let output = ferrofuse("embed --dtype f32 --out").arg(&out).arg(folder.path()).stdin(input).output().unwrap();
    assert!(String::from_utf8_lossy(&output.stderr).contains("cut to 12 tokens; the first is text 1"), "{output:?}");
    let vectors = io::load_npy(out).unwrap();
    assert_eq!(vectors.shape(), [texts.len(), 20]);
    assert_close(&vectors.to_vec().unwrap(), &expected);
}
