//! Conversations with tools and reasoning: the prompt for one, the grammar of its reply, and the reply's parts.

mod calls;
mod conversation;
pub mod dialect;
mod effort;
mod lark;
mod openai;
mod parser;
mod plain_tools;
mod prompt;
mod repair;
mod rules;
mod scan;

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

pub use self::conversation::{Conversation, ToolChoice};
pub use self::effort::ReasoningEffort;
pub use self::parser::{ReplyParser, ReplyPart};
pub(crate) use self::prompt::{Opening, PromptWriter};
use self::rules::Rules;
use crate::text::InfillTokens;
use crate::vision::Vision;
use crate::{Error, Generator, GrammarCompiler, Message, Request, Result, Tokenizer};

/// How one model's conversations are written and read.
pub struct ChatFormat {
    tokenizer: Tokenizer,
    writer: PromptWriter,
    vision: Arc<Vision>,
    /// The model's sampling and end tokens.
    defaults: Request,
    stop_strings: Vec<String>,
    vocabulary: usize,
    context: usize,
    /// Made when it is first needed, since that reads the whole vocabulary.
    compiler: OnceLock<Result<GrammarCompiler, String>>,
}

impl ChatFormat {
    /// The format of a generator's model.
    pub fn new(generator: &Generator) -> ChatFormat {
        let (options, tokenizer) = (generator.default_options(), generator.tokenizer().clone());
        let writer = PromptWriter::new(generator.template().clone());
        let mut defaults = Request {
            sampling: options.sampling,
            penalty_window: options.penalty_window,
            end_tokens: options.end_tokens,
            ..Request::default()
        };
        add_new(&mut defaults.end_tokens, writer.end_tokens().iter().filter_map(|token| tokenizer.token_id(token)));
        ChatFormat {
            tokenizer,
            writer,
            vision: generator.model().vision.clone(),
            defaults,
            stop_strings: options.stop,
            vocabulary: generator.model().vocabulary(),
            context: generator.model().context(),
            compiler: OnceLock::new(),
        }
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// The texts that the model's generation config ends every reply at.
    pub fn stop_strings(&self) -> &[String] {
        &self.stop_strings
    }

    /// The special tokens that delimit reasoning. A reply that is shown without parsing needs them to be readable.
    pub fn reasoning_markers(&self) -> Vec<u32> {
        self.writer.reasoning_markers().into_iter().filter_map(|marker| self.tokenizer.special_id(marker)).collect()
    }

    /// A request to continue some tokens, with the model's own sampling and end tokens.
    pub fn completion(&self, prompt: Vec<u32>) -> Request {
        Request { prompt, ..self.defaults.clone() }
    }

    /// A request to fill in the text between two others. The model must have fill-in-the-middle tokens.
    pub fn infill(&self, prefix: &str, suffix: &str) -> Result<Request> {
        let lacking = || Error::Unsupported("this model has no tokens for filling in the middle".to_owned());
        let tokens = InfillTokens::of(&self.tokenizer).ok_or_else(lacking)?;
        [prefix, suffix].into_iter().try_for_each(|text| self.tokenizer.check_length(text, self.context))?;
        let mut request = self.completion(tokens.prompt(&self.tokenizer, prefix, suffix)?);
        add_new(&mut request.end_tokens, tokens.ends);
        Ok(request)
    }

    /// The tokens of the prompt that [`ChatFormat::request`] makes, even if they do not fit in the context.
    pub fn prompt(&self, conversation: &Conversation) -> Result<Vec<u32>> {
        let (placeholder, (prompt, _)) = (self.placeholder(conversation)?, self.writer.prompt(conversation)?);
        let mut tokens = self.tokenizer.encode_verbatim_in_pieces(&prompt.text)?;
        if let Some(placeholder) = placeholder {
            self.vision.expand(&mut tokens, placeholder, &Message::all_images(&prompt.messages))?;
        }
        Ok(tokens)
    }

    /// The request for the next turn of a conversation, and the parser for the text of its reply.
    ///
    /// A history that the template rejects is repaired until it renders: two user turns are joined, for example. Each
    /// repair is logged through `tracing`.
    pub fn request(&self, conversation: &Conversation) -> Result<(Request, ReplyParser)> {
        conversation.check_tools()?;
        let (placeholder, (prompt, form)) = (self.placeholder(conversation)?, self.writer.prompt(conversation)?);
        self.tokenizer.check_length(&prompt.text, self.context)?;
        let mut request = self.completion(self.tokenizer.encode_verbatim_in_pieces(&prompt.text)?);
        // A continued message is the client's own up to its end, so it gets no branch point that would share part of
        // it.
        if !matches!(form.opening, Opening::WithinReasoning | Opening::WithinContent) {
            for rest in self.writer.rewritable_ends(&prompt) {
                let tokens = self.tokenizer.encode_verbatim_in_pieces(rest)?.len();
                request.branches.extend(request.prompt.len().checked_sub(tokens));
            }
        }
        if let Some(placeholder) = placeholder {
            let images = Message::all_images(&prompt.messages);
            request.images = self.vision.place(&mut request.prompt, placeholder, &images, self.context)?;
            for positions in request.images.iter().map(|image| image.positions()) {
                let later = request.branches.iter_mut().filter(|branch| **branch > positions.start);
                later.for_each(|branch| *branch += positions.len() - 1);
            }
        }
        if let Some(rules) = Rules::of(conversation, &self.tokenizer, form)? {
            request.grammar = Some(rules.compile(self.compiler()?)?);
        }
        Ok((request, ReplyParser::new(conversation, &self.stop_strings, form, &self.tokenizer)))
    }

    /// The token that stands for an image, if a conversation has any. It fails if the model takes none.
    fn placeholder(&self, conversation: &Conversation) -> Result<Option<u32>> {
        let has_images = conversation.messages.iter().any(|message| !message.images.is_empty());
        has_images.then(|| self.vision.placeholder(&self.tokenizer)).transpose()
    }

    fn compiler(&self) -> Result<&GrammarCompiler> {
        let new = || GrammarCompiler::new(&self.tokenizer, self.vocabulary, &self.defaults.end_tokens);
        let compiler = self.compiler.get_or_init(|| new().map_err(|error| error.to_string()));
        compiler.as_ref().map_err(|message| Error::Unsupported(message.clone()))
    }
}

fn add_new(tokens: &mut Vec<u32>, more: impl IntoIterator<Item = u32>) {
    for token in more {
        if !tokens.contains(&token) {
            tokens.push(token);
        }
    }
}

/// Logs one of a few fixed messages: as a warning the first time, and then only for debugging.
fn warn_once(message: &str) {
    static LOGGED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let is_new = LOGGED.lock().unwrap_or_else(PoisonError::into_inner).insert(message.to_owned());
    if is_new { tracing::warn!("{message}") } else { tracing::debug!("{message}") }
}
