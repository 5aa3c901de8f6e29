//! A Hub on the loopback interface that serves the tiny chat model, and can be made to fail.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use ring::digest::{SHA256, digest};

use crate::run::fixture;

pub const MODEL: &str = "tiny/chat";
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

pub struct MockHub {
    pub url: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    /// What happens to the bytes of weight files.
    pub fault: Option<Fault>,
    /// The token that requests must carry.
    pub token: Option<&'static str>,
    /// The head of each request, in lower case.
    pub requests: Vec<String>,
}

#[derive(Clone, Copy)]
pub enum Fault {
    /// The connection closes after 100 bytes.
    Cut,
    /// A bit is flipped.
    Damaged,
}

impl MockHub {
    pub fn start() -> MockHub {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let hub = MockHub { url: format!("http://{}", listener.local_addr().unwrap()), state: Arc::default() };
        let (url, state) = (hub.url.clone(), hub.state.clone());
        std::thread::spawn(move || listener.incoming().for_each(|stream| serve(stream.unwrap(), &url, &state)));
        hub
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }
}

fn serve(mut stream: TcpStream, url: &str, state: &Mutex<State>) {
    let lines = BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
    let request = lines.collect::<Vec<_>>().join("\n").to_lowercase();
    let mut state = state.lock().unwrap();
    let (head, mut body) = answer(&request, url, &state);
    let head = format!("HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", body.len());
    match state.fault.filter(|_| request.starts_with("get /storage/")) {
        Some(Fault::Cut) => body.truncate(100),
        Some(Fault::Damaged) => body[500] ^= 1,
        None => {}
    }
    if request.starts_with("head") {
        body.clear();
    }
    stream.write_all(&[head.as_bytes(), &body].concat()).unwrap();
    state.requests.push(request);
}

fn gguf_names() -> Vec<String> {
    fixture("gguf").read_dir().unwrap().map(|file| file.unwrap().file_name().into_string().unwrap()).collect()
}

/// The status line and headers, and the body. As on the real Hub, weights are a redirect to storage.
fn answer(request: &str, url: &str, state: &State) -> (String, Vec<u8>) {
    let status = |line: &str| (line.to_owned(), Vec::new());
    let path = request.split(' ').nth(1).unwrap();
    let name = path.rsplit('/').next().unwrap();
    if path.starts_with(&format!("/api/models/{MODEL}/revision/")) {
        let files: Vec<_> = gguf_names().into_iter().map(|name| serde_json::json!({"rfilename": name})).collect();
        return ("200 OK".into(), serde_json::json!({"sha": COMMIT, "siblings": files}).to_string().into());
    }
    let gguf = gguf_names().into_iter().find(|gguf| gguf.to_lowercase() == name);
    let file = gguf.map_or(fixture("chat").join(name), |gguf| fixture("gguf").join(gguf));
    let Ok(bytes) = std::fs::read(file) else { return status("404 Not Found") };
    if path.starts_with("/storage/") {
        let start =
            request.split("range: bytes=").nth(1).map(|range| range.split('-').next().unwrap().parse().unwrap());
        return start.map_or(("200 OK".into(), bytes.clone()), |start| ("206 Partial".into(), bytes[start..].to_vec()));
    }
    let lacks_token = state.token.is_some_and(|token| !request.contains(&format!("authorization: bearer {token}")));
    if lacks_token || !path.starts_with(&format!("/{MODEL}/resolve/")) {
        return status("401 Unauthorized");
    }
    let hash: String = digest(&SHA256, &bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    if name.ends_with(".safetensors") {
        let facts = format!("x-repo-commit: {COMMIT}\r\nx-linked-etag: \"{hash}\"\r\nx-linked-size: {}", bytes.len());
        return status(&format!("302 Found\r\nlocation: {url}/storage/{name}\r\n{facts}"));
    }
    (format!("200 OK\r\nx-repo-commit: {COMMIT}\r\netag: W/\"{}\"", &hash[..40]), bytes)
}
