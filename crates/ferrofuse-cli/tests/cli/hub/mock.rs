//! A Hub on the loopback interface that serves one repository, and can be made to fail.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};

use ring::digest::{Algorithm, SHA1_FOR_LEGACY_USE_ONLY, SHA256, digest};
use serde_json::json;

use crate::run::fixture;

pub const MODEL: &str = "tiny/chat";
pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const FILES_PER_PAGE: usize = 4;

pub type Files = BTreeMap<String, Vec<u8>>;
type Faults = Box<dyn FnMut(&Request) -> Option<Fault> + Send>;

pub struct MockHub {
    pub url: String,
    /// The address of a SOCKS5 proxy. Whatever it is asked to connect to, this Hub answers.
    pub socks: String,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    /// The token that requests for files must carry.
    pub token: Option<&'static str>,
    pub requests: Vec<Request>,
    commits: BTreeMap<String, Files>,
    branches: BTreeMap<String, String>,
    faults: Option<Faults>,
    storage_url: String,
}

#[derive(Clone, Debug)]
pub struct Request {
    pub is_get: bool,
    pub path: String,
    pub range: Option<(usize, usize)>,
    pub token: Option<String>,
    pub via: Via,
}

/// The port that a request came to. As on the real Hub, weights are a redirect to storage.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Via {
    Hub,
    Storage,
    Socks,
}

pub enum Fault {
    /// This status line and these headers are the reply.
    Reply(String),
    /// The connection closes without a reply.
    Dropped,
    /// The connection closes after this many bytes of the body.
    Cut(usize),
    /// A bit of the last byte is flipped.
    Damaged,
    /// The whole file is sent, whatever the range.
    NoRanges,
}

/// The files of a fixture.
pub fn files(name: &str) -> Files {
    let entries = fixture(name).read_dir().unwrap().map(Result::unwrap);
    entries.map(|file| (file.file_name().into_string().unwrap(), std::fs::read(file.path()).unwrap())).collect()
}

pub fn is_weights(name: &str) -> bool {
    name.ends_with(".safetensors") || name.ends_with(".gguf")
}

pub fn etag(name: &str, bytes: &[u8]) -> String {
    if is_weights(name) { hex(&SHA256, bytes) } else { git_hash(bytes) }
}

fn git_hash(bytes: &[u8]) -> String {
    hex(&SHA1_FOR_LEGACY_USE_ONLY, &[format!("blob {}\0", bytes.len()).as_bytes(), bytes].concat())
}

