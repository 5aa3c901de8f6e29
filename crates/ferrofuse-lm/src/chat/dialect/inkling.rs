//! Inkling's replies: messages whose first token says what they hold. A call's message is named after its function.
//!
//! ```text
//! <|content_thinking|>Look it up.<|end_message|>
//! <|message_model|>weather<|content_invoke_tool_json|>{"name":"weather","args":{"city":"Oslo"}}<|end_message|>
//! ```

use serde_json::json;

use super::{Dialect, Lark, Markup, ReasoningTags, Scan, Section, Syntax, Tools, after, first, name, require, strip};
use crate::ChatTemplate;
use crate::chat::calls;

const MESSAGE: &str = "<|message_model|>";
const THINKING: &str = "<|content_thinking|>";
const TEXT: &str = "<|content_text|>";
const CALL: &str = "<|content_invoke_tool_json|>";
const END: &str = "<|end_message|>";

const SYNTAX: Syntax = Syntax {
    reasoning: &[ReasoningTags { open: THINKING, close: END, padding: "", gap: MESSAGE }],
    content_opener: TEXT,
    content_closer: Some(END),
    markers: &[MESSAGE, THINKING, TEXT, END],
    call_markers: &[CALL],
    end_tokens: &["<|content_model_end_sampling|>"],
    ..Syntax::PLAIN
};

pub(super) struct Inkling;

impl Dialect for Inkling {
    fn recognizes(&self, template: &ChatTemplate) -> bool {
        template.mentions(CALL)
    }

    fn syntax(&self) -> &'static Syntax {
        &SYNTAX
    }

    fn read_markup<'a>(&self, text: &'a str, section: Section, tools: &Tools) -> Scan<(Markup, &'a str)> {
        let sections = [
            (END, Section::Start),
            (MESSAGE, Section::Start),
            (THINKING, Section::Reasoning),
            (TEXT, Section::AnswerStart),
        ];
        let entered =
            first(sections.map(|(marker, section)| after(text, marker).map(|rest| (Markup::Enter(section), rest))));
        let named = require(section == Section::Start && !tools.is_empty())
            .and_then(|()| name(text, |next| next == '<' || next.is_whitespace()))
            .and_then(|(_, rest)| strip(rest, CALL));
        first([entered, first([after(text, CALL), named]).and_then(|call| calls::marked(call, tools, &SYNTAX))])
    }

    fn calls_rule(&self, lark: &mut Lark) -> String {
        let preamble = format!("({} {} {})?", lark.literal(TEXT), lark.prose_until(END), lark.literal(MESSAGE));
        let calls = lark.calls(&[END, MESSAGE].concat(), |lark, name, arguments| {
            format!(r#"{} {arguments} "}}""#, lark.literal(&format!(r#"{name}{CALL}{{"name":{},"args":"#, json!(name))))
        });
        format!("{preamble} {calls} {}", lark.literal(END))
    }

    /// The template ends with the last message. Without this, its end would be taken for that of the reasoning.
    fn missing_opening(&self, prompt: &str) -> &'static str {
        if prompt.ends_with(MESSAGE) { "" } else { MESSAGE }
    }
}
