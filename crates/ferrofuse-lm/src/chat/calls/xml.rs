//! Calls of the form `<function=NAME><parameter=KEY>VALUE</parameter>...</function>`, and arguments of the form
//! `<arg_key>KEY</arg_key><arg_value>VALUE</arg_value>`.

use serde_json::Value;

use super::types::Types;
use super::{Arguments, Call, Tools, escaped};
use crate::chat::dialect::Syntax;
use crate::chat::scan::{Miss, Scan, after, first, name, strip};

pub(in crate::chat) const FUNCTION: &str = "<function=";
const END_FUNCTION: &str = "</function>";
const PARAMETER: &str = "<parameter=";
const END_PARAMETER: &str = "</parameter>";
pub(in crate::chat) const KEY: &str = "<arg_key>";
pub(in crate::chat) const END_KEY: &str = "</arg_key>";
pub(in crate::chat) const VALUE: &str = "<arg_value>";
pub(in crate::chat) const END_VALUE: &str = "</arg_value>";

/// Reads `<function=NAME>`. In Llama's models JSON follows it, in place of the parameters.
pub(super) fn head<'a>(text: &'a str, tools: &Tools, syntax: &'static Syntax) -> Scan<(Call, &'a str)> {
    let (name, rest) = named_tag(text, FUNCTION)?;
    let tags = Tags { in_pairs: false, call_closer: syntax.call_closer.unwrap_or(END_FUNCTION) };
    let in_xml = tags.open_call(name, rest, tools).map(|call| (call, rest));
    let in_json = |rest| (Call { closer: Some(END_FUNCTION), ..Call::with_json_arguments(name, syntax) }, rest);
    first([in_xml, after(rest, "{").map(in_json)])
}

/// The call of a function whose name has been read, if `rest` goes on with pairs of a key and a value.
pub(in crate::chat) fn in_pairs(name: &str, rest: &str, tools: &Tools, call_closer: &'static str) -> Scan<Call> {
    Tags { in_pairs: true, call_closer }.open_call(name, rest, tools)
}

#[derive(Clone)]
pub(in crate::chat) struct XmlArguments {
    schema: Value,
    tags: Tags,
    /// The one whose value is being written.
    parameter: Option<Parameter>,
    separator: &'static str,
}

impl XmlArguments {
    pub(super) fn read(&mut self, text: &mut &str, json: &mut String) -> bool {
        while self.parameter.as_mut().is_none_or(|parameter| parameter.read(text, self.tags, json)) {
            self.parameter = None;
            let (key, rest) = match self.tags.key(text) {
                Ok((_, "")) | Err(Miss::Incomplete) => break,
                Ok(tag) => tag,
                Err(Miss::Mismatch) => return self.tags.close(text, json),
            };
            *text = self.tags.unpadded(rest);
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
    fn read(&mut self, text: &mut &str, tags: Tags, json: &mut String) -> bool {
        let mut ends = text.match_indices(['\n', '<']).map(|(at, _)| (at, tags.end_of_value(&text[at..])));
        let (length, end) =
            ends.find(|(_, end)| *end != Err(Miss::Mismatch)).unwrap_or((text.len(), Err(Miss::Incomplete)));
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
    Ok((name.trim().trim_matches('"'), strip(rest, ">")?))
}

/// How a call's arguments are marked.
#[derive(Clone, Copy)]
struct Tags {
    /// Whether a key and its value each have tags around them, rather than one parameter's around the value.
    in_pairs: bool,
    call_closer: &'static str,
}

impl Tags {
    fn open_call(self, name: &str, rest: &str, tools: &Tools) -> Scan<Call> {
        self.goes_on(rest)?;
        let schema = tools.find(name).map(|function| function["parameters"].clone()).unwrap_or_default();
        Ok(Call::open(name, Arguments::Xml(XmlArguments { schema, tags: self, parameter: None, separator: "" })))
    }

    /// The next key, and what follows the tag that opens its value.
    fn key(self, text: &str) -> Scan<(&str, &str)> {
        if !self.in_pairs {
            return named_tag(text, PARAMETER);
        }
        let (key, rest) = name(after(text, KEY)?, |character| character == '<')?;
        Ok((key.trim(), after(strip(rest, END_KEY)?, VALUE)?))
    }

    /// A parameter's value stands on lines of its own.
    fn unpadded(self, text: &str) -> &str {
        text.strip_prefix('\n').filter(|_| !self.in_pairs).unwrap_or(text)
    }

    /// Whether an argument or the end of the call comes next.
    fn goes_on(self, text: &str) -> Scan<()> {
        let next = if self.in_pairs { KEY } else { PARAMETER };
        first([next, END_FUNCTION, self.call_closer].map(|tag| after(text, tag))).map(drop)
    }

    /// What follows a value that ends here. It may hold an end tag, so that counts only if the call goes on after it.
    fn end_of_value(self, text: &str) -> Scan<&str> {
        let (text, end) = (self.unpadded(text), if self.in_pairs { END_VALUE } else { END_PARAMETER });
        let closed = strip(text, end).and_then(|rest| self.goes_on(rest).map(|()| rest));
        let left_open = strip(text, END_FUNCTION).and_then(|rest| after(rest, self.call_closer)).map(|_| text);
        first([closed, left_open])
    }

    /// Ends a call, unless more text must show how. One that breaks off stays without its brace, so that it is not run.
    fn close(self, text: &mut &str, json: &mut String) -> bool {
        let end = first([after(text, END_FUNCTION), after(text, self.call_closer).map(|_| *text)]);
        if let Ok(rest) = end {
            *text = rest;
            json.push('}');
        }
        end != Err(Miss::Incomplete)
    }
}
