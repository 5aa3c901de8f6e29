//! `ferrofuse serve` on the loopback, with the tiny chat model.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};
use ureq::http::{Request, Response};

use crate::run::{self, ask, ferrofuse, read_json, with_template};

pub const CHAT: &str = "/v1/chat/completions";
pub const COMPLETIONS: &str = "/v1/completions";
const KEEP_ALIVE: &str = ": keep-alive";

pub struct Server {
    pub child: Child,
    pub url: String,
}

impl Server {
    pub fn start(arguments: &str) -> Server {
        Server::spawn(&mut ferrofuse(&format!("serve {arguments} --dtype f32 --port 0 --json")))
    }

    pub fn spawn(command: &mut Command) -> Server {
        let mut child = command.env("FERROFUSE_API_KEY", "secret").stdout(Stdio::piped()).spawn().unwrap();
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
        serde_json::from_reader(self.post(path, body).into_body().into_reader()).unwrap()
    }

    fn terminate(&self) {
        assert!(Command::new("sh").arg("-c").arg(format!("kill {}", self.child.id())).status().unwrap().success());
    }

    /// Waits until the metrics hold a line.
    pub fn await_metric(&self, line: &str) {
        let holds = |_| {
            std::thread::sleep(Duration::from_millis(20));
            let mut response = self.send("GET", "/metrics", &[("authorization", "Bearer secret")], "");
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

pub fn events(response: Response<ureq::Body>) -> Vec<Value> {
    let text = response.into_body().read_to_string().unwrap();
    let events = text.strip_suffix("data: [DONE]\n\n").unwrap().split_terminator("\n\n");
    let events = events.filter(|&event| event != KEEP_ALIVE);
    events.map(|event| serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()).collect()
}

/// The question that transformers answered, with more fields.
pub fn question(fields: Value) -> Value {
    let part = json!({"type": "text", "text": read_json("chat/expected.json")["question"]});
    let mut body = json!({"model": "any", "messages": [{"role": "user", "content": [part]}], "max_tokens": 24});
    body.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    body
}

fn long_stream(tokens: usize) -> Value {
    json!({"prompt": [1, 2, 3], "max_tokens": tokens, "ignore_eos": true, "stream": true})
}

#[test]
fn whole_and_streamed_replies_equal_generate() {
    let (server, expected) = (Server::start("chat"), run::json(&mut ask("chat")));
    let whole = server.json(CHAT, &question(json!({})));
    assert_eq!(whole["choices"][0]["message"]["content"], expected["text"], "{whole}");
    assert_eq!(whole["usage"]["prompt_tokens"], expected["prompt_tokens"]);

    let streamed = question(json!({"stream": true, "n": 2, "stream_options": {"include_usage": true}}));
    let mut chunks = events(server.post(CHAT, &streamed));
    let last = chunks.pop().unwrap();
    for index in 0..2 {
        let own: Vec<&Value> =
            chunks.iter().map(|chunk| &chunk["choices"][0]).filter(|c| c["index"] == index).collect();
        assert_eq!(expected["text"], own.iter().filter_map(|c| c["delta"]["content"].as_str()).collect::<String>());
        assert_eq!(own[0]["delta"]["role"], "assistant");
        assert_eq!(own[own.len() - 1]["finish_reason"], expected["finish_reason"]);
    }
    assert_eq!(last["choices"], json!([]));
    assert_eq!(last["usage"]["completion_tokens"], 2 * expected["tokens"].as_array().unwrap().len());
    assert_eq!(last["usage"]["prompt_tokens_details"]["cached_tokens"], expected["prompt_tokens"]);

    let text = expected["text"].as_str().unwrap();
    let stop: String = text.chars().skip(5).take(3).collect();
    let stopped = &server.json(CHAT, &question(json!({"stop": stop})))["choices"][0];
    assert_eq!(stopped["message"]["content"], text[..text.find(&stop).unwrap()]);
    assert_eq!(stopped["finish_reason"], "stop");
}

#[test]
fn a_streamed_call_comes_in_pieces_that_add_up() {
    let server = Server::start("chat");
    let parameters = json!({"properties": {"city": {"const": "Oslo"}}, "required": ["city"]});
    let tool = json!({"type": "function", "function": {"name": "weather", "parameters": parameters}});
    let mut body = question(json!({"tools": [tool], "tool_choice": tool, "max_tokens": 200}));
    body["chat_template_kwargs"] = json!({"enable_thinking": false});
    let whole = &server.json(CHAT, &body)["choices"][0];
    let function = json!({"name": "weather", "arguments": r#"{"city": "Oslo"}"#});
    assert_eq!(whole["message"]["tool_calls"][0]["function"], function, "{whole}");

    body["stream"] = true.into();
    let chunks = events(server.post(CHAT, &body));
    let pieces: Vec<&Value> =
        chunks.iter().filter_map(|chunk| chunk.pointer("/choices/0/delta/tool_calls/0")).collect();
    assert!(
        pieces[0]["id"].is_string() && pieces[0]["function"]["name"] == "weather" && pieces.len() > 5,
        "{pieces:?}"
    );
    assert!(pieces[1..].iter().all(|piece| piece["index"] == 0 && piece.get("id").is_none()), "{pieces:?}");
    let arguments: String = pieces.iter().map(|piece| piece["function"]["arguments"].as_str().unwrap()).collect();
    assert_eq!(function["arguments"], arguments);
    assert_eq!(chunks[chunks.len() - 1]["choices"][0]["finish_reason"], "tool_calls");
}

#[test]
fn a_stop_string_has_no_scores_and_shifts_none() {
    let server = Server::start("chat");
    // The tokens 3 and 4 are `!` and `"`. The penalty lets the second win after three of the first.
    let steered = |stop: &str| {
        let bias = json!({"3": 100, "4": 96});
        json!({"max_tokens": 4, "logit_bias": bias, "frequency_penalty": 2, "temperature": 0, "stop": stop})
    };
    for (stop, offsets) in [("!!!x", json!([0, 1, 2, 3])), ("!\"", json!([0, 1]))] {
        let mut completion = steered(stop);
        (completion["prompt"], completion["logprobs"]) = (json!("a"), json!(0));
        let choice = &server.json(COMPLETIONS, &completion)["choices"][0];
        assert_eq!(choice["logprobs"]["text_offset"], offsets, "{choice}");
    }
    let mut chat = question(steered("!!"));
    chat["logprobs"] = true.into();
    assert_eq!(server.json(CHAT, &chat)["choices"][0]["logprobs"]["content"], json!([]));
}

#[test]
fn reasoning_is_counted_and_can_be_switched_off() {
    let model = with_template("Hi{% if enable_thinking is not false %}<think>{% endif %}");
    let server = Server::start(&model.path().display().to_string());
    for (effort, key, tokens) in [(json!(null), "reasoning_content", 3), (json!("none"), "content", 0)] {
        let reply = server
            .json(CHAT, &question(json!({"reasoning_effort": effort, "logit_bias": {"3": 100}, "max_tokens": 3})));
        assert_eq!(reply["choices"][0]["message"][key], "!!!", "{reply}");
        assert_eq!(reply["usage"]["completion_tokens_details"]["reasoning_tokens"], tokens);
    }
}

#[test]
fn harmless_oddities_are_accepted() {
    let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": "{\"a\": "}});
    let messages = json!([
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}], "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": []},
    ]);
    let format = json!({"type": "text", "json_schema": null});
    let body = question(json!({"messages": messages, "response_format": format, "prompt_cache_options": {}}));
    assert_eq!(Server::start("chat").post(CHAT, &body).status(), 200);
}

