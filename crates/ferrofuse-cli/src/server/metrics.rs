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
        ("requests_running", "Sequences that are running.", stats.running as u64),
        ("requests_waiting", "Sequences that wait to be scheduled.", stats.waiting as u64),
        ("cache_pages", "Pages of the KV cache.", stats.pages as u64),
        ("cache_pages_in_use", "Pages that are neither free nor reusable.", stats.pages_in_use as u64),
        ("prompt_tokens_total", "Prompt tokens.", stats.prompt_tokens),
        ("cached_tokens_total", "Prompt tokens that came from the prefix cache.", stats.cached_tokens),
        ("generated_tokens_total", "Generated tokens.", stats.generated_tokens),
        ("drafted_tokens_total", "Draft tokens that were verified.", stats.drafted_tokens),
        ("accepted_tokens_total", "Draft tokens that were accepted.", stats.accepted_tokens),
        ("preemptions_total", "Sequences that were preempted, to be recomputed.", stats.preemptions),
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
