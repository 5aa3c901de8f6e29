//! Calls whose arguments are JSON. These pass on as the model writes them.

use serde_json::{Map, Value};

use super::{Arguments, Head, escaped};
use crate::chat::tags::{ARGS, CALL, CALL_ID, END_CALL, Miss, PYTHON_TAG, Scan, TOOL_CALLS, after, first, name, strip};

const ARGUMENT_KEYS: [&str; 2] = ["arguments", "parameters"];

/// Reads `{"name": NAME, "arguments": {`, which may open a list. An object of any other form is read whole.
pub(super) fn head(text: &str) -> Scan<Head> {
    let mut rest = after(after(text, "[").unwrap_or(text), "{")?;
    let (mut nesting, mut json) = (Nesting::at(1), "{".to_owned());
    while nesting.depth > 0 {
        rest = nesting.take(rest, &mut json)?;
        if let Some(name) = (nesting.depth == 2).then(|| name_before_arguments(&json)).flatten() {
            return Ok(Head::open(&name, JsonArguments::inside(1), rest));
        }
    }
    let (name, arguments) = whole(&json).ok_or(Miss::Never)?;
    Ok(Head { name, arguments: Value::from(arguments).to_string(), reader: None, bytes_left: rest.len() })
}

/// Reads `NAME[ARGS]{`, where an id may follow the name.
pub(super) fn named_head(text: &str) -> Scan<Head> {
    let is_end = |character: char| character == '[' || character.is_whitespace();
    let (function, rest) = name(text.trim_start(), is_end)?;
    let after_id = strip(rest, CALL_ID).and_then(|id| strip(name(id, is_end)?.1, ARGS));
    let rest = after(first([strip(rest, ARGS), after_id])?, "{")?;
    Ok(Head::open(function, JsonArguments::inside(0), rest))
}

/// The function's name, if `json` is a call up to the brace that opens its arguments.
fn name_before_arguments(json: &str) -> Option<String> {
    let key = json.strip_suffix('{')?.trim_end().strip_suffix(':')?.trim_end().strip_suffix('"')?.rsplit('"').next()?;
    let call: Value = ARGUMENT_KEYS.contains(&key).then(|| serde_json::from_str(&format!("{json}}}}}")))?.ok()?;
    call["name"].as_str().map(str::to_owned)
}

fn whole(json: &str) -> Option<(String, Map<String, Value>)> {
    let call: Value = serde_json::from_str(json).ok()?;
    let arguments = match ARGUMENT_KEYS.iter().find_map(|key| call.get(key)) {
        None | Some(Value::Null) => Map::new(),
        Some(Value::String(text)) if text.trim().is_empty() => Map::new(),
        Some(Value::String(text)) => serde_json::from_str(text).ok()?,
        Some(value) => value.as_object()?.clone(),
    };
    Some((call["name"].as_str()?.to_owned(), arguments))
}

#[derive(Clone)]
pub(in crate::chat) struct JsonArguments {
    nesting: Nesting,
    /// The depth of what holds the arguments. What is left of that after them is passed over.
    outer_depth: usize,
    are_closed: bool,
}

impl JsonArguments {
    fn inside(outer_depth: usize) -> Arguments {
        Arguments::Json(JsonArguments { nesting: Nesting::at(outer_depth + 1), outer_depth, are_closed: false })
    }

    pub fn read(&mut self, text: &mut &str, json: &mut String) -> bool {
        let mut passed_over = String::new();
        while self.nesting.depth > 0 {
            match self.nesting.take(text, if self.are_closed { &mut passed_over } else { json }) {
                Ok(rest) => *text = rest,
                Err(miss) => return miss == Miss::Never,
            }
            self.are_closed |= self.nesting.depth == self.outer_depth;
        }
        true
    }
}

/// Follows the brackets and strings of JSON, which need not be valid.
#[derive(Clone)]
struct Nesting {
    depth: usize,
    in_string: bool,
    after_backslash: bool,
}

impl Nesting {
    fn at(depth: usize) -> Nesting {
        Nesting { depth, in_string: false, after_backslash: false }
    }

    /// Moves a character from `text` to `json`, escaped if the model forgot to. A tag that ends the call is a miss.
    fn take<'a>(&mut self, text: &'a str, json: &mut String) -> Scan<&'a str> {
        let tag = match self.in_string {
            // An argument may hold a tag, but one that starts a line shows that a quote is missing.
            true => strip(text, "\n").and_then(|line| strip(line, END_CALL)),
            false => first([CALL, END_CALL, PYTHON_TAG, TOOL_CALLS].map(|tag| strip(text, tag))),
        };
        if tag != Err(Miss::Never) {
            return Err(tag.err().unwrap_or(Miss::Never));
        }
        let character = text.chars().next().ok_or(Miss::NotYet)?;
        let (taken, rest) = text.split_at(character.len_utf8());
        match (std::mem::take(&mut self.after_backslash), character) {
            (true, '"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't' | 'u') => {}
            (true, _) => json.push('\\'),
            (false, '"') => self.in_string = !self.in_string,
            (false, _) if self.in_string => self.after_backslash = character == '\\',
            (false, '{' | '[') => self.depth += 1,
            (false, '}' | ']') => self.depth -= 1,
            (false, _) => {}
        }
        if self.in_string && character < ' ' {
            json.push_str(&escaped(taken));
        } else {
            json.push(character);
        }
        Ok(rest)
    }
}
