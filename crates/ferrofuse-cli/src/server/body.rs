//! Receives the body of a request within its limits, and parses it on another thread.

use std::time::Duration;

use axum::body::Body;
use axum::http::StatusCode;
use futures_util::StreamExt;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::error::Elapsed;
use tokio::time::timeout;

use super::error::{ApiError, Result};
use super::fields::{Fields, SpecialFields};
use super::{ServedModel, ServerState};

const LARGE_BODY_BYTES: usize = 64 << 10;
/// How long a client may fall silent while it sends a body.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long it may take over all of it.
const BODY_TIMEOUT: Duration = Duration::from_secs(300);

/// The limit on a body. A photo alone may take 8 MiB as base64.
pub fn max_bytes(takes_images: bool) -> usize {
    if takes_images { 32 << 20 } else { 8 << 20 }
}

/// How one route parses a body.
pub struct RequestParser<T> {
    pub special: SpecialFields,
    pub read: fn(&ServedModel, Fields) -> Result<T>,
}

impl<T> Clone for RequestParser<T> {
    fn clone(&self) -> RequestParser<T> {
        *self
    }
}

impl<T> Copy for RequestParser<T> {}

impl<T: Send + 'static> RequestParser<T> {
    pub async fn parse(self, state: &ServerState, body: Body) -> Result<T> {
        let (body, permit) = admit(state, body).await?;
        // A template, a tokenizer or a schema may take a while, which must not block the streams.
        let served = state.served.clone();
        let outcome = tokio::task::spawn_blocking(move || {
            let _permit = permit;
            (self.read)(&served, Fields::parse(body, self.special)?)
        });
        outcome.await.map_err(ApiError::internal)?
    }
}

/// The whole body, and for a large one the permit to parse it.
async fn admit(state: &ServerState, body: Body) -> Result<(Vec<u8>, Option<OwnedSemaphorePermit>)> {
    let body = timeout(BODY_TIMEOUT, receive(body, state.served.max_body_bytes)).await.map_err(timed_out)??;
    if body.len() < LARGE_BODY_BYTES {
        return Ok((body, None));
    }
    let permit = state.large_body_permits.clone().acquire_owned().await.map_err(ApiError::internal)?;
    Ok((body, Some(permit)))
}

async fn receive(body: Body, limit: usize) -> Result<Vec<u8>> {
    let mut chunks = body.into_data_stream();
    let mut bytes = Vec::new();
    let mut length = 0;
    // A client reads the refusal only after it has sent everything, so a body is read on for a while past the limit.
    while length <= 4 * limit
        && let Some(chunk) = timeout(SILENCE_TIMEOUT, chunks.next()).await.map_err(timed_out)?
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

fn timed_out(_: Elapsed) -> ApiError {
    ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time")
}
