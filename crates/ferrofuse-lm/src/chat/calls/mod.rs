//! Reads a tool call while it is written: first its head, which makes it certain, and then its arguments, as JSON.

mod json;
mod types;
mod xml;

use serde_json::Value;

use self::json::JsonArguments;
use self::xml::XmlArguments;
use super::tags::{Miss, Scan, first};

/// A call up to where it can no longer be mistaken for other text.
pub(super) struct Head {
    pub name: String,
    /// The start of the arguments, or all of them.
    pub arguments: String,
    /// Reads the rest of them, if there is one.
    pub reader: Option<Arguments>,
    /// How many bytes of the text come after the head.
    pub bytes_left: usize,
}

impl Head {
    /// The head of a call in any style.
    pub fn read(text: &str, tools: &[Value]) -> Scan<Head> {
        first([json::head(text), xml::head(text, tools), json::named_head(text)])
    }

    /// The head of a call that nothing marks. Other JSON must not pass for one, so its function must be known.
    pub fn read_unmarked(text: &str, tools: &[Value]) -> Scan<Head> {
        json::head(text).and_then(|head| function(tools, &head.name).map(|_| head).ok_or(Miss::Never))
    }

    /// A head whose arguments have just opened, with `rest` to come.
    fn open(name: &str, reader: Arguments, rest: &str) -> Head {
        Head { name: name.to_owned(), arguments: "{".to_owned(), reader: Some(reader), bytes_left: rest.len() }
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

fn function<'a>(tools: &'a [Value], name: &str) -> Option<&'a Value> {
    tools.iter().map(|tool| &tool["function"]).find(|function| function["name"] == name)
}

/// A text as it is written between the quotes of a JSON string.
fn escaped(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].to_owned()
}
