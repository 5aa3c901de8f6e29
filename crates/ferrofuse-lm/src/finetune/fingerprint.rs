//! A run's fingerprint: all that its result depends on. A checkpoint is resumed only by a run with the same one.

use std::hash::Hasher;

use ferrofuse::s;
use ferrofuse_nn::{Module, Parameters};
use serde_json::{Value, json};
use twox_hash::XxHash64;

use super::{Dataset, Settings, examples};
use crate::{Decoder, Model, Result};

/// Weights are read from the device in chunks of this size.
const CHUNK_BYTES: usize = 8 << 20;
/// The fields of a config that change no result of training. The type that the model runs in is compared by itself.
const IGNORED_CONFIG_FIELDS: [&str; 9] = [
    "_name_or_path",
    "architectures",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "pad_token_id",
    "torch_dtype",
    "transformers_version",
    "use_cache",
];

/// The settings, the data and the base of a run, by name.
pub(super) fn of(model: &Model, data: &Dataset, settings: &Settings) -> Result<Value> {
    let mut config = model.config.fields().clone();
    config.retain(|field, value| !value.is_null() && !IGNORED_CONFIG_FIELDS.contains(&field.as_str()));
    let mut fingerprint = json!(settings);
    fingerprint["data"] = hex(examples::digest(&data.examples));
    fingerprint["dtype"] = model.dtype().name().into();
    fingerprint["config"] = config.into();
    fingerprint["model"] = hex(weights_digest(model.decoder())?);
    Ok(fingerprint)
}

/// The first way in which a `saved` run differs from this one, as a message.
pub(super) fn difference(saved: &Value, current: &Value) -> Option<String> {
    // Reading a float from JSON may change its last bit, so `current` is read the same way.
    let current: Value = serde_json::from_str(&current.to_string()).unwrap_or_default();
    let name = differing_key(saved, &current)?;
    let saved = &saved[name];
    let current = &current[name];
    let difference = match (name, differing_key(saved, current)) {
        ("data", _) => "had other tokens: the examples, the tokenizer or the chat template have changed".to_owned(),
        ("model", _) => "had other weights".to_owned(),
        ("config", Some(field)) => format!("had {} for the base's `{field}`, not {}", saved[field], current[field]),
        _ => format!("is {saved}, not {current}"),
    };
    Some(format!("this run's `{name}` {difference}"))
}

pub(super) fn hex(digest: u64) -> Value {
    format!("{digest:016x}").into()
}

fn differing_key<'a>(a: &'a Value, b: &'a Value) -> Option<&'a str> {
    let keys = [a, b].into_iter().filter_map(Value::as_object).flat_map(|all| all.keys());
    // JSON makes no difference between `10000` and `10000.0`.
    let is_same_number = |a: &Value, b: &Value| a.is_f64() != b.is_f64() && a.as_f64() == b.as_f64();
    keys.filter(|&key| a[key] != b[key] && !is_same_number(&a[key], &b[key])).min().map(String::as_str)
}

pub(super) fn sorted_parameters(decoder: &Decoder) -> Parameters {
    let mut sorted = Parameters::new();
    for (name, parameter) in decoder.parameters() {
        sorted.insert(name, parameter.clone());
    }
    sorted
}

/// A hash of the name, type, shape and every byte of each parameter, wherever the model is kept.
fn weights_digest(decoder: &Decoder) -> Result<u64> {
    let mut hasher = XxHash64::with_seed(0);
    for (name, parameter) in sorted_parameters(decoder) {
        hasher.write(format!("{name} {} {:?}", parameter.dtype(), parameter.shape()).as_bytes());
        let flat = parameter.flatten();
        let step = CHUNK_BYTES / parameter.dtype().size();
        for start in (0..flat.size()).step_by(step) {
            hasher.write(&flat.slice(s![start..flat.size().min(start + step)]).to_bytes()?);
        }
    }
    Ok(hasher.finish())
}
