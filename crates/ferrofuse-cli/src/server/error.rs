//! Errors in the shape that OpenAI's clients read.

use std::fmt::Display;

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Debug)]
pub struct ApiError {
    status: StatusCode,
    message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Display) -> ApiError {
        ApiError { status, message: message.to_string(), param: None, code: None }
    }

    /// Something is wrong with one field of the request.
    pub fn field(name: &str, problem: impl Display) -> ApiError {
        let error = ApiError::new(StatusCode::BAD_REQUEST, format_args!("`{name}` {problem}"));
        ApiError { param: Some(name.to_owned()), ..error }
    }

    pub fn internal(message: impl Display) -> ApiError {
        ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub fn code(self, code: &'static str) -> ApiError {
        ApiError { code: Some(code), ..self }
    }

    pub fn to_json(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}

impl From<ferrofuse_lm::Error> for ApiError {
    fn from(error: ferrofuse_lm::Error) -> ApiError {
        use ferrofuse_lm::Error;
        match error {
            Error::ContextFull { .. } => ApiError::new(StatusCode::BAD_REQUEST, error).code("context_length_exceeded"),
            Error::Invalid(_) | Error::Template(_) | Error::Tokenizer(_) | Error::Unsupported(_) => {
                ApiError::new(StatusCode::BAD_REQUEST, error)
            }
            _ => ApiError::internal(error),
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, json_response(&self.to_json())).into_response();
        let hint = match self.status {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, HeaderValue::from_static("1"))),
            _ => None,
        };
        response.headers_mut().extend(hint);
        response
    }
}

pub fn json_response(value: &Value) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], value.to_string()).into_response()
}
