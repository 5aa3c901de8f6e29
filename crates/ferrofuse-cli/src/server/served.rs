//! What request parsing needs to know of the model.

use std::sync::Arc;

use axum::http::StatusCode;
use ferrofuse_lm::{ChatFormat, Embedder, Tokenizer};

use super::api::responses::Store;
use super::error::{ApiError, Result};
use super::prompts::Prompt;

const MAX_LISTED_TOKENS: usize = 1 << 18;

pub struct ServedModel {
    pub name: String,
    /// Absent where the model has no tokenizer.
    pub format: Option<ChatFormat>,
    /// Present where it is an embedding model.
    pub embedder: Option<Embedder>,
    /// False for an encoder.
    pub generates: bool,
    pub vocabulary: usize,
    pub context: usize,
    pub max_body_bytes: usize,
    pub store: Arc<Store>,
}

impl ServedModel {
    pub fn format(&self) -> Result<&ChatFormat> {
        let problem = "this model has no tokenizer; send token ids as the prompt of /v1/completions";
        self.format.as_ref().ok_or_else(|| ApiError::new(StatusCode::BAD_REQUEST, problem))
    }

    pub fn tokenizer(&self) -> Result<&Tokenizer> {
        self.format().map(ChatFormat::tokenizer)
    }

    /// The most of its own tokens that one request can have echoed or decoded.
    pub fn max_listed_tokens(&self) -> usize {
        MAX_LISTED_TOKENS.max(self.context)
    }

    /// The tokens of a prompt to continue.
    pub fn tokens(&self, prompt: &Prompt) -> Result<Vec<u32>> {
        match prompt {
            Prompt::Text(text) => {
                let tokenizer = self.tokenizer()?;
                tokenizer.check_length(text, self.context)?;
                Ok(tokenizer.encode_in_pieces(text)?)
            }
            Prompt::Tokens(tokens) => Ok(tokens.clone()),
        }
    }
}
