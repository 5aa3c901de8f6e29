//! The server's paths.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Router, middleware};
use serde_json::{Value, json};

use super::api::{chat, completions, embeddings, messages, responses, tokens};
use super::body::Reader;
use super::error::{ApiError, Result, json_response};
use super::lazy_json::LazyJson;
use super::log::{Entry, log};
use super::request::Job;
use super::respond::{Wire, answer};
use super::{Service, guard, metrics};

type Shared = State<Arc<Service>>;

pub fn router(service: Arc<Service>) -> Router {
    Router::new()
        .route("/v1/chat/completions", replying(chat::READER))
        .route("/v1/completions", replying(completions::READER))
        .route("/v1/responses", replying(responses::READER))
        .route("/v1/responses/{id}", get(stored_response).delete(delete_response))
        .route(messages::PATH, replying(messages::READER))
        .route("/v1/messages/count_tokens", reading(messages::COUNT_TOKENS))
        .route("/v1/embeddings", post(embeddings::answer))
        .route("/tokenize", reading(tokens::TOKENIZE))
        .route("/detokenize", reading(tokens::DETOKENIZE))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(async |service: Shared| json_response(model(&service))))
        .route("/health", get(async || json_response(json!({"status": "ok"}))))
        .route("/metrics", get(metrics))
        .fallback(async |uri: Uri| ApiError::new(StatusCode::NOT_FOUND, format!("there is no {}", uri.path())))
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn_with_state(service.clone(), guard::guard))
        .layer(middleware::from_fn(log))
        .with_state(service)
}

/// A route that the model answers.
fn replying<W: Wire>(reader: Reader<(Job, W)>) -> MethodRouter<Arc<Service>> {
    post(move |State(service): Shared, Extension(entry): Extension<Arc<Entry>>, body: Body| {
        answer(service, entry, reader, body)
    })
}

/// A route whose answer is known once its request has been read.
fn reading(reader: Reader<LazyJson>) -> MethodRouter<Arc<Service>> {
    post(move |service: Shared, body: Body| async move { reader.take(&service, body).await })
}

/// An id needs no escapes, so one that has them is simply not found.
fn last_segment(uri: &Uri) -> &str {
    uri.path().rsplit('/').next().unwrap_or_default()
}

async fn stored_response(service: Shared, uri: Uri) -> Result<Response> {
    if uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "stream=true")) {
        return Err(ApiError::unsupported("stream", "is not supported for a stored response"));
    }
    service.served.store.response(last_segment(&uri)).map(json_response)
}

async fn delete_response(service: Shared, uri: Uri) -> Result<Response> {
    let id = last_segment(&uri);
    service.served.store.delete(id)?;
    Ok(json_response(json!({"id": id, "object": "response", "deleted": true})))
}

/// With the fields that OpenAI's, vLLM's and Anthropic's clients read.
fn model(service: &Service) -> Value {
    let (name, context) = (&service.served.name, service.served.context);
    json!({
        "id": name,
        "object": "model",
        "created": service.started,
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

async fn models(service: Shared) -> Response {
    json_response(json!({"object": "list", "data": [model(&service)], "has_more": false}))
}

async fn metrics(service: Shared) -> Response {
    let text = metrics::text(service.queue.stats(), &service.responses);
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], text).into_response()
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
}
