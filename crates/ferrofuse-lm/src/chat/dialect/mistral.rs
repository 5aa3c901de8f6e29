//! Mistral's calls, after `[TOOL_CALLS]`: a JSON list in the earlier models, and `NAME[ARGS]{...}` in the later ones.

use super::{
    Call, Dialect, Lark, Markup, ReasoningTags, Scan, Section, Syntax, Tools, after, first, name, require, strip,
};
use crate::ChatTemplate;
use crate::chat::calls;

const TOOL_CALLS: &str = "[TOOL_CALLS]";
const CALL_ID: &str = "[CALL_ID]";
const ARGS: &str = "[ARGS]";

const SYNTAX: Syntax = Syntax {
    reasoning: &[ReasoningTags { open: "[THINK]", close: "[/THINK]", padding: "", gap: "" }, ReasoningTags::THINK],
    call_markers: &[TOOL_CALLS, CALL_ID, ARGS],
    ..Syntax::PLAIN
};

pub(super) struct ListedCalls;

impl Dialect for ListedCalls {
    fn recognizes(&self, template: &ChatTemplate) -> bool {
        template.mentions(TOOL_CALLS)
    }

    fn syntax(&self) -> &'static Syntax {
        &SYNTAX
    }

    fn read_markup<'a>(&self, text: &'a str, section: Section, tools: &Tools) -> Scan<(Markup, &'a str)> {
        either_form(text, section, tools)
    }

    fn calls_rule(&self, lark: &mut Lark) -> String {
        lark.exclude_from_prose(calls::STARTS_AS_JSON);
        let opening = lark.prose_until(TOOL_CALLS);
        let calls = lark.calls(", ", |lark, name, arguments| lark.json_call(name, "arguments", arguments));
        format!(r#"{opening} / ?\[/ {calls} "]""#)
    }
}

pub(super) struct NamedCalls;

impl Dialect for NamedCalls {
    fn recognizes(&self, template: &ChatTemplate) -> bool {
        template.mentions(ARGS)
    }

    fn syntax(&self) -> &'static Syntax {
        &SYNTAX
    }

    fn read_markup<'a>(&self, text: &'a str, section: Section, tools: &Tools) -> Scan<(Markup, &'a str)> {
        either_form(text, section, tools)
    }

    fn calls_rule(&self, lark: &mut Lark) -> String {
        let opening = lark.prose_until(TOOL_CALLS);
        let calls = lark.calls(TOOL_CALLS, |lark, name, arguments| {
            let [name, id, before_arguments] = [name, CALL_ID, ARGS].map(|text| lark.literal(text));
            format!("{name} ({id} /[0-9A-Za-z]{{9}}/)? {before_arguments} {arguments}")
        });
        format!("{opening} {calls}")
    }
}

/// A later model may fall back to the earlier models' form.
fn either_form<'a>(text: &'a str, section: Section, tools: &Tools) -> Scan<(Markup, &'a str)> {
    let marked =
        after(text, TOOL_CALLS).and_then(|call| first([calls::marked(call, tools, &SYNTAX), named(call, tools)]));
    let following = require(section == Section::AfterCall).and_then(|()| named(text, tools));
    first([marked, calls::unmarked(text, section, tools, &SYNTAX), following])
}

/// Reads `NAME[ARGS]{`, where an id may follow the name, and a known name may lack the marker.
fn named<'a>(text: &'a str, tools: &Tools) -> Scan<(Markup, &'a str)> {
    let is_end = |character: char| matches!(character, '[' | '{') || character.is_whitespace();
    let (function, rest) = name(text.trim_start(), is_end)?;
    let after_id = strip(rest, CALL_ID).and_then(|id| strip(name(id, is_end)?.1, ARGS));
    let without_marker = require(tools.find(function).is_some()).map(|()| rest);
    let rest = after(first([strip(rest, ARGS), after_id, without_marker])?, "{")?;
    Ok((Markup::Call(Call::with_json_arguments(function, &SYNTAX)), rest))
}
