//! The fields of one row, from which its parts are taken. What is left must be metadata.

use serde_json::{Map, Value};

use super::columns::{self, Columns, Part};
use crate::Result;
use crate::finetune::invalid;

pub(super) struct Field {
    /// As the file has it.
    pub name: String,
    /// The normalised name.
    pub key: String,
    pub value: Value,
}

impl Field {
    pub fn is_blank(&self) -> bool {
        match &self.value {
            Value::String(text) => text.trim().is_empty(),
            Value::Array(list) => list.is_empty(),
            Value::Object(fields) => fields.is_empty(),
            other => other.is_null(),
        }
    }

    /// The value as text. A number or a truth value is an answer too, and a table would not tell it from text.
    pub fn into_text(self) -> Result<String> {
        match self.value {
            Value::String(text) => Ok(text),
            Value::Number(_) | Value::Bool(_) => Ok(self.value.to_string()),
            _ => Err(invalid(format!("`{}` must be a string", self.name))),
        }
    }

    /// The value of a field that holds a list or an object, or its JSON text.
    pub fn into_json(self) -> Result<Value> {
        parsed(self.value, &self.name)
    }
}

/// A list or an object, which tables and some data sets store as JSON text.
pub(super) fn parsed(value: Value, name: &str) -> Result<Value> {
    let Value::String(text) = value else { return Ok(value) };
    serde_json::from_str(&text).map_err(|error| invalid(format!("`{name}` is text that is not valid JSON: {error}")))
}

pub(super) struct Fields<'a> {
    pub remaining: Vec<Field>,
    columns: &'a Columns,
}

impl<'a> Fields<'a> {
    /// A null is no field: Arrow gives each row the fields of all the others, as nulls.
    pub fn new(object: Map<String, Value>, columns: &'a Columns) -> Fields<'a> {
        let field = |(name, value): (String, Value)| Field { key: columns::key(&name), name, value };
        Fields { remaining: object.into_iter().filter(|(_, value)| !value.is_null()).map(field).collect(), columns }
    }

    /// The part that a field stands for, unless it is ignored.
    pub fn part(&self, field: &Field) -> Option<Part> {
        self.columns.part(&field.key).filter(|_| !self.columns.ignores(&field.key))
    }

    /// Whether the user has named the field of a part.
    pub fn is_named(&self, part: Part) -> bool {
        self.columns.named().any(|(named, _)| named == part)
    }

    /// The field that [`Fields::take`] would start with.
    pub fn get(&self, part: Part) -> Option<&Field> {
        self.position(part).map(|at| &self.remaining[at])
    }

    /// Takes out a part. The texts of several fields that the user has named for it are joined.
    pub fn take(&mut self, part: Part) -> Result<Option<Field>> {
        let Some(mut field) = self.position(part).map(|at| self.remaining.remove(at)) else { return Ok(None) };
        while let Some(at) = self.position(part).filter(|_| self.is_named(part)) {
            field = joined(field, self.remaining.remove(at))?;
        }
        Ok(Some(field))
    }

    /// Takes out a part that an example can do without.
    pub fn take_unless_blank(&mut self, part: Part) -> Result<Option<Field>> {
        Ok(self.take(part)?.filter(|field| !field.is_blank()))
    }

    /// Takes out the fields with some keys, unless they are ignored.
    pub fn take_keys(&mut self, is_wanted: impl Fn(&str) -> bool) -> Vec<Field> {
        self.remaining.extract_if(.., |field| is_wanted(&field.key) && !self.columns.ignores(&field.key)).collect()
    }

    fn position(&self, part: Part) -> Option<usize> {
        let named = self.columns.named().filter(|&(named, _)| named == part).map(|(_, key)| key);
        let usual = part.usual_names().iter().copied().filter(|_| !self.is_named(part));
        let find =
            |key: &str| self.remaining.iter().position(|field| field.key == key && self.part(field) == Some(part));
        let found: Vec<usize> = named.chain(usual).filter_map(find).collect();
        found.iter().find(|&&at| !self.remaining[at].is_blank()).or(found.first()).copied()
    }
}

/// The texts of two fields with a blank line between them.
pub(super) fn joined(first: Field, second: Field) -> Result<Field> {
    match (first.is_blank(), second.is_blank()) {
        (_, true) => Ok(first),
        (true, _) => Ok(second),
        _ => {
            let name = first.name.clone();
            let key = first.key.clone();
            Ok(Field { name, key, value: format!("{}\n\n{}", first.into_text()?, second.into_text()?).into() })
        }
    }
}
