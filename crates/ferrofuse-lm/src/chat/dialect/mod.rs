//! The ways in which models mark reasoning and tool calls in a reply.
//!
//! A chat template writes the prompt, and a [`Dialect`] reads the reply. [`register`] adds one to those built in.

mod gemma4;
mod glm;
mod harmony;
mod hermes;
mod inkling;
mod lfm2;
mod llama;
mod mistral;
mod unknown;

use std::sync::{PoisonError, RwLock};

pub(super) use self::hermes::Hermes;
pub(super) use self::unknown::Unknown;
pub use super::calls::{Call, Tools};
pub use super::lark::Lark;
pub use super::repair::Repair;
pub use super::scan::{Miss, Scan, after, first, name, require, strip};
use crate::{ChatTemplate, ReasoningEffort};

/// The more specific ones come first.
const BUILT_IN: &[&dyn Dialect] = &[
    &harmony::Harmony,
    &gemma4::Gemma4,
    &inkling::Inkling,
    &glm::Glm,
    &lfm2::Lfm2 { template_writes_calls: true },
    &Hermes,
    &lfm2::Lfm2 { template_writes_calls: false },
    &mistral::NamedCalls,
    &mistral::ListedCalls,
    &llama::Llama,
];

static REGISTERED: RwLock<Vec<&dyn Dialect>> = RwLock::new(Vec::new());

/// Makes a dialect known to every [`ChatFormat`](crate::ChatFormat) that is made later. It is asked before the others.
pub fn register(dialect: &'static dyn Dialect) {
    REGISTERED.write().unwrap_or_else(PoisonError::into_inner).insert(0, dialect);
}

/// The dialect that a template is written in, if that is known.
pub(super) fn of(template: &ChatTemplate) -> Option<&'static dyn Dialect> {
    let registered = REGISTERED.read().unwrap_or_else(PoisonError::into_inner).clone();
    registered.into_iter().chain(BUILT_IN.iter().copied()).find(|dialect| dialect.recognizes(template))
}

/// How a family of models marks reasoning and tool calls.
///
/// The parser finds the markers, holds back text that may be one, and streams the rest. A dialect says what they mean.
pub trait Dialect: Sync {
    /// Whether a template is written in this dialect.
    fn recognizes(&self, template: &ChatTemplate) -> bool;

    /// Its fixed texts.
    fn syntax(&self) -> &'static Syntax;

    /// The markup that `text` starts with, and what follows that.
    ///
    /// In reasoning and content, `text` starts with one of the syntax's markers. In the other sections it is whatever
    /// comes next. The parser itself handles the tags around reasoning, and the closer of a call.
    fn read_markup<'a>(&self, text: &'a str, section: Section, tools: &Tools) -> Scan<(Markup, &'a str)>;

    /// The expression for an answer that calls tools, when a grammar enforces the calls.
    fn calls_rule(&self, lark: &mut Lark) -> String;

    /// The changes that every history needs, because the template would drop or garble part of it.
    fn repairs(&self) -> &'static [Repair] {
        &[]
    }

    /// What must follow a prompt that the template has ended without opening the model's turn.
    fn missing_opening(&self, _prompt: &str) -> &'static str {
        ""
    }

    /// Whether the models know a level of effort, for a template that would print any.
    fn knows_effort(&self, _effort: ReasoningEffort) -> bool {
        true
    }
}

/// The fixed texts of a dialect. Start from [`Syntax::PLAIN`].
#[derive(Clone, Copy, Debug)]
pub struct Syntax {
    /// The tags that reasoning may have. The first pair that the template mentions is used.
    pub reasoning: &'static [ReasoningTags],
    /// What comes before the content of a reply.
    pub content_opener: &'static str,
    /// The marker after it, if the reply's end token does not follow at once.
    pub content_closer: Option<&'static str>,
    /// The texts at which markup may start in any reply. Those that are special tokens are never shown.
    pub markers: &'static [&'static str],
    /// Further ones for a reply that may call tools.
    pub call_markers: &'static [&'static str],
    /// The one among them that ends a call.
    pub call_closer: Option<&'static str>,
    /// The one among them that encloses a string in a call's arguments, in which nothing is escaped.
    pub string_delimiter: Option<&'static str>,
    /// The tokens that end a reply, whether or not the model's generation config lists them.
    pub end_tokens: &'static [&'static str],
}

impl Syntax {
    /// Reasoning between `<think>` tags, and nothing else.
    pub const PLAIN: Syntax = Syntax {
        reasoning: &[ReasoningTags::THINK],
        content_opener: "",
        content_closer: None,
        markers: &[],
        call_markers: &[],
        call_closer: None,
        string_delimiter: None,
        end_tokens: &[],
    };
}

/// What encloses reasoning.
#[derive(Clone, Copy, Debug)]
pub struct ReasoningTags {
    /// Opens it.
    pub open: &'static str,
    /// Closes it.
    pub close: &'static str,
    /// The white space that models write between the reasoning and each tag.
    pub padding: &'static str,
    /// What they write between the closing tag and the answer.
    pub gap: &'static str,
}

impl ReasoningTags {
    /// Those of Qwen, DeepSeek and many others.
    pub const THINK: ReasoningTags = ReasoningTags { open: "<think>", close: "</think>", padding: "\n", gap: "\n\n" };
}

/// The section of a reply that the parser is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Section {
    /// At its start, where reasoning may open.
    Start,
    /// Within the reasoning.
    Reasoning,
    /// At the start of the answer.
    AnswerStart,
    /// Within the answer's text.
    Content,
    /// Between a call and its closer, where another may follow without an opener of its own.
    AfterCall,
}

/// What a piece of markup means.
#[expect(clippy::large_enum_variant, reason = "markup is consumed at once, and never stored")]
pub enum Markup {
    /// The text that follows is in this section. White space around the markup is dropped.
    Enter(Section),
    /// A call begins.
    Call(Call),
    /// It is certainly markup, but incomplete. If the reply ends here, it is dropped.
    Unfinished,
}
