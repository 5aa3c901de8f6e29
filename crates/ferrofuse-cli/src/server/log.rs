//! Logs a line for each request, with nothing that the client wrote but its method and its path.

use std::sync::{Mutex, OnceLock, PoisonError};
use std::time::Instant;

use axum::extract::Request;
use axum::http::{Method, StatusCode};

use super::events::{Delta, Usage};

/// The id after this is a secret: whoever knows it can read the stored response.
const STORED: &str = "/v1/responses/";
/// Monitors ask for these all the time.
const QUIET: [&str; 2] = ["/health", "/metrics"];
const MAX_PATH_LENGTH: usize = 64;
/// nginx's status for a client that left before the response.
const CLIENT_LEFT: u16 = 499;

/// The line is written when this is dropped, which for a stream is at its end.
pub struct Entry {
    method: Method,
    path: String,
    started: Instant,
    status: OnceLock<StatusCode>,
    /// The usage of each choice so far.
    usage: Mutex<Vec<Usage>>,
}

impl Entry {
    pub fn new(request: &Request) -> Entry {
        let path = match request.uri().path() {
            path if path.starts_with(STORED) => format!("{STORED}{{id}}"),
            path => path.escape_default().take(MAX_PATH_LENGTH).collect(),
        };
        let method = request.method().clone();
        Entry { method, path, started: Instant::now(), status: OnceLock::new(), usage: Mutex::default() }
    }

    pub fn record_status(&self, status: StatusCode) {
        self.status.get_or_init(|| status);
    }

    pub fn record_usage(&self, delta: &Delta) {
        let mut usage = self.usage.lock().unwrap_or_else(PoisonError::into_inner);
        if usage.len() <= delta.index {
            usage.resize(delta.index + 1, Usage::default());
        }
        usage[delta.index] = delta.usage;
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let method = &self.method;
        let path = &self.path;
        let ms = self.started.elapsed().as_millis();
        let status = self.status.get().map_or(CLIENT_LEFT, StatusCode::as_u16);
        let usage = self.usage.get_mut().unwrap_or_else(PoisonError::into_inner);
        let total = |part: fn(&Usage) -> usize| usage.iter().map(part).reduce(|sum, tokens| sum + tokens);
        let prompt_tokens = total(|usage| usage.prompt);
        let cached_tokens = total(|usage| usage.cached);
        let reply_tokens = total(|usage| usage.reply);
        if QUIET.contains(&path.as_str()) {
            tracing::debug!(status, ms, "{method} {path}");
        } else {
            tracing::info!(status, ms, prompt_tokens, cached_tokens, reply_tokens, "{method} {path}");
        }
    }
}
