//! Errors in the shape that OpenAI's or Anthropic's clients read.

use std::fmt::Display;

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Clone, Debug)]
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

    /// A field asks for something that the server would not do.
    pub fn unsupported(name: &str, problem: impl Display) -> ApiError {
        ApiError::field(name, problem).code("unsupported_parameter")
    }

    pub fn internal(message: impl Display) -> ApiError {
        ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, message)
    }

    pub fn code(self, code: &'static str) -> ApiError {
        ApiError { code: Some(code), ..self }
    }

    pub fn to_openai(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }

    pub fn to_anthropic(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        json!({"type": "error", "error": {"type": kind, "message": self.message}})
    }
}

impl From<ferrofuse_lm::Error> for ApiError {
    fn from(error: ferrofuse_lm::Error) -> ApiError {
        use ferrofuse_lm::Error;
        match error {
            // Clients shorten a history when they see these words: first Anthropic's, then OpenAI's.
            Error::ContextFull { tokens, context } => {
                let message = format!(
                    "prompt is too long: {tokens} tokens > {context} maximum. \
                     This model's maximum context length is {context} tokens; reduce the length of the messages"
                );
                ApiError::new(StatusCode::BAD_REQUEST, message).code("context_length_exceeded")
            }
            Error::Invalid(_) | Error::Template(_) | Error::Tokenizer(_) | Error::Unsupported(_) => {
                ApiError::new(StatusCode::BAD_REQUEST, error)
            }
            _ => ApiError::internal(error),
        }
    }
}

impl IntoResponse for ApiError {
    /// The response carries the error too, for [`as_anthropic`].
    fn into_response(self) -> Response {
        let mut response = (self.status, json_response(self.to_openai())).into_response();
        let hint = match self.status {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, HeaderValue::from_static("1"))),
            _ => None,
        };
        response.headers_mut().extend(hint);
        response.extensions_mut().insert(self);
        response
    }
}

/// The response with any error in Anthropic's shape.
pub fn as_anthropic(mut response: Response) -> Response {
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        response.headers_mut().remove(header::CONTENT_LENGTH);
        *response.body_mut() = error.to_anthropic().to_string().into();
    }
    response
}

pub fn json_response(json: impl ToString) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], json.to_string()).into_response()
}
