//! Runs a job, and answers with its replies in some API's format: at once, or as server-sent events.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, future};
use serde_json::Value;
use tokio::time::timeout;

use super::Service;
use super::body::Reader;
use super::error::{ApiError, Result};
use super::events::{Delta, Reply};
use super::lazy_json::LazyJson;
use super::log::Entry;
use super::request::Job;
use super::worker::Places;

/// The longest silence of a stream, so that no client or proxy gives up on a reply that waits.
const KEEP_ALIVE: Duration = Duration::from_secs(5);

/// An API's format for the response to one request.
pub trait Wire: Send + 'static {
    /// The response to a request that does not stream.
    fn whole(self, replies: Vec<Reply>) -> LazyJson;

    /// What a stream sends before the first token.
    fn start(&mut self, _: &mut Sse) {}

    fn delta(&mut self, delta: Delta, sse: &mut Sse);

    /// What breaks a silence.
    fn keep_alive(&mut self, sse: &mut Sse) {
        sse.comment();
    }

    /// What follows the last delta of all choices.
    fn end(&mut self, _: &mut Sse) {}

    /// What ends the stream in place of that.
    fn fail(&mut self, error: ApiError, sse: &mut Sse);
}

/// Server-sent events that go out together.
#[derive(Default)]
pub struct Sse(String);

impl Sse {
    pub fn data(&mut self, data: impl std::fmt::Display) {
        self.0 += &format!("data: {data}\n\n");
    }

    /// An event that is named by its object's `type`.
    pub fn typed(&mut self, object: &Value) {
        self.0 += &format!("event: {}\n", object["type"].as_str().unwrap_or_default());
        self.data(object);
    }

    pub fn comment(&mut self) {
        self.0 += ": keep-alive\n\n";
    }
}

type Deltas = BoxStream<'static, Result<Delta>>;

pub async fn answer<W: Wire>(
    service: Arc<Service>,
    entry: Arc<Entry>,
    reader: Reader<(Job, W)>,
    body: Body,
) -> Result<Response> {
    let (Job { requests, choices, stream }, wire) = reader.take(&service, body).await?;
    let count = choices.len();
    let choices = choices.into_iter().zip(service.queue.submit(requests, Places::OneEach)?).enumerate();
    let mut deltas =
        stream::select_all(choices.map(|(index, (choice, outputs))| choice.deltas(index, outputs).boxed()))
            .inspect(move |delta| delta.iter().for_each(|delta| entry.note(delta)));
    if stream {
        return Ok(events(wire, deltas.boxed()));
    }
    let mut replies: Vec<Reply> = (0..count).map(|_| Reply::default()).collect();
    while let Some(delta) = deltas.next().await.transpose()? {
        replies[delta.index].add(delta);
    }
    Ok(wire.whole(replies).into_response())
}

fn events(mut wire: impl Wire, deltas: Deltas) -> Response {
    let mut first = Sse::default();
    wire.start(&mut first);
    let deltas = deltas.filter(|delta| future::ready(!delta.as_ref().is_ok_and(Delta::is_empty)));
    let rest = stream::unfold(Some((wire, deltas)), |state| async move {
        let ((mut wire, mut deltas), mut sse) = (state?, Sse::default());
        let next = timeout(KEEP_ALIVE, deltas.next()).await;
        let goes_on = matches!(next, Err(_) | Ok(Some(Ok(_))));
        match next {
            Err(_) => wire.keep_alive(&mut sse),
            Ok(Some(Ok(delta))) => wire.delta(delta, &mut sse),
            Ok(Some(Err(error))) => wire.fail(error, &mut sse),
            Ok(None) => wire.end(&mut sse),
        }
        Some((sse, goes_on.then_some((wire, deltas))))
    });
    let body = Body::from_stream(stream::iter([first]).chain(rest).map(|sse| Ok::<_, Infallible>(sse.0)));
    ([(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")], body).into_response()
}
