//! Calls of the form `<function=NAME><parameter=KEY>VALUE</parameter>...</function>`.

use serde_json::Value;

use super::types::Types;
use super::{Arguments, Head, escaped, function};
use crate::chat::tags::{END_CALL, Miss, Scan, after, first, name, strip};

const FUNCTION: &str = "<function=";
const END_FUNCTION: &str = "</function>";
const PARAMETER: &str = "<parameter=";
const END_PARAMETER: &str = "</parameter>";

pub(super) fn head(text: &str, tools: &[Value]) -> Scan<Head> {
    let (name, rest) = named_tag(text, FUNCTION)?;
    let schema = || function(tools, name).map(|function| function["parameters"].clone()).unwrap_or_default();
    let reader = goes_on(rest).map(|()| XmlArguments { schema: schema(), parameter: None, separator: "" })?;
    Ok(Head::open(name, Arguments::Xml(reader), rest))
}

#[derive(Clone)]
pub(in crate::chat) struct XmlArguments {
    schema: Value,
    /// The one whose value is being written.
    parameter: Option<Parameter>,
    separator: &'static str,
}

impl XmlArguments {
    pub fn read(&mut self, text: &mut &str, json: &mut String) -> bool {
        while self.parameter.as_mut().is_none_or(|parameter| parameter.read(text, json)) {
            self.parameter = None;
            let (key, rest) = match named_tag(text, PARAMETER) {
                Ok((_, "")) | Err(Miss::NotYet) => break,
                Ok(tag) => tag,
                Err(Miss::Never) => return close(text, json),
            };
            *text = rest.strip_prefix('\n').unwrap_or(rest);
            json.push_str(&format!("{}\"{}\":", std::mem::replace(&mut self.separator, ","), escaped(key)));
            let types = Types::of(&self.schema, key);
            self.parameter = Some(Parameter { types, held: String::new(), is_quoted: false });
        }
        false
    }
}

#[derive(Clone)]
struct Parameter {
    types: Types,
    /// The value's text, while its type is open.
    held: String,
    /// Whether it has begun to go out as a string.
    is_quoted: bool,
}

impl Parameter {
    /// Says whether the value has ended.
    fn read(&mut self, text: &mut &str, json: &mut String) -> bool {
        let mut ends = text.match_indices(['\n', '<']).map(|(at, _)| (at, end_of_value(&text[at..])));
        let (length, end) = ends.find(|(_, end)| *end != Err(Miss::Never)).unwrap_or((text.len(), Err(Miss::NotYet)));
        self.held.push_str(&text[..length]);
        *text = end.unwrap_or(&text[length..]);
        if !self.is_quoted && self.types.must_be_string(&self.held) {
            self.is_quoted = true;
            json.push('"');
        }
        if self.is_quoted {
            json.push_str(&escaped(&std::mem::take(&mut self.held)));
        }
        if end.is_ok() {
            json.push_str(&if self.is_quoted { "\"".to_owned() } else { self.types.json(&self.held) });
        }
        end.is_ok()
    }
}

/// The name in a tag such as `<function=NAME>`, and what follows the tag.
fn named_tag<'a>(text: &'a str, opening: &str) -> Scan<(&'a str, &'a str)> {
    let (name, rest) = name(after(text, opening)?, |character| matches!(character, '>' | '<' | '\n'))?;
    Ok((name.trim(), strip(rest, ">")?))
}

/// Whether a parameter or the end of the call comes next.
fn goes_on(text: &str) -> Scan<()> {
    first([PARAMETER, END_FUNCTION, END_CALL].map(|tag| after(text, tag))).map(drop)
}

/// What follows a value that ends here. A value may hold an end tag, so that counts only if the call goes on after it.
fn end_of_value(text: &str) -> Scan<&str> {
    let text = text.strip_prefix('\n').unwrap_or(text);
    let closed = strip(text, END_PARAMETER).and_then(|rest| goes_on(rest).map(|()| rest));
    let left_open = strip(text, END_FUNCTION).and_then(|rest| after(rest, END_CALL)).map(|_| text);
    first([closed, left_open])
}

/// Ends a call, unless more text must show how. One that breaks off stays without its brace, so that it is not run.
fn close(text: &mut &str, json: &mut String) -> bool {
    let end = first([after(text, END_FUNCTION), after(text, END_CALL).map(|_| *text)]);
    if let Ok(rest) = end {
        *text = rest;
        json.push('}');
    }
    end != Err(Miss::NotYet)
}