#[test]
fn a_stream_that_waits_is_kept_alive() {
    let server = Server::start("qwen3.5 --random-weights --max-sequences 1");
    let _running = server.post(COMPLETIONS, &long_stream(250_000));
    let waiting = server.post(COMPLETIONS, &long_stream(1)).into_body().into_reader();
    assert_eq!(BufReader::new(waiting).lines().next().unwrap().unwrap(), KEEP_ALIVE);
}

#[test]
fn token_ids_need_no_tokenizer() {
    let server = Server::start("qwen3.5 --random-weights --context 256");
    let body = json!({"prompt": [[1, 2], [3]], "max_tokens": 3, "logit_bias": {"9": 100}, "logprobs": 2});
    let reply = server.json(COMPLETIONS, &body);
    assert_eq!(reply["choices"][1]["text"], " 9 9 9", "{reply}");
    assert_eq!(reply["choices"][1]["logprobs"]["text_offset"], json!([0, 2, 4]));
    assert_eq!(reply["usage"]["total_tokens"], 9);
    assert_eq!(server.post(CHAT, &question(json!({}))).status(), 400);
}

#[test]
fn bad_requests_are_refused_with_their_cause() {
    let server = Server::start("chat");
    let schema = |schema| json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}});
    let user = |content| json!({"messages": [{"role": "user", "content": content}]});
    let cases = [
        (json!({"messages": null}), 400, "`messages` is missing"),
        (json!({"temperature": 3}), 400, "`temperature`"),
        (json!({"n": "two"}), 400, "`n`"),
        (json!({"reasoning_effort": "high"}), 400, "not supported"),
        (json!({"logit_bias": {"275": 1}}), 400, "vocabulary"),
        (json!({"tool_choice": "required"}), 400, "not among the tools"),
        (user(json!([{"type": "image_url"}])), 400, "only text"),
        (user(json!("x".repeat(2000))), 400, "context"),
        (user(json!("x".repeat(7 << 20))), 400, "context"),
        (json!({"response_format": {"type": "json_object", "schema": {}}}), 400, "`response_format.schema`"),
        (
            json!({"response_format": {"type": "json_schema", "json_schema": {"type": "array"}}}),
            400,
            "json_schema.type`",
        ),
        (schema(json!({"type": "shape"})), 400, "cannot be enforced"),
        (schema(json!({"title": "x".repeat(70_000)})), 400, "limit"),
        (json!({"user": "x".repeat(9 << 20)}), 413, "body"),
    ];
    for (fields, status, mention) in cases {
        let response = server.post(CHAT, &question(fields));
        assert_eq!(response.status(), status, "{mention}");
        let error: Value = serde_json::from_reader(response.into_body().into_reader()).unwrap();
        assert!(error["error"]["message"].as_str().unwrap().contains(mention), "{error}");
    }
    assert_eq!(server.post("/v1/embeddings", &json!({})).status(), 404);
}

