//! CSV and TSV: a header that names the columns, and a row for each example.

use std::io::Cursor;

use csv::{Reader, ReaderBuilder, StringRecord};
use serde_json::{Map, Value};

use super::Record;
use crate::Result;
use crate::finetune::{Columns, invalid};

const DELIMITERS: [u8; 4] = [b',', b';', b'\t', b'|'];
/// The delimiter of a table with one column, where a comma is text. No text holds a NUL.
const NO_DELIMITER: u8 = 0;

/// Whether a text's first line states a delimiter, or names two or more of an example's parts with tabs between them.
pub(super) fn starts_with_header(text: &str, columns: &Columns) -> bool {
    known_names(text, b'\t', columns) >= 2 || stated_delimiter(text).is_some()
}

/// The delimiter that a first line such as `sep=;` names for Excel, which may quote that line or pad it with cells.
fn stated_delimiter(text: &str) -> Option<u8> {
    let (key, value) = text.lines().next()?.trim_start_matches('"').split_once('=')?;
    let (&delimiter, rest) = value.as_bytes().split_first()?;
    let is_padding = rest.iter().all(|byte| *byte == delimiter || b"\" ".contains(byte) || DELIMITERS.contains(byte));
    let is_mark = delimiter == b'\t' || (delimiter.is_ascii_punctuation() && delimiter != b'"');
    (key.eq_ignore_ascii_case("sep") && is_mark && is_padding).then_some(delimiter)
}

/// The rows of a table whose lines end in `\n`.
pub(super) struct Records {
    reader: Reader<Cursor<String>>,
    delimiter: u8,
    has_quotes: bool,
    header: Option<Vec<String>>,
    /// Whether the first line names any part of an example.
    is_header_known: bool,
    line: usize,
}

impl Records {
    /// Unless it is stated, the delimiter is the one that finds the most known names in the header, or the most names.
    pub fn new(mut text: String, columns: &Columns) -> Records {
        let stated = stated_delimiter(&text);
        if stated.is_some() {
            // Its line end stays, so that the lines keep their numbers.
            text.replace_range(..text.find('\n').unwrap_or(text.len()), "");
        }
        let score = |&delimiter: &u8| (known_names(&text, delimiter, columns), first_row(&text, delimiter).len());
        let best = stated.or_else(|| DELIMITERS.into_iter().max_by_key(score)).unwrap_or(b',');
        let (known, width) = score(&best);
        let delimiter = if width > 1 { best } else { NO_DELIMITER };
        // Some programs quote the cells of a TSV file, and for others a quote is a character like any other.
        let has_quotes = delimiter != b'\t' || is_well_quoted(&text, delimiter);
        let reader = builder(delimiter).quoting(has_quotes).from_reader(Cursor::new(text));
        Records { reader, delimiter, has_quotes, header: None, is_header_known: known > 0, line: 1 }
    }

    /// The next row that is not blank, and its line.
    fn cells(&mut self) -> Option<(usize, Result<Vec<String>>)> {
        let mut row = StringRecord::new();
        loop {
            let start = self.reader.position().byte() as usize;
            match self.reader.read_record(&mut row) {
                Ok(true) => {}
                Ok(false) => return None,
                Err(error) => return Some((self.line, Err(invalid(error.to_string())))),
            }
            let passed = &self.reader.get_ref().get_ref()[start..self.reader.position().byte() as usize];
            let source = passed.trim_start_matches('\n');
            let line = self.line + passed.len() - source.len();
            self.line += passed.matches('\n').count();
            if self.has_quotes && !is_rfc_4180(&row, source, self.delimiter) {
                let rule = "put a cell that holds quotes between quotes, and write each of its own twice";
                return Some((line, Err(invalid(format!("a quote is not closed, or text follows it; {rule}")))));
            }
            if !is_blank(&row) {
                return Some((line, Ok(row.iter().map(|cell| unpadded(cell, self.has_quotes)).collect())));
            }
        }
    }

    fn read_header(&mut self, cells: &[String]) -> Result<()> {
        let names: Vec<String> = cells.iter().map(|cell| name(cell).to_owned()).collect();
        if !self.is_header_known {
            return Err(invalid(format!(
                "a table starts with a header that names its columns, such as `prompt` and `completion`, but this has \
                 {names:?}; add a header, remove the lines above it, or say what the columns are with --columns"
            )));
        }
        let is_repeated = |&(at, name): &(usize, &String)| !name.is_empty() && names[..at].contains(name);
        if let Some((_, name)) = names.iter().enumerate().find(is_repeated) {
            return Err(invalid(format!("two columns are called `{name}`")));
        }
        self.header = Some(names);
        Ok(())
    }
}

