//! The line that the server logs for each request.

use std::io::{BufRead, BufReader};
use std::process::Stdio;

use serde_json::json;

use super::{CHAT, Server, events};
use crate::run::ferrofuse;

#[test]
fn each_request_gets_a_line_without_its_text() {
    let mut server = Server::spawn(ferrofuse("serve chat --port 0 --json").stderr(Stdio::piped()));
    let log = BufReader::new(server.child.stderr.take().unwrap()).lines().map(Result::unwrap);
    let mut lines = log.filter(|line| !line.starts_with("warning"));
    // All but the time.
    let mut next =
        || Vec::from_iter(lines.next().unwrap().split(' ').filter(|word| !word.starts_with("ms="))).join(" ");

    let mut body = json!({"messages": [{"role": "user", "content": "private"}], "max_tokens": 3});
    let prompt = server.json(CHAT, &body)["usage"]["prompt_tokens"].clone();
    assert_eq!(next(), format!("POST {CHAT} status=200 prompt_tokens={prompt} cached_tokens=0 reply_tokens=3"));
    body["stream"] = true.into();
    events(server.post(CHAT, &body));
    assert_eq!(next(), format!("POST {CHAT} status=200 prompt_tokens={prompt} cached_tokens={prompt} reply_tokens=3"));

    server.call("GET", "/health");
    server.call("GET", "/v1/responses/resp_private");
    assert_eq!(next(), "GET /v1/responses/{id} status=404");
    server.send("GET", "/v1/models?key=private", &[("x-api-key", "private")], "");
    assert_eq!(next(), "GET /v1/models status=401");
}
