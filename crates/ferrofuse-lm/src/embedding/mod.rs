//! From texts to the engine's requests for their embeddings, as sentence-transformers makes them.

mod config;

use std::path::Path;

#[cfg(feature = "hub")]
pub(crate) use self::config::is_config_file;
use self::config::{EmbeddingConfig, Mode};
use crate::engine::{Pooling, Reduction, Request};
use crate::model::Model;
use crate::text::Tokenizer;
use crate::{Error, LoadOptions, Result};

/// A model with its tokenizer and its pooling. It makes requests, which an [`Engine`](crate::Engine) runs in batches.
///
/// ```no_run
/// use ferrofuse_lm::{Embedder, Engine, EngineOptions, LoadOptions};
///
/// let embedder = Embedder::load("all-MiniLM-L6-v2", &LoadOptions::default())?;
/// let mut engine = Engine::new(embedder.model(), &EngineOptions::default())?;
/// for text in ["The sky is blue.", "Grass is green."] {
///     engine.add(embedder.request(embedder.tokens(text)?, None)?)?;
/// }
/// while !engine.is_idle() {
///     for (id, output) in engine.step()? {
///         println!("{id:?}: {:?}", output?.embedding);
///     }
/// }
/// # Ok::<(), ferrofuse_lm::Error>(())
/// ```
#[derive(Clone)]
pub struct Embedder {
    model: Model,
    tokenizer: Tokenizer,
    config: EmbeddingConfig,
    /// What is put before each text.
    prompt: String,
    /// The tokens at the start that are left out of the pooling.
    skipped: usize,
}

impl Embedder {
    /// Loads the checkpoint in a folder or a GGUF file.
    ///
    /// If that names no pooling, an encoder gives the mean of its tokens and a decoder its last, neither normalised.
    pub fn load(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Embedder> {
        let (config, tokenizer) = (EmbeddingConfig::read(path.as_ref())?, Tokenizer::load_with(&path, options)?);
        Embedder::new(&Model::load(path, options)?, &tokenizer, config)
    }

    /// The same for a model that was loaded from `path`, but `None` for a decoder that names no pooling.
    pub fn for_model(model: &Model, tokenizer: &Tokenizer, path: impl AsRef<Path>) -> Result<Option<Embedder>> {
        let config = EmbeddingConfig::read(path.as_ref())?;
        (config.is_some() || !model.generates()).then(|| Embedder::new(model, tokenizer, config)).transpose()
    }

    fn new(model: &Model, tokenizer: &Tokenizer, config: Option<EmbeddingConfig>) -> Result<Embedder> {
        let mode = if model.is_encoder() { Mode::Mean } else { Mode::Last };
        let config = config.unwrap_or(EmbeddingConfig { mode, ..EmbeddingConfig::default() });
        let (model, tokenizer, name) = (model.clone(), tokenizer.clone(), config.prompts.default_prompt_name.clone());
        let embedder = Embedder { model, tokenizer, config, prompt: String::new(), skipped: 0 };
        name.iter().try_fold(embedder, |embedder, name| embedder.with_prompt(name))
    }

    /// Puts one of the model's own prompts, such as `query`, before each text, in place of its default one.
    pub fn with_prompt(mut self, name: &str) -> Result<Embedder> {
        let prompts = &self.config.prompts.by_name;
        let Some(prompt) = prompts.get(name) else {
            let names = prompts.keys().map(String::as_str).collect::<Vec<_>>().join(", ");
            let others = if names.is_empty() { "it has none".to_owned() } else { format!("it has {names}") };
            return Err(Error::Invalid(format!("the model has no prompt `{name}`; {others}")));
        };
        (self.prompt, self.skipped) = (prompt.clone().unwrap_or_default(), 0);
        if self.config.skips_prompt && !self.prompt.is_empty() {
            let tokens = self.tokenizer.encode(&self.input(""))?;
            self.skipped =
                tokens.len() - usize::from(tokens.last().is_some_and(|&last| self.tokenizer.is_special(last)));
        }
        Ok(self)
    }

    /// The model.
    pub fn model(&self) -> &Model {
        &self.model
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The length of an embedding.
    pub fn width(&self) -> usize {
        self.model.decoder().hidden_size().min(self.config.prompts.truncate_dim.unwrap_or(usize::MAX))
    }

    /// The most tokens of a text, with its prompt and its special tokens.
    pub fn max_tokens(&self) -> usize {
        self.model.context().min(self.config.max_tokens.unwrap_or(usize::MAX))
    }

    /// The tokens of a text, with its prompt and its special tokens. Too many are [`Error::ContextFull`].
    pub fn tokens(&self, text: &str) -> Result<Vec<u32>> {
        self.tokenizer.check_length(text, self.max_tokens())?;
        let tokens = self.tokenizer.encode(&self.input(text))?;
        self.check_length(&tokens).map(|()| tokens)
    }

    /// The same, but a text that is too long is truncated, as in sentence-transformers. Also returns whether it was.
    pub fn truncated_tokens(&self, text: &str, max_tokens: usize) -> Result<(Vec<u32>, bool)> {
        let mut tokens = self.tokenizer.encode_in_pieces(&self.input(text))?;
        let excess = tokens.len().saturating_sub(max_tokens.min(self.max_tokens()));
        if excess > 0 {
            // The special tokens that close a text stay.
            let (wrapped, bare) = (self.tokenizer.encode("a")?, self.tokenizer.encode_verbatim("a")?);
            let closing = wrapped.iter().rev().position(|token| Some(token) == bare.last()).unwrap_or(0);
            let end = tokens.len().saturating_sub(closing);
            tokens.drain(end.saturating_sub(excess)..end);
        }
        Ok((tokens, excess > 0))
    }

    /// The request for the embedding of some tokens, truncated to `dimensions` before it is normalised.
    pub fn request(&self, tokens: Vec<u32>, dimensions: Option<usize>) -> Result<Request> {
        self.check_length(&tokens)?;
        let (width, dimensions) = (self.width(), dimensions.unwrap_or(self.width()));
        if !(1..=width).contains(&dimensions) {
            return Err(Error::Invalid(format!("the dimensions are {dimensions}, but must be from 1 to {width}")));
        }
        let Some(last) = tokens.len().checked_sub(1) else {
            return Err(Error::Invalid("the text is empty, and the model adds no token to it".to_owned()));
        };
        let first = self.skipped.min(last);
        let (positions, reduction) = match self.config.mode {
            Mode::First => (first..first + 1, Reduction::Mean),
            Mode::Last => (last..last + 1, Reduction::Mean),
            Mode::Mean => (first..last + 1, Reduction::Mean),
            Mode::ScaledSum => (first..last + 1, Reduction::ScaledSum),
            Mode::Max => (first..last + 1, Reduction::Max),
        };
        Ok(Request::pooled(tokens, Pooling { positions, reduction, dimensions, normalises: self.config.normalises }))
    }

    fn input(&self, text: &str) -> String {
        let input = format!("{}{text}", self.prompt);
        if self.config.lower_case { input.to_lowercase() } else { input }
    }

    fn check_length(&self, tokens: &[u32]) -> Result<()> {
        let (tokens, context) = (tokens.len(), self.max_tokens());
        if tokens > context { Err(Error::ContextFull { tokens, context }) } else { Ok(()) }
    }
}
