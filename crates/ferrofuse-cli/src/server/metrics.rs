//! The server's counters, in Prometheus' text format.

use std::collections::BTreeMap;
use std::sync::{Mutex, PoisonError};

use axum::http::StatusCode;
use ferrofuse_lm::EngineStats;

/// How many responses have had each status.
#[derive(Default)]
pub struct Responses(Mutex<BTreeMap<u16, u64>>);

impl Responses {
    pub fn count(&self, status: StatusCode) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner).entry(status.as_u16()).or_default() += 1;
    }
}

pub fn text(stats: EngineStats, responses: &Responses) -> String {
    let metrics = [
        ("requests_running", "Replies that have a place in the cache.", stats.running as u64),
        ("requests_waiting", "Replies that wait for a place.", stats.waiting as u64),
        ("cache_pages", "Pages of the cache.", stats.pages as u64),
        ("cache_pages_in_use", "Pages that are neither free nor reusable.", stats.pages_in_use as u64),
        ("prompt_tokens_total", "Tokens of prompts.", stats.prompt_tokens),
        ("cached_tokens_total", "Tokens of prompts that the cache already held.", stats.cached_tokens),
        ("generated_tokens_total", "Tokens of replies.", stats.generated_tokens),
        ("drafted_tokens_total", "Tokens that were guessed and verified.", stats.drafted_tokens),
        ("accepted_tokens_total", "Guessed tokens that a reply then chose.", stats.accepted_tokens),
        ("preemptions_total", "Replies that gave up their place, to be recomputed.", stats.preemptions),
    ];
    let mut text = String::new();
    for (name, help, value) in metrics {
        text += &format!("{}ferrofuse_{name} {value}\n", heading(name, help));
    }
    text += &heading("responses_total", "HTTP responses by status.");
    for (status, count) in responses.0.lock().unwrap_or_else(PoisonError::into_inner).iter() {
        text += &format!("ferrofuse_responses_total{{status=\"{status}\"}} {count}\n");
    }
    text
}

fn heading(name: &str, help: &str) -> String {
    let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
    format!("# HELP ferrofuse_{name} {help}\n# TYPE ferrofuse_{name} {kind}\n")
}
