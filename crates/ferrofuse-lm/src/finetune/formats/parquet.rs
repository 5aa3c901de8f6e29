//! Parquet, as the Hub stores data sets.

use std::fs::File;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use parquet::errors::ParquetError;
use parquet::file::serialized_reader::SerializedFileReader;
use parquet::record::{Field, Row};
use serde_json::{Value, json};

use super::Record;
use crate::finetune::invalid;
use crate::{Error, Result};

/// The rows of a file. They are read as they are asked for.
pub(super) fn records(path: &Path) -> Result<impl Iterator<Item = Record> + use<>> {
    let file = File::open(path).map_err(|error| Error::file(path, error))?;
    let open = || Ok(SerializedFileReader::new(file)?.into_iter());
    let mut rows = guarded(open).map_err(|error| error.in_file(path))?;
    let values =
        std::iter::from_fn(move || guarded(|| Ok(rows.next().transpose()?.map(|row| object(&row)))).transpose());
    Ok((1..).zip(values))
}

/// The library panics on some damaged files.
fn guarded<T>(read: impl FnOnce() -> Result<T, ParquetError>) -> Result<T> {
    match catch_unwind(AssertUnwindSafe(read)) {
        Ok(outcome) => outcome.map_err(|error| invalid(format!("this cannot be read as Parquet: {error}"))),
        Err(_) => Err(invalid("this cannot be read as Parquet: the file is damaged")),
    }
}

fn object(row: &Row) -> Value {
    row.get_column_iter().map(|(name, field)| (name.clone(), value(field))).collect()
}

fn value(field: &Field) -> Value {
    match field {
        Field::Null => Value::Null,
        Field::Bool(flag) => json!(flag),
        Field::Str(text) => json!(text),
        // Some writers do not mark their strings as text.
        Field::Bytes(bytes) => bytes.as_utf8().map_or_else(|_| json!({"bytes": bytes.len()}), Value::from),
        Field::Group(row) => object(row),
        Field::ListInternal(list) => list.elements().iter().map(value).collect(),
        Field::MapInternal(map) => {
            let name = |key: &Field| if let Field::Str(text) = key { text.clone() } else { key.to_string() };
            map.entries().iter().map(|(key, field)| (name(key), value(field))).collect()
        }
        Field::Float(number) => number.to_string().parse::<f64>().map_or(Value::Null, Value::from),
        Field::Double(number) => json!(number),
        // The rest are integers, which print as JSON does, and dates, times and decimals, which stay text.
        other => {
            let text = other.to_string();
            text.parse::<i64>().map_or(Value::String(text), Value::from)
        }
    }
}
