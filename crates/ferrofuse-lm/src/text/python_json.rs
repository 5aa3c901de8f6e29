//! The `tojson` filter, formatted as by Python's `json.dumps`: models were trained on exactly that text.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind, Value};
use serde_json::Value as Json;

use super::python_str::float;

/// The widest indent that a template may ask for.
const MAX_INDENT: usize = 64;

struct Style {
    indent: Option<usize>,
    item_separator: String,
    key_separator: String,
    sort_keys: bool,
    ensure_ascii: bool,
}

pub(super) fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|indent| indent.min(MAX_INDENT));
    let (item_separator, key_separator) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let flag = |name| options.get::<Option<bool>>(name).map(Option::unwrap_or_default);
    let (sort_keys, ensure_ascii) = (flag("sort_keys")?, flag("ensure_ascii")?);
    options.assert_all_used()?;

    let json =
        serde_json::to_value(value).map_err(|error| Error::new(ErrorKind::InvalidOperation, error.to_string()))?;
    Ok(Style { indent, item_separator, key_separator, sort_keys, ensure_ascii }.value(&json, 0))
}

impl Style {
    fn value(&self, json: &Json, depth: usize) -> String {
        match json {
            Json::Array(items) => self.list('[', items.iter().map(|item| self.value(item, depth + 1)), ']', depth),
            Json::Object(fields) => {
                let mut fields: Vec<_> = fields.iter().collect();
                if self.sort_keys {
                    fields.sort_unstable_by_key(|&(key, _)| key);
                }
                let field =
                    |(key, value): (&String, _)| self.string(key) + &self.key_separator + &self.value(value, depth + 1);
                self.list('{', fields.into_iter().map(field), '}', depth)
            }
            Json::String(text) => self.string(text),
            Json::Number(number) if number.is_f64() => float(number.as_f64().unwrap_or_default()),
            other => other.to_string(),
        }
    }

    fn list(&self, open: char, items: impl Iterator<Item = String>, close: char, depth: usize) -> String {
        let line =
            |depth: usize| self.indent.map(|width| format!("\n{}", " ".repeat(width * depth))).unwrap_or_default();
        let items: Vec<String> = items.map(|item| line(depth + 1) + &item).collect();
        let end = if items.is_empty() { String::new() } else { line(depth) };
        format!("{open}{}{end}{close}", items.join(&self.item_separator))
    }

    fn string(&self, text: &str) -> String {
        let quoted = Json::from(text).to_string();
        if !self.ensure_ascii {
            return quoted;
        }
        let escape = |unit: u16| match u8::try_from(unit) {
            Ok(byte) if byte < 0x7f => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        quoted.encode_utf16().map(escape).collect()
    }
}
