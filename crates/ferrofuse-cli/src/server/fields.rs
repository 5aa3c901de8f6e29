//! Takes a request's fields one by one, so that an error names its field and none is silently ignored.

use std::fmt::Display;
use std::ops::RangeInclusive;

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::error::{ApiError, Result};

/// These cannot change a reply. The server has one model, whatever name a client knows it by.
const HARMLESS: &[&str] = &[
    "model",
    "user",
    "metadata",
    "store",
    "service_tier",
    "safety_identifier",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
];

/// Options that are not supported, each with the JSON of the value that asks for nothing.
const NEUTRAL: &[(&str, &str)] = &[
    ("echo", "false"),
    ("best_of", "1"),
    ("suffix", r#""""#),
    ("modalities", r#"["text"]"#),
    ("verbosity", r#""medium""#),
];

/// The fields that have not been taken. One that is null counts as absent.
pub struct Fields(Map<String, Value>);

impl Fields {
    pub fn parse(body: &[u8]) -> Result<Fields> {
        let invalid = |error| ApiError::new(StatusCode::BAD_REQUEST, format!("the body is not a JSON object: {error}"));
        let mut fields: Map<String, Value> = serde_json::from_slice(body).map_err(invalid)?;
        fields.retain(|_, value| !value.is_null());
        Ok(Fields(fields))
    }

    pub fn optional<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.0.remove(name).map(serde_json::from_value).transpose();
        value.map_err(|error| ApiError::field(name, format_args!("is not valid: {error}")))
    }

    pub fn required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.optional(name)?.ok_or_else(|| ApiError::field(name, "is missing"))
    }

    pub fn flag(&mut self, name: &str) -> Result<bool> {
        Ok(self.optional(name)?.unwrap_or(false))
    }

    pub fn within<T>(&mut self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        match self.optional(name)? {
            Some(value) if !range.contains(&value) => {
                Err(ApiError::field(name, format!("is {value}, but must be from {} to {}", range.start(), range.end())))
            }
            value => Ok(value),
        }
    }

    /// Refuses whatever is left, unless it could not have changed the reply.
    pub fn finish(self) -> Result<()> {
        let is_idle = |name: &str, json: &str| HARMLESS.contains(&name) || NEUTRAL.contains(&(name, json));
        match self.0.iter().find(|(name, value)| !is_idle(name, &value.to_string())) {
            Some((name, _)) => Err(ApiError::field(name, "is not supported").code("unsupported_parameter")),
            None => Ok(()),
        }
    }
}
