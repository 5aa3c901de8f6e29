//! GLM's calls, with tags around each key and each value.
//!
//! ```text
//! <tool_call>weather<arg_key>city</arg_key><arg_value>Oslo</arg_value></tool_call>
//! ```

use super::{
    Call, Dialect, Hermes, Lark, Markup, ReasoningTags, Scan, Section, Syntax, Tools, after, first, name, require,
};
use crate::ChatTemplate;
use crate::chat::calls::{self, END_KEY, END_VALUE, KEY, VALUE};

const SYNTAX: Syntax = Syntax {
    reasoning: &[ReasoningTags { padding: "", gap: "", ..ReasoningTags::THINK }],
    call_markers: &[Hermes::CALL, Hermes::END_CALL, KEY, END_KEY, VALUE, END_VALUE],
    call_closer: Some(Hermes::END_CALL),
    end_tokens: &["<|user|>", "<|observation|>"],
    ..Syntax::PLAIN
};

pub(super) struct Glm;

impl Dialect for Glm {
    fn recognizes(&self, template: &ChatTemplate) -> bool {
        template.mentions(KEY)
    }

    fn syntax(&self) -> &'static Syntax {
        &SYNTAX
    }

    fn read_markup<'a>(&self, text: &'a str, section: Section, tools: &Tools) -> Scan<(Markup, &'a str)> {
        let marked =
            after(text, Hermes::CALL).and_then(|call| first([calls::marked(call, tools, &SYNTAX), head(call, tools)]));
        first([marked, calls::unmarked(text, section, tools, &SYNTAX)])
    }

    fn calls_rule(&self, lark: &mut Lark) -> String {
        let opening = lark.prose_until(Hermes::CALL);
        let between = [Hermes::END_CALL, Hermes::CALL].concat();
        let calls = lark.calls(&between, |lark, name, arguments| format!("{} {arguments}", lark.literal(name)));
        format!("{opening} {calls} {}", lark.literal(Hermes::END_CALL))
    }
}

/// Reads a name, before tagged arguments or before the JSON that a grammar enforces.
fn head<'a>(text: &'a str, tools: &Tools) -> Scan<(Markup, &'a str)> {
    require(!tools.is_empty())?;
    let (function, rest) = name(text.trim_start(), |next| matches!(next, '<' | '{') || next.is_whitespace())?;
    let tagged = calls::in_pairs(function, rest, tools, Hermes::END_CALL).map(|call| (call, rest));
    let in_json = after(rest, "{").map(|rest| (Call::with_json_arguments(function, &SYNTAX), rest));
    first([tagged, in_json]).map(|(call, rest)| (Markup::Call(call), rest))
}
