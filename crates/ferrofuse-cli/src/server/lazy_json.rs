//! JSON that is serialised while it is sent, so that a large response takes little memory and blocks no other.

use std::convert::Infallible;
use std::iter::{self, once};

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::Value;

/// About this much is serialised at a time.
const CHUNK_BYTES: usize = 64 << 10;

type Lazy<T> = Box<dyn Iterator<Item = T> + Send>;

pub enum LazyJson {
    Value(Value),
    List(Lazy<LazyJson>),
    Object(Vec<(String, LazyJson)>),
}

impl LazyJson {
    pub fn list(items: impl Iterator<Item = LazyJson> + Send + 'static) -> LazyJson {
        LazyJson::List(Box::new(items))
    }

    /// `object` with another value for one of its fields.
    pub fn with_field(object: Value, name: &str, value: LazyJson) -> LazyJson {
        let (Value::Object(fields), mut value) = (object, Some(value)) else {
            unreachable!("only objects have fields")
        };
        let field = |(key, own): (String, Value)| {
            let value = value.take_if(|_| key == name).unwrap_or(LazyJson::Value(own));
            (key, value)
        };
        LazyJson::Object(fields.into_iter().map(field).collect())
    }

    pub fn into_value(self) -> Value {
        match self {
            LazyJson::Value(value) => value,
            LazyJson::List(items) => items.map(LazyJson::into_value).collect(),
            LazyJson::Object(fields) => fields.into_iter().map(|(key, value)| (key, value.into_value())).collect(),
        }
    }

    /// A short body has its length stated, and a long one comes in chunks.
    fn into_body(self) -> Body {
        let mut pieces = self.pieces().fuse();
        let mut chunks = iter::from_fn(move || {
            let mut chunk = pieces.next()?;
            while chunk.len() < CHUNK_BYTES
                && let Some(piece) = pieces.next()
            {
                chunk += &piece;
            }
            Some(chunk)
        });
        let first = chunks.next().unwrap_or_default();
        if first.len() < CHUNK_BYTES {
            return first.into();
        }
        let after_yielding = async |chunk| {
            tokio::task::yield_now().await;
            Ok::<String, Infallible>(chunk)
        };
        Body::from_stream(stream::iter(once(first).chain(chunks)).then(after_yielding))
    }

    fn pieces(self) -> Lazy<String> {
        match self {
            LazyJson::Value(value) => Box::new(once(value.to_string())),
            LazyJson::List(items) => enclosed('[', items.map(|item| (String::new(), item)), ']'),
            LazyJson::Object(fields) => {
                enclosed('{', fields.into_iter().map(|(key, value)| (format!("{}:", Value::from(key)), value)), '}')
            }
        }
    }
}

impl IntoResponse for LazyJson {
    fn into_response(self) -> Response {
        ([(header::CONTENT_TYPE, "application/json")], self.into_body()).into_response()
    }
}

/// The shortest decimal that round-trips as `f32`: 0.7, where widening it would give 0.699999988079071.
pub fn shortest(value: f32) -> Value {
    value.to_string().parse::<f64>().ok().into()
}

/// Values with commas between them, each after its label.
fn enclosed(
    open: char,
    values: impl Iterator<Item = (String, LazyJson)> + Send + 'static,
    close: char,
) -> Lazy<String> {
    let inner = values.enumerate().flat_map(|(index, (label, value))| {
        once(if index == 0 { label } else { format!(",{label}") }).chain(value.pieces())
    });
    Box::new(once(open.to_string()).chain(inner).chain(once(close.to_string())))
}
