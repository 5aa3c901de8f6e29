//! Chat templates: the Jinja programs that turn a conversation into a model's prompt.

use std::path::Path;

use jiff::tz::TimeZone;
use jiff::{Timestamp, ZonedDateTime};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, ErrorKind};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::checkpoint::files::{self, Object};
use crate::{Error, Result, gguf};

/// The instructions that one rendering may run. Templates come from strangers, and must not hang the program.
const FUEL: u64 = 50_000_000;
/// 26 July 2024, which Llama 3's templates print where they have no clock.
const STOPPED_AT: Timestamp = Timestamp::constant(1_721_952_000, 0);

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user`, `assistant` or `tool`.
    pub role: String,
    /// What is said.
    pub content: String,
    /// Whatever else the template may read, such as `tool_calls` or `reasoning_content`.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

impl Message {
    /// A turn of any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Message {
        Message { role: role.into(), content: content.into(), extra: Map::new() }
    }

    /// Instructions for the model.
    pub fn system(content: impl Into<String>) -> Message {
        Message::new("system", content)
    }

    /// A turn of the user.
    pub fn user(content: impl Into<String>) -> Message {
        Message::new("user", content)
    }

    /// A turn of the model.
    pub fn assistant(content: impl Into<String>) -> Message {
        Message::new("assistant", content)
    }
}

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

/// A model's chat template, with the special tokens that it may name. It renders as transformers does.
#[derive(Clone, Debug, Default)]
pub struct ChatTemplate {
    source: Option<String>,
    /// The template for conversations with tools, where a model has a separate one.
    tool_source: Option<String>,
    special_tokens: Object,
    /// What `strftime_now` takes for the time, if not the clock's.
    time: Option<Timestamp>,
}

impl ChatTemplate {
    /// A template from its source and special tokens such as `("bos_token", "<s>")`.
    pub fn new(source: &str, special_tokens: &[(&str, &str)]) -> ChatTemplate {
        let special_tokens = special_tokens.iter().map(|&(name, token)| (name.to_owned(), token.into())).collect();
        ChatTemplate { source: Some(source.to_owned()), special_tokens, ..ChatTemplate::default() }
    }

    /// Reads a folder's `chat_template.jinja`, or else the template in its `tokenizer_config.json`; or a GGUF file's.
    ///
    /// A model without a template loads all the same, and fails to render.
    pub fn load(folder: impl AsRef<Path>) -> Result<ChatTemplate> {
        let folder = folder.as_ref();
        let config = files::model_object(folder, "tokenizer_config.json")?.unwrap_or_default();
        let token_map = files::model_object(folder, "special_tokens_map.json")?.unwrap_or_default();
        let own_file =
            if gguf::is_file(folder) { None } else { files::read_text(&folder.join("chat_template.jinja"))? };
        Ok(ChatTemplate {
            tool_source: named_template(&config, "tool_use").filter(|_| own_file.is_none()),
            source: own_file.or_else(|| named_template(&config, "default")),
            special_tokens: token_map.iter().chain(&config).filter_map(special_token).collect(),
            time: None,
        })
    }

    /// The template with its clock stopped, so that it renders the same text on any day.
    pub(crate) fn timeless(self) -> ChatTemplate {
        ChatTemplate { time: Some(STOPPED_AT), ..self }
    }

    /// Whether the model has a template at all.
    pub(crate) fn exists(&self) -> bool {
        self.source.as_ref().is_some_and(|source| !source.trim().is_empty())
    }

    /// The spelling of a special token, by a name such as `eos_token`.
    pub fn special_token(&self, name: &str) -> Option<&str> {
        self.special_tokens.get(name)?.as_str()
    }

    /// Whether the template's source holds some text, such as a tag that the model writes.
    pub(crate) fn mentions(&self, text: &str) -> bool {
        self.source.iter().chain(&self.tool_source).any(|source| source.contains(text))
    }

    /// The text of a conversation.
    pub fn render(&self, messages: &[Message], options: &ChatOptions) -> Result<String> {
        let has_tools = options.variables.get("tools").is_some_and(|tools| !tools.is_null());
        let source = self.tool_source.as_ref().filter(|_| has_tools).or(self.source.as_ref());
        let source = source.filter(|source| !source.trim().is_empty());
        let source = source.ok_or_else(|| Error::Template("this model has none; give it a raw prompt".to_owned()))?;

        let mut context = self.special_tokens.clone();
        context.extend(["tools", "documents"].map(|name| (name.to_owned(), Value::Null)));
        context.extend(options.variables.clone());
        context.insert("messages".to_owned(), serde_json::json!(messages));
        context.insert("add_generation_prompt".to_owned(), options.add_generation_prompt.into());

        let render = || environment(self.time)?.render_named_str("template", &plain_jinja(source), Serde(&context));
        render().map_err(|error| Error::Template(error.to_string()))
    }
}

/// The template called `name`. A config holds one template, which is the default, or a list of named ones.
fn named_template(config: &Object, name: &str) -> Option<String> {
    let source = match config.get("chat_template")? {
        Value::Array(templates) => &templates.iter().find(|entry| entry["name"] == name)?["template"],
        single => Some(single).filter(|_| name == "default")?,
    };
    source.as_str().map(str::to_owned)
}

/// A field that names a special token, which is stored as text or as an object with a `content`.
fn special_token((name, value): (&String, &Value)) -> Option<(String, Value)> {
    let token = value.as_str().or(value["content"].as_str())?;
    name.ends_with("_token").then(|| (name.clone(), token.into()))
}

fn environment(time: Option<Timestamp>) -> Result<Environment<'static>, minijinja::Error> {
    let invalid = |message: String| minijinja::Error::new(ErrorKind::InvalidOperation, message);
    let mut environment = Environment::new();
    environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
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
