//! The file formats of training data. Each gives its rows as JSON objects.

mod json;
#[cfg(feature = "parquet")]
mod parquet;
mod table;

use std::path::Path;

use serde_json::Value;

use super::Columns;
use crate::checkpoint::files;
use crate::{Error, Result};

/// A row's line or number, from 1, and its fields or what is wrong with it.
pub(super) type Record = (usize, Result<Value>);

/// A data file's content.
pub(super) enum DataFile {
    /// Rows, with the word for what their numbers count.
    Rows { unit: &'static str, records: Box<dyn Iterator<Item = Record>> },
    /// Running text.
    Document(String),
}

impl DataFile {
    /// Opens a file by its extension. One that has none of the known ones is JSON.
    pub fn open(path: &Path, columns: &Columns) -> Result<DataFile> {
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        Ok(match extension.as_str() {
            "csv" | "tsv" | "tab" => DataFile::lines(table::Records::new(load_lines(path)?, columns)),
            "txt" | "text" | "md" => match load_lines(path)? {
                text if json::starts_with_object(&text) => DataFile::lines(json::Records::new(text)),
                // Excel saves its tab-separated "Unicode text" as .txt.
                text if table::starts_with_header(&text, columns) => {
                    DataFile::lines(table::Records::new(text, columns))
                }
                text => DataFile::Document(text),
            },
            #[cfg(feature = "parquet")]
            "parquet" | "pq" => DataFile::Rows { unit: "row", records: Box::new(parquet::records(path)?) },
            #[cfg(not(feature = "parquet"))]
            "parquet" | "pq" => return Err(Error::file(path, "reading Parquet needs the `parquet` feature")),
            "gz" | "zst" | "bz2" | "xz" | "zip" => {
                return Err(Error::file(path, "this is an archive; unpack it first"));
            }
            "xlsx" | "xls" | "ods" | "arrow" | "feather" => {
                return Err(Error::file(path, "this format is not read; save the data as CSV, Parquet or JSON lines"));
            }
            _ => DataFile::lines(json_records(path)?),
        })
    }

    fn lines(records: impl Iterator<Item = Record> + 'static) -> DataFile {
        DataFile::Rows { unit: "line", records: Box::new(records) }
    }
}

/// The values of a file of JSON lines, or of one JSON array.
pub(super) fn json_records(path: &Path) -> Result<impl Iterator<Item = Record> + use<>> {
    Ok(json::Records::new(files::load_text(path)?))
}

/// A file's text with `\n` for each line end, since their kind tells only of the system that saved it.
fn load_lines(path: &Path) -> Result<String> {
    let text = files::load_text(path)?;
    Ok(if text.contains('\r') { text.replace("\r\n", "\n").replace('\r', "\n") } else { text })
}
