//! Builds a reply's grammar in llguidance's Lark, from the pieces that a dialect names.

use serde_json::json;

use super::prompt::ReplyForm;
use crate::{Conversation, Tokenizer};

/// The terminal for any text.
const TEXT: &str = "TEXT";

/// A builder of a reply's grammar. Its methods return Lark expressions, which can be concatenated with spaces.
pub struct Lark<'a> {
    /// The markers that are special tokens, with their ids.
    special_markers: Vec<(&'static str, u32)>,
    allows_prose: bool,
    allows_one_call: bool,
    /// The name of each function, and the rule for its arguments.
    functions: Vec<(&'a str, String)>,
    /// The regular expressions that prose must not match.
    exclusions: Vec<String>,
    rules: Vec<String>,
}

impl<'a> Lark<'a> {
    /// The terminal for a free-text answer.
    pub(super) const PROSE: &'static str = "PROSE";

    pub(super) fn new(tokenizer: &Tokenizer, form: ReplyForm, conversation: &Conversation) -> Lark<'a> {
        let with_id = |marker| Some((marker, tokenizer.special_id(marker)?));
        Lark {
            special_markers: form.markers(true).into_iter().filter_map(with_id).collect(),
            allows_prose: conversation.allows_prose(),
            allows_one_call: conversation.allows_one_call(),
            functions: Vec::new(),
            exclusions: Vec::new(),
            rules: Vec::new(),
        }
    }

    /// A literal text. A special token matches no text, so a marker that is one is referred to by its id.
    pub fn literal(&self, text: &str) -> String {
        let found = self.special_markers.iter().filter_map(|&(marker, id)| Some((text.split_once(marker)?, id)));
        match found.min_by_key(|((before, _), _)| before.len()) {
            Some(((before, after), id)) => format!("{} <[{id}]> {}", self.literal(before), self.literal(after)),
            None if text.is_empty() => String::new(),
            None => json!(text).to_string(),
        }
    }

    /// Free text, if the reply may have any, up to and including the first `marker`.
    pub fn prose_until(&mut self, marker: &str) -> String {
        if self.allows_prose { self.until(Lark::PROSE, marker) } else { self.rule(&self.literal(marker)) }
    }

    /// Keeps prose from matching a regular expression, such as that of a call without a marker.
    pub fn exclude_from_prose(&mut self, pattern: &str) {
        self.exclusions.push(pattern.to_owned());
    }

    /// One call of any function. `write` makes the expression for one, from its name and that for its arguments.
    pub fn call(&mut self, write: impl Fn(&Lark, &str, &str) -> String) -> String {
        let choices: Vec<String> = self.functions.iter().map(|(name, rule)| write(self, name, rule)).collect();
        self.rule(&choices.join(" | "))
    }

    /// As many such calls as the reply may make, with a fixed text between them.
    pub fn calls(&mut self, between: &str, write: impl Fn(&Lark, &str, &str) -> String) -> String {
        let call = self.call(write);
        if self.allows_one_call { call } else { format!("{call} ({} {call})*", self.literal(between)) }
    }

    /// The call `{"name": NAME, "KEY": ARGUMENTS}`.
    pub fn json_call(&self, name: &str, key: &str, arguments: &str) -> String {
        format!(r#"{} {arguments} "}}""#, json!(format!(r#"{{"name": {}, "{key}": "#, json!(name))))
    }

    pub(super) fn text_until(&mut self, marker: &str) -> String {
        self.until(TEXT, marker)
    }

    pub(super) fn forbid_at_start_of_prose(&mut self, text: &str) {
        self.exclude_from_prose(&format!(r"\s*{}(?s:.*)", pattern_of(text)));
    }

    pub(super) fn forbid_in_prose(&mut self, text: &str) {
        self.exclude_from_prose(&format!("(?s:.*){}(?s:.*)", pattern_of(text)));
    }

    pub(super) fn add_function(&mut self, name: &'a str, arguments: &str) {
        let rule = self.rule(arguments);
        self.functions.push((name, rule));
    }

    /// Gives an expression a name.
    pub(super) fn rule(&mut self, expression: &str) -> String {
        self.rule_with_attribute("", expression)
    }

    /// The whole grammar.
    pub(super) fn finish(self, start: &str) -> String {
        let exclusions: String = self.exclusions.iter().map(|pattern| format!(" & ~/{pattern}/")).collect();
        let terminals = format!("{TEXT}: /(?s:.*)/\n{}: {TEXT}{exclusions}", Lark::PROSE);
        format!("start: {start}\n{terminals}\n{}", self.rules.join("\n"))
    }

    fn until(&mut self, terminal: &str, marker: &str) -> String {
        let attribute = if self.special_markers.iter().any(|&(special, _)| special == marker) { "" } else { "[lazy]" };
        self.rule_with_attribute(attribute, &format!("{terminal} {}", self.literal(marker)))
    }

    fn rule_with_attribute(&mut self, attribute: &str, expression: &str) -> String {
        let name = format!("rule_{}", self.rules.len());
        self.rules.push(format!("{name}{attribute}: {expression}"));
        name
    }
}

fn pattern_of(text: &str) -> String {
    regex::escape(text).replace('/', r"\/")
}
