//! Finds, loads and edits the tiny models.

use std::fs;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use ferrofuse::{Array, DType, io, s};
use ferrofuse_lm::{Generator, LoadOptions, Model, Session};
use serde::de::DeserializeOwned;
use serde_json::Value;
use tempfile::TempDir;

pub fn folder(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

pub fn in_f32() -> LoadOptions {
    let mut options = LoadOptions::default();
    options.dtype = Some(DType::F32);
    options
}

pub fn model(name: &str) -> Model {
    Model::load(folder(name), &in_f32()).unwrap()
}

pub fn generator(folder: impl AsRef<Path>) -> Generator {
    Generator::load(folder, &in_f32()).unwrap()
}

/// The chat model with another template. Its special tokens `<turn>` and `<s>` are spelled as `markers`.
pub fn with_template(template: &str, markers: &[&str]) -> Generator {
    let folder = copy("chat");
    fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    let path = folder.path().join("tokenizer.json");
    let respell = |json: String, (token, marker): (&str, &&str)| json.replace(token, marker);
    fs::write(&path, ["<turn>", "<s>"].into_iter().zip(markers).fold(fs::read_to_string(&path).unwrap(), respell))
        .unwrap();
    generator(folder.path())
}

/// The chat model with another template, and with up to 16 added tokens in place of those that merges make.
pub fn with_tokens(template: &str, tokens: &[&str], special: bool) -> Generator {
    generator(folder_with_tokens(template, tokens, special).path())
}

pub fn folder_with_tokens(template: &str, tokens: &[&str], special: bool) -> TempDir {
    const FIRST_MERGED: u64 = 259;
    let folder = copy("chat");
    fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    let mut tokenizer = read_json(&folder.path().join("tokenizer.json"));
    tokenizer["model"]["merges"] = Value::Array(Vec::new());
    tokenizer["model"]["vocab"].as_object_mut().unwrap().retain(|_, id| id.as_u64() < Some(FIRST_MERGED));
    let added = tokenizer["added_tokens"].as_array_mut().unwrap();
    for (id, &token) in (FIRST_MERGED..).zip(tokens) {
        let mut entry = added[0].clone();
        (entry["id"], entry["content"], entry["special"]) = (id.into(), token.into(), special.into());
        added.push(entry);
    }
    edit(&folder, "tokenizer.json", tokenizer);
    folder
}

/// A model's logits after each of some tokens.
pub fn logits_of(path: impl AsRef<Path>, options: &LoadOptions, tokens: &[u32]) -> Vec<f32> {
    Session::new(&Model::load(path, options).unwrap(), 1).unwrap().logits(&[tokens]).unwrap().to_vec().unwrap()
}

/// Some tokens, and transformers' logits after each.
pub fn reference(name: &str) -> (Vec<u32>, Vec<f32>) {
    let tensors = io::load_safetensors(folder(name).join("expected.safetensors")).unwrap();
    (tensors["tokens"].to_vec().unwrap(), tensors["logits"].to_vec().unwrap())
}

/// One of the things that transformers makes of the chat model.
pub fn expected<T: DeserializeOwned>(key: &str) -> T {
    T::deserialize(&read_json(&folder("chat/expected.json"))[key]).unwrap()
}

/// A fixture that a test may change.
pub fn copy(name: &str) -> TempDir {
    let copy = TempDir::new().unwrap();
    for file in fs::read_dir(folder(name)).unwrap().map(Result::unwrap) {
        fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    copy
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Sets some fields of a JSON file, which need not exist.
pub fn edit(folder: &TempDir, file: &str, fields: Value) {
    let path = folder.path().join(file);
    let mut json = if path.exists() { read_json(&path) } else { serde_json::json!({}) };
    json.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    fs::write(path, json.to_string()).unwrap();
}

/// Changes one tensor of a safetensors file.
pub fn edit_tensor(path: &Path, name: &str, change: impl FnOnce(&Array) -> Array) {
    let mut tensors = io::load_safetensors(path).unwrap();
    tensors.insert(name.to_owned(), change(&tensors[name]));
    io::save_safetensors(path, tensors).unwrap();
}

/// A model whose logits are NaN once a sequence holds this token, and otherwise those of the fixture.
pub fn spoilt_by(token: usize, name: &str) -> Model {
    let folder = copy(name);
    let path = folder.path().join("model.safetensors");
    let mut tensors = io::load_safetensors(&path).unwrap();
    let table = tensors["model.embed_tokens.weight"].clone();
    tensors.insert("model.embed_tokens.weight".to_owned(), table.slice_update(s![token], f32::NAN));
    tensors.entry("lm_head.weight".to_owned()).or_insert(table);
    io::save_safetensors(path, tensors).unwrap();
    edit(&folder, "config.json", serde_json::json!({"tie_word_embeddings": false}));
    Model::load(folder, &in_f32()).unwrap()
}

/// The progress of a conversion that nobody watches.
pub fn unwatched(_done: u64, _total: u64) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

pub fn relative_error(actual: &[f32], expected: &[f32]) -> f32 {
    assert_eq!(actual.len(), expected.len());
    let error: f32 = actual.iter().zip(expected).map(|(a, b)| (a - b).powi(2)).sum();
    (error / expected.iter().map(|x| x * x).sum::<f32>()).sqrt()
}

#[track_caller]
pub fn assert_close(actual: &[f32], expected: &[f32]) {
    let error = relative_error(actual, expected);
    assert!(error < 1e-4, "the relative error is {error:e}");
}

#[track_caller]
pub fn assert_fails<T>(outcome: ferrofuse_lm::Result<T>, mention: &str) {
    let message = outcome.err().expect("an error").to_string();
    assert!(message.contains(mention), "{message:?} does not mention {mention:?}");
}
