//! One HTTP request to the Hub: its redirects, where the token may go, and retries.

use std::io::ErrorKind;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use ureq::http::{Method, Request, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, Proxy};

use super::options::variable;
use super::{Event, HubOptions};
use crate::{Error, Result};

const RETRIES: u32 = 5;
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
/// The Hub counts requests in windows of five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(310);
const MAX_REDIRECTS: usize = 10;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const PROXY_VARIABLES: [&str; 6] = ["ALL_PROXY", "all_proxy", "HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"];

pub(super) type Response = ureq::http::Response<Body>;

#[derive(Clone)]
pub(super) struct Client {
    pub endpoint: String,
    pub offline: bool,
    pub observer: Arc<dyn Fn(Event) + Send + Sync>,
    agent: Agent,
    token: Option<String>,
    retries: u32,
}

impl Client {
    pub fn new(options: HubOptions) -> Client {
        #[expect(deprecated, reason = "it lacks post-quantum key exchange, but builds in a fraction of aws-lc's time")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls =
            TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_connect(Some(CONNECT_TIMEOUT))
            .timeout_per_read(Some(options.timeout))
            .accept_encoding("identity")
            .user_agent(concat!("ferrofuse/", env!("CARGO_PKG_VERSION")));
        Client {
            endpoint: options.endpoint.trim_end_matches('/').to_owned(),
            offline: options.offline,
            observer: Arc::new(|_| {}),
            agent: config.build().new_agent(),
            token: options.token,
            retries: RETRIES,
        }
    }

    /// The same client, for a request that is not worth waiting for.
    pub fn without_retries(&self) -> Client {
        Client { retries: 0, ..self.clone() }
    }

    pub fn notice(&self, text: &str) {
        (self.observer)(Event::Notice(text));
    }

    /// The reply to a request, which is sent again after a transient failure. An error status is an error.
    pub fn send(&self, method: &Method, url: &str, range: Option<&Range<u64>>) -> Result<Response> {
        self.check_may_connect()?;
        let mut retries = 0;
        loop {
            let backoff = FIRST_BACKOFF * (1 << retries);
            let (problem, wait) = match self.follow_redirects(method, url, range) {
                Ok(response) if response.status().as_u16() < 400 => return Ok(response),
                Ok(response) => {
                    let wait = retry_after(&response).unwrap_or(backoff);
                    (status_problem(&response), is_transient(response.status()).then_some(wait))
                }
                Err(error) => (self.connection_problem(&error), was_dropped(&error).then_some(backoff)),
            };
            match wait {
                Some(wait) if wait > LONGEST_WAIT => {
                    return Err(Error::Hub(format!("{problem}; try again in {} s", wait.as_secs())));
                }
                Some(wait) if retries < self.retries => {
                    self.notice(&format!("{problem}; trying again in {} s", wait.as_secs_f32()));
                    std::thread::sleep(wait);
                }
                _ => return Err(Error::Hub(problem)),
            }
            retries += 1;
        }
    }

    fn check_may_connect(&self) -> Result<()> {
        if self.offline {
            return Err(Error::Hub("that needs the network, and HF_HUB_OFFLINE is set".to_owned()));
        }
        // The agent ignores a proxy that it cannot parse, and would connect directly.
        match PROXY_VARIABLES.into_iter().find(|name| variable(name).is_some()) {
            Some(name) if Proxy::try_from_env().is_none() => {
                Err(Error::Hub(format!("{name} is not the URL of an HTTP or SOCKS proxy")))
            }
            _ => Ok(()),
        }
    }

    /// A `HEAD` ends at the redirect to a file's storage, which carries the file's size and hash.
    fn follow_redirects(
        &self,
        method: &Method,
        url: &str,
        range: Option<&Range<u64>>,
    ) -> Result<Response, ureq::Error> {
        let mut url = url.to_owned();
        for _ in 0..MAX_REDIRECTS {
            let mut request = Request::builder().method(method).uri(&url);
            if let Some(token) = self.token.as_ref().filter(|_| origin(&url) == origin(&self.endpoint)) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if let Some(range) = range {
                request = request.header("range", format!("bytes={}-{}", range.start, range.end - 1));
            }
            let response = self.agent.run(request.body(())?)?;
            let is_described = method == Method::HEAD && header(&response, "x-linked-size").is_some();
            match header(&response, "location") {
                Some(location) if response.status().is_redirection() && !is_described => url = join(&url, location),
                _ => return Ok(response),
            }
        }
        Err(ureq::Error::TooManyRedirects)
    }

