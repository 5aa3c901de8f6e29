//! Llama 3's calls: JSON objects at the start of the answer, or after `<|python_tag|>`.

use super::{Dialect, Lark, Markup, Scan, Section, Syntax, Tools, after, first, require};
use crate::ChatTemplate;
use crate::chat::calls;

const PYTHON_TAG: &str = "<|python_tag|>";
const SYNTAX: Syntax = Syntax { call_markers: &[PYTHON_TAG, calls::FUNCTION], ..Syntax::PLAIN };

pub(super) struct Llama;

impl Dialect for Llama {
    fn recognizes(&self, template: &ChatTemplate) -> bool {
        template.mentions(PYTHON_TAG) || template.mentions("<|start_header_id|>")
    }

    fn syntax(&self) -> &'static Syntax {
        &SYNTAX
    }

    fn read_markup<'a>(&self, text: &'a str, section: Section, tools: &Tools) -> Scan<(Markup, &'a str)> {
        let marked = after(text, PYTHON_TAG).and_then(|call| calls::marked(call, tools, &SYNTAX));
        let bare = require(section == Section::AnswerStart && !tools.is_empty())
            .and_then(|()| calls::bare_json(text, &SYNTAX, |name| tools.find(name).is_some()));
        first([marked, bare, calls::unmarked(text, section, tools, &SYNTAX)])
    }

    fn calls_rule(&self, lark: &mut Lark) -> String {
        lark.exclude_from_prose(calls::STARTS_AS_JSON);
        let opening = lark.prose_until(PYTHON_TAG);
        let calls = lark.calls("; ", |lark, name, arguments| lark.json_call(name, "parameters", arguments));
        format!("{opening}? {calls}")
    }
}
