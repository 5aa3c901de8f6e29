//! Conversations with tools and reasoning: the prompt for one, the grammar of its reply, and the reply's parts.

mod calls;
mod grammar;
mod mend;
mod openai;
mod parser;
mod plain_tools;
mod rules;
mod schema;
mod style;
mod tags;

use std::sync::OnceLock;

use serde_json::{Map, Value, json};

pub use self::grammar::{Grammar, GrammarCompiler};
pub use self::parser::{ReplyParser, ReplyPart};
use self::rules::Rules;
pub(crate) use self::style::CallStyle;
use self::tags::{END_THINK, THINK};
use crate::{ChatOptions, ChatTemplate, Error, Generator, Message, Request, Result, Tokenizer};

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
    /// The turns so far. The arguments in `tool_calls` are objects, or else the text that the model wrote.
    pub messages: Vec<Message>,
    /// The functions that may be called, each as `{"type": "function", "function": {"name": .., "parameters": ..}}`.
    pub tools: Vec<Value>,
    /// Whether they are.
    pub tool_choice: ToolChoice,
    /// Allows one call at most.
    pub single_call: bool,
    /// The JSON schema of a reply that is no call.
    pub schema: Option<Value>,
    /// The reply ends before the first of these in its content.
    pub stop: Vec<String>,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
}

impl Conversation {
    /// What a template is given for the next turn. One without a `style` of calls gets the tools in the messages.
    pub(crate) fn template_input(&self, style: Option<CallStyle>) -> (Vec<Message>, ChatOptions) {
        let mut options = ChatOptions { add_generation_prompt: true, variables: self.variables.clone() };
        let tools = self.offered();
        if style.is_none() {
            return (plain_tools::rewrite(&self.messages, tools), options);
        }
        if !tools.is_empty() {
            options.variables.insert("tools".to_owned(), json!(tools));
        }
        (self.messages.clone(), options)
    }

    /// The text of the conversation, reshaped as for a request if the template refuses it.
    pub(crate) fn render(
        &self,
        template: &ChatTemplate,
        style: Option<CallStyle>,
        opens_reply: bool,
    ) -> Result<String> {
        let (mut messages, options) = self.template_input(style);
        mend::render(template, &mut messages, &mut ChatOptions { add_generation_prompt: opens_reply, ..options })
    }

    /// The tools that the model is shown.
    fn offered(&self) -> &[Value] {
        if self.tool_choice == ToolChoice::None { &[] } else { &self.tools }
    }

    fn must_call(&self) -> bool {
        matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    fn allows_one_call(&self) -> bool {
        self.single_call || matches!(self.tool_choice, ToolChoice::Named(_))
    }

    fn allows_prose(&self) -> bool {
        !self.must_call() && self.schema.is_none()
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
    stop_strings: Vec<String>,
    vocabulary: usize,
    context: usize,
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
            stop_strings: options.stop,
            vocabulary: generator.model().vocabulary(),
            context: generator.model().context(),
            style: CallStyle::of(generator.template()),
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

    /// A request to continue some tokens, with the model's own sampling and end tokens.
    pub fn completion(&self, prompt: Vec<u32>) -> Request {
        Request { prompt, ..self.defaults.clone() }
    }

    /// The request for the next turn of a conversation, and the parser for the text of its reply.
    ///
    /// A history that the template refuses is reshaped until it is taken: two user turns are joined, for example.
    pub fn request(&self, conversation: &Conversation) -> Result<(Request, ReplyParser)> {
        let (mut messages, mut options) = conversation.template_input(self.style);
        let text = mend::render(&self.template, &mut messages, &mut options)?;
        self.tokenizer.check_length(&text, self.context)?;
        let mut request = self.completion(self.tokenizer.encode_verbatim_in_pieces(&text)?);
        for rest in self.rewritable_ends(&messages, options, &text) {
            let tokens = self.tokenizer.encode_verbatim_in_pieces(rest)?.len();
            request.branches.extend(request.prompt.len().checked_sub(tokens));
        }
        let thinking = match text.trim_end() {
            text if text.ends_with(THINK) => Thinking::Begun,
            text if text.ends_with(END_THINK) || !self.template.mentions(END_THINK) => Thinking::Never,
            _ => Thinking::Maybe,
        };
        let style = self.style.unwrap_or(CallStyle::Tagged);
        if let Some(rules) = Rules::of(conversation, &self.tokenizer, style, thinking)? {
            request.grammar = Some(rules.compile(self.compiler()?)?);
        }
        Ok((request, ReplyParser::new(conversation, &self.stop_strings, style, thinking)))
    }

    /// The ends of a prompt that later ones may write differently, as templates do to drop reasoning: the opening of
    /// the reply, and all tool steps since the user last spoke.
    fn rewritable_ends<'a>(&self, messages: &[Message], mut options: ChatOptions, text: &'a str) -> Vec<&'a str> {
        options.add_generation_prompt = false;
        let asked = messages.iter().rposition(|message| message.role == "user").map(|last| last + 1);
        let end = |count: usize| text.strip_prefix(&self.template.render(&messages[..count], &options).ok()?);
        // The last of them must not lie within the messages, since it also says how much of them is private.
        let opening = end(messages.len()).unwrap_or_default();
        asked.filter(|&count| count < messages.len()).and_then(end).into_iter().chain([opening]).collect()
    }

    fn compiler(&self) -> Result<&GrammarCompiler> {
        let new = || GrammarCompiler::new(&self.tokenizer, self.vocabulary, &self.defaults.end_tokens);
        let compiler = self.compiler.get_or_init(|| new().map_err(|error| error.to_string()));
        compiler.as_ref().map_err(|message| Error::Unsupported(message.clone()))
    }
}
