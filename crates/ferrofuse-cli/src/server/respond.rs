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

use super::ServerState;
use super::body::RequestParser;
use super::error::{ApiError, Result};
use super::events::{Delta, Reply};
use super::lazy_json::LazyJson;
use super::log::Entry;
use super::request::Job;
use super::worker::Permits;

/// The longest silence of a stream, so that no client or proxy gives up on a reply that waits.
const KEEP_ALIVE: Duration = Duration::from_secs(5);

/// Writes the response to one request in an API's format.
pub trait ResponseWriter: Send + 'static {
    /// The response to a request that does not stream.
    fn whole(&mut self, replies: Vec<Reply>) -> LazyJson;

    /// What a stream sends before the first token.
    fn start(&mut self, _: &mut Sse) {}

    fn delta(&mut self, delta: Delta, sse: &mut Sse);

    /// What a stream sends when it has had nothing to send for a while.
    fn keep_alive(&mut self, sse: &mut Sse) {
        sse.comment();
    }

    /// What follows the last delta of all choices.
    fn end(&mut self, _: &mut Sse) {}

    /// What ends the stream after an error.
    fn fail(&mut self, error: ApiError, sse: &mut Sse);
}

/// A parsed request for replies.
pub struct Generation {
    pub job: Job,
    pub writer: Box<dyn ResponseWriter>,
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

pub async fn answer(
    state: Arc<ServerState>,
    entry: Arc<Entry>,
    parser: RequestParser<Generation>,
    body: Body,
) -> Result<Response> {
    let Generation { job: Job { requests, choices, stream }, mut writer } = parser.parse(&state, body).await?;
    let count = choices.len();
    let choices = choices.into_iter().zip(state.queue.submit(requests, Permits::OneEach)?).enumerate();
    let mut deltas =
        stream::select_all(choices.map(|(index, (choice, outputs))| choice.deltas(index, outputs).boxed()))
            .inspect(move |delta| delta.iter().for_each(|delta| entry.record_usage(delta)));
    if stream {
        return Ok(events(writer, deltas.boxed()));
    }
    let mut replies: Vec<Reply> = (0..count).map(|_| Reply::default()).collect();
    while let Some(delta) = deltas.next().await.transpose()? {
        replies[delta.index].add(delta);
    }
    Ok(writer.whole(replies).into_response())
}

fn events(mut writer: Box<dyn ResponseWriter>, deltas: Deltas) -> Response {
    let mut first = Sse::default();
    writer.start(&mut first);
    let deltas = deltas.filter(|delta| future::ready(!delta.as_ref().is_ok_and(Delta::is_empty)));
    let rest = stream::unfold(Some((writer, deltas)), |state| async move {
        let (mut writer, mut deltas) = state?;
        let mut sse = Sse::default();
        let next = timeout(KEEP_ALIVE, deltas.next()).await;
        let goes_on = matches!(next, Err(_) | Ok(Some(Ok(_))));
        match next {
            Err(_) => writer.keep_alive(&mut sse),
            Ok(Some(Ok(delta))) => writer.delta(delta, &mut sse),
            Ok(Some(Err(error))) => writer.fail(error, &mut sse),
            Ok(None) => writer.end(&mut sse),
        }
        Some((sse, goes_on.then_some((writer, deltas))))
    });
    let body = Body::from_stream(stream::iter([first]).chain(rest).map(|sse| Ok::<_, Infallible>(sse.0)));
    ([(header::CONTENT_TYPE, "text/event-stream"), (header::CACHE_CONTROL, "no-cache")], body).into_response()
}
