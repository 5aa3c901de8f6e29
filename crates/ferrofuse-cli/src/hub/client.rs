//! The Hub's HTTP interface: what a file is, and its bytes, resumed and checked.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use ring::digest;
use serde_json::Value;
use ureq::http::{Response, StatusCode};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder};

use super::{home, is_plain_name, variable};

const ATTEMPTS: usize = 3;
const MAX_REDIRECTS: usize = 5;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const DEFAULT_READ_SECONDS: u64 = 60;
const BAR: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";

pub struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

/// A file on the Hub.
pub struct RemoteFile {
    pub commit: String,
    /// The file's SHA-256 if it is large, and else its Git hash.
    pub etag: String,
    name: String,
    url: String,
    size: u64,
}

impl Client {
    /// A client set up by the usual `HF_` variables; `None` if they forbid the network.
    pub fn from_env() -> Option<Client> {
        let is_on = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
        if variable("HF_HUB_OFFLINE").is_some_and(is_on) {
            return None;
        }
        #[expect(deprecated, reason = "it lacks post-quantum key exchange, but builds in a fraction of aws-lc's time")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls =
            TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(provider);
        let read_seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(Duration::from_secs(read_seconds.unwrap_or(DEFAULT_READ_SECONDS))))
            .user_agent(concat!("ferrofuse/", env!("CARGO_PKG_VERSION")));
        let endpoint = variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned());
        let token = variable("HF_TOKEN").or_else(|| std::fs::read_to_string(home()?.join("token")).ok());
        Some(Client {
            agent: config.build().new_agent(),
            endpoint: endpoint.trim_end_matches('/').to_owned(),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
        })
    }

    /// Asks about a file; `None` if there is none.
    pub fn describe(&self, id: &str, revision: &str, name: &str) -> Result<Option<RemoteFile>> {
        let url = format!("{}/{id}/resolve/{revision}/{name}", self.endpoint);
        let response = self.head(&url)?;
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(None);
        }
        check_status(&response)?;
        let field = |names: &[&str]| {
            let value = names.iter().find_map(|name| header(&response, name));
            let value = value.map(|value| value.trim_start_matches("W/").trim_matches('"'));
            let value = value.filter(|value| is_plain_name(value)).map(str::to_owned);
            value.with_context(|| format!("{} gave no valid {} for {name}; is it a Hub?", self.endpoint, names[0]))
        };
        Ok(Some(RemoteFile {
            commit: field(&["x-repo-commit"])?,
            etag: field(&["x-linked-etag", "etag"])?,
            size: field(&["x-linked-size", "content-length"])?.parse().context("the Hub gave no valid size")?,
            name: name.to_owned(),
            url,
        }))
    }

    /// The commit of a revision, and the names of its files.
    pub fn list(&self, id: &str, revision: &str) -> Result<(String, Vec<String>)> {
        let request = self.authorised(self.agent.get(format!("{}/api/models/{id}/revision/{revision}", self.endpoint)));
        let response = request.call().with_context(|| format!("cannot reach {}", self.endpoint))?;
        ensure!(response.status() != StatusCode::NOT_FOUND, "the Hub has no such model; check the name");
        check_status(&response)?;
        let listing: Value = serde_json::from_slice(&response.into_body().read_to_vec()?).unwrap_or_default();
        let commit = listing["sha"].as_str().filter(|commit| is_plain_name(commit));
        let commit = commit.with_context(|| format!("{} gave no valid list of files; is it a Hub?", self.endpoint))?;
        let names = listing["siblings"].as_array().into_iter().flatten().filter_map(|file| file["rfilename"].as_str());
        Ok((commit.to_owned(), names.map(str::to_owned).collect()))
    }

    /// Completes `partial`, which holds the start of the file or nothing. On success it is whole and undamaged.
    pub fn download(&self, file: &RemoteFile, partial: &mut File) -> Result<()> {
        let bar = ProgressBar::new(file.size).with_style(ProgressStyle::with_template(BAR)?);
        let bar = bar.with_message(file.name.clone()).with_finish(ProgressFinish::AndClear);
        if bar.is_hidden() {
            notice!("downloading {} ({})", file.name, indicatif::HumanBytes(file.size));
        }
        let mut attempt = || self.append_rest(file, partial, &bar).and_then(|()| verify(file, partial));
        let outcome = (1..ATTEMPTS).fold(attempt(), |outcome, _| outcome.or_else(|_| attempt()));
        outcome.context("the download failed; run the command again to resume it")
    }

    /// Follows redirects within the Hub. One that leads away, to a file's storage, carries the facts itself.
    fn head(&self, url: &str) -> Result<Response<Body>> {
        let mut url = url.to_owned();
        for _ in 0..MAX_REDIRECTS {
            let request = self.authorised(self.agent.head(&url)).config().max_redirects(0).build();
            let response = request.call().with_context(|| format!("cannot reach {}", self.endpoint))?;
            match header(&response, "location") {
                Some(path) if path.starts_with('/') => url = format!("{}{path}", self.endpoint),
                _ => return Ok(response),
            }
        }
        bail!("{} redirects without end", self.endpoint)
    }

    fn append_rest(&self, file: &RemoteFile, partial: &mut File, bar: &ProgressBar) -> Result<()> {
        let held = partial.metadata()?.len();
        if held >= file.size {
            return Ok(());
        }
        let mut request = self.authorised(self.agent.get(&file.url));
        if held > 0 {
            request = request.header("range", format!("bytes={held}-"));
        }
        let response = request.call()?;
        check_status(&response)?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { held } else { 0 };
        partial.set_len(start)?;
        partial.seek(io::SeekFrom::Start(start))?;
        bar.set_position(start);
        bar.reset_eta();
        // One byte more than is due shows a file that is too long, without filling the disk.
        let body = response.into_body().into_reader().take((file.size - start).saturating_add(1));
        io::copy(&mut bar.wrap_read(body), partial)?;
        Ok(())
    }

    fn authorised<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.token {
            Some(token) => request.header("authorization", format!("Bearer {token}")),
            None => request,
        }
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn check_status(response: &Response<Body>) -> Result<()> {
    match response.status() {
        status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => bail!(
            "the Hub answered {status}; check the name, and for a private or gated model set HF_TOKEN to a token \
             that has access"
        ),
        status if status.is_client_error() || status.is_server_error() => bail!("the Hub answered {status}"),
        _ => Ok(()),
    }
}

/// Checks a download's size, and its hash where the Hub gives one. A damaged file is emptied, and a short one kept.
fn verify(file: &RemoteFile, partial: &mut File) -> Result<()> {
    let held = partial.metadata()?.len();
    ensure!(held >= file.size, "only {held} of {} bytes arrived", file.size);
    let has_sha256 = file.etag.len() == 2 * digest::SHA256_OUTPUT_LEN;
    if held > file.size || (has_sha256 && sha256(partial)? != file.etag) {
        partial.set_len(0)?;
        bail!("the bytes that arrived are not those that the Hub announced");
    }
    Ok(())
}

fn sha256(file: &mut File) -> io::Result<String> {
    let (mut hash, mut block) = (digest::Context::new(&digest::SHA256), vec![0; 1 << 20]);
    file.rewind()?;
    loop {
        match file.read(&mut block)? {
            0 => return Ok(hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()),
            count => hash.update(&block[..count]),
        }
    }
}