    fn connection_problem(&self, error: &ureq::Error) -> String {
        let through = if self.agent.config().proxy().is_some() { ", with a proxy set" } else { "" };
        format!("cannot reach {}{through}: {error}", self.endpoint)
    }
}

pub(super) fn header<'a>(response: &'a Response, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn origin(url: &str) -> Option<(String, String, u16)> {
    let uri: Uri = url.parse().ok()?;
    let scheme = uri.scheme_str()?.to_lowercase();
    let port = uri.port_u16().unwrap_or(if scheme == "https" { 443 } else { 80 });
    Some((scheme, uri.host()?.to_lowercase(), port))
}

/// The URL that a `location` header means in the reply to `base`.
pub(super) fn join(base: &str, location: &str) -> String {
    let base = base.split('?').next().unwrap_or(base);
    let (scheme, rest) = base.split_once("//").unwrap_or_default();
    if location.starts_with("//") {
        format!("{scheme}{location}")
    } else if location.starts_with('/') {
        format!("{scheme}//{}{location}", rest.split('/').next().unwrap_or(rest))
    } else if origin(location).is_some() {
        location.to_owned()
    } else {
        format!("{scheme}//{}/{location}", rest.rsplit_once('/').map_or(rest, |(folder, _)| folder))
    }
}

fn is_transient(status: StatusCode) -> bool {
    matches!(status.as_u16(), 408 | 429 | 500 | 502 | 503 | 504)
}

/// Whether a connection broke. One that cannot be made at all is not tried again, so that being offline shows at once.
fn was_dropped(error: &ureq::Error) -> bool {
    use ErrorKind::{BrokenPipe, ConnectionAborted, ConnectionReset, UnexpectedEof};
    let ureq::Error::Io(error) = error else { return false };
    matches!(error.kind(), BrokenPipe | ConnectionAborted | ConnectionReset | UnexpectedEof)
}

/// The wait in `retry-after`, or in the Hub's `ratelimit: "api";r=0;t=SECONDS`.
fn retry_after(response: &Response) -> Option<Duration> {
    let until_reset = || {
        let limit = header(response, "ratelimit").filter(|_| response.status() == StatusCode::TOO_MANY_REQUESTS)?;
        limit.split(';').find_map(|field| field.trim().strip_prefix("t="))
    };
    header(response, "retry-after").or_else(until_reset)?.trim().parse().ok().map(Duration::from_secs)
}

fn status_problem(response: &Response) -> String {
    let remedy = match (response.status().as_u16(), header(response, "x-error-code")) {
        (_, Some("GatedRepo")) => "; the model is gated: accept its terms on its page, and set HF_TOKEN to your token",
        (_, Some("RevisionNotFound")) => "; the model has no such branch, tag or commit",
        (401 | 403, _) => "; check the name, and for a private or gated model set HF_TOKEN to a token that has access",
        (404, _) => "; check the name",
        _ => "",
    };
    format!("the Hub answered {}{remedy}", response.status())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locations_resolve_as_in_rfc_3986() {
        for (location, url) in [
            ("g", "http://a/b/c/g"),
            ("/g", "http://a/g"),
            ("//g", "http://g"),
            ("g?y=http://z/", "http://a/b/c/g?y=http://z/"),
            ("https://g/h", "https://g/h"),
        ] {
            assert_eq!(join("http://a/b/c/d;p?q/r", location), url);
        }
    }

    #[test]
    fn an_origin_is_a_scheme_a_host_and_a_port() {
        let hub = origin("https://hub.example");
        assert_eq!(origin("https://HUB.example:443/a"), hub);
        for other in ["http://hub.example", "https://hub.example:8443", "https://cdn.hub.example"] {
            assert_ne!(origin(other), hub);
        }
    }
}
