//! Splits a data file into its JSON values, one after another or in one array, and knows the line of each.

use std::path::Path;

use serde_json::{Deserializer, Value};

use crate::checkpoint::files;
use crate::{Error, Result};

/// One value of the file.
pub(super) struct Record {
    /// Where it starts, from 1.
    pub line: usize,
    pub value: Value,
}

pub(super) fn read(path: &Path) -> Result<Vec<Record>> {
    let text = files::load_text(path).map_err(|error| encoding_error(path).unwrap_or(error))?;
    let mut cursor = Cursor { rest: &text, line: 1 };
    cursor.records().map_err(|problem| on_line(path, cursor.line, &problem))
}

pub(super) fn on_line(path: &Path, line: usize, problem: &str) -> Error {
    Error::file(path, format!("line {line}: {problem}"))
}

/// Names the first line that is not UTF-8.
fn encoding_error(path: &Path) -> Option<Error> {
    let bytes = std::fs::read(path).ok()?;
    let index = bytes.split(|&byte| byte == b'\n').position(|line| str::from_utf8(line).is_err())?;
    Some(on_line(path, index + 1, "the text is not UTF-8; save the file in that encoding"))
}

struct Cursor<'a> {
    rest: &'a str,
    line: usize,
}

impl Cursor<'_> {
    fn records(&mut self) -> Result<Vec<Record>, String> {
        let (mut records, in_array) = (Vec::new(), self.skip('['));
        while !(if in_array { self.skip(']') } else { self.is_at_end() }) {
            if self.is_at_end() {
                return Err("the file ends before its array does".to_owned());
            }
            records.push(Record { line: self.line, value: self.value()? });
            self.skip(',');
        }
        if self.is_at_end() { Ok(records) } else { Err("there is more text after the array".to_owned()) }
    }

    fn value(&mut self) -> Result<Value, String> {
        let mut values = Deserializer::from_str(self.rest).into_iter();
        let value = values.next().transpose().map_err(|error| self.describe(&error))?;
        self.advance(values.byte_offset());
        Ok(value.unwrap_or_default())
    }

    /// The parser counts lines from the start of the value.
    fn describe(&self, error: &serde_json::Error) -> String {
        let (message, line) = (error.to_string(), self.line + error.line().max(1) - 1);
        let cause = message.rsplit_once(" at line ").map_or(&message[..], |(cause, _)| cause);
        format!("this is not valid JSON: {cause} (at {line}:{})", error.column())
    }

    /// Passes over `symbol` if it comes next.
    fn skip(&mut self, symbol: char) -> bool {
        let found = !self.is_at_end() && self.rest.starts_with(symbol);
        self.advance(usize::from(found));
        found
    }

    /// Passes over white space, and the byte-order marks that joining files leaves between lines.
    fn is_at_end(&mut self) -> bool {
        let after = self.rest.trim_start_matches(|letter: char| letter.is_whitespace() || letter == '\u{feff}');
        self.advance(self.rest.len() - after.len());
        self.rest.is_empty()
    }

    fn advance(&mut self, bytes: usize) {
        let (passed, rest) = self.rest.split_at(bytes);
        self.line += passed.matches(['\n', '\r']).count() - passed.matches("\r\n").count();
        self.rest = rest;
    }
}
