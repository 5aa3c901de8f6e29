//! A model's tokenizer.

use std::path::Path;
use std::sync::Arc;

use super::files::{TOKENIZER, TOKENIZER_CONFIG, TextFiles};
use super::token_bytes;
use super::tokenizer_config::TokenizerConfig;
use crate::checkpoint::files;
use crate::{Error, LoadOptions, Result, gguf, source};

/// A text with no more bytes than this for each token of the context is cheap enough to encode whole.
const CHEAP_BYTES_PER_TOKEN: usize = 8;
/// The pieces in which a longer one is counted.
const PIECE_BYTES: usize = 32 << 10;
/// Well over the tokens that a text gains by being cut in two.
const TOKENS_PER_CUT: usize = 128;

/// Turns text into token ids and back. Clones share their tables.
#[derive(Clone)]
pub struct Tokenizer(Arc<tokenizers::Tokenizer>);

impl Tokenizer {
    /// Reads a folder's `tokenizer.json` with what its config adds, or the tokenizer in a GGUF file.
    pub fn load(folder: impl AsRef<Path>) -> Result<Tokenizer> {
        Tokenizer::load_with(folder, &LoadOptions::default())
    }

    /// As [`Tokenizer::load`], but the tokenizer of `options.adapter` if that has one.
    pub fn load_with(model: impl AsRef<Path>, options: &LoadOptions) -> Result<Tokenizer> {
        Tokenizer::open(&TextFiles::new(model.as_ref(), options))
    }

    pub(crate) fn open(source: &TextFiles) -> Result<Tokenizer> {
        let origin = source.source_of(TOKENIZER);
        let path = source::json_path(origin, TOKENIZER);
        let json = TextFiles::text(origin, TOKENIZER)?.ok_or_else(|| missing(&path))?;
        let mut inner: tokenizers::Tokenizer = json.parse().map_err(|error| Error::file(&path, error))?;
        if !gguf::is_file(source.source_of(TOKENIZER_CONFIG)) {
            TokenizerConfig::load(source)?.apply(&mut inner)?;
        }
        // Some files carry the settings of a training run, which would silently cut or pad a prompt.
        inner.with_padding(None).with_truncation(None).map_err(failure)?;
        Ok(Tokenizer(Arc::new(inner)))
    }

    /// The tokens of a plain text, with those that the model expects around one, such as a start token.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, true)
    }

    /// The tokens of a text and no others. A rendered chat template already holds its special tokens.
    pub fn encode_verbatim(&self, text: &str) -> Result<Vec<u32>> {
        self.encode_with(text, false)
    }

    fn encode_with(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        Ok(self.0.encode_fast(text, add_special_tokens).map_err(failure)?.get_ids().to_vec())
    }

    /// Refuses a text that is far too long for a context, without the time and memory that encoding it would take.
    ///
    /// The error has the tokens that were counted until that was certain. A text that passes may still be too long.
    pub fn check_length(&self, text: &str, context: usize) -> Result<()> {
        if text.len() <= context.saturating_mul(CHEAP_BYTES_PER_TOKEN).max(PIECE_BYTES) {
            return Ok(());
        }
        let (mut rest, mut tokens) = (text, 0);
        while !rest.is_empty() && tokens <= context {
            let piece;
            (piece, rest) = rest.split_at(rest.floor_char_boundary(PIECE_BYTES));
            tokens += self.encode_verbatim(piece)?.len().saturating_sub(TOKENS_PER_CUT);
        }
        if tokens > context { Err(Error::ContextFull { tokens, context }) } else { Ok(()) }
    }

    /// The text of some tokens, without the special ones.
    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        self.0.decode(tokens, true).map_err(failure)
    }

    /// The text of some tokens, including the special ones.
    pub fn decode_verbatim(&self, tokens: &[u32]) -> Result<String> {
        self.0.decode(tokens, false).map_err(failure)
    }

    /// The text of some tokens, with only the special ones in `kept`.
    pub(super) fn decode_keeping(&self, tokens: &[u32], kept: &[u32]) -> Result<String> {
        let shown = tokens.iter().copied().filter(|token| !self.is_special(*token) || kept.contains(token));
        self.decode_verbatim(&shown.collect::<Vec<_>>())
    }

    /// The id of the vocabulary's entry `token`.
    pub fn token_id(&self, token: &str) -> Option<u32> {
        self.0.token_to_id(token)
    }

    /// The bytes that a token stands for, which may be part of a character. An unused id has none.
    pub fn token_bytes(&self, token: u32) -> Vec<u8> {
        let entry = self.0.id_to_token(token).unwrap_or_default();
        if self.added(token).is_some() { entry.into_bytes() } else { token_bytes::decode(&entry, self.0.get_decoder()) }
    }

    /// Whether [`Tokenizer::decode`] leaves a token out.
    pub(crate) fn is_special(&self, token: u32) -> bool {
        self.added(token).is_some_and(|added| added.special)
    }

    /// The same, if that is a special token.
    pub(crate) fn special_id(&self, token: &str) -> Option<u32> {
        self.token_id(token).filter(|&id| self.is_special(id))
    }

    pub(super) fn special_ids(&self) -> Vec<u32> {
        let added = self.0.get_added_vocabulary().get_added_tokens_decoder();
        added.iter().filter(|(_, token)| token.special).map(|(&id, _)| id).collect()
    }

    fn added(&self, token: u32) -> Option<&tokenizers::AddedToken> {
        self.0.get_added_vocabulary().get_added_tokens_decoder().get(&token)
    }
}

fn missing(path: &Path) -> Error {
    match ["tokenizer.model", "tekken.json", "vocab.json", "vocab.txt"]
        .into_iter()
        .find(|name| path.with_file_name(name).exists())
    {
        Some(name) => {
            let remedy = "load the tokenizer in transformers and save it, which writes this one";
            Error::file(path, format!("the file is missing, and {name} is not read; {remedy}"))
        }
        None => files::missing(path),
    }
}

fn failure(error: tokenizers::Error) -> Error {
    Error::Tokenizer(error.to_string())
}
