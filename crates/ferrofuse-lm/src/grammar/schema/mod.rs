//! Rewrites what generators such as pydantic and zod put in a JSON schema into forms that llguidance enforces.
//!
//! No rewriting admits a value that the original refuses.

mod branching;

use serde_json::{Map, Value, json};

pub(super) use self::branching::MAX_BRANCHING;
use crate::Result;

/// The keywords that hold a schema or a list of schemas.
const APPLICATORS: [&str; 7] =
    ["items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf"];
/// Those that hold schemas by name.
const NAMED_APPLICATORS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
/// The formats of the standard. llguidance enforces or refuses each, while any other is only an annotation.
const STANDARD_FORMATS: &str = "date-time date time duration email idn-email hostname idn-hostname ipv4 ipv6 uri \
    uri-reference iri iri-reference uuid uri-template json-pointer relative-json-pointer regex";
const BASE64: &str = "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$";
/// llguidance takes a bound through `f64` to `i64`, and this is the greatest integer that survives both.
const MAX_BOUND: i64 = i64::MAX - 1023;

type Object = Map<String, Value>;

/// The schema as llguidance is to be given it, unless it would fail only once a reply is under way.
pub(super) fn prepare(root: &Value) -> Result<Value> {
    let (mut schema, mut rewriter) = (root.clone(), Rewriter { root, definitions: Object::new() });
    rewriter.rewrite(&mut schema);
    if !rewriter.definitions.is_empty() {
        let own = schema["$defs"].as_object().cloned().unwrap_or_default();
        schema["$defs"] = own.into_iter().chain(rewriter.definitions).collect();
    }
    branching::check(&schema).map(|()| schema)
}

/// What a `$ref` within the same document points to.
fn resolve<'a>(root: &'a Value, reference: &Value) -> Option<&'a Value> {
    root.pointer(reference.as_str()?.strip_prefix('#')?)
}

struct Rewriter<'a> {
    root: &'a Value,
    /// Those to be added to the root's.
    definitions: Object,
}

impl Rewriter<'_> {
    fn rewrite(&mut self, schema: &mut Value) {
        let Value::Object(schema) = schema else { return };
        for (keyword, value) in schema.iter_mut() {
            let applies = APPLICATORS.contains(&keyword.as_str());
            match value {
                Value::Object(named) if NAMED_APPLICATORS.contains(&keyword.as_str()) => {
                    named.values_mut().for_each(|inner| self.rewrite(inner));
                }
                Value::Array(list) if applies => list.iter_mut().for_each(|inner| self.rewrite(inner)),
                inner if applies => self.rewrite(inner),
                _ => {}
            }
        }
        narrow_bounds(schema);
        replace_format(schema);
        self.replace_property_names(schema);
    }

    /// Turns the `propertyNames` of a map into its `properties` or `patternProperties`, where those can say the same.
    fn replace_property_names(&mut self, schema: &mut Object) {
        let Some(names) = schema.get("propertyNames").and_then(|names| self.constraints(names)) else { return };
        let is_map = !schema.contains_key("properties") && !schema.contains_key("patternProperties");
        let (keyword, keys) = match Vec::from_iter(&names)[..] {
            [] => return drop(schema.shift_remove("propertyNames")),
            [(keyword, Value::Array(names))] if is_map && keyword == "enum" => ("properties", names.clone()),
            [(keyword, name)] if is_map && keyword == "const" => ("properties", vec![name.clone()]),
            [(keyword, pattern @ Value::String(_))] if is_map && keyword == "pattern" => {
                ("patternProperties", vec![pattern.clone()])
            }
            _ => return,
        };
        schema.shift_remove("propertyNames");
        // Copies of the values' schema would multiply in maps of maps.
        let name = format!("map-values-{}", self.definitions.len());
        let reference = json!({"$ref": format!("#/$defs/{name}")});
        self.definitions.insert(name, schema.shift_remove("additionalProperties").unwrap_or(json!({})));
        // A key is text, so pydantic reads `"1"` where the names hold the number.
        let text = |key: Value| key.as_str().map_or_else(|| key.to_string(), str::to_owned);
        schema.insert(keyword.to_owned(), keys.into_iter().map(|key| (text(key), reference.clone())).collect());
        schema.insert("additionalProperties".to_owned(), false.into());
    }

    /// The keywords of a `propertyNames` that constrain a string.
    fn constraints(&self, names: &Value) -> Option<Object> {
        let is_reference = names.as_object()?.keys().eq(["$ref"]);
        let mut names = if is_reference { resolve(self.root, &names["$ref"])? } else { names }.as_object()?.clone();
        let is_listed = names.contains_key("enum") || names.contains_key("const");
        names.retain(|keyword, value| match keyword.as_str() {
            "type" => !is_listed && *value != "string",
            keyword => !["title", "description"].contains(&keyword),
        });
        replace_format(&mut names);
        Some(names)
    }
}

/// Brings the bounds of types such as `i64` and `f64` within what llguidance can write.
fn narrow_bounds(schema: &mut Object) {
    for (keyword, sign) in [("minimum", -1), ("exclusiveMinimum", -1), ("maximum", 1), ("exclusiveMaximum", 1)] {
        let is_beyond = |bound: f64| bound * sign as f64 > MAX_BOUND as f64;
        if let Some(bound) = schema.get_mut(keyword).filter(|bound| bound.as_f64().is_some_and(is_beyond)) {
            *bound = (sign * MAX_BOUND).into();
        }
    }
}

/// Drops a `format` that is not the standard's, such as `path` or `binary`. Where its meaning is known, a pattern stays.
fn replace_format(schema: &mut Object) {
    let Some(format) = schema.get("format").and_then(Value::as_str) else { return };
    if STANDARD_FORMATS.split_whitespace().any(|standard| standard == format) {
        return;
    }
    let uuid = |version| format!("^H{{8}}-H{{4}}-{version}H{{3}}-[89ab]H{{3}}-H{{12}}$").replace('H', "[0-9a-f]");
    let pattern = match (format, format.strip_prefix("uuid").and_then(|version| version.parse::<u8>().ok())) {
        ("base64" | "byte", _) => Some(BASE64.to_owned()),
        (_, version) => version.map(uuid),
    };
    schema.shift_remove("format");
    if let Some(pattern) = pattern {
        schema.entry("pattern").or_insert(pattern.into());
    }
}
