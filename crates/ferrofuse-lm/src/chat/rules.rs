//! Writes the grammar of a reply: its reasoning, then tool calls, a JSON value or free text.

use serde_json::{Value, json};

use super::lark::Lark;
use super::prompt::{Opening, ReplyForm};
use crate::grammar::{Enforcement, json_rule};
use crate::{Conversation, Error, Grammar, GrammarCompiler, Result, Tokenizer};

/// What a reply must follow.
pub(super) struct Rules<'a> {
    conversation: &'a Conversation,
    tokenizer: &'a Tokenizer,
    form: ReplyForm,
    functions: Vec<Function<'a>>,
}

struct Function<'a> {
    name: &'a str,
    is_strict: bool,
    /// The expression for its arguments. They are JSON in every dialect, since only then can their schema be enforced.
    arguments: String,
}

impl<'a> Rules<'a> {
    /// The rules of a reply, or `None` if it is unconstrained.
    pub fn of(conversation: &'a Conversation, tokenizer: &'a Tokenizer, form: ReplyForm) -> Result<Option<Rules<'a>>> {
        let functions: Vec<&Value> = conversation.callable().collect();
        let allows_all = functions.len() == conversation.offered().len();
        if conversation.allows_prose() && allows_all && functions.iter().all(|function| function["strict"] != true) {
            return Ok(None);
        }
        if conversation.schema.is_some() && form.opening == Opening::WithinContent {
            return Err(Error::Invalid("a reply that continues a message cannot be held to a schema".to_owned()));
        }
        let functions = functions.into_iter().map(Function::new).collect::<Result<_>>()?;
        Ok(Some(Rules { conversation, tokenizer, form, functions }))
    }

    pub fn compile(mut self, compiler: &GrammarCompiler) -> Result<Grammar> {
        compiler.lark(&self.lark()?).or_else(|_| {
            self.functions.iter_mut().try_for_each(|function| function.make_enforceable(compiler))?;
            compiler.lark(&self.lark()?)
        })
    }

    fn lark(&self) -> Result<String> {
        let (conversation, form) = (self.conversation, self.form);
        let mut lark = Lark::new(self.tokenizer, form, conversation);
        let reasoning = self.reasoning(&mut lark);
        let content_opener = match form.opening {
            Opening::WithinContent => String::new(),
            _ => lark.literal(form.dialect.syntax().content_opener),
        };
        let closer = lark.literal(form.dialect.syntax().content_closer.unwrap_or_default());
        let mut answers = Vec::new();
        if let Some(schema) = conversation.schema.as_ref().filter(|_| !conversation.must_call()) {
            answers.push(format!("{content_opener} {} {closer}", lark.rule(&json_rule(schema, Enforcement::Exact)?)));
        }
        if conversation.allows_prose() {
            answers.push(format!("{content_opener} {} {closer}", Lark::PROSE));
        }
        self.functions.iter().for_each(|function| lark.add_function(function.name, &function.arguments));
        if !self.functions.is_empty() {
            answers.push(form.dialect.calls_rule(&mut lark));
        } else if !conversation.offered().is_empty() {
            // The model is shown tools and may call none, so it must not open a call.
            form.dialect.syntax().call_markers.iter().for_each(|marker| lark.forbid_in_prose(marker));
        }
        Ok(lark.finish(&format!("{reasoning} ({})", answers.join(" | "))))
    }

    /// The expression for all that comes before the answer.
    fn reasoning(&self, lark: &mut Lark) -> String {
        let Some(tags) = self.form.reasoning else { return String::new() };
        let rest = |lark: &mut Lark| format!("{} {}", lark.text_until(tags.close), lark.literal(tags.gap));
        match self.form.opening {
            Opening::Turn => {
                lark.forbid_at_start_of_prose(tags.open);
                format!("({} {})?", lark.literal(tags.open), rest(lark))
            }
            Opening::Reasoning | Opening::WithinReasoning => rest(lark),
            Opening::Answer | Opening::WithinContent => String::new(),
        }
    }
}

impl Function<'_> {
    fn new(function: &Value) -> Result<Function<'_>> {
        let mut schema = function["parameters"].as_object().cloned().unwrap_or_default();
        // A function takes no arguments but those that it names, unless it says so.
        if schema.is_empty() || schema.contains_key("properties") {
            schema.entry("additionalProperties").or_insert(false.into());
        }
        schema.entry("type").or_insert("object".into());
        let is_strict = function["strict"] == true;
        let name = function["name"].as_str().unwrap_or_default();
        let mut function = Function { name, is_strict, arguments: String::new() };
        match json_rule(&schema.into(), if is_strict { Enforcement::Exact } else { Enforcement::Lenient }) {
            Ok(arguments) => function.arguments = arguments,
            Err(error) => function.give_up(&error)?,
        }
        Ok(function)
    }

    fn make_enforceable(&mut self, compiler: &GrammarCompiler) -> Result<()> {
        compiler.lark(&format!("start: {}", self.arguments)).map(drop).or_else(|error| self.give_up(&error))
    }

    /// A schema that cannot be enforced is an error in a strict function, and gives way to any object in another.
    fn give_up(&mut self, error: &Error) -> Result<()> {
        if self.is_strict {
            return Err(Error::Invalid(format!("the tool `{}`: {error}", self.name)));
        }
        self.arguments = json_rule(&json!({"type": "object"}), Enforcement::Lenient)?;
        Ok(())
    }
}
