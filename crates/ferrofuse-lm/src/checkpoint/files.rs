//! Reads a checkpoint's text and JSON files, as editors and Python save them.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::{Map, Value};

use crate::{Error, Result};

/// A JSON object.
pub(crate) type Object = Map<String, Value>;

pub(crate) const ADAPTER_CONFIG: &str = "adapter_config.json";

/// The only key of the object that transformers writes for a float that is not finite.
pub(super) const FLOAT_TAG: &str = "__float__";

/// Reads a text file as this crate reads configs, templates and training data: in UTF-8, or in UTF-16 with a byte-order
/// mark. The mark is dropped, and line ends are kept.
///
/// Any other encoding is an error that names the file and the line.
pub fn load_text(path: impl AsRef<Path>) -> Result<String> {
    let path = path.as_ref();
    read_text(path)?.ok_or_else(|| missing(path))
}

/// As [`load_text`], or `None` if there is no such file.
pub(crate) fn read_text(path: &Path) -> Result<Option<String>> {
    let bytes = match std::fs::read(path) {
        Ok(bytes) => bytes,
        Err(error) if error.kind() != ErrorKind::NotFound => return Err(Error::file(path, error)),
        Err(_) if path.is_symlink() => return Err(Error::file(path, "it is a link to a file that is missing")),
        Err(_) => return Ok(None),
    };
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(&bytes);
    if let Some(at) = text.find(|letter| letter == '\0' || (is_malformed && letter == char::REPLACEMENT_CHARACTER)) {
        let line = text[..at].matches('\n').count() + 1;
        return Err(Error::file(path, format!("line {line}: the text is not UTF-8; save it as UTF-8")));
    }
    Ok(Some(text.into_owned()))
}

/// The object in a JSON file, or `None` if there is no such file.
pub(crate) fn read_object(path: &Path) -> Result<Option<Object>> {
    let parse = |text: String| serde_json::from_str(&text).or_else(|_| serde_json::from_str(&tag_floats(&text)));
    read_text(path)?.map(parse).transpose().map_err(|error| Error::file(path, format!("not a JSON object: {error}")))
}

/// Python writes `NaN` and `Infinity`, which JSON lacks. This replaces them by the tagged objects that transformers
/// writes.
fn tag_floats(json: &str) -> String {
    static STRING_OR_FLOAT: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|(-?Infinity|NaN)"#).expect("the pattern is valid"));
    let tag = |found: &Captures| match found.get(1) {
        Some(float) => format!(r#"{{"{FLOAT_TAG}": "{}"}}"#, float.as_str()),
        None => found[0].to_owned(),
    };
    STRING_OR_FLOAT.replace_all(json, tag).into_owned()
}

/// Whether a field's value leaves its feature off: `null`, `false`, or an empty list or object.
pub(crate) fn is_off(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        _ => false,
    }
}

/// Fails if a path is one file of a checkpoint rather than its folder.
pub(crate) fn check_is_whole(model: &Path) -> Result<()> {
    let is_checkpoint_file =
        model.extension().is_some_and(|extension| extension == "json" || extension == "safetensors");
    if !is_checkpoint_file || !model.is_file() {
        return Ok(());
    }
    let folder = model.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    Err(Error::file(model, format!("this is one file of a model; give its folder, {}", folder.display())))
}

/// The error for a folder that lacks some part of a checkpoint, with the remedy for what it holds instead.
pub(crate) fn lacking(folder: &Path, part: &str) -> Error {
    let has = |name: &str| folder.join(name).exists();
    let remedy = match first_gguf_file(folder) {
        Some(file) => format!("; to use a GGUF file, give its path, {}", file.display()),
        None if has(ADAPTER_CONFIG) => "; it holds an adapter, so give that with its base model".to_owned(),
        None if has("config.json") && (has("pytorch_model.bin") || has("pytorch_model.bin.index.json")) => {
            "; pickles such as pytorch_model.bin are not read, so save the model as safetensors".to_owned()
        }
        None => String::new(),
    };
    Error::file(folder, format!("this folder has no {part}{remedy}"))
}

fn first_gguf_file(folder: &Path) -> Option<PathBuf> {
    let models =
        folder.read_dir().ok()?.flatten().filter(|entry| !is_mmproj_name(&entry.file_name().to_string_lossy()));
    models.map(|entry| entry.path()).filter(|path| has_gguf_extension(path)).min()
}

pub(crate) fn is_mmproj_name(name: &str) -> bool {
    name.ends_with(".gguf") && name.contains("mmproj")
}

pub(crate) fn has_gguf_extension(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "gguf")
}

/// The error for a file that must be there.
pub(crate) fn missing(path: &Path) -> Error {
    Error::file(path, "the file is missing")
}