fn hex(algorithm: &'static Algorithm, bytes: &[u8]) -> String {
    digest(algorithm, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

impl MockHub {
    pub fn start(files: Files) -> MockHub {
        let state = Arc::<Mutex<State>>::default();
        let [hub, storage, socks] = [Via::Hub, Via::Storage, Via::Socks].map(|via| {
            let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), state.clone());
            let address = listener.local_addr().unwrap().to_string();
            std::thread::spawn(move || listener.incoming().for_each(|stream| serve(stream.unwrap(), via, &state)));
            address
        });
        let hub = MockHub { url: format!("http://{hub}"), socks, state };
        hub.state().storage_url = format!("http://{storage}");
        hub.push("main", COMMIT, files);
        hub
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn push(&self, branch: &str, commit: &str, files: Files) {
        let mut state = self.state();
        state.commits.insert(commit.to_owned(), files);
        state.branches.insert(branch.replace('/', "%2F"), commit.to_owned());
    }

    pub fn set_faults(&self, faults: impl FnMut(&Request) -> Option<Fault> + Send + 'static) {
        self.state().faults = Some(Box::new(faults));
    }

    /// The requests since the last call.
    pub fn take_requests(&self) -> Vec<Request> {
        std::mem::take(&mut self.state().requests)
    }
}

impl Request {
    /// Whether it asks for all of a file of weights, or for the rest of one, rather than for a header.
    pub fn is_download(&self) -> bool {
        self.is_get && self.path.starts_with("/storage/") && self.range.is_none_or(|(first, _)| first > 0)
    }

    fn read(stream: &TcpStream, via: Via) -> Request {
        let lines = BufReader::new(stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let lines: Vec<String> = lines.collect();
        let value = |start: &str| lines.iter().find_map(|line| line.strip_prefix(start));
        let range = value("range: bytes=").and_then(|range| range.split_once('-'));
        Request {
            is_get: lines[0].starts_with("GET"),
            path: lines[0].split(' ').nth(1).unwrap().replace("%20", " "),
            range: range.map(|(first, last)| (first.parse().unwrap(), last.parse().unwrap())),
            token: value("authorization: Bearer ").map(str::to_owned),
            via,
        }
    }
}

fn serve(mut stream: TcpStream, via: Via, state: &Mutex<State>) {
    if via == Via::Socks {
        accept_socks(&mut stream);
    }
    let mut request = Request::read(&stream, via);
    let mut state = state.lock().unwrap();
    state.requests.push(request.clone());
    let fault = state.faults.as_mut().and_then(|faults| faults(&request));
    request.range = request.range.filter(|_| !matches!(fault, Some(Fault::NoRanges)));
    let (head, mut body) = match &fault {
        Some(Fault::Dropped) => return,
        Some(Fault::Reply(head)) => (head.clone(), Vec::new()),
        _ => state.answer(&request),
    };
    let head = format!("HTTP/1.1 {head}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n", body.len());
    match fault {
        _ if !request.is_get => body.clear(),
        Some(Fault::Cut(length)) => body.truncate(length),
        Some(Fault::Damaged) => *body.last_mut().unwrap() ^= 1,
        _ => {}
    }
    // A client may hang up once it has the part that it wants.
    _ = stream.write_all(&[head.as_bytes(), &body].concat());
}

/// The server's side of RFC 1928, without authentication, for an IPv4 address.
fn accept_socks(stream: &mut TcpStream) {
    let mut greeting = [0; 2];
    stream.read_exact(&mut greeting).unwrap();
    stream.read_exact(&mut vec![0; greeting[1].into()]).unwrap();
    stream.write_all(&[5, 0]).unwrap();
    stream.read_exact(&mut [0; 10]).unwrap();
    stream.write_all(&[5, 0, 0, 1, 0, 0, 0, 0, 0, 0]).unwrap();
}

impl State {
    /// The status line and headers, and the body.
    fn answer(&self, request: &Request) -> (String, Vec<u8>) {
        let status = |line: &str| (line.to_owned(), Vec::new());
        let after = |start: &str| request.path.strip_prefix(&start.replace("MODEL", MODEL));
        if let Some(revision) = after("/api/models/MODEL/revision/") {
            let commit = self.branches.get(revision).or(self.commits.keys().find(|own| own.starts_with(revision)));
            let found = |commit| ("200 OK".to_owned(), json!({"sha": commit}).to_string().into());
            return commit.map_or(status("404 Not Found\r\nx-error-code: RevisionNotFound"), found);
        }
        if let Some(query) = after("/api/models/MODEL/tree/") {
            return self.tree(query);
        }
        let in_storage = after("/storage/");
        let Some(file) = in_storage.or(after("/MODEL/resolve/")) else { return status("401 Unauthorized") };
        if in_storage.is_none() && self.token.is_some() && request.token.as_deref() != self.token {
            return status("401 Unauthorized\r\nx-error-code: GatedRepo");
        }
        let (commit, name) = file.split_once('/').unwrap();
        let Some(bytes) = self.commits[commit].get(name) else { return status("404 Not Found") };
        let etag = etag(name, bytes);
        if is_weights(name) && in_storage.is_none() {
            let location = format!("{}/storage/{}", self.storage_url, file.replace(' ', "%20"));
            let facts = format!("x-linked-etag: \"{etag}\"\r\nx-linked-size: {}", bytes.len());
            return status(&format!("302 Found\r\nlocation: {location}\r\n{facts}"));
        }
        match request.range {
            Some((first, last)) => ("206 Partial Content".to_owned(), bytes[first..=last].to_vec()),
            None => (format!("200 OK\r\netag: W/\"{etag}\""), bytes.clone()),
        }
    }

    fn tree(&self, query: &str) -> (String, Vec<u8>) {
        let commit = query.split('?').next().unwrap();
        let start = query.split_once("cursor=").map_or(0, |(_, cursor)| cursor.parse().unwrap());
        let entry = |(name, bytes): (&String, &Vec<u8>)| {
            let lfs = is_weights(name).then(|| json!({"oid": etag(name, bytes), "size": bytes.len()}));
            json!({"type": "file", "path": name, "size": bytes.len(), "oid": git_hash(bytes), "lfs": lfs})
        };
        let (files, end) = (&self.commits[commit], start + FILES_PER_PAGE);
        let page: Vec<_> = files.iter().skip(start).take(FILES_PER_PAGE).map(entry).collect();
        let next = format!("\r\nlink: </api/models/{MODEL}/tree/{commit}?recursive=true&cursor={end}>; rel=\"next\"");
        (format!("200 OK{}", if end < files.len() { &next } else { "" }), json!(page).to_string().into())
    }
}
