//! The server's paths.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Router, middleware};
use serde_json::{Value, json};

use super::error::{ApiError, json_response};
use super::request::Api;
use super::{Service, complete, guard, metrics};

type Shared = State<Arc<Service>>;

pub fn router(service: Arc<Service>) -> Router {
    let completions = |api| post(move |State(service): Shared, body: Body| complete::answer(service, api, body));
    Router::new()
        .route("/v1/chat/completions", completions(Api::Chat))
        .route("/v1/completions", completions(Api::Completions))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(async |service: Shared| json_response(&model(&service))))
        .route("/health", get(async || json_response(&json!({"status": "ok"}))))
        .route("/metrics", get(metrics))
        .fallback(async |uri: Uri| ApiError::new(StatusCode::NOT_FOUND, format!("there is no {}", uri.path())))
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn_with_state(service.clone(), guard::guard))
        .with_state(service)
}

fn model(service: &Service) -> Value {
    let (Service { name, started, .. }, context) = (service, service.model.context);
    json!({"id": name, "object": "model", "created": started, "owned_by": "ferrofuse", "max_model_len": context})
}

async fn models(service: Shared) -> Response {
    json_response(&json!({"object": "list", "data": [model(&service)]}))
}

async fn metrics(service: Shared) -> Response {
    let text = metrics::text(service.queue.stats(), &service.responses);
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4")], text).into_response()
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
}
