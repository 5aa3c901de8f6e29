//! A model's tokenizer.

use std::path::Path;
use std::sync::Arc;

use super::spelling;
use crate::checkpoint::files;
use crate::{Error, Result, gguf};

/// Turns text into token ids and back. Clones share their tables.
#[derive(Clone)]
pub struct Tokenizer(Arc<tokenizers::Tokenizer>);

impl Tokenizer {
    /// Reads the `tokenizer.json` in a folder, or the tokenizer in a GGUF file.
    pub fn load(folder: impl AsRef<Path>) -> Result<Tokenizer> {
        let (model, name) = (folder.as_ref(), "tokenizer.json");
        let (path, json) = match gguf::is_file(model) {
            true => {
                (model.to_owned(), gguf::json_file(model, name)?.map(|json| serde_json::Value::from(json).to_string()))
            }
            false => (model.join(name), files::read_text(&model.join(name))?),
        };
        let json = json.ok_or_else(|| files::missing(&path))?;
        let mut inner: tokenizers::Tokenizer = json.parse().map_err(|error| Error::file(&path, error))?;
        // Some files carry the settings of a training run, which would silently cut or pad a prompt.
        inner.with_padding(None).with_truncation(None).map_err(failure)?;
        Ok(Tokenizer(Arc::new(inner)))
    }

    /// The tokens of a plain text, with those that the model expects around one, such as a start token.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.0.encode_fast(text, true).map_err(failure)?.get_ids().to_vec())
    }

    /// The tokens of a text and no others. A rendered chat template already holds its special tokens.
    pub fn encode_verbatim(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.0.encode_fast(text, false).map_err(failure)?.get_ids().to_vec())
    }

    /// The text of some tokens, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.0.decode(tokens, true).map_err(failure)
    }

    /// The id of the token that is spelled `token`.
    pub fn token_id(&self, token: &str) -> Option<u32> {
        self.0.token_to_id(token)
    }

    /// The bytes that a token stands for, which may be part of a character. An unused id has none.
    pub fn token_bytes(&self, token: u32) -> Vec<u8> {
        let spelling = self.0.id_to_token(token).unwrap_or_default();
        if self.added(token).is_some() {
            spelling.into_bytes()
        } else {
            spelling::bytes(&spelling, self.0.get_decoder())
        }
    }

    /// Whether [`Tokenizer::decode`] leaves a token out.
    pub(crate) fn is_special(&self, token: u32) -> bool {
        self.added(token).is_some_and(|added| added.special)
    }

    fn added(&self, token: u32) -> Option<&tokenizers::AddedToken> {
        self.0.get_added_vocabulary().get_added_tokens_decoder().get(&token)
    }
}

fn failure(error: tokenizers::Error) -> Error {
    Error::Tokenizer(error.to_string())
}