#[test]
fn keys_and_origins_are_checked() {
    let server = Server::start("chat --allow-origin http://localhost:3000");
    let get = |path, headers: &[_]| server.send("GET", path, headers, "").status().as_u16();
    let (key, wrong) = (("authorization", "Bearer secret"), ("authorization", "Bearer secre"));
    assert_eq!([get("/v1/models", &[key]), get("/health", &[])], [200; 2]);
    assert_eq!([get("/v1/models", &[]), get("/v1/models", &[wrong]), get("/metrics", &[])], [401; 3]);
    assert_eq!(get("/v1/models", &[key, ("origin", "http://localhost:4000")]), 403);
    let preflight = server.send("OPTIONS", CHAT, &[("origin", "http://localhost:3000")], "");
    assert_eq!(preflight.headers()["access-control-allow-origin"], "http://localhost:3000");
}

#[test]
fn a_full_queue_refuses_until_a_client_leaves() {
    let server = Server::start("qwen3.5 --random-weights --max-sequences 1 --max-queue 0");
    let mut running = server.post(COMPLETIONS, &long_stream(250_000)).into_body().into_reader();
    running.read_exact(&mut [0]).unwrap();
    assert_eq!(server.post(COMPLETIONS, &long_stream(1)).status(), 429);
    drop(running);
    server.await_metric("ferrofuse_cache_pages_in_use 0");
    assert_eq!(server.post(COMPLETIONS, &long_stream(1)).status(), 200);
}

#[test]
fn a_request_with_many_choices_leaves_room_for_another() {
    let server = Server::start("qwen3.5 --random-weights --max-sequences 2");
    let mut many = long_stream(250_000);
    many["n"] = 5.into();
    let _running = server.post(COMPLETIONS, &many);
    server.await_metric("ferrofuse_requests_running 2");
    assert_eq!(events(server.post(COMPLETIONS, &long_stream(3))).len(), 3);
}

#[test]
fn sigterm_lets_a_running_reply_finish() {
    let mut server = Server::start("llama --random-weights");
    let running = server.post(COMPLETIONS, &long_stream(2000));
    server.terminate();
    assert_eq!(events(running).len(), 2000);
    assert!(server.child.wait().unwrap().success());
}

#[test]
fn a_second_signal_does_not_wait_for_a_request_that_is_being_read() {
    let slow = "{% for _ in range(99999) if messages[1] %}{% set _ = ('a' * 9999999) | upper %}{% endfor %}";
    let model = with_template(slow);
    let mut server = Server::start(&model.path().display().to_string());
    let body = json!({"messages": [{"role": "system", "content": ""}, {"role": "user", "content": ""}]}).to_string();
    let mut client = TcpStream::connect(server.url.strip_prefix("http://").unwrap()).unwrap();
    let head = format!("POST {CHAT} HTTP/1.1\r\nauthorization: Bearer secret\r\ncontent-length: {}", body.len());
    write!(client, "{head}\r\n\r\n{body}").unwrap();
    for _ in 0..2 {
        std::thread::sleep(Duration::from_millis(300));
        server.terminate();
    }
    let ends = |_| {
        std::thread::sleep(Duration::from_millis(50));
        server.child.try_wait().unwrap().is_some()
    };
    assert!((0..200).any(ends));
}
