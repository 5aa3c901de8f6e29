//! Keeps the latest responses in memory, each with all the items before it, so that none depends on an older one.
//!
//! They are JSON text in one ring buffer, in which the newest overwrite the oldest. As allocations of their own, they
//! would fragment the heap as they come and go. A record has a line for each item:
//!
//! ```text
//! │ input items │ output items │ response │
//! ```

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::http::StatusCode;
use serde_json::Value;

use super::input::Item;
use crate::server::error::{ApiError, Result};

const CAPACITY: usize = 64 << 20;

#[derive(Default)]
pub struct Store(Mutex<Ring>);

#[derive(Default)]
struct Ring {
    bytes: VecDeque<u8>,
    /// How many bytes have been evicted from the front. Positions count these too.
    dropped: usize,
    records: HashMap<String, Record>,
    /// The id and the length of each record in `bytes`, even if it was deleted.
    order: VecDeque<(String, usize)>,
}

struct Record {
    items: Range<usize>,
    outputs: Vec<Range<usize>>,
    response: Range<usize>,
}

impl Store {
    pub fn response(&self, id: &str) -> Result<String> {
        self.read(id, |record| Some(&record.response)).ok_or_else(not_found)
    }

    /// The conversation up to the end of a response, an item on each line.
    pub fn conversation(&self, id: &str) -> Option<String> {
        self.read(id, |record| Some(&record.items))
    }

    /// An output item, whose id is its kind, its response's id and its index, with underscores between them.
    pub fn item(&self, id: &str) -> Option<String> {
        let (response, index) = id.split_once('_')?.1.split_once('_')?;
        self.read(&format!("resp_{response}"), |record| record.outputs.get(index.parse::<usize>().ok()?))
    }

    pub fn delete(&self, id: &str) -> Result<()> {
        self.lock().records.remove(id).map(drop).ok_or_else(not_found)
    }

    fn read(&self, id: &str, part: impl Fn(&Record) -> Option<&Range<usize>>) -> Option<String> {
        let ring = self.lock();
        let Range { start, end } = part(ring.records.get(id)?)?;
        String::from_utf8(ring.bytes.range(start - ring.dropped..end - ring.dropped).copied().collect()).ok()
    }

    fn lock(&self) -> MutexGuard<'_, Ring> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Ring {
    fn insert(&mut self, id: &str, input: &str, outputs: &[String], response: &str) {
        let length = input.len() + outputs.iter().map(String::len).sum::<usize>() + response.len();
        // A record that can never fit must not evict the others.
        if length > CAPACITY {
            return;
        }
        while self.bytes.len() + length > CAPACITY {
            let Some((oldest, length)) = self.order.pop_front() else { return };
            self.records.remove(&oldest);
            self.bytes.drain(..length);
            self.dropped += length;
        }
        // Its pages take memory only once they are written.
        self.bytes.reserve_exact(CAPACITY - self.bytes.len());
        let start = self.append(input).start;
        let outputs = outputs.iter().map(|line| self.append(line)).collect();
        let response = self.append(response);
        self.records.insert(id.to_owned(), Record { items: start..response.start, outputs, response });
        self.order.push_back((id.to_owned(), length));
    }

    fn append(&mut self, text: &str) -> Range<usize> {
        let start = self.dropped + self.bytes.len();
        self.bytes.extend(text.as_bytes());
        start..start + text.len()
    }
}

/// The input of a response that will be stored if it comes to an end.
pub struct PendingRecord {
    store: Arc<Store>,
    input: String,
}

impl PendingRecord {
    pub fn new(store: Arc<Store>, input: &[Item]) -> PendingRecord {
        PendingRecord { store, input: input.iter().map(|item| line(&item.value)).collect() }
    }

    pub fn store(self, response: &Value) {
        let outputs: Vec<String> = response["output"].as_array().into_iter().flatten().map(line).collect();
        self.store.lock().insert(response["id"].as_str().unwrap_or_default(), &self.input, &outputs, &line(response));
    }
}

fn line(value: &Value) -> String {
    format!("{value}\n")
}

fn not_found() -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, "no response with this id is stored")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_larger_than_the_store_evicts_nothing() {
        let store = Store::default();
        store.lock().insert("small", "input", &[], "response");
        store.lock().insert("large", &"x".repeat(CAPACITY), &[], "response");
        assert_eq!(store.response("small").unwrap(), "response");
        assert!(store.response("large").is_err());
    }
}
