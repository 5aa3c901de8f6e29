//! Presents a GGUF file as the checkpoint that it was converted from: its JSON files, and its tensors by their old
//! names.

mod config;
mod generation;
mod layout;
mod pre_tokenizers;
mod rope;
mod tensors;
mod tokenizer;
mod vocabulary;

use std::collections::BTreeMap;
use std::path::Path;

use ferrofuse::io::{self, GgufValue};
use serde_json::Value;

pub use self::config::GgufFile;
pub use self::layout::GgufLayout;
pub(crate) use self::rope::choose_rope_factors;
pub(crate) use self::tensors::read_tensors;
use self::vocabulary::Vocabulary;
use crate::checkpoint::files::{self, Object};
use crate::{Error, Result};

/// Whether a model's path is that of a GGUF file rather than a folder.
pub(crate) fn is_file(model: &Path) -> bool {
    model.is_file() || (!model.is_dir() && files::has_gguf_extension(model))
}

/// What a folder would hold in the JSON file `name`, other than the config, which is the family's to make.
pub(crate) fn json_file(path: &Path, name: &str) -> Result<Option<Object>> {
    let metadata = || io::load_gguf_metadata(path);
    Ok(Some(match name {
        "generation_config.json" => generation::config(Metadata { path, values: &metadata()? })?,
        "tokenizer.json" => tokenizer::describe(Metadata { path, values: &metadata()? })?,
        "tokenizer_config.json" => tokenizer::config(Metadata { path, values: &metadata()? })?,
        _ => return Ok(None),
    }))
}

/// The token that llama.cpp starts each prompt with, if it does.
pub(crate) fn start_token(path: &Path) -> Result<Option<String>> {
    let values = io::load_gguf_metadata(path)?;
    let vocabulary = Vocabulary::read(Metadata { path, values: &values })?;
    Ok(vocabulary.start().map(|(_, token)| token.to_owned()))
}

/// A file's keys and values.
#[derive(Clone, Copy)]
struct Metadata<'a> {
    path: &'a Path,
    values: &'a BTreeMap<String, GgufValue>,
}

impl<'a> Metadata<'a> {
    fn error(self, key: &str, problem: impl std::fmt::Display) -> Error {
        Error::file(self.path, format!("`{key}` {problem}"))
    }

    fn text(self, key: &str) -> Option<&'a str> {
        self.values.get(key)?.as_str()
    }

    fn texts(self, key: &str) -> Result<&'a [String]> {
        match self.values.get(key) {
            Some(GgufValue::Strings(texts)) => Ok(texts),
            _ => Err(self.error(key, "is missing, or is not a list of texts")),
        }
    }

    fn integers(self, key: &str) -> Option<&'a [i64]> {
        if let Some(GgufValue::Integers(integers)) = self.values.get(key) { Some(integers) } else { None }
    }

    fn integer(self, key: &str) -> Option<i64> {
        self.values.get(key)?.as_integer()
    }

    fn number(self, key: &str) -> Option<f64> {
        match *self.values.get(key)? {
            GgufValue::Float(float) => Some(float),
            GgufValue::Integer(integer) => Some(integer as f64),
            _ => None,
        }
    }

    fn flag(self, key: &str) -> Option<bool> {
        if let Some(&GgufValue::Bool(flag)) = self.values.get(key) { Some(flag) } else { None }
    }

    /// The single values among some keys, each under the name of its field.
    fn fields(self, prefix: &str, names: &[(&str, &str)]) -> Result<Object> {
        const DIFFERS: &str = "differs between layers, which is not supported";
        let mut fields = Object::new();
        for &(key, field) in names {
            let key = format!("{prefix}.{key}");
            let value = match self.values.get(&key) {
                None => continue,
                Some(GgufValue::Bool(flag)) => Value::from(*flag),
                Some(GgufValue::Integer(integer)) => Value::from(*integer),
                Some(GgufValue::Float(float)) => Value::from(*float),
                Some(GgufValue::String(text)) => Value::from(text.as_str()),
                Some(GgufValue::Integers(per_layer)) => {
                    let Some(&largest) = per_layer.iter().max() else { continue };
                    // A layer that lacks a part has 0 for its size.
                    if per_layer.iter().any(|&size| size != 0 && size != largest) {
                        return Err(self.error(&key, DIFFERS));
                    }
                    Value::from(largest)
                }
                Some(_) => return Err(self.error(&key, DIFFERS)),
            };
            fields.insert(field.to_owned(), value);
        }
        Ok(fields)
    }
}

/// The fields of a JSON object.
fn object(value: Value) -> Object {
    if let Value::Object(fields) = value { fields } else { Object::new() }
}
