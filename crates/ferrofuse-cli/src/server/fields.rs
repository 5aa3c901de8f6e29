//! Takes a request's fields one by one, so that an error names its field and none is silently ignored.

use std::fmt::{self, Display, Formatter};
use std::ops::RangeInclusive;

use axum::http::StatusCode;
use serde::de::{DeserializeOwned, Deserializer, IgnoredAny, MapAccess, Visitor};
use serde_json::{Map, Value};

use super::error::{ApiError, Result};
use super::prompts::{Prompt, Prompts};
use super::value_budget::{MAX_VALUES, ValueBudget};
use super::{compatibility, surrogates};

/// Objects whose entries count as fields: Ollama's options, and what a client forgot to merge into the body.
const WRAPPERS: [&str; 2] = ["options", "extra_body"];

/// The fields of a route that are not parsed as the others are.
#[derive(Clone, Copy, Default)]
pub struct SpecialFields {
    /// The field that holds texts or token ids in bulk.
    pub prompts: Option<&'static str>,
    /// The fields that this route reads, and that other routes skip.
    pub kept: &'static [&'static str],
}

impl SpecialFields {
    pub const NONE: SpecialFields = SpecialFields { prompts: None, kept: &[] };
}

/// The fields that have not been taken. One that is null counts as absent.
#[derive(Default)]
pub struct Fields {
    special: SpecialFields,
    values: Map<String, Value>,
    prompts: Option<Prompts>,
    budget: ValueBudget,
    /// Whether the parser is within the prompts, which an error should then name.
    in_prompts: bool,
}

impl Fields {
    pub fn parse(mut body: Vec<u8>, special: SpecialFields) -> Result<Fields> {
        surrogates::replace_lone(&mut body);
        let json = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&body);
        let mut fields = Fields { special, ..Fields::default() };
        let mut parser = serde_json::Deserializer::from_slice(json);
        let outcome = parser.deserialize_map(&mut fields).and_then(|()| parser.end());
        fields.check_budget()?;
        match outcome {
            Ok(()) => {
                for name in WRAPPERS {
                    fields.flatten(name)?;
                }
                Ok(fields)
            }
            Err(error) if fields.in_prompts && error.is_data() => {
                Err(ApiError::field(fields.prompts_name(), format_args!("is not valid: {error}")))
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

    /// The route's prompt field, which may hold one prompt or several.
    pub fn prompts(&mut self) -> Result<Vec<Prompt>> {
        match self.prompts.take() {
            None => Err(ApiError::field(self.prompts_name(), "is missing")),
            Some(Prompts::Token(_)) => Err(ApiError::field(self.prompts_name(), "must be a string or a list")),
            Some(Prompts::One(prompt)) => Ok(vec![prompt]),
            Some(Prompts::Many(prompts)) => Ok(prompts),
        }
    }

    /// A field, without taking it.
    pub fn peek(&self, name: &str) -> Option<&Value> {
        self.values.get(name)
    }

    /// Of several names for one field, the first that the request uses, or else the first. The others are dropped.
    pub fn name(&mut self, names: &[&'static str]) -> &'static str {
        let used = names.iter().copied().find(|name| self.values.contains_key(*name)).unwrap_or(names[0]);
        self.values.retain(|name, _| name == used || !names.contains(&name.as_str()));
        used
    }

    pub fn optional<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        self.values.remove(name).map(|value| typed(name, value)).transpose()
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
        let is_unsupported =
            |name: &str, value| !compatibility::is_ignored(name) && !compatibility::is_neutral(name, value);
        match self.values.iter().find(|(name, value)| is_unsupported(name, value)) {
            Some((name, _)) => Err(ApiError::unsupported(name, "is not supported")),
            None => Ok(()),
        }
    }

    /// Makes fields of an object's entries, where the request does not have them already.
    fn flatten(&mut self, name: &str) -> Result<()> {
        let entries: Map<String, Value> = self.optional(name)?.unwrap_or_default();
        for (name, value) in entries.into_iter().filter(|(_, value)| !value.is_null()) {
            self.values.entry(name).or_insert(value);
        }
        Ok(())
    }

    fn prompts_name(&self) -> &'static str {
        self.special.prompts.unwrap_or_default()
    }

    fn check_budget(&self) -> Result<()> {
        if self.budget.is_exceeded() {
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body has over {MAX_VALUES} values")));
        }
        Ok(())
    }
}

/// A field, or a part of one, as a type.
pub fn typed<T: DeserializeOwned>(name: &str, value: Value) -> Result<T> {
    serde_json::from_value(value).map_err(|error| ApiError::field(name, format_args!("is not valid: {error}")))
}

impl<'de> Visitor<'de> for &mut Fields {
    type Value = ();

    fn expecting(&self, f: &mut Formatter) -> fmt::Result {
        f.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<(), A::Error> {
        while let Some(name) = entries.next_key::<String>()? {
            if compatibility::is_ignored(&name) && !self.special.kept.contains(&name.as_str()) {
                entries.next_value::<IgnoredAny>()?;
            } else if self.special.prompts == Some(&name) {
                self.in_prompts = true;
                self.prompts = entries.next_value()?;
                self.in_prompts = false;
            } else {
                self.values.insert(name, entries.next_value_seed(&mut self.budget)?);
            }
        }
        self.values.retain(|_, value| !value.is_null());
        Ok(())
    }
}
