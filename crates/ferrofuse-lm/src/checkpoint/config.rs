//! A model's configuration, read field by field so that each error names its field.

use ferrofuse::DType;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::files::{self, Object};
use crate::{Error, Result};

/// Set by the loader, to tell a family that the MTP head is to be built.
const MTP_HEAD: &str = "ferrofuse_draft_head";

/// No real model comes near this size, and the product of two such sizes cannot overflow.
const MAX_SIZE: usize = 1 << 28;
pub(crate) const MAX_LAYERS: usize = 1024;
/// What a `text_config` inherits from the config around it, where it has none of its own.
const INHERITED: [&str; 2] = ["model_type", "eos_token_id"];
/// These describe how the whole model is stored, so the outer config decides them.
const STORAGE: [&str; 5] = ["dtype", "torch_dtype", "quantization", "quantization_config", "transformers_weights"];

/// The fields of a `config.json`, or of an object in one. A field that is `null` counts as absent.
#[derive(Clone, Debug, Default)]
pub struct Config(Object);

impl From<Object> for Config {
    fn from(fields: Object) -> Config {
        Config(fields)
    }
}

impl From<Config> for Object {
    fn from(config: Config) -> Object {
        config.0
    }
}

impl From<Config> for Value {
    fn from(config: Config) -> Value {
        config.0.into()
    }
}

impl Config {
    /// The nested `text_config` with what it needs of these fields, or all of them if there is none.
    pub(crate) fn into_text_config(self) -> Result<Config> {
        let Some(mut text) = self.optional("text_config")?.map(Config) else { return Ok(self) };
        text.inherit(&self, &INHERITED);
        for field in STORAGE {
            if let Some(value) = self.get(field) {
                text.set(field, value.clone());
            }
        }
        // Each of transformers' classes reads only one of the two, and fails if it then finds no LM head.
        if self.flag("tie_word_embeddings")? {
            text.set("tie_word_embeddings", true);
        }
        Ok(text)
    }

    /// Copies from `outer` each of `fields` that is absent here.
    pub fn inherit(&mut self, outer: &Config, fields: &[&str]) {
        for &field in fields {
            if let (None, Some(value)) = (self.get(field), outer.get(field)) {
                self.set(field, value.clone());
            }
        }
    }

    /// The object in `field`, which is empty if there is none.
    pub fn nested(&self, field: &str) -> Result<Config> {
        Ok(Config(self.optional(field)?.unwrap_or_default()))
    }

    /// These fields, and a family's defaults for those that are left out. A `null` stays.
    pub fn with_defaults(&self, defaults: &[(&str, usize)]) -> Config {
        let mut fields = self.0.clone();
        for &(field, value) in defaults {
            fields.entry(field).or_insert(value.into());
        }
        Config(fields)
    }

    /// All the fields.
    pub fn fields(&self) -> &Object {
        &self.0
    }

    /// Sets a field.
    pub fn set(&mut self, field: &str, value: impl Into<Value>) {
        self.set_value(field, value.into());
    }

    /// Not generic, so that the map's insertion is compiled once.
    #[inline(never)]
    fn set_value(&mut self, field: &str, value: Value) {
        self.0.insert(field.to_owned(), value);
    }

    /// Sets a field if it is absent.
    pub fn set_default(&mut self, field: &str, value: impl Into<Value>) {
        if self.get(field).is_none() {
            self.set(field, value);
        }
    }

    /// Sets all the fields that another config has.
    pub fn extend(&mut self, other: Config) {
        self.0.extend(other.0);
    }

    /// Removes a field.
    pub fn remove(&mut self, field: &str) {
        self.0.shift_remove(field);
    }

    /// A field as it is written, unless it is absent.
    pub fn get(&self, field: &str) -> Option<&Value> {
        self.0.get(field).filter(|value| !value.is_null())
    }

    /// A field that may be absent.
    pub fn optional<T: DeserializeOwned>(&self, field: &str) -> Result<Option<T>> {
        let Some(value) = self.checked_value(field)? else { return Ok(None) };
        T::deserialize(value).map(Some).map_err(|error| wrong_type(field, &error))
    }

