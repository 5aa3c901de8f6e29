//! Keeps the latest responses in memory, each with all the items before it, so that none depends on an older one.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::http::StatusCode;
use serde_json::Value;

use super::input::Item;
use crate::server::error::{ApiError, Result};

const MAX_BYTES: usize = 64 << 20;
/// About what a string costs beside its text.
const STRING_BYTES: usize = 48;

/// All is held as JSON text, which takes far less memory than its values.
pub struct Stored {
    input: Vec<Box<str>>,
    output: Vec<Box<str>>,
    response: Box<str>,
}

impl Stored {
    /// The conversation up to the end of this response.
    pub fn items(&self) -> impl Iterator<Item = &str> {
        self.input.iter().chain(&self.output).map(AsRef::as_ref)
    }

    fn bytes(&self) -> usize {
        self.items().chain([&*self.response]).map(|json| json.len() + STRING_BYTES).sum()
    }
}

#[derive(Default)]
pub struct Store(Mutex<Shelf>);

#[derive(Default)]
struct Shelf {
    responses: HashMap<String, Arc<Stored>>,
    /// Their ids, the oldest first.
    order: VecDeque<String>,
    bytes: usize,
}

impl Store {
    pub fn response(&self, id: &str) -> Result<String> {
        self.get(id).map(|stored| stored.response.to_string()).ok_or_else(not_found)
    }

    pub fn previous(&self, id: &str) -> Result<Arc<Stored>> {
        let problem = "names a response that was not found; send the whole conversation as `input`";
        self.get(id).ok_or_else(|| ApiError::field("previous_response_id", problem).code("previous_response_not_found"))
    }

    /// An output item, whose id is its kind, its response's id and its place, with underscores between them.
    pub fn item(&self, id: &str) -> Option<Box<str>> {
        let (response, index) = id.split_once('_')?.1.split_once('_')?;
        self.get(&format!("resp_{response}"))?.output.get(index.parse::<usize>().ok()?).cloned()
    }

    pub fn delete(&self, id: &str) -> Result<()> {
        let mut shelf = self.lock();
        shelf.bytes -= shelf.responses.remove(id).ok_or_else(not_found)?.bytes();
        shelf.order.retain(|kept| kept != id);
        Ok(())
    }

    fn insert(&self, id: &str, stored: Stored) {
        let mut shelf = self.lock();
        shelf.bytes += stored.bytes();
        shelf.responses.insert(id.to_owned(), Arc::new(stored));
        shelf.order.push_back(id.to_owned());
        while shelf.bytes > MAX_BYTES
            && let Some(oldest) = shelf.order.pop_front()
        {
            shelf.bytes -= shelf.responses.remove(&oldest).map_or(0, |stored| stored.bytes());
        }
    }

    fn get(&self, id: &str) -> Option<Arc<Stored>> {
        self.lock().responses.get(id).cloned()
    }

    fn lock(&self) -> MutexGuard<'_, Shelf> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The input of a response that will be stored if it comes to an end.
pub struct Draft {
    store: Arc<Store>,
    input: Vec<Box<str>>,
}

impl Draft {
    pub fn new(store: Arc<Store>, input: &[Item]) -> Draft {
        Draft { store, input: input.iter().map(|item| json(&item.value)).collect() }
    }

    pub fn store(self, response: &Value) {
        let output = response["output"].as_array().into_iter().flatten().map(json).collect();
        let stored = Stored { input: self.input, output, response: json(response) };
        self.store.insert(response["id"].as_str().unwrap_or_default(), stored);
    }
}

fn json(value: &Value) -> Box<str> {
    value.to_string().into()
}

fn not_found() -> ApiError {
    ApiError::new(StatusCode::NOT_FOUND, "no response with this id is stored")
}