impl Iterator for Records {
    type Item = Record;

    fn next(&mut self) -> Option<Record> {
        loop {
            let (line, cells) = self.cells()?;
            let outcome = cells.and_then(|cells| match &self.header {
                None => self.read_header(&cells).map(|()| None),
                // Joining files repeats the header.
                Some(header) if cells.iter().map(|cell| name(cell)).eq(header) => Ok(None),
                Some(header) => fields(header, cells).map(Some),
            });
            if let Some(value) = outcome.transpose() {
                return Some((line, value));
            }
        }
    }
}

/// The cells that are not empty, by their columns' names. Unnamed columns at the left are a data frame's index.
fn fields(header: &[String], cells: Vec<String>) -> Result<Value> {
    let index_columns = header.iter().take_while(|name| name.is_empty()).count();
    let mut fields = Map::new();
    for (at, cell) in cells.into_iter().enumerate().skip(index_columns).filter(|(_, cell)| !cell.trim().is_empty()) {
        let Some(name) = header.get(at).filter(|name| !name.is_empty()) else {
            let remedy = "name it in the header, or put quotes around a cell that holds the delimiter";
            return Err(invalid(format!("column {} has a value and no name; {remedy}", at + 1)));
        };
        fields.insert(name.clone(), cell.into());
    }
    Ok(fields.into())
}

/// A cell without the single space that people type next to a delimiter. More spaces are indentation, and stay.
fn unpadded(cell: &str, has_quotes: bool) -> String {
    // After such a space, the parser has taken the cell's quotes for text.
    if let Some(quoted) = cell.strip_prefix(" \"").and_then(|rest| rest.strip_suffix('"'))
        && has_quotes
        && !quoted.replace("\"\"", "").contains('"')
    {
        return quoted.replace("\"\"", "\"");
    }
    let cell = cell.strip_prefix(' ').filter(|rest| !rest.starts_with(' ')).unwrap_or(cell);
    cell.strip_suffix(' ').filter(|rest| !rest.ends_with(' ')).unwrap_or(cell).to_owned()
}

fn name(cell: &str) -> &str {
    cell.trim_start_matches('\u{feff}').trim().trim_matches('"')
}

/// Whether `source` is these cells as RFC 4180 writes them. The parser takes anything: it drops the quotes of `"No," she said`,
/// and reads the rest of the file into a cell whose quote is not closed.
fn is_rfc_4180(row: &StringRecord, mut source: &str, delimiter: u8) -> bool {
    for cell in row {
        let after = if source.starts_with('"') {
            let after_quoted = |text: &str| source.strip_prefix(&format!("\"{}\"", text.replace('"', "\"\"")));
            after_quoted(cell).or_else(|| after_quoted(cell.strip_suffix(' ')?)?.strip_prefix(' '))
        } else {
            source.strip_prefix(cell)
        };
        let Some(after) = after else { return false };
        source = after.strip_prefix(char::from(delimiter)).unwrap_or(after);
    }
    true
}

fn is_well_quoted(text: &str, delimiter: u8) -> bool {
    builder(delimiter).from_reader(text.as_bytes()).into_records().flatten().all(|row| {
        let start = row.position().map_or(0, |position| position.byte() as usize);
        is_rfc_4180(&row, text[start..].trim_start_matches('\n'), delimiter)
    })
}

fn known_names(text: &str, delimiter: u8, columns: &Columns) -> usize {
    first_row(text, delimiter).iter().filter(|cell| columns.knows(name(cell))).count()
}

/// The first line that holds more than delimiters.
fn first_row(text: &str, delimiter: u8) -> StringRecord {
    let line = text.lines().find(|line| line.chars().any(char::is_alphanumeric)).unwrap_or_default();
    builder(delimiter).from_reader(line.as_bytes()).into_records().flatten().next().unwrap_or_default()
}

fn is_blank(row: &StringRecord) -> bool {
    row.iter().all(|cell| cell.trim().is_empty())
}

fn builder(delimiter: u8) -> ReaderBuilder {
    let mut builder = ReaderBuilder::new();
    builder.delimiter(delimiter).has_headers(false).flexible(true);
    builder
}
