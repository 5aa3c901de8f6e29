//! Access control: the API key, CORS for the origins that were named, and a guard against DNS rebinding.

use std::net::Ipv4Addr;

use axum::extract::Request;
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use ring::digest::{SHA256, digest};
use subtle::ConstantTimeEq;

use super::error::ApiError;

/// Top-level domains that public DNS does not serve, so no web page can come from them.
const PRIVATE_DOMAINS: [&str; 3] = ["localhost", "local", "internal"];

pub struct Access {
    pub key: Option<String>,
    pub origins: Vec<String>,
    /// Whether the server listens on a loopback address, so that its user takes it to be private.
    pub is_loopback: bool,
}

impl Access {
    fn allows_origin(&self, origin: &HeaderValue) -> bool {
        self.origins.iter().any(|allowed| allowed == "*" || origin == allowed.trim_end_matches('/'))
    }

    /// Whether a web page may have sent this request by pointing its own domain at the loopback address.
    ///
    /// To the browser such a request is same-origin, and a same-origin `GET` or `HEAD` carries no `Origin`.
    fn may_be_rebound(&self, request: &Request) -> bool {
        let is_guarded = self.is_loopback && self.key.is_none() && request.method().is_safe();
        let Some(host) = request.headers().get(header::HOST).filter(|_| is_guarded) else { return false };
        let is_allowed = |allowed: &String| {
            allowed == "*" || allowed.trim_end_matches('/').split_once("://").is_some_and(|(_, named)| host == named)
        };
        let is_private = Authority::try_from(host.as_bytes()).is_ok_and(|authority| is_private_host(authority.host()));
        !is_private && !self.origins.iter().any(is_allowed)
    }

    fn accepts_key(&self, headers: &HeaderMap) -> bool {
        let Some(key) = &self.key else { return true };
        let authorization = headers.get(header::AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
        let bearer = authorization.and_then(|(scheme, given)| scheme.eq_ignore_ascii_case(b"Bearer ").then_some(given));
        let mut given = bearer.into_iter().chain(headers.get("x-api-key").map(HeaderValue::as_bytes));
        // Comparing digests hides the key's length too.
        given.any(|given| digest(&SHA256, given).as_ref().ct_eq(digest(&SHA256, key.as_bytes()).as_ref()).into())
    }
}

/// Whether a host is an IP address, or a name that cannot be registered.
fn is_private_host(host: &str) -> bool {
    let Some((_, domain)) = host.rsplit_once('.') else { return true };
    let is_address = host.starts_with('[') || host.parse::<Ipv4Addr>().is_ok();
    is_address || PRIVATE_DOMAINS.iter().any(|private| domain.eq_ignore_ascii_case(private))
}

/// Refuses a request, answers its CORS preflight, or passes it on.
pub async fn check(access: &Access, request: Request, next: Next) -> Response {
    let origin = request.headers().get(header::ORIGIN).cloned();
    // A browser sends some requests without a preflight, so leaving out the CORS headers is not enough.
    let mut response = if origin.as_ref().is_some_and(|origin| !access.allows_origin(origin)) {
        ApiError::new(StatusCode::FORBIDDEN, "requests from this origin need --allow-origin").into_response()
    } else if origin.is_some() && request.method() == Method::OPTIONS {
        preflight(request.headers())
    } else if request.uri().path() == "/health" {
        next.run(request).await
    } else if access.may_be_rebound(&request) {
        let message = "requests for this host need --api-key, or --allow-origin with the host's URL";
        ApiError::new(StatusCode::FORBIDDEN, message).into_response()
    } else if access.accepts_key(request.headers()) {
        next.run(request).await
    } else {
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
        ApiError::new(StatusCode::UNAUTHORIZED, message).code("invalid_api_key").into_response()
    };
    if let Some(origin) = origin.filter(|origin| access.allows_origin(origin)) {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        response.headers_mut().insert(header::VARY, HeaderValue::from_static("Origin"));
    }
    response
}

fn preflight(headers: &HeaderMap) -> Response {
    let mut response =
        (StatusCode::NO_CONTENT, [(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE")]).into_response();
    if let Some(wanted) = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_HEADERS, wanted.clone());
    }
    response
}
