//! Calls of the form `<function=NAME><parameter=KEY>VALUE</parameter>...</function>`.

use serde_json::Value;

use super::types::Types;
use super::{Arguments, Call, Tools, escaped};
use crate::chat::dialect::Syntax;
use crate::chat::scan::{Miss, Scan, after, first, name, strip};

pub(in crate::chat) const FUNCTION: &str = "<function=";
const END_FUNCTION: &str = "</function>";
const PARAMETER: &str = "<parameter=";
const END_PARAMETER: &str = "</parameter>";

/// Reads `<function=NAME>`. In Llama's models JSON follows it, in place of the parameters.
pub(super) fn head<'a>(text: &'a str, tools: &Tools, syntax: &'static Syntax) -> Scan<(Call, &'a str)> {
    let (name, rest) = named_tag(text, FUNCTION)?;
    let call_closer = syntax.call_closer.unwrap_or(END_FUNCTION);
    let in_xml = goes_on(rest, call_closer).map(|()| {
        let schema = tools.find(name).map(|function| function["parameters"].clone()).unwrap_or_default();
        let reader = XmlArguments { schema, call_closer, parameter: None, separator: "" };
        (Call::open(name, Arguments::Xml(reader)), rest)
    });
    let in_json = |rest| (Call { closer: Some(END_FUNCTION), ..Call::with_json_arguments(name, syntax) }, rest);
    first([in_xml, after(rest, "{").map(in_json)])
}

#[derive(Clone)]
pub(in crate::chat) struct XmlArguments {
    schema: Value,
    call_closer: &'static str,
    /// The one whose value is being written.
    parameter: Option<Parameter>,
    separator: &'static str,
}

impl XmlArguments {
    pub(super) fn read(&mut self, text: &mut &str, json: &mut String) -> bool {
        while self.parameter.as_mut().is_none_or(|parameter| parameter.read(text, self.call_closer, json)) {
            self.parameter = None;
            let (key, rest) = match named_tag(text, PARAMETER) {
                Ok((_, "")) | Err(Miss::NotYet) => break,
                Ok(tag) => tag,
                Err(Miss::Never) => return close(text, self.call_closer, json),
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
    fn read(&mut self, text: &mut &str, call_closer: &str, json: &mut String) -> bool {
        let mut ends = text.match_indices(['\n', '<']).map(|(at, _)| (at, end_of_value(&text[at..], call_closer)));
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
    Ok((name.trim().trim_matches('"'), strip(rest, ">")?))
}

/// Whether a parameter or the end of the call comes next.
fn goes_on(text: &str, call_closer: &str) -> Scan<()> {
    first([PARAMETER, END_FUNCTION, call_closer].map(|tag| after(text, tag))).map(drop)
}

/// What follows a value that ends here. A value may hold an end tag, so that counts only if the call goes on after it.
fn end_of_value<'a>(text: &'a str, call_closer: &str) -> Scan<&'a str> {
    let text = text.strip_prefix('\n').unwrap_or(text);
    let closed = strip(text, END_PARAMETER).and_then(|rest| goes_on(rest, call_closer).map(|()| rest));
    let left_open = strip(text, END_FUNCTION).and_then(|rest| after(rest, call_closer)).map(|_| text);
    first([closed, left_open])
}

/// Ends a call, unless more text must show how. One that breaks off stays without its brace, so that it is not run.
fn close(text: &mut &str, call_closer: &str, json: &mut String) -> bool {
    let end = first([after(text, END_FUNCTION), after(text, call_closer).map(|_| *text)]);
    if let Ok(rest) = end {
        *text = rest;
        json.push('}');
    }
    end != Err(Miss::NotYet)
}
