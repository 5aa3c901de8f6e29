//! Writes the grammar of a reply: its reasoning, then tool calls, a JSON value or free text.

use serde_json::{Value, json};

use super::grammar::{Enforcement, json_rule};
use super::style::CallStyle;
use super::tags::{ARGS, CALL_ID, END_CALL, END_THINK, THINK};
use super::{Conversation, Grammar, GrammarCompiler, Thinking, ToolChoice};
use crate::{Error, Result, Tokenizer};

/// What a reply must follow.
pub(super) struct Rules<'a> {
    conversation: &'a Conversation,
    tokenizer: &'a Tokenizer,
    style: CallStyle,
    thinking: Thinking,
    functions: Vec<Function<'a>>,
}

struct Function<'a> {
    name: &'a str,
    is_strict: bool,
    /// The expression for its arguments. They are JSON in every style, since only then can their schema be enforced.
    arguments: String,
}

impl<'a> Rules<'a> {
    /// The rules of a reply, or `None` if it is free.
    pub fn of(
        conversation: &'a Conversation,
        tokenizer: &'a Tokenizer,
        style: CallStyle,
        thinking: Thinking,
    ) -> Result<Option<Rules<'a>>> {
        let mut functions: Vec<&Value> = conversation.offered().iter().map(|tool| &tool["function"]).collect();
        if let ToolChoice::Named(name) = &conversation.tool_choice {
            functions.retain(|function| function["name"] == *name);
        }
        if conversation.must_call() && functions.is_empty() {
            return Err(Error::Invalid("the tool choice asks for a tool that is not among the tools".to_owned()));
        }
        if conversation.allows_prose() && functions.iter().all(|function| function["strict"] != true) {
            return Ok(None);
        }
        let functions = functions.into_iter().map(Function::new).collect::<Result<_>>()?;
        Ok(Some(Rules { conversation, tokenizer, style, thinking, functions }))
    }

    pub fn compile(mut self, compiler: &GrammarCompiler) -> Result<Grammar> {
        compiler.lark(&self.lark()?).or_else(|_| {
            self.functions.iter_mut().try_for_each(|function| function.make_enforceable(compiler))?;
            compiler.lark(&self.lark()?)
        })
    }

    fn lark(&self) -> Result<String> {
        let (think, opener) = (self.tag(THINK), self.tag(self.style.opener()));
        let start = match self.thinking {
            Thinking::Never => "start: answer".to_owned(),
            Thinking::Maybe => format!(r#"start: ({think} thought "\n\n")? answer"#),
            Thinking::Begun => r#"start: thought "\n\n" answer"#.to_owned(),
        };
        let mut rules = vec![start, "TEXT: /(?s:.*)/".to_owned(), self.until("thought", "TEXT", END_THINK)];
        let mut answers = Vec::new();
        if let Some(schema) = self.conversation.schema.as_ref().filter(|_| !self.conversation.must_call()) {
            rules.push(format!("value: {}", json_rule(schema, Enforcement::Exact)?));
            answers.push("value");
        }
        if self.conversation.allows_prose() {
            rules.extend([self.prose(), self.until("opening", "PROSE", self.style.opener())]);
            answers.push("PROSE");
        } else {
            rules.push(format!("opening: {opener}"));
        }
        if !self.functions.is_empty() {
            rules.extend(self.calls());
            answers.push(if self.style == CallStyle::Bare { "opening? calls" } else { "opening calls" });
        }
        rules.push(format!("answer: {}", answers.join(" | ")));
        Ok(rules.join("\n"))
    }

    /// The terminal for free text, which does not start as reasoning or as an unmarked call does.
    fn prose(&self) -> String {
        let starts = [(self.thinking == Thinking::Maybe, THINK), (self.style.may_be_unmarked(), r"(\[\s*)?\{")];
        let excluded = starts.iter().filter(|(applies, _)| *applies);
        excluded.fold("PROSE: TEXT".to_owned(), |rule, (_, start)| format!(r"{rule} & ~/\s*{start}(?s:.*)/"))
    }

    /// The rules up to `calls`, which is what follows the first opener.
    fn calls(&self) -> Vec<String> {
        let (mut rules, mut choices) = (Vec::new(), Vec::new());
        for (index, Function { name, arguments, .. }) in self.functions.iter().enumerate() {
            rules.push(format!("arguments_{index}: {arguments}"));
            choices.push(self.call(name, &format!("arguments_{index}")));
        }
        let (opener, end) = (self.tag(self.style.opener()), self.tag(END_CALL));
        let (before, between, after) = match self.style {
            CallStyle::Tagged => (r#""\n""#, format!(r#""\n" {end} "\n" {opener} "\n""#), format!(r#""\n" {end}"#)),
            CallStyle::Bare => ("", r#""; ""#.to_owned(), String::new()),
            CallStyle::List => (r#"/ ?\[/"#, r#"", ""#.to_owned(), r#""]""#.to_owned()),
            CallStyle::Named => ("", opener, String::new()),
        };
        let more = if self.conversation.allows_one_call() { String::new() } else { format!("({between} call)*") };
        rules.extend([format!("call: {}", choices.join(" | ")), format!("calls: {before} call {more} {after}")]);
        rules
    }

    fn call(&self, name: &str, arguments: &str) -> String {
        let (name, id) = (json!(name), self.tag(CALL_ID));
        let key = match self.style {
            CallStyle::Named => return format!("{name} ({id} /[0-9A-Za-z]{{9}}/)? {} {arguments}", self.tag(ARGS)),
            CallStyle::Bare => "parameters",
            CallStyle::Tagged | CallStyle::List => "arguments",
        };
        format!(r#"{} {arguments} "}}""#, json!(format!(r#"{{"name": {name}, "{key}": "#)))
    }

    /// The rule for some text up to and with the first `tag`.
    fn until(&self, rule: &str, text: &str, tag: &str) -> String {
        let manner = if self.tokenizer.special_id(tag).is_some() { "" } else { "[lazy]" };
        format!("{rule}{manner}: {text} {}", self.tag(tag))
    }

    /// No text matches a special token, so a tag that is one goes by its id.
    fn tag(&self, tag: &str) -> String {
        self.tokenizer.special_id(tag).map_or_else(|| json!(tag).to_string(), |id| format!("<[{id}]>"))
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
