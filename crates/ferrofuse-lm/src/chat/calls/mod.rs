//! Parses a tool call incrementally: first its head, which makes it certain, and then its arguments, which are streamed
//! as JSON.
//!
//! These are the forms that several dialects share.

mod json;
pub(super) mod python;
mod relaxed;
mod tools;
mod types;
mod xml;

use serde_json::{Map, Value};

use self::json::JsonArguments;
pub use self::tools::Tools;
use self::xml::XmlArguments;
pub(super) use self::xml::{END_KEY, END_VALUE, FUNCTION, KEY, VALUE, in_pairs};
use super::dialect::{Markup, Section, Syntax};
use super::scan::{Miss, Scan, after, first, require};

/// The pattern of a text that [`bare_json`] may take for a call.
pub(super) const STARTS_AS_JSON: &str = r"\s*(\[\s*)?\{(?s:.*)";
/// What models put around a call in place of their own markers.
const WRAPPERS: [(&str, &str); 9] = [
    ("```json", "```"),
    ("```xml", "```"),
    ("```tool_call", "```"),
    ("```", "```"),
    ("<tools>", "</tools>"),
    ("<tool>", "</tool>"),
    ("<function_call>", "</function_call>"),
    ("<response>", "</response>"),
    ("<json>", "</json>"),
];

/// A tool call that has been parsed far enough not to be mistaken for other text.
pub struct Call {
    pub(super) name: String,
    /// The start of the arguments, or all of them.
    pub(super) arguments: String,
    /// Reads the rest of them, if there is one.
    pub(super) reader: Option<Arguments>,
    /// What ends it, besides the dialect's own closer.
    pub(super) closer: Option<&'static str>,
}

impl Call {
    /// A call that has been read to the end of its arguments.
    pub fn whole(name: &str, arguments: Map<String, Value>) -> Call {
        Call { name: name.to_owned(), arguments: Value::from(arguments).to_string(), reader: None, closer: None }
    }

    /// A call that has been read up to and with the brace that opens its arguments. They are streamed as they come.
    ///
    /// They may have bare keys, single quotes, the syntax's string delimiter, Python's literals and trailing commas.
    pub fn with_json_arguments(name: &str, syntax: &'static Syntax) -> Call {
        Call::open(name, Arguments::Json(JsonArguments::new(syntax)))
    }

    fn open(name: &str, reader: Arguments) -> Call {
        Call { name: name.to_owned(), arguments: "{".to_owned(), reader: Some(reader), closer: None }
    }
}

#[derive(Clone)]
pub(super) enum Arguments {
    Json(JsonArguments),
    Xml(XmlArguments),
}

impl Arguments {
    /// Takes what is certain from the start of `text`, adds its JSON to `json`, and says whether the call has ended.
    pub fn read(&mut self, text: &mut &str, json: &mut String) -> bool {
        match self {
            Arguments::Json(reader) => reader.read(text, json),
            Arguments::Xml(reader) => reader.read(text, json),
        }
    }
}

/// A call in JSON or XML, after a marker that has announced one. Its function may be any.
pub(super) fn marked<'a>(text: &'a str, tools: &Tools, syntax: &'static Syntax) -> Scan<(Markup, &'a str)> {
    require(!tools.is_empty())?;
    let (call, rest) = first([json::head(text, syntax), xml::head(text, tools, syntax)])?;
    Ok((Markup::Call(call), rest))
}

/// A call whose marker the model has left out: after another call, in XML anywhere, or as the start of the answer.
pub(super) fn unmarked<'a>(
    text: &'a str,
    section: Section,
    tools: &Tools,
    syntax: &'static Syntax,
) -> Scan<(Markup, &'a str)> {
    if section == Section::AfterCall {
        return marked(text, tools, syntax);
    }
    require(tools.allows_any_unmarked())?;
    let in_xml = |text| xml::head(text, tools, syntax);
    let in_either = |text| first([json::bare_head(text, syntax), in_xml(text)]);
    let wrapped = WRAPPERS.into_iter().map(|(opener, closer)| {
        let (call, rest) = in_either(after(text, opener)?)?;
        Ok((Call { closer: Some(closer), ..call }, rest))
    });
    let (call, rest) = match section {
        Section::AnswerStart => first([in_either(text), first(wrapped)])?,
        Section::Reasoning | Section::Content => in_xml(text)?,
        _ => return Err(Miss::Mismatch),
    };
    require(tools.allows_unmarked(&call.name)).map(|()| (Markup::Call(call), rest))
}

/// A call that is only a JSON object, or the first of a list of them.
pub(super) fn bare_json<'a>(
    text: &'a str,
    syntax: &'static Syntax,
    accepts: impl Fn(&str) -> bool,
) -> Scan<(Markup, &'a str)> {
    let (call, rest) = json::bare_head(text, syntax)?;
    require(accepts(&call.name)).map(|()| (Markup::Call(call), rest))
}

/// A text as it is written between the quotes of a JSON string.
fn escaped(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}

/// The JSON for Python's `None`, `True` and `False`. Any other word is unchanged.
fn json_literal(word: &str) -> &str {
    match word {
        "None" => "null",
        "True" => "true",
        "False" => "false",
        other => other,
    }
}
