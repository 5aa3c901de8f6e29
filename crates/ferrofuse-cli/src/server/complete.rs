//! Answers a request for completions, at once or as server-sent events.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use ferrofuse_lm::{Request, TextStream};
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, future};
use serde_json::Value;
use tokio::time::error::Elapsed;
use tokio::time::timeout;

use super::Service;
use super::choice::Choice;
use super::delta::Delta;
use super::error::{ApiError, Result};
use super::request::{Api, ApiRequest};
use super::wire::Writer;

const MAX_BODY_BYTES: usize = 8 << 20;
const LARGE_BODY_BYTES: usize = 64 << 10;
/// How long a client may fall silent while it sends a body.
const SILENCE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long it may take over all of it.
const BODY_TIMEOUT: Duration = Duration::from_secs(300);
/// The longest silence of a stream, so that no client or proxy gives up on a reply that waits.
const KEEP_ALIVE: Duration = Duration::from_secs(5);

type Deltas = BoxStream<'static, Result<Delta>>;

pub async fn answer(service: Arc<Service>, api: Api, body: Body) -> Result<Response> {
    let body = timeout(BODY_TIMEOUT, read_body(body)).await.map_err(late)??;
    let turn = match body.len() {
        ..LARGE_BODY_BYTES => None,
        _ => Some(service.large_readers.clone().acquire_owned().await.map_err(ApiError::internal)?),
    };
    // A template, a tokenizer or a schema may take a while, which must not hold up the streams.
    let model = service.model.clone();
    let api_request = tokio::task::spawn_blocking(move || {
        let _turn = turn;
        ApiRequest::read(&model, api, &body)
    });
    let api_request = api_request.await.map_err(ApiError::internal)??;

    let tokenizer = service.model.format.as_ref().map(|format| format.tokenizer().clone());
    let text = |request: &Request| {
        let stream = |tokenizer| match &api_request.parser {
            Some(parser) => Ok(parser.text_stream(tokenizer)),
            None => TextStream::new(tokenizer, &api_request.stop).continuing(&request.prompt),
        };
        tokenizer.as_ref().map(stream).transpose()
    };
    let texts = api_request.requests.iter().map(text).collect::<Result<Vec<_>, _>>()?;
    let (writer, count) = (Writer::new(api, &api_request, &service.name, tokenizer), texts.len());
    let choices = service.queue.submit(api_request.requests)?.into_iter().zip(texts).enumerate();
    let choices = choices.map(|(index, (outputs, text))| Choice::new(index, outputs, text, api_request.parser.clone()));
    let deltas = stream::select_all(choices.map(|choice| choice.deltas().boxed())).boxed();
    if api_request.stream {
        Ok(events(writer, deltas, count, api_request.include_usage))
    } else {
        whole(writer, deltas, count).await
    }
}

async fn read_body(body: Body) -> Result<Vec<u8>> {
    let (mut chunks, mut bytes, mut length) = (body.into_data_stream(), Vec::new(), 0);
    // A client reads the refusal only after it has sent everything, so a body is read on for a while past the limit.
    while length <= 4 * MAX_BODY_BYTES
        && let Some(chunk) = timeout(SILENCE_TIMEOUT, chunks.next()).await.map_err(late)?
    {
        let chunk = chunk.map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, error))?;
        length += chunk.len();
        if length <= MAX_BODY_BYTES {
            bytes.extend_from_slice(&chunk);
        }
    }
    if length > MAX_BODY_BYTES {
        return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over {MAX_BODY_BYTES} bytes")));
    }
    Ok(bytes)
}

fn late(_: Elapsed) -> ApiError {
    ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time")
}

async fn whole(writer: Writer, mut deltas: Deltas, count: usize) -> Result<Response> {
    let mut choices = vec![Delta::default(); count];
    while let Some(delta) = deltas.next().await.transpose()? {
        choices[delta.index].append(delta);
    }
    Ok(([(header::CONTENT_TYPE, "application/json")], writer.whole(choices).into_body()).into_response())
}

fn events(mut writer: Writer, deltas: Deltas, count: usize, include_usage: bool) -> Response {
    let event = |object: Value| format!("data: {object}\n\n");
    let openings: Vec<String> = (0..count).filter_map(|index| writer.opening(index)).map(event).collect();
    let deltas = deltas.filter(|delta| future::ready(!delta.as_ref().is_ok_and(Delta::is_empty)));
    let rest = stream::unfold(Some((writer, deltas)), move |state| async move {
        let (mut writer, mut deltas) = state?;
        let Ok(next) = timeout(KEEP_ALIVE, deltas.next()).await else {
            return Some((": keep-alive\n\n".to_owned(), Some((writer, deltas))));
        };
        let last = match next {
            Some(Ok(delta)) => return Some((event(writer.chunk(delta)), Some((writer, deltas)))),
            Some(Err(error)) => event(error.to_json()),
            None if include_usage => event(writer.usage()),
            None => String::new(),
        };
        Some((last + "data: [DONE]\n\n", None))
    });
    let body = Body::from_stream(stream::iter(openings).chain(rest).map(Ok::<_, Infallible>));
    ([(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")], body).into_response()
}
