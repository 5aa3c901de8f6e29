//! Reads a checkpoint's text and JSON files, however an editor saved them.

use std::io::ErrorKind;
use std::path::Path;

use serde_json::{Map, Value};

use crate::{Error, Result, gguf};

/// A JSON object.
pub(crate) type Object = Map<String, Value>;

/// The text of a file in UTF-8, or in UTF-16 with a byte-order mark. Such a mark is dropped, and line ends stay.
pub fn load_text(path: impl AsRef<Path>) -> Result<String> {
    read_text(path.as_ref())?.ok_or_else(|| missing(path.as_ref()))
}

/// As [`load_text`], or `None` if there is no such file.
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
    // UTF-16 without a mark may pass for UTF-8 that is full of NULs.
    let text = text.filter(|text| !text.contains('\0'));
    text.map(Some).ok_or_else(|| Error::file(path, "the text is not valid Unicode, or holds NULs; save it as UTF-8"))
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

/// Fails if a path is one file of a checkpoint rather than its folder.
pub(crate) fn check_is_whole(model: &Path) -> Result<()> {
    if !model.is_file() || !model.extension().is_some_and(|extension| extension == "json" || extension == "safetensors")
    {
        return Ok(());
    }
    let folder = model.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    Err(Error::file(model, format!("this is one file of a model; give its folder, {}", folder.display())))
}

/// The error for a folder that lacks some part of a checkpoint. It may hold a GGUF file instead.
pub(crate) fn lacking(folder: &Path, part: &str) -> Error {
    let remedy = gguf::first_in(folder).map(|file| format!("; to use a GGUF file, give its path, {}", file.display()));
    Error::file(folder, format!("this folder has no {part}{}", remedy.unwrap_or_default()))
}

/// The error for a file that must be there.
pub(crate) fn missing(path: &Path) -> Error {
    Error::file(path, "the file is missing")
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Option<String> {
    let (pairs, []) = bytes.as_chunks() else { return None };
    char::decode_utf16(pairs.iter().copied().map(unit)).map(|decoded| decoded.ok()).collect()
}
