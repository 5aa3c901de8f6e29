//! Chat templates: the Jinja programs that turn a conversation into a model's prompt.

use std::path::Path;

use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde_json::{Map, Value};

use super::files::TextFiles;
use super::template_files::{DEFAULT, TOOL_USE, Templates};
use super::tokenizer_config::TokenizerConfig;
use super::{Message, jinja_filters, python_str};
use crate::checkpoint::files::Object;
use crate::{Error, LoadOptions, Result, gguf};

/// The instructions that one rendering may run. Templates come from strangers, and must not hang the program.
const FUEL: u64 = 50_000_000;
/// 26 July 2024, which Llama 3's templates print where they have no clock.
const FIXED_TIME: Timestamp = Timestamp::constant(1_721_952_000, 0);

/// What a template is told besides the messages.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ChatOptions {
    /// Whether the text ends by opening the model's turn. It does by default.
    pub add_generation_prompt: bool,
    /// Further variables, such as `tools` or `enable_thinking`.
    pub variables: Map<String, Value>,
}

impl Default for ChatOptions {
    fn default() -> ChatOptions {
        ChatOptions { add_generation_prompt: true, variables: Map::new() }
    }
}

impl ChatOptions {
    /// The defaults: a generation prompt, and no further variables.
    pub fn new() -> ChatOptions {
        ChatOptions::default()
    }

    /// Sets [`add_generation_prompt`](field@Self::add_generation_prompt).
    #[must_use]
    pub fn add_generation_prompt(self, add_generation_prompt: bool) -> ChatOptions {
        ChatOptions { add_generation_prompt, ..self }
    }

    /// Adds one of the template's [`variables`](field@Self::variables), such as `enable_thinking`.
    #[must_use]
    pub fn variable(mut self, name: impl Into<String>, value: impl Into<Value>) -> ChatOptions {
        self.variables.insert(name.into(), value.into());
        self
    }
}

/// A model's chat template, with the special tokens that it may name. It renders as transformers does.
#[derive(Clone, Debug, Default)]
pub struct ChatTemplate {
    /// Some models have a separate one for conversations with tools.
    sources: Templates,
    special_tokens: Object,
    /// The token that llama.cpp starts each prompt of a GGUF file's model with, if the template does not.
    start_token: Option<String>,
    /// What `strftime_now` takes for the time, if not the clock's.
    time: Option<Timestamp>,
}

impl ChatTemplate {
    /// A template from its source and special tokens such as `("bos_token", "<s>")`.
    pub fn new(source: &str, special_tokens: &[(&str, &str)]) -> ChatTemplate {
        let special_tokens = special_tokens.iter().map(|&(name, token)| (name.to_owned(), token.into())).collect();
        let sources = [(DEFAULT.to_owned(), source.to_owned())].into();
        ChatTemplate { sources, special_tokens, ..ChatTemplate::default() }
    }

    /// Reads a folder's `chat_template.jinja`, or else the template in one of its JSON files; or a GGUF file's.
    ///
    /// A model without a template loads all the same, and fails to render.
    pub fn load(folder: impl AsRef<Path>) -> Result<ChatTemplate> {
        ChatTemplate::load_with(folder, &LoadOptions::default())
    }

    /// As [`ChatTemplate::load`], but `options.chat_template`, or else the template of `options.adapter` if it has one.
    pub fn load_with(model: impl AsRef<Path>, options: &LoadOptions) -> Result<ChatTemplate> {
        ChatTemplate::open(&TextFiles::new(model.as_ref(), options))
    }

    pub(crate) fn open(source: &TextFiles) -> Result<ChatTemplate> {
        let tokenizer_origin = source.source_of(super::files::TOKENIZER);
        Ok(ChatTemplate {
            sources: source.templates()?,
            special_tokens: TokenizerConfig::load(source)?.named_tokens(),
            start_token: if gguf::is_file(tokenizer_origin) { gguf::start_token(tokenizer_origin)? } else { None },
            time: None,
        })
    }

    /// Fixes the time of `strftime_now`, so that the template renders the same text on any day.
    pub(crate) fn with_fixed_time(self) -> ChatTemplate {
        ChatTemplate { time: Some(FIXED_TIME), ..self }
    }

    /// Whether the model has a template at all.
    pub(crate) fn exists(&self) -> bool {
        self.source(DEFAULT).is_some()
    }

