//! Conversations with tools and reasoning: the prompt for one, the grammar of its reply, and the reply's parts.

mod calls;
mod grammar;
mod parser;
mod plain_tools;
mod rules;

use std::sync::OnceLock;

use serde_json::{Map, Value, json};

use self::calls::CallStyle;
pub use self::calls::ToolCall;
pub use self::grammar::{Grammar, GrammarCompiler};
pub use self::parser::{ReplyParser, ReplyPart};
use crate::{ChatOptions, ChatTemplate, Error, Generator, Message, Request, Result, Tokenizer};

const THINK: &str = "<think>";
const END_THINK: &str = "</think>";

/// Whether the reply calls tools.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// It calls none.
    None,
    /// It calls at least one.
    Required,
    /// It calls this one, once.
    Named(String),
}

/// What the model is to reply to, and in which form.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Conversation {
    /// The turns so far. The arguments in `tool_calls` are objects.
    pub messages: Vec<Message>,
    /// The functions that may be called, each as `{"type": "function", "function": {"name": .., "parameters": ..}}`.
    pub tools: Vec<Value>,
    /// Whether they are.
    pub tool_choice: ToolChoice,
    /// Allows one call at most.
    pub single_call: bool,
    /// The JSON schema of a reply that is no call.
    pub schema: Option<Value>,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
}

impl Conversation {
    /// The tools that the model is shown.
    fn offered(&self) -> &[Value] {
        if self.tool_choice == ToolChoice::None { &[] } else { &self.tools }
    }
}

/// Whether a reply starts with reasoning.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Thinking {
    Never,
    Maybe,
    /// The prompt has opened it.
    Begun,
}

/// How one model's conversations are written and read.
pub struct ChatFormat {
    tokenizer: Tokenizer,
    template: ChatTemplate,
    /// The model's sampling and end tokens.
    defaults: Request,
    vocabulary: usize,
    /// How the template writes calls, if it knows of tools.
    style: Option<CallStyle>,
    /// Made when it is first needed, since that reads the whole vocabulary.
    compiler: OnceLock<Result<GrammarCompiler, String>>,
}

impl ChatFormat {
    /// The format of a generator's model.
    pub fn new(generator: &Generator) -> ChatFormat {
        let options = generator.default_options();
        ChatFormat {
            tokenizer: generator.tokenizer().clone(),
            template: generator.template().clone(),
            defaults: Request { sampling: options.sampling, end_tokens: options.end_tokens, ..Request::default() },
            vocabulary: generator.model().vocabulary(),
            style: CallStyle::of(generator.template()),
            compiler: OnceLock::new(),
        }
    }

    /// The model's tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.tokenizer
    }

    /// A request to continue some tokens, with the model's own sampling and end tokens.
    pub fn completion(&self, prompt: Vec<u32>) -> Request {
        Request { prompt, ..self.defaults.clone() }
    }

    /// The request for the next turn of a conversation, and the parser for the text of its reply.
    pub fn request(&self, conversation: &Conversation) -> Result<(Request, ReplyParser)> {
        let text = self.render(conversation, true)?;
        let mut request = self.completion(self.tokenizer.encode_verbatim(&text)?);
        // The next turn starts with the same messages, but may open the reply differently: without its reasoning.
        if let Some(opening) = self.render(conversation, false).ok().and_then(|history| text.strip_prefix(&history)) {
            request.branch = request.prompt.len().checked_sub(self.tokenizer.encode_verbatim(opening)?.len().max(1));
        }
        let thinking = match text.trim_end() {
            text if text.ends_with(THINK) => Thinking::Begun,
            text if text.ends_with(END_THINK) || !self.template.mentions(END_THINK) => Thinking::Never,
            _ => Thinking::Maybe,
        };
        let style = self.style.unwrap_or(CallStyle::Tagged);
        if let Some(rules) = rules::of_reply(conversation, style, thinking)? {
            request.grammar = Some(self.compiler()?.lark(&rules)?);
        }
        Ok((request, ReplyParser::new(conversation, style, thinking)))
    }

    fn render(&self, conversation: &Conversation, add_generation_prompt: bool) -> Result<String> {
        let mut options = ChatOptions { add_generation_prompt, variables: conversation.variables.clone() };
        let tools = conversation.offered();
        if self.style.is_none() {
            return self.template.render(&plain_tools::rewrite(&conversation.messages, tools), &options);
        }
        if !tools.is_empty() {
            options.variables.insert("tools".to_owned(), json!(tools));
        }
        self.template.render(&conversation.messages, &options)
    }

    fn compiler(&self) -> Result<&GrammarCompiler> {
        let new = || GrammarCompiler::new(&self.tokenizer, self.vocabulary, &self.defaults.end_tokens);
        let compiler = self.compiler.get_or_init(|| new().map_err(|error| error.to_string()));
        compiler.as_ref().map_err(|message| Error::Unsupported(message.clone()))
    }
}
