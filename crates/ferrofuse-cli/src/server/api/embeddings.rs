//! OpenAI's embeddings.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use base64::prelude::{BASE64_STANDARD, Engine};
use ferrofuse_lm::Request;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::server::body::RequestParser;
use crate::server::error::{ApiError, Result};
use crate::server::fields::{Fields, SpecialFields};
use crate::server::lazy_json::{LazyJson, shortest};
use crate::server::prompts::Prompt;
use crate::server::settings::cache_salt;
use crate::server::worker::{self, Permits};
use crate::server::{ServedModel, ServerState};

/// The limit on all inputs together, as in OpenAI's service.
const MAX_TOKENS: usize = 300_000;

const PARSER: RequestParser<(Vec<Request>, Encoding)> =
    RequestParser { special: SpecialFields { prompts: Some("input"), kept: &[] }, read };

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    Float,
    /// Base64 of little-endian `f32`s.
    Base64,
}

pub async fn answer(State(state): State<Arc<ServerState>>, body: Body) -> Result<LazyJson> {
    let (requests, encoding) = PARSER.parse(&state, body).await?;
    let tokens: usize = requests.iter().map(|request| request.prompt.len()).sum();
    let mut vectors = Vec::new();
    for mut outputs in state.queue.submit(requests, Permits::OneForAll)? {
        vectors.push(worker::next(&mut outputs).await?.embedding);
    }
    let entries = vectors.into_iter().enumerate().map(move |(index, vector)| {
        LazyJson::Value(json!({"object": "embedding", "index": index, "embedding": encode(&vector, encoding)}))
    });
    let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
    let list = json!({"object": "list", "data": [], "model": state.served.name, "usage": usage});
    Ok(LazyJson::with_field(list, "data", LazyJson::list(entries)))
}

fn read(served: &ServedModel, mut fields: Fields) -> Result<(Vec<Request>, Encoding)> {
    let Some(embedder) = &served.embedder else {
        let problem = "this is not an embedding model; serve one such as sentence-transformers/all-MiniLM-L6-v2";
        return Err(ApiError::new(StatusCode::BAD_REQUEST, problem));
    };
    let encoding = fields.optional("encoding_format")?.unwrap_or(Encoding::Float);
    let dimensions = fields.within("dimensions", 1..=embedder.width())?;
    let inputs = fields.prompts()?;
    let salt = cache_salt(&mut fields)?;
    fields.finish()?;
    let mut requests = Vec::new();
    let mut count = 0;
    for input in inputs {
        let tokens = match input {
            Prompt::Text(text) => embedder.tokens(&text)?,
            Prompt::Tokens(tokens) => tokens,
        };
        count += tokens.len();
        if count > MAX_TOKENS {
            return Err(ApiError::field("input", format!("has more than {MAX_TOKENS} tokens")));
        }
        let mut request = embedder.request(tokens, dimensions)?;
        request.cache_salt = salt.clone();
        request.check(served.vocabulary, served.context)?;
        requests.push(request);
    }
    Ok((requests, encoding))
}

fn encode(vector: &[f32], encoding: Encoding) -> Value {
    match encoding {
        Encoding::Float => vector.iter().copied().map(shortest).collect(),
        Encoding::Base64 => {
            BASE64_STANDARD.encode(vector.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<_>>()).into()
        }
    }
}
