//! XML has only text, so a parameter's schema says whether `42` is a number.

use std::collections::HashSet;

use serde_json::Value;

use super::json_literal;

/// What a parameter may be.
#[derive(Clone, Default)]
pub(super) struct Types {
    /// The types of which any value will do.
    names: Vec<String>,
    /// The values that are listed one by one.
    values: Vec<Value>,
}

impl Types {
    /// Those of the parameter `key`, by the schema of all parameters.
    pub fn of(root: &Value, key: &str) -> Types {
        let objects = alternatives(vec![root], root);
        let schemas =
            objects.iter().filter_map(|object| object["properties"].get(key).or(object.get("additionalProperties")));
        let mut types = Types::default();
        for schema in alternatives(schemas.collect(), root) {
            let values: Vec<&Value> = list(&schema["enum"]).chain(schema.get("const")).collect();
            let names = list(&schema["type"]).chain([&schema["type"]]).filter_map(Value::as_str);
            types.names.extend(names.filter(|&name| values.is_empty() || name == "null").map(str::to_owned));
            types.values.extend(values.into_iter().cloned());
        }
        types
    }

    /// Whether a value that starts so is a string, however it goes on.
    pub fn must_be_string(&self, start: &str) -> bool {
        let has_others = self.names.iter().any(|name| name != "string" && name != "null")
            || self.values.iter().any(|value| !value.is_string());
        let may_be_null = self.has("null") && ["None", "null"].iter().any(|null| null.starts_with(start.trim()));
        self.allows_strings() && !has_others && !may_be_null
    }

    /// The JSON of a whole value.
    pub fn json(&self, text: &str) -> String {
        let literal = json_literal(text.trim());
        match serde_json::from_str(literal) {
            Ok(value) if !self.allows_strings() || self.allows_literal(&value) => literal.to_owned(),
            _ => Value::from(text).to_string(),
        }
    }

    fn allows_strings(&self) -> bool {
        self.has("string") || self.values.iter().any(Value::is_string)
    }

    fn allows_literal(&self, value: &Value) -> bool {
        let has_type = match value {
            // Strings are written without quotes, so these belong to the text.
            Value::String(_) => return false,
            Value::Null => self.has("null"),
            Value::Bool(_) => self.has("boolean"),
            Value::Number(number) => self.has("number") || (self.has("integer") && !number.is_f64()),
            Value::Array(_) => self.has("array"),
            Value::Object(_) => self.has("object"),
        };
        has_type || self.values.contains(value)
    }

    fn has(&self, name: &str) -> bool {
        self.names.iter().any(|own| own == name)
    }
}

/// Some schemas, with all that they refer to or combine.
fn alternatives<'a>(mut schemas: Vec<&'a Value>, root: &'a Value) -> Vec<&'a Value> {
    let (mut followed, mut next) = (HashSet::new(), 0);
    while let Some(&schema) = schemas.get(next) {
        let reference = schema["$ref"].as_str().filter(|&reference| followed.insert(reference));
        schemas.extend(reference.and_then(|reference| root.pointer(reference.strip_prefix('#')?)));
        schemas.extend(["anyOf", "oneOf", "allOf"].into_iter().flat_map(|key| list(&schema[key])));
        next += 1;
    }
    schemas
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}
