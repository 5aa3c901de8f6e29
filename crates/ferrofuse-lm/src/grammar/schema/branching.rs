//! Bounds a schema's branching factor, the number of ways it can continue at one point, which sets the cost of a mask.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::resolve;
use crate::{Error, Result};

/// The parser's time for a token grows with the square of this, and all replies wait for it.
pub(in crate::grammar) const MAX_BRANCHING: usize = 2048;

pub(super) fn check(root: &Value) -> Result<()> {
    match (Branching { root, known: HashMap::new() }).of(root) {
        ..=MAX_BRANCHING => Ok(()),
        count => Err(Error::Invalid(format!(
            "the schema cannot be enforced: {count} optional properties or alternatives are open at once, \
             and the limit is {MAX_BRANCHING}"
        ))),
    }
}

struct Branching<'a> {
    root: &'a Value,
    /// By `$ref`. One that is still being followed counts as nothing.
    known: HashMap<&'a Value, usize>,
}

impl<'a> Branching<'a> {
    /// The parser follows alternatives and `allOf` parts at the same time, so their counts add. It follows nested
    /// values one after another, so only the largest counts.
    fn of(&mut self, schema: &'a Value) -> usize {
        let named = |keyword: &str| schema[keyword].as_object().into_iter().flat_map(|named| named.values());
        let listed = |keyword: &str| schema[keyword].as_array().into_iter().flatten();
        let single = ["items", "additionalItems", "additionalProperties"].map(|keyword| schema.get(keyword));
        let inner = named("properties").chain(named("patternProperties")).chain(listed("prefixItems"));
        let inner = inner.chain(listed("items")).chain(single.into_iter().flatten());
        let own = inner.map(|inner| self.of(inner)).fold(longest_optional_run(schema), usize::max);

        let referenced = self.of_reference(&schema["$ref"]);
        let parts = ["allOf", "anyOf", "oneOf"].into_iter().flat_map(listed);
        parts.map(|part| self.of(part)).fold(own.saturating_add(referenced), usize::saturating_add)
    }

    fn of_reference(&mut self, reference: &'a Value) -> usize {
        let Some(target) = resolve(self.root, reference) else { return 0 };
        if let Some(&count) = self.known.get(reference) {
            return count;
        }
        self.known.insert(reference, 0);
        let count = self.of(target);
        self.known.insert(reference, count);
        count
    }
}

/// Properties come in their order, so only those up to the next required one are open. An object counts at least one.
fn longest_optional_run(schema: &Value) -> usize {
    let Some(properties) = schema["properties"].as_object() else { return 0 };
    let required: HashSet<&str> =
        schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
    let names: Vec<&String> = properties.keys().collect();
    names.split(|name| required.contains(name.as_str())).map(<[_]>::len).fold(1, usize::max)
}
