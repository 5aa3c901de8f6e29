//! Reads a checkpoint's text and JSON files, however an editor saved them.

use std::io::ErrorKind;
use std::path::Path;

use serde_json::{Map, Value};

use crate::{Error, Result, gguf};

/// A JSON object.
pub(crate) type Object = Map<String, Value>;

/// The text of a file, or `None` if there is no such file. A byte-order mark tells its encoding, and is dropped.
pub(crate) fn read_text(path: &Path) -> Result<Option<String>> {
    let bytes = match std::fs::read(path) {
        Ok(bytes) => bytes,
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        Err(error) => return Err(Error::file(path, error)),
    };
    let text = match bytes.as_slice() {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] => String::from_utf8(rest.to_vec()).ok(),
        _ => String::from_utf8(bytes).ok(),
    };
    text.map(Some).ok_or_else(|| Error::file(path, "the text is not valid Unicode; save it as UTF-8"))
}

/// The object in a JSON file, or `None` if there is no such file.
pub(crate) fn read_object(path: &Path) -> Result<Option<Object>> {
    let parse = |text: String| serde_json::from_str(&text);
    read_text(path)?.map(parse).transpose().map_err(|error| Error::file(path, format!("not a JSON object: {error}")))
}

/// The object in one of a model's JSON files, or what stands for it if the model is a GGUF file.
pub(crate) fn model_object(model: &Path, name: &str) -> Result<Option<Object>> {
    if gguf::is_file(model) { gguf::json_file(model, name) } else { read_object(&model.join(name)) }
}

/// The error for a file that a checkpoint must have.
pub(crate) fn missing(path: &Path) -> Error {
    Error::file(path, "the file is missing")
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Option<String> {
    let (pairs, []) = bytes.as_chunks() else { return None };
    char::decode_utf16(pairs.iter().copied().map(unit)).map(|decoded| decoded.ok()).collect()
}
