//! Takes a request's fields one by one, so that an error names its field and none is silently ignored.

use std::fmt::{self, Display, Formatter};
use std::ops::RangeInclusive;

use axum::http::StatusCode;
use serde::de::{DeserializeOwned, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::{Map, Value};

use super::error::{ApiError, Result};
use super::prompts::Prompts;
use super::values::{MAX_VALUES, ValueBudget};

/// These cannot change a reply, and are skipped unread. The server has one model, whatever name a client knows it by.
const HARMLESS: &[&str] =
    &["model", "metadata", "store", "service_tier", "prediction", "prompt_cache_options", "prompt_cache_retention"];

/// Options that are not supported, each with the JSON of the value that asks for nothing.
const NEUTRAL: &[(&str, &str)] = &[
    ("echo", "false"),
    ("best_of", "1"),
    ("suffix", r#""""#),
    ("modalities", r#"["text"]"#),
    ("verbosity", r#""medium""#),
];

/// The fields that have not been taken. One that is null counts as absent.
#[derive(Default)]
pub struct Fields {
    values: Map<String, Value>,
    prompts: Option<Prompts>,
    budget: ValueBudget,
    /// Whether the parser is within `prompt`, which an error should then name.
    in_prompt: bool,
}

impl Fields {
    pub fn parse(body: &[u8]) -> Result<Fields> {
        let (mut fields, mut parser) = (Fields::default(), serde_json::Deserializer::from_slice(body));
        let outcome = parser.deserialize_map(&mut fields).and_then(|()| parser.end());
        fields.check_budget()?;
        match outcome {
            Ok(()) => Ok(fields),
            Err(error) if fields.in_prompt && error.is_data() => {
                Err(ApiError::field("prompt", format_args!("is not valid: {error}")))
            }
            Err(error) => {
                Err(ApiError::new(StatusCode::BAD_REQUEST, format!("the body is not a JSON object: {error}")))
            }
        }
    }

    /// Counts the values of JSON that a string holds, before that is parsed.
    pub fn count_embedded(&mut self, json: &str) -> Result<()> {
        self.budget.spend_on(json);
        self.check_budget()
    }

    pub fn prompts(&mut self) -> Result<Prompts> {
        self.prompts.take().ok_or_else(|| ApiError::field("prompt", "is missing"))
    }

    pub fn optional<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.values.remove(name).map(serde_json::from_value).transpose();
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
        let is_neutral = |name: &str, value: &Value| NEUTRAL.contains(&(name, &value.to_string()));
        let left = self.values.iter().find(|(name, value)| !is_neutral(name, value)).map(|(name, _)| name.as_str());
        match left.or(self.prompts.map(|_| "prompt")) {
            Some(name) => Err(ApiError::field(name, "is not supported").code("unsupported_parameter")),
            None => Ok(()),
        }
    }

    fn check_budget(&self) -> Result<()> {
        if self.budget.is_exceeded() {
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body has over {MAX_VALUES} values")));
        }
        Ok(())
    }
}

impl<'de> Visitor<'de> for &mut Fields {
    type Value = ();

    fn expecting(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while let Some(name) = entries.next_key::<String>()? {
            if HARMLESS.contains(&name.as_str()) {
                entries.next_value::<IgnoredAny>()?;
            } else if name == "prompt" {
                self.in_prompt = true;
                self.prompts = entries.next_value()?;
                self.in_prompt = false;
            } else {
                self.values.insert(name, entries.next_value_seed(&mut self.budget)?);
            }
        }
        self.values.retain(|_, value| !value.is_null());
        Ok(())
    }
}
