//! All that the result of a run depends on. A checkpoint is resumed only by a run with the same.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::Hasher;

use ferrofuse::{Array, s};
use ferrofuse_nn::Module;
use serde_json::{Value, json};
use twox_hash::XxHash64;

use super::{Dataset, Settings, examples};
use crate::{Decoder, Model, Result};

/// Weights are read from the device in pieces of this size.
const PIECE_BYTES: usize = 8 << 20;
/// The fields of a config that change no result of training. The type that the model runs in is compared by itself.
const IMMATERIAL: [&str; 9] = [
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
    config.retain(|field, value| !value.is_null() && !IMMATERIAL.contains(&field.as_str()));
    let mut identity = json!(settings);
    identity["data"] = hex(examples::digest(&data.examples));
    identity["dtype"] = model.dtype().name().into();
    identity["config"] = config.into();
    identity["model"] = hex(weights_digest(model.decoder())?);
    Ok(identity)
}

/// The first way in which a `saved` run differs from this one, as a message.
pub(super) fn difference(saved: &Value, own: &Value) -> Option<String> {
    // Reading a float from JSON may change its last bit, so `own` is read the same way.
    let own: Value = serde_json::from_str(&own.to_string()).unwrap_or_default();
    let name = differing_key(saved, &own)?;
    let (saved, own) = (&saved[name], &own[name]);
    let difference = match (name, differing_key(saved, own)) {
        ("data", _) => "had other tokens: the examples, the tokenizer or the chat template have changed".to_owned(),
        ("model", _) => "had other weights".to_owned(),
        ("config", Some(field)) => format!("had {} for the base's `{field}`, not {}", saved[field], own[field]),
        _ => format!("is {saved}, not {own}"),
    };
    Some(format!("this run's `{name}` {difference}"))
}

pub(super) fn hex(digest: u64) -> Value {
    format!("{digest:016x}").into()
}

fn differing_key<'a>(a: &'a Value, b: &'a Value) -> Option<&'a str> {
    let keys: BTreeSet<&String> = [a, b].into_iter().filter_map(Value::as_object).flat_map(|all| all.keys()).collect();
    // JSON makes no difference between `10000` and `10000.0`.
    let is_same_number = |a: &Value, b: &Value| a.is_f64() != b.is_f64() && a.as_f64() == b.as_f64();
    keys.into_iter().find(|&key| a[key] != b[key] && !is_same_number(&a[key], &b[key])).map(String::as_str)
}

/// Tells one model from another, wherever it is kept: by the name, type, shape and every byte of each parameter.
fn weights_digest(decoder: &Decoder) -> Result<u64> {
    let parameters: BTreeMap<String, &Array> = decoder.parameters().into_iter().collect();
    let mut hasher = XxHash64::with_seed(0);
    for (name, parameter) in parameters {
        hasher.write(format!("{name} {} {:?}", parameter.dtype(), parameter.shape()).as_bytes());
        let (flat, step) = (parameter.flatten(), PIECE_BYTES / parameter.dtype().size());
        for start in (0..flat.size()).step_by(step) {
            hasher.write(&flat.slice(s![start..flat.size().min(start + step)]).to_bytes()?);
        }
    }
    Ok(hasher.finish())
}
