//! Who gets in, how requests wait and leave, and how the server ends.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::{Value, json};

use super::{CHAT, COMPLETIONS, KEEP_ALIVE, MESSAGES, POSTED, RESPONSES, Server, events, read};
use crate::run::with_template;

fn long_stream(tokens: usize) -> Value {
    json!({"prompt": [1, 2, 3], "max_tokens": tokens, "ignore_eos": true, "stream": true})
}

#[test]
fn a_stream_that_waits_is_kept_alive() {
    let server = Server::start("qwen3.5 --random-weights --max-sequences 1");
    let _running = server.post(COMPLETIONS, &long_stream(250_000));
    let waiting = server.post(COMPLETIONS, &long_stream(1)).into_body().into_reader();
    assert_eq!(BufReader::new(waiting).lines().next().unwrap().unwrap(), KEEP_ALIVE);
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
fn a_page_that_rebinds_its_domain_reads_nothing() {
    let mut command =
        crate::run::ferrofuse("serve chat --dtype f32 --port 0 --json --allow-origin https://proxy.example");
    let server = Server::spawn_as_is(command.env_remove("FERROFUSE_API_KEY"));
    let get = |path, host| server.send("GET", path, &[("host", host)], "").status().as_u16();
    for host in ["page.example:8080", "localhost.page.example", "127.0.0.1.page.example", "page.example."] {
        assert_eq!([get("/v1/models", host), get("/metrics", host), get("/health", host)], [403, 403, 200], "{host}");
    }
    for host in ["localhost:8080", "127.0.0.1:8080", "[::1]:8080", "host.docker.internal", "laptop", "proxy.example"] {
        assert_eq!(get("/v1/models", host), 200, "{host}");
    }

    let with_key = Server::start("chat");
    let headers = [("host", "page.example"), ("authorization", "Bearer secret")];
    assert_eq!(with_key.send("GET", "/v1/models", &headers, "").status(), 200);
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

#[test]
fn every_route_checks_the_key_the_origin_and_the_body() {
    let server = Server::start("chat");
    let (key, large) = (("x-api-key", "secret"), " ".repeat(9 << 20));
    let many = json!({"stop": vec![0; 100_001]}).to_string();
    for path in POSTED {
        let cases = [
            (&[][..], "{}", 401, "authentication_error"),
            (&[("x-api-key", "secre")], "{}", 401, "authentication_error"),
            (&[key, ("origin", "http://localhost:4000")], "{}", 403, "permission_error"),
            (&[key], &large, 413, "request_too_large"),
            (&[key], &many, 413, "request_too_large"),
            (&[key], "{", 400, "invalid_request_error"),
            (&[key, ("authorization", "Bearer other")], "{}", 400, "invalid_request_error"),
        ];
        for (headers, body, status, kind) in cases {
            let response = server.send("POST", path, headers, body);
            assert_eq!(response.status(), status, "{path}");
            let (error, is_anthropic) = (read(response), path.starts_with(MESSAGES));
            assert_eq!(error["error"]["type"], if is_anthropic { kind } else { "invalid_request_error" }, "{path}");
            assert_eq!(error["type"] == "error", is_anthropic);
        }
    }
    for method in ["GET", "DELETE"] {
        assert_eq!(server.send(method, &format!("{RESPONSES}/resp_0"), &[], "").status(), 401);
    }
}

#[test]
fn the_model_has_the_name_that_it_was_given() {
    let server = Server::start("chat --served-model-name tiny");
    assert_eq!(read(server.call("GET", "/v1/models"))["data"][0]["id"], "tiny");
    let messages = json!([{"role": "user", "content": "Hi"}]);
    for (path, key) in [(CHAT, "messages"), (MESSAGES, "messages"), (RESPONSES, "input")] {
        assert_eq!(server.json(path, &json!({"model": "other", key: messages, "max_tokens": 1}))["model"], "tiny");
    }
}
