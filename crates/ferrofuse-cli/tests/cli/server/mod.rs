//! `ferrofuse serve` on the loopback, with the tiny chat model.

mod chat;
mod completions;
mod conventions;
mod embeddings;
mod images;
mod isolation;
mod lifecycle;
mod limits;
mod log;
mod messages;
mod responses;
mod scripted;
mod tokens;
mod tool_loop;

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};
use ureq::http::{Request, Response};

use crate::run::{ferrofuse, read_json};

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
const RESPONSES: &str = "/v1/responses";
const MESSAGES: &str = "/v1/messages";
const COUNT_TOKENS: &str = "/v1/messages/count_tokens";
const EMBEDDINGS: &str = "/v1/embeddings";
const POSTED: [&str; 8] =
    [CHAT, COMPLETIONS, EMBEDDINGS, RESPONSES, MESSAGES, COUNT_TOKENS, "/tokenize", "/detokenize"];
const KEEP_ALIVE: &str = ": keep-alive";

pub struct Server {
    pub child: Child,
    pub url: String,
}

impl Server {
    pub fn start(arguments: &str) -> Server {
        Server::spawn(ferrofuse(&format!("serve {arguments} --dtype f32 --port 0 --json")).env("FERROFUSE_LOG", "warn"))
    }

    pub fn spawn(command: &mut Command) -> Server {
        Server::spawn_as_is(command.env("FERROFUSE_API_KEY", "secret"))
    }

    fn spawn_as_is(command: &mut Command) -> Server {
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(child.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let url = serde_json::from_str::<Value>(&line).unwrap()["url"].as_str().unwrap().replace("/v1", "");
        Server { child, url }
    }

    pub fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &str) -> Response<ureq::Body> {
        let request = Request::builder().method(method).uri(format!("{}{path}", self.url));
        let request = headers.iter().fold(request, |request, &(name, value)| request.header(name, value));
        let config = ureq::Agent::config_builder().proxy(None).http_status_as_error(false);
        let agent = config.timeout_global(Some(Duration::from_secs(300))).build().new_agent();
        agent.run(request.body(body).unwrap()).unwrap()
    }

    pub fn post(&self, path: &str, body: &Value) -> Response<ureq::Body> {
        self.send("POST", path, &[("authorization", "Bearer secret")], &body.to_string())
    }

    pub fn json(&self, path: &str, body: &Value) -> Value {
        read(self.post(path, body))
    }

    /// A request without a body.
    fn call(&self, method: &str, path: &str) -> Response<ureq::Body> {
        self.send(method, path, &[("authorization", "Bearer secret")], "")
    }

    #[track_caller]
    fn assert_refuses(&self, path: &str, body: &Value, mention: &str) {
        let response = self.post(path, body);
        let (status, error) = (response.status(), read(response));
        assert!(status == 400 && error["error"]["message"].as_str().unwrap().contains(mention), "{mention}: {error}");
    }

    pub fn terminate(&self) {
        assert!(Command::new("sh").arg("-c").arg(format!("kill {}", self.child.id())).status().unwrap().success());
    }

    /// Waits until the metrics hold a line.
    pub fn await_metric(&self, line: &str) {
        let holds = |_| {
            std::thread::sleep(Duration::from_millis(20));
            let mut response = self.call("GET", "/metrics");
            response.body_mut().read_to_string().unwrap().lines().any(|metric| metric == line)
        };
        assert!((0..3000).any(holds), "{line}");
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).unwrap();
    }
}

fn read(response: Response<ureq::Body>) -> Value {
    serde_json::from_reader(response.into_body().into_reader()).unwrap()
}

/// An object with more fields.
fn with(object: &Value, fields: Value) -> Value {
    object.as_object().into_iter().chain(fields.as_object()).flat_map(Clone::clone).collect()
}

/// The events of a stream in which each is named by its type.
fn typed_events(response: Response<ureq::Body>) -> Vec<Value> {
    let text = response.into_body().read_to_string().unwrap();
    let event = |event: &str| {
        let (name, data) = event.split_once("\ndata: ").expect(&text);
        let data: Value = serde_json::from_str(data).unwrap();
        assert_eq!(data["type"].as_str(), name.strip_prefix("event: "));
        data
    };
    let events = text.split_terminator("\n\n").filter(|&event| event != KEEP_ALIVE);
    events.map(event).filter(|event| event["type"] != "ping").collect()
}

/// The types of some events, with a run of one type as one.
fn outline(events: &[Value]) -> Vec<&str> {
    let mut types: Vec<&str> = events.iter().map(|event| event["type"].as_str().unwrap()).collect();
    types.dedup();
    types
}

pub fn events(response: Response<ureq::Body>) -> Vec<Value> {
    let text = response.into_body().read_to_string().unwrap();
    let events = text.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
    let events = events.filter(|&event| event != KEEP_ALIVE);
    events.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()).collect()
}

/// The question that transformers answered, with more fields.
pub fn question(fields: Value) -> Value {
    let part = json!({"type": "text", "text": read_json("chat/expected.json")["question"]});
    with(&json!({"model": "any", "messages": [{"role": "user", "content": [part]}], "max_tokens": 24}), fields)
}
