//! Receives the body of a request within its limits, and has it read on another thread.

use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::time::error::Elapsed;
use tokio::time::timeout;

use super::error::{ApiError, Result};
use super::fields::{Fields, Layout};
use super::{Served, Service};

const LARGE_BODY_BYTES: usize = 64 << 10;
/// How long a client may fall silent while it sends a body.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long it may take over all of it.
const BODY_TIMEOUT: Duration = Duration::from_secs(300);

/// The limit on a body. A photo alone may take 8 MiB as base64.
pub fn max_bytes(takes_images: bool) -> usize {
    if takes_images { 32 << 20 } else { 8 << 20 }
}

/// How one route makes sense of a body.
pub struct Reader<T> {
    pub layout: Layout,
    pub read: fn(&Served, Fields) -> Result<T>,
}

impl<T> Clone for Reader<T> {
    fn clone(&self) -> Reader<T> {
        *self
    }
}

impl<T> Copy for Reader<T> {}

impl<T: Send + 'static> Reader<T> {
    pub async fn take(self, service: &Service, body: Body) -> Result<T> {
        let body = timeout(BODY_TIMEOUT, receive(body, service.served.max_body_bytes)).await.map_err(late)??;
        let turn = match body.len() {
            ..LARGE_BODY_BYTES => None,
            _ => Some(service.large_readers.clone().acquire_owned().await.map_err(ApiError::internal)?),
        };
        // A template, a tokenizer or a schema may take a while, which must not hold up the streams.
        let served = service.served.clone();
        let outcome = tokio::task::spawn_blocking(move || {
            let _turn = turn;
            (self.read)(&served, Fields::parse(body, self.layout)?)
        });
        outcome.await.map_err(ApiError::internal)?
    }
}

async fn receive(body: Body, limit: usize) -> Result<Vec<u8>> {
    let (mut chunks, mut bytes, mut length) = (body.into_data_stream(), Vec::new(), 0);
    // A client reads the refusal only after it has sent everything, so a body is read on for a while past the limit.
    while length <= 4 * limit
        && let Some(chunk) = timeout(SILENCE_TIMEOUT, chunks.next()).await.map_err(late)?
    {
        let chunk = chunk.map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, error))?;
        length += chunk.len();
        if length <= limit {
            bytes.extend_from_slice(&chunk);
        }
    }
    if length > limit {
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over {limit} bytes")));
    }
    Ok(bytes)
}

fn late(_: Elapsed) -> ApiError {
    ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time")
}
