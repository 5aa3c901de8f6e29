//! Calls of the form `{"name": NAME, "arguments": {...}}`, and arguments in JSON.

use serde_json::{Map, Value};

use super::relaxed::RelaxedJson;
use super::{Arguments, Call};
use crate::chat::dialect::Syntax;
use crate::chat::scan::{Miss, Scan, after, first, require};

const ARGUMENT_KEYS: [&str; 3] = ["arguments", "parameters", "args"];
/// The other keys of a call. With any further one, an object may be something else, such as a tool's description.
const OTHER_KEYS: [&str; 4] = ["name", "function", "type", "id"];

type Object = Map<String, Value>;

/// Reads `{"name": NAME, "arguments": {`, which may open a list. An object of any other form is read whole.
pub(super) fn head<'a>(text: &'a str, syntax: &'static Syntax) -> Scan<(Call, &'a str)> {
    read(inside_object(text)?, syntax, |_| true)
}

/// The same where nothing has announced a call, so that it must have a call's keys and no others.
pub(super) fn bare_head<'a>(text: &'a str, syntax: &'static Syntax) -> Scan<(Call, &'a str)> {
    let keys = || ARGUMENT_KEYS.into_iter().chain(OTHER_KEYS);
    let rest = inside_object(text)?;
    let first_key = first(["\"", "'"].map(|quote| after(rest, quote)))?;
    first(keys().map(|key| after(first_key, key)))?;
    read(rest, syntax, |call| call.keys().all(|key| keys().any(|known| known == key)))
}

fn inside_object(text: &str) -> Scan<&str> {
    after(after(text, "[").unwrap_or(text), "{")
}

fn read<'a>(mut rest: &'a str, syntax: &'static Syntax, accepts: impl Fn(&Object) -> bool) -> Scan<(Call, &'a str)> {
    let (mut reader, mut json) = (RelaxedJson::in_object(syntax), "{".to_owned());
    while reader.depth() > 0 {
        rest = reader.take(rest, &mut json)?;
        if let Some(call) = (reader.depth() == 2).then(|| before_arguments(&json)).flatten()
            && let Some(name) = name(&call)
        {
            let arguments = JsonArguments { reader, outer_depth: 1, are_closed: false };
            return require(accepts(&call)).map(|()| (Call::open(name, Arguments::Json(arguments)), rest));
        }
    }
    let outer: Object = serde_json::from_str(&json).map_err(|_| Miss::Mismatch)?;
    // OpenAI's API has the call within a `function`.
    let call = outer.get("function").and_then(Value::as_object).unwrap_or(&outer);
    require(accepts(call))?;
    let (name, arguments) = name(call).zip(arguments(call)).ok_or(Miss::Mismatch)?;
    Ok((Call::whole(name, arguments), rest))
}

/// The call so far, if `json` ends with the brace that opens its arguments.
fn before_arguments(json: &str) -> Option<Object> {
    let key = json.strip_suffix('{')?.trim_end().strip_suffix(':')?.trim_end().strip_suffix('"')?.rsplit('"').next()?;
    ARGUMENT_KEYS.contains(&key).then(|| serde_json::from_str(&format!("{json}}}}}")))?.ok()
}

fn name(call: &Object) -> Option<&str> {
    call.get("name").or(call.get("function"))?.as_str()
}

fn arguments(call: &Object) -> Option<Object> {
    match ARGUMENT_KEYS.iter().find_map(|&key| call.get(key)) {
        None | Some(Value::Null) => Some(Map::new()),
        Some(Value::String(text)) if text.trim().is_empty() => Some(Map::new()),
        Some(Value::String(text)) => serde_json::from_str(text).ok(),
        Some(value) => value.as_object().cloned(),
    }
}

#[derive(Clone)]
pub(in crate::chat) struct JsonArguments {
    reader: RelaxedJson,
    /// The depth of the object that holds the arguments. The rest of that object is skipped.
    outer_depth: usize,
    are_closed: bool,
}

impl JsonArguments {
    pub(super) fn new(syntax: &'static Syntax) -> JsonArguments {
        JsonArguments { reader: RelaxedJson::in_object(syntax), outer_depth: 0, are_closed: false }
    }

    /// Those of a Python call, after its parenthesis.
    pub(super) fn by_keywords(syntax: &'static Syntax) -> JsonArguments {
        JsonArguments { reader: RelaxedJson::within(syntax, &[')']), outer_depth: 0, are_closed: false }
    }

    /// Those of a Python call, after `(**{`.
    pub(super) fn unpacked(syntax: &'static Syntax) -> JsonArguments {
        JsonArguments { reader: RelaxedJson::within(syntax, &[')', '}']), outer_depth: 1, are_closed: false }
    }

    pub(super) fn read(&mut self, text: &mut &str, json: &mut String) -> bool {
        let mut skipped = String::new();
        while self.reader.depth() > 0 {
            match self.reader.take(text, if self.are_closed { &mut skipped } else { json }) {
                Ok(rest) => *text = rest,
                Err(miss) => return miss == Miss::Mismatch,
            }
            self.are_closed |= self.reader.depth() == self.outer_depth;
        }
        true
    }
}
