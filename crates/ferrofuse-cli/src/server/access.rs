//! Access control: the API key, and CORS for the origins that were named.

use axum::extract::Request;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use ring::digest::{SHA256, digest};
use subtle::ConstantTimeEq;

use super::error::ApiError;

pub struct Access {
    pub key: Option<String>,
    pub origins: Vec<String>,
}

impl Access {
    fn allows_origin(&self, origin: &HeaderValue) -> bool {
        self.origins.iter().any(|allowed| allowed == "*" || origin == allowed.trim_end_matches('/'))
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

/// Refuses a request, answers its CORS preflight, or passes it on.
pub async fn check(access: &Access, request: Request, next: Next) -> Response {
    let origin = request.headers().get(header::ORIGIN).cloned();
    // A browser sends some requests without a preflight, so leaving out the CORS headers is not enough.
    let mut response = if origin.as_ref().is_some_and(|origin| !access.allows_origin(origin)) {
        ApiError::new(StatusCode::FORBIDDEN, "requests from this origin need --allow-origin").into_response()
    } else if origin.is_some() && request.method() == Method::OPTIONS {
        preflight(request.headers())
    } else if request.uri().path() == "/health" || access.accepts_key(request.headers()) {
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
