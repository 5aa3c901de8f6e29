//! No request within the server's limits takes memory out of proportion, and no idle client keeps others out.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};

use super::{CHAT, COMPLETIONS, Server, events, question};
use crate::run::fixture;

fn connect(server: &Server) -> TcpStream {
    let stream = TcpStream::connect(server.url.strip_prefix("http://").unwrap()).unwrap();
    stream.set_read_timeout(Some(Duration::from_secs(300))).unwrap();
    stream
}

/// The most memory that the server has held, in MiB.
#[cfg(target_os = "linux")]
fn peak(server: &Server) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.child.id())).unwrap();
    let line = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<usize>().unwrap() >> 10
}

#[cfg(target_os = "linux")]
#[test]
fn a_body_of_many_small_values_takes_little_memory() {
    let list = |item: &str| format!("[{}{item}]", format!("{item},").repeat(7_500_000 / (item.len() + 1)));
    let (lists, user) = (list("[0]"), r#"{"role": "user", "content": "a"}"#);
    let call = json!({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": format!(r#"{{"a": {lists}}}"#)}}]});
    let keys: String = (0..600_000).map(|key| format!(r#""{key}":null,"#)).collect();
    let cases = [
        (COMPLETIONS, format!(r#"{{"prompt": "a", "metadata": {lists}}}"#), 200),
        (COMPLETIONS, format!(r#"{{"prompt": {}}}"#, list("0")), 400),
        (COMPLETIONS, format!(r#"{{"prompt": [{}]}}"#, list("0")), 400),
        (COMPLETIONS, format!(r#"{{"prompt": {lists}}}"#), 400),
        (COMPLETIONS, format!(r#"{{"prompt": "a", "stop": {}}}"#, list(r#""""#)), 413),
        (COMPLETIONS, format!(r#"{{{} "prompt": "a"}}"#, &keys[..7_000_000].rsplit_once(',').unwrap().0), 413),
        (CHAT, format!(r#"{{"messages": {}}}"#, list(user)), 413),
        (CHAT, format!(r#"{{"messages": [{user}, {call}]}}"#), 413),
        (CHAT, format!(r#"{{"messages": [{user}], "chat_template_kwargs": {{"a": {}}}}}"#, list(r#"{"a":0}"#)), 413),
    ];
    let server = Server::start("chat");
    server.json(COMPLETIONS, &json!({"prompt": "a"}));
    let before = peak(&server);
    for (path, body, status) in cases {
        assert_eq!(server.send("POST", path, &[("authorization", "Bearer secret")], &body).status(), status);
        assert!(peak(&server) - before <= 80, "{} MiB for {}", peak(&server) - before, &body[..60]);
    }
}

#[cfg(target_os = "linux")]
#[test]
fn a_long_text_is_tokenised_in_little_memory() {
    let server = Server::start("chat --context 131072 --cache-memory 32M");
    let text = "xq ".repeat(340_000);
    server.json(COMPLETIONS, &json!({"prompt": "a"}));
    let before = peak(&server);
    assert_eq!(server.post(COMPLETIONS, &json!({"prompt": text})).status(), 400);
    assert_eq!(server.post(CHAT, &json!({"messages": [{"role": "user", "content": text}]})).status(), 400);
    assert!(peak(&server) - before <= 80, "{} MiB", peak(&server) - before);
}

#[test]
fn a_large_reply_is_whole_and_takes_less_memory_than_its_text() {
    let server = Server::start("chat --cache-memory 8M");
    let mut fields = json!({"n": 16, "logprobs": true, "top_logprobs": 20, "ignore_eos": true, "max_tokens": 600});
    fields["temperature"] = 0.into();
    // The same reply as a stream, which also compiles the passes.
    fields["stream"] = true.into();
    let mut response = server.post(CHAT, &question(fields.clone()));
    let lines = BufReader::new(response.body_mut().as_reader()).lines().map(Result::unwrap);
    let chunks = lines.filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
    let last_choice = chunks.map(|mut chunk| chunk["choices"][0].take()).filter(|choice| choice["index"] == 15);
    let streamed: Value =
        last_choice.flat_map(|choice| choice["logprobs"]["content"].as_array().unwrap().clone()).collect();

    #[cfg(target_os = "linux")]
    let before = peak(&server);
    fields["stream"] = false.into();
    let mut text = String::new();
    server.post(CHAT, &question(fields)).into_body().into_reader().read_to_string(&mut text).unwrap();
    #[cfg(target_os = "linux")]
    assert!(peak(&server) - before < text.len() >> 20, "{} MiB for {} bytes", peak(&server) - before, text.len());
    let whole: Value = serde_json::from_str(&text).unwrap();
    assert_eq!(whole["usage"]["completion_tokens"], 16 * 600);
    assert!(whole["choices"][15]["logprobs"]["content"] == streamed);
}

#[test]
fn limits_are_refused_with_their_cause_before_a_stream_starts() {
    let server = Server::start("chat");
    let properties = |count: usize| {
        let properties: Value = (0..count).map(|index| (format!("p{index}"), json!({"type": "null"}))).collect();
        let schema = json!({"type": "object", "properties": properties, "minProperties": 0});
        json!({"stream": true, "response_format": {"type": "json_schema", "json_schema": {"schema": schema}}})
    };
    assert!(events(server.post(CHAT, &question(properties(520)))).iter().all(|event| event.get("error").is_none()));
    let biases: Value = (0..16_385).map(|token| (token.to_string(), 1)).collect();
    let cases = [
        (CHAT, question(properties(2049)), "the limit is 2048"),
        (CHAT, question(json!({"logit_bias": biases})), "16384 entries"),
        (CHAT, question(json!({"user": "x".repeat(5000)})), "`user` is over"),
        (CHAT, question(json!({"prompt": "a"})), "`prompt` is not supported"),
        (COMPLETIONS, json!({"prompt": null}), "`prompt` is missing"),
        (COMPLETIONS, json!({"prompt": 1}), "`prompt` must be"),
        (COMPLETIONS, json!({"prompt": [1, "a"]}), "`prompt` is not valid"),
        (COMPLETIONS, json!({"prompt": [[[1]]]}), "`prompt` is not valid"),
        (COMPLETIONS, json!({"prompt": [-1]}), "`prompt` is not valid"),
        (COMPLETIONS, json!({"prompt": vec!["a"; 129]}), "more than 128 choices"),
    ];
    for (path, body, mention) in cases {
        let mut response = server.post(path, &body);
        let text = response.body_mut().read_to_string().unwrap();
        assert!(response.status() == 400 && text.contains(mention), "{text}");
    }
}

#[test]
fn a_short_request_is_answered_while_a_long_prompt_is_read() {
    let server = Server::start("llama --random-weights --context 262144 --cache-memory 64M");
    let _long = server.post(COMPLETIONS, &json!({"prompt": vec![1; 250_000], "max_tokens": 1, "stream": true}));
    server.await_metric("ferrofuse_requests_running 1");
    // Time enough to queue all of its chunks, if nothing made the engine wait for the device.
    std::thread::sleep(Duration::from_secs(1));
    assert_eq!(server.post(COMPLETIONS, &json!({"prompt": [2], "max_tokens": 1})).status(), 200);
    server.await_metric("ferrofuse_generated_tokens_total 1");
}

#[test]
fn connections_without_a_request_are_closed() {
    let server = Server::start("chat");
    let sent = ["", "GET /health HTTP/1.1\r\nhost:", "GET /health HTTP/1.1\r\nhost: a\r\n\r\n"];
    let mut streams = sent.map(|_| connect(&server));
    streams.iter_mut().zip(sent).for_each(|(stream, sent)| stream.write_all(sent.as_bytes()).unwrap());
    let answers = streams.map(|stream| std::io::read_to_string(stream).unwrap());
    assert_eq!(answers.map(|answer| answer.contains("200 OK")), [false, false, true]);
}

#[test]
fn running_out_of_descriptors_is_logged_and_others_still_get_in() {
    let mut command = Command::new("sh");
    command.args([
        "-c",
        r#"ulimit -n 64 && exec "$0" serve chat --device cpu --port 0 --json"#,
        env!("CARGO_BIN_EXE_ferrofuse"),
    ]);
    let mut server = Server::spawn(command.current_dir(fixture("")).stderr(Stdio::piped()));
    let _idle: Vec<TcpStream> = (0..100).map(|_| connect(&server)).collect();
    assert_eq!(server.post(COMPLETIONS, &json!({"prompt": "a"})).status(), 200);
    let mut log = BufReader::new(server.child.stderr.take().unwrap()).lines().map(Result::unwrap);
    server.child.kill().unwrap();
    assert!(log.any(|line| line.contains("cannot accept more than") && line.contains("open files")));
}