    /// The text of a special token, by a name such as `eos_token`.
    pub fn special_token(&self, name: &str) -> Option<&str> {
        self.special_tokens.get(name)?.as_str()
    }

    /// Whether the template's source holds some text, such as a tag that the model writes.
    pub fn mentions(&self, text: &str) -> bool {
        [DEFAULT, TOOL_USE].into_iter().filter_map(|name| self.source(name)).any(|source| source.contains(text))
    }

    /// The text of a conversation.
    pub fn render(&self, messages: &[Message], options: &ChatOptions) -> Result<String> {
        let has_tools = options.variables.get("tools").is_some_and(|tools| !tools.is_null());
        let source = self.source(TOOL_USE).filter(|_| has_tools).or(self.source(DEFAULT));
        let mut text = self.render_source(source.ok_or_else(|| self.missing_template())?, messages, options)?;
        if let Some(start) = self.start_token.as_ref().filter(|&start| !text.starts_with(start)) {
            text.insert_str(0, start);
        }
        Ok(text)
    }

    /// Each source by its name, with the start token written into those that leave it out.
    pub(super) fn self_contained_sources(&self) -> Templates {
        let mut sources = self.sources.clone();
        for source in sources.values_mut() {
            let text = self.render_source(source, &[Message::user("?")], &ChatOptions::default());
            if self.start_token.as_ref().is_some_and(|start| text.is_ok_and(|text| !text.starts_with(start))) {
                source.insert_str(0, "{{ bos_token }}");
            }
        }
        sources
    }

    fn source(&self, name: &str) -> Option<&str> {
        self.sources.get(name).map(String::as_str).filter(|source| !source.trim().is_empty())
    }

    fn missing_template(&self) -> Error {
        let others: Vec<&String> = self.sources.keys().filter(|&name| name != DEFAULT).collect();
        let problem = if others.is_empty() { String::new() } else { format!(" named `{DEFAULT}`, only {others:?}") };
        Error::Template(format!("this model has none{problem}; give it one with --chat-template, or a raw prompt"))
    }

    fn render_source(&self, source: &str, messages: &[Message], options: &ChatOptions) -> Result<String> {
        let mut context = self.special_tokens.clone();
        context.extend(["tools", "documents"].map(|name| (name.to_owned(), Value::Null)));
        context.extend(options.variables.clone());
        context.insert("messages".to_owned(), messages.iter().map(Message::for_template).collect());
        context.insert("add_generation_prompt".to_owned(), options.add_generation_prompt.into());

        let context = minijinja::Value::from(Serde(&context));
        let source = jinja_filters::with_operators(plain_jinja(source), &context);
        let render = || environment(self.time)?.render_named_str("template", &source, context);
        render().map_err(|error| Error::Template(error.to_string()))
    }
}

fn environment(time: Option<Timestamp>) -> Result<Environment<'static>, minijinja::Error> {
    let invalid = |message: String| minijinja::Error::new(ErrorKind::InvalidOperation, message);
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    python_str::install(&mut environment);
    jinja_filters::install(&mut environment);
    environment.add_filter("tojson", super::python_json::tojson);
    // minijinja iterates over `none`, and Jinja does not.
    environment.add_test("iterable", |value: &minijinja::Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_function("raise_exception", move |message: String| Err::<String, _>(invalid(message)));
    let now = time.map_or_else(ZonedDateTime::now, |time| time.to_zoned_datetime(TimeZone::UTC));
    environment.add_function("strftime_now", move |format: String| {
        jiff::fmt::strtime::format(format, &now).map_err(|error| invalid(error.to_string()))
    });
    Ok(environment)
}

/// Normalises line ends as Jinja does, and turns transformers' `generation` blocks into ones that always run.
fn plain_jinja(source: &str) -> String {
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let rewrite = |piece: &str| {
        let tag = piece.split_once("%}").map(|(tag, _)| tag.trim_matches(['-', '+']).trim());
        match tag {
            Some(tag @ "generation") => piece.replacen(tag, "if true", 1),
            Some(tag @ "endgeneration") => piece.replacen(tag, "endif", 1),
            _ => piece.to_owned(),
        }
    };
    source.split("{%").map(rewrite).collect::<Vec<_>>().join("{%")
}
