//! Each call between `<tool_call>` tags: JSON as Hermes, Qwen2 and Qwen3 write it, or XML as Qwen3.5 does.

use super::{Dialect, Lark, Markup, Scan, Section, Syntax, Tools, after, first};
use crate::ChatTemplate;
use crate::chat::calls;

pub(in crate::chat) struct Hermes;

impl Hermes {
    pub const CALL: &str = "<tool_call>";
    pub const END_CALL: &str = "</tool_call>";
}

const SYNTAX: Syntax = Syntax {
    call_markers: &[Hermes::CALL, Hermes::END_CALL, calls::FUNCTION],
    call_closer: Some(Hermes::END_CALL),
    ..Syntax::PLAIN
};

impl Dialect for Hermes {
    fn recognizes(&self, template: &ChatTemplate) -> bool {
        template.mentions(Hermes::CALL)
    }

    fn syntax(&self) -> &'static Syntax {
        &SYNTAX
    }

    fn read_markup<'a>(&self, text: &'a str, section: Section, tools: &Tools) -> Scan<(Markup, &'a str)> {
        let marked = after(text, Hermes::CALL).and_then(|call| calls::marked(call, tools, &SYNTAX));
        first([marked, calls::unmarked(text, section, tools, &SYNTAX)])
    }

    fn calls_rule(&self, lark: &mut Lark) -> String {
        let (opening, end) = (lark.prose_until(Hermes::CALL), format!("\n{}", Hermes::END_CALL));
        let between = format!("{end}\n{}\n", Hermes::CALL);
        let calls = lark.calls(&between, |lark, name, arguments| lark.json_call(name, "arguments", arguments));
        format!("{opening} {} {calls} {}", lark.literal("\n"), lark.literal(&end))
    }
}
