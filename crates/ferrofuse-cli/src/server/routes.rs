//! The server's paths.

use std::future::{Ready, ready};
use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Router};
use serde_json::{Value, json};

use super::api::{chat, completions, embeddings, messages, responses, tokens};
use super::body::RequestParser;
use super::error::{ApiError, Result, as_anthropic, json_response};
use super::lazy_json::LazyJson;
use super::log::Entry;
use super::respond::{Generation, answer};
use super::{ServerState, access, metrics};

type Shared = State<Arc<ServerState>>;

/// axum compiles much code for each type of handler and of middleware, so the routes share a few.
pub fn router(state: Arc<ServerState>) -> Router {
    Router::new()
        .route("/v1/chat/completions", generating(chat::PARSER))
        .route("/v1/completions", generating(completions::PARSER))
        .route("/v1/responses", generating(responses::PARSER))
        .route("/v1/responses/{id}", get(bodiless(stored_response)).delete(bodiless(delete_response)))
        .route(messages::PATH, generating(messages::PARSER))
        .route("/v1/messages/count_tokens", parsing(messages::COUNT_TOKENS))
        .route("/v1/embeddings", post(embeddings::answer))
        .route("/tokenize", parsing(tokens::TOKENIZE))
        .route("/detokenize", parsing(tokens::DETOKENIZE))
        .route("/v1/models", get(bodiless(models)))
        .route("/v1/models/{*name}", get(bodiless(|state, _, _| Ok(json_response(model(state))))))
        .route("/health", get(bodiless(|_, _, _| Ok(json_response(json!({"status": "ok"}))))))
        .route("/metrics", get(bodiless(metrics)))
        .fallback(bodiless(unknown_path))
        .method_not_allowed_fallback(bodiless(wrong_method))
        .layer(middleware::from_fn_with_state(state.clone(), around_every_route))
        .with_state(state)
}

/// Checks access, logs and counts the response, and gives an error the shape of the route's API.
async fn around_every_route(State(state): Shared, mut request: Request, next: Next) -> Response {
    let entry = Arc::new(Entry::new(&request));
    request.extensions_mut().insert(entry.clone());
    let is_anthropic = request.uri().path().starts_with(messages::PATH);
    let response = access::check(&state.access, request, next).await;
    entry.record_status(response.status());
    state.responses.count(response.status());
    if is_anthropic { as_anthropic(response) } else { response }
}

/// A route that the model answers.
fn generating(parser: RequestParser<Generation>) -> MethodRouter<Arc<ServerState>> {
    post(move |State(state): Shared, Extension(entry): Extension<Arc<Entry>>, body: Body| {
        answer(state, entry, parser, body)
    })
}

/// A route whose answer is known once its request has been parsed.
fn parsing(parser: RequestParser<LazyJson>) -> MethodRouter<Arc<ServerState>> {
    post(move |state: Shared, body: Body| async move { parser.parse(&state, body).await })
}

/// A handler that reads no body and answers at once.
fn bodiless(
    answer: fn(&ServerState, &Method, &Uri) -> Result<Response>,
) -> impl Fn(Shared, Method, Uri) -> Ready<Result<Response>> + Clone {
    move |state, method, uri| ready(answer(&state, &method, &uri))
}

/// An id needs no escapes, so one that has them is simply not found.
fn last_segment(uri: &Uri) -> &str {
    uri.path().rsplit('/').next().unwrap_or_default()
}

fn stored_response(state: &ServerState, _: &Method, uri: &Uri) -> Result<Response> {
    if uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "stream=true")) {
        return Err(ApiError::unsupported("stream", "is not supported for a stored response"));
    }
    state.served.store.response(last_segment(uri)).map(json_response)
}

fn delete_response(state: &ServerState, _: &Method, uri: &Uri) -> Result<Response> {
    let id = last_segment(uri);
    state.served.store.delete(id)?;
    Ok(json_response(json!({"id": id, "object": "response", "deleted": true})))
}

/// With the fields that OpenAI's, vLLM's and Anthropic's clients read.
fn model(state: &ServerState) -> Value {
    let name = &state.served.name;
    let context = state.served.context;
    json!({
        "id": name,
        "object": "model",
        "created": state.started,
        "owned_by": "ferrofuse",
        "max_model_len": context,
        "type": "model",
        "display_name": name,
        // This is how Anthropic says that a release date is not known.
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": context,
    })
}

fn models(state: &ServerState, _: &Method, _: &Uri) -> Result<Response> {
    Ok(json_response(json!({"object": "list", "data": [model(state)], "has_more": false})))
}

fn metrics(state: &ServerState, _: &Method, _: &Uri) -> Result<Response> {
    let text = metrics::text(state.queue.stats(), &state.responses);
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], text).into_response())
}

fn unknown_path(_: &ServerState, _: &Method, uri: &Uri) -> Result<Response> {
    Err(ApiError::new(StatusCode::NOT_FOUND, format!("there is no {}", uri.path())))
}

fn wrong_method(_: &ServerState, method: &Method, uri: &Uri) -> Result<Response> {
    Err(ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path())))
}
