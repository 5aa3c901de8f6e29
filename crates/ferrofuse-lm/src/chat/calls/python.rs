//! Calls as Python writes them: `NAME(KEY=VALUE, ...)`.

use serde_json::Value;

use super::json::JsonArguments;
use super::{Arguments, Call};
use crate::chat::dialect::Syntax;
use crate::chat::scan::{Scan, after, first, name, strip};

/// Reads `NAME(`. The arguments may also be one unpacked object, `**{...}`, which is the form that a grammar enforces.
pub(in crate::chat) fn head<'a>(text: &'a str, syntax: &'static Syntax) -> Scan<(Call, &'a str)> {
    let is_end = |character: char| !character.is_alphanumeric() && !"_-.".contains(character);
    let (function, rest) = name(text.trim_start(), is_end)?;
    let rest = strip(rest, "(")?;
    let unpacked = after(rest, "**{").map(|rest| (JsonArguments::unpacked(syntax), rest));
    let (arguments, rest) = first([unpacked, Ok((JsonArguments::by_keywords(syntax), rest))])?;
    Ok((Call::open(function, Arguments::Json(arguments)), rest))
}

/// The text of a call, from its `name` and `arguments`.
pub(in crate::chat) fn write(function: &Value) -> String {
    let arguments = function["arguments"].as_object().into_iter().flatten();
    let arguments: Vec<String> = arguments.map(|(key, value)| format!("{key}={}", literal(value))).collect();
    format!("{}({})", function["name"].as_str().unwrap_or_default(), arguments.join(", "))
}

fn literal(value: &Value) -> String {
    let entry = |(key, value): (&String, &Value)| format!("{}: {}", Value::from(key.as_str()), literal(value));
    match value {
        Value::Null => "None".to_owned(),
        Value::Bool(flag) => if *flag { "True" } else { "False" }.to_owned(),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(literal)).join(", ")),
        Value::Object(fields) => format!("{{{}}}", Vec::from_iter(fields.iter().map(entry)).join(", ")),
        Value::Number(_) | Value::String(_) => value.to_string(),
    }
}
