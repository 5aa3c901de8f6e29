//! Splits a text into its JSON values, one after another or in one array, with the line of each.

use serde_json::{Deserializer, Value};

use super::Record;
use crate::Result;
use crate::finetune::invalid;

/// Whether a text's first value is an object, alone or in an array.
pub(super) fn starts_with_object(text: &str) -> bool {
    let text = text.trim_start();
    let mut values = Deserializer::from_str(text.strip_prefix('[').unwrap_or(text)).into_iter();
    matches!(values.next(), Some(Ok(Value::Object(_))))
}

/// The values of a text, up to its first error.
pub(super) struct Records {
    text: String,
    offset: usize,
    line: usize,
    in_array: bool,
    has_failed: bool,
}

impl Iterator for Records {
    type Item = Record;

    fn next(&mut self) -> Option<Record> {
        if self.in_array && self.skip_symbol(']') {
            self.in_array = false;
            if !self.is_at_end() {
                self.has_failed = true;
                return Some((self.line, Err(invalid("there is more text after the array"))));
            }
        }
        if self.has_failed || (self.is_at_end() && !self.in_array) {
            return None;
        }
        let line = self.line;
        let value = self.value();
        self.has_failed = value.is_err();
        self.skip_symbol(',');
        Some((line, value))
    }
}

impl Records {
    pub fn new(text: String) -> Records {
        let mut records = Records { text, offset: 0, line: 1, in_array: false, has_failed: false };
        records.in_array = records.skip_symbol('[');
        records
    }

    fn rest(&self) -> &str {
        &self.text[self.offset..]
    }

    fn value(&mut self) -> Result<Value> {
        let mut values = Deserializer::from_str(self.rest()).into_iter();
        let value = values.next().ok_or_else(|| invalid("the file ends before its array does"))?;
        let value = value.map_err(|error| invalid(self.describe(&error)))?;
        self.advance(values.byte_offset());
        Ok(value)
    }

    /// The parser counts lines from the start of the value.
    fn describe(&self, error: &serde_json::Error) -> String {
        let message = error.to_string();
        let line = self.line + error.line().max(1) - 1;
        let cause = message.rsplit_once(" at line ").map_or(&message[..], |(cause, _)| cause);
        let hint = match self.rest() {
            rest if rest.starts_with('{') => "",
            rest if rest.starts_with("```") => "; remove the Markdown fence",
            rest if rest.starts_with("//") || rest.starts_with('#') => "; JSON has no comments",
            _ => "; a file in another format must end in .csv, .tsv, .parquet or .txt",
        };
        format!("this is not valid JSON: {cause} (at {line}:{}){hint}", error.column())
    }

    /// Skips `symbol` if it comes next.
    fn skip_symbol(&mut self, symbol: char) -> bool {
        let found = !self.is_at_end() && self.rest().starts_with(symbol);
        self.advance(usize::from(found));
        found
    }

    /// Skips white space, and the byte-order marks that joining files leaves between lines.
    fn is_at_end(&mut self) -> bool {
        let after = self.rest().trim_start_matches(|letter: char| letter.is_whitespace() || letter == '\u{feff}');
        self.advance(self.rest().len() - after.len());
        self.rest().is_empty()
    }

    fn advance(&mut self, bytes: usize) {
        let passed = &self.rest()[..bytes];
        self.line += passed.matches(['\n', '\r']).count() - passed.matches("\r\n").count();
        self.offset += bytes;
    }
}