    /// The part of [`Config::optional`] that is the same for every type.
    fn checked_value(&self, field: &str) -> Result<Option<Value>> {
        let Some(value) = self.get(field) else { return Ok(None) };
        if let Some(float) = value[files::FLOAT_TAG].as_str() {
            return Err(Error::config(field, format!("is {float}, but must be finite")));
        }
        Ok(Some(whole_numbers(value)))
    }

    /// A field that must be there.
    pub fn required<T: DeserializeOwned>(&self, field: &str) -> Result<T> {
        self.optional(field)?.ok_or_else(|| Error::config(field, "is missing"))
    }

    /// A boolean that is false by default.
    pub fn flag(&self, field: &str) -> Result<bool> {
        Ok(self.optional(field)?.unwrap_or(false))
    }

    /// Whether the model is to be loaded with its multi-token prediction head.
    pub fn wants_mtp_head(&self) -> bool {
        self.get(MTP_HEAD).is_some()
    }

    pub(crate) fn announces_mtp_head(&self) -> bool {
        self.optional::<usize>("mtp_num_hidden_layers").is_ok_and(|layers| layers > Some(0))
    }

    pub(crate) fn request_mtp_head(&mut self) {
        self.set(MTP_HEAD, true);
    }

    /// A size that may be absent.
    pub fn optional_size(&self, field: &str) -> Result<Option<usize>> {
        match self.optional(field)? {
            Some(size) if !(1..=MAX_SIZE).contains(&size) => {
                Err(Error::config(field, format!("is {size}, but must be from 1 to {MAX_SIZE}")))
            }
            size => Ok(size),
        }
    }

    /// A size that must be there.
    pub fn size(&self, field: &str) -> Result<usize> {
        self.optional_size(field)?.ok_or_else(|| Error::config(field, "is missing"))
    }

    /// A required size with an upper limit, for one that the work of building a model grows with.
    pub fn size_up_to(&self, field: &str, most: usize) -> Result<usize> {
        match self.size(field)? {
            size if size > most => Err(Error::config(field, format!("is {size}, but can be at most {most}"))),
            size => Ok(size),
        }
    }

    /// A size that must divide the one in the field `whole`.
    pub fn divisor(&self, field: &str, whole: &str) -> Result<usize> {
        let (part, total) = (self.size(field)?, self.size(whole)?);
        if !total.is_multiple_of(part) {
            return Err(Error::config(field, format!("is {part}, which does not divide `{whole}` ({total})")));
        }
        Ok(part)
    }

    /// A finite number above zero, that may be absent.
    pub fn positive(&self, field: &str) -> Result<Option<f32>> {
        match self.optional::<f32>(field)? {
            Some(value) if !(value.is_finite() && value > 0.0) => {
                Err(Error::config(field, format!("is {value}, but must be finite and above 0")))
            }
            value => Ok(value),
        }
    }

    /// The token ids in a field that holds one or a list. Negative ids stand for none.
    pub(crate) fn token_ids(&self, field: &str) -> Result<Vec<u32>> {
        let ids: Vec<i64> = match self.0.get(field) {
            Some(Value::Array(_)) => self.required(field)?,
            _ => self.optional(field)?.into_iter().collect(),
        };
        Ok(ids.into_iter().filter_map(|id| id.try_into().ok()).collect())
    }

    /// The float type that the config gives for the weights.
    pub(crate) fn dtype(&self) -> Result<Option<DType>> {
        let name: Option<String> = self.optional("dtype")?.or(self.optional("torch_dtype")?);
        Ok(match name.as_deref() {
            Some("bfloat16") => Some(DType::BF16),
            Some("float16") => Some(DType::F16),
            Some("float32") => Some(DType::F32),
            _ => None,
        })
    }
}

#[cold]
fn wrong_type(field: &str, error: &serde_json::Error) -> Error {
    Error::config(field, format!("has an {error}"))
}

/// Turns `64.0` into `64`: JSON makes no difference between them, and some writers give the first.
fn whole_numbers(value: &Value) -> Value {
    if let Value::Array(items) = value {
        return items.iter().map(whole_numbers).collect();
    }
    match value.as_f64() {
        Some(number) if value.is_f64() && number.fract() == 0.0 && number.abs() < 1e15 => Value::from(number as i64),
        _ => value.clone(),
    }
}
