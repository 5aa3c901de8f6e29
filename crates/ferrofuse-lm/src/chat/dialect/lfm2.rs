//! LFM2's calls: a Python list of them between two tokens.
//!
//! ```text
//! <|tool_call_start|>[weather(city="Oslo", days=2), now()]<|tool_call_end|>
//! ```

use super::{Dialect, Lark, Markup, Repair, Scan, Section, Syntax, Tools, after, first, require};
use crate::chat::calls::{self, python};
use crate::{ChatTemplate, Conversation};

const CALLS: &str = "<|tool_call_start|>";
const END_CALLS: &str = "<|tool_call_end|>";

const SYNTAX: Syntax = Syntax { call_markers: &[CALLS, END_CALLS], call_closer: Some(END_CALLS), ..Syntax::PLAIN };

const CALLS_AS_CONTENT: Repair =
    Repair { description: "earlier calls are written into their messages' text", apply: calls_as_content };

pub(super) struct Lfm2 {
    /// The first templates list the tools, and leave out the calls in a history.
    pub template_writes_calls: bool,
}

impl Dialect for Lfm2 {
    fn recognizes(&self, template: &ChatTemplate) -> bool {
        template.mentions(if self.template_writes_calls { CALLS } else { "List of tools: " })
    }

    fn syntax(&self) -> &'static Syntax {
        &SYNTAX
    }

    fn read_markup<'a>(&self, text: &'a str, section: Section, tools: &Tools) -> Scan<(Markup, &'a str)> {
        require(!tools.is_empty())?;
        let in_python = |call| python::head(call, &SYNTAX).map(|(call, rest)| (Markup::Call(call), rest));
        // Told to, the models write JSON instead.
        let marked = after(text, CALLS).and_then(|list| {
            first([calls::marked(list, tools, &SYNTAX), after(list, "[").and_then(in_python), in_python(list)])
        });
        let following = require(section == Section::AfterCall).and_then(|()| in_python(text));
        first([marked, following, calls::unmarked(text, section, tools, &SYNTAX)])
    }

    fn calls_rule(&self, lark: &mut Lark) -> String {
        let opening = lark.prose_until(CALLS);
        let calls = lark
            .calls(", ", |lark, name, arguments| format!(r#"{} {arguments} ")""#, lark.literal(&format!("{name}(**"))));
        format!(r#"{opening} "[" {calls} "]" {}"#, lark.literal(END_CALLS))
    }

    fn repairs(&self) -> &'static [Repair] {
        if self.template_writes_calls { &[] } else { &[CALLS_AS_CONTENT] }
    }
}

fn calls_as_content(conversation: &mut Conversation) {
    for message in conversation.messages.iter_mut().filter(|message| !message.calls().is_empty()) {
        let calls: Vec<String> = message.calls().iter().map(|call| python::write(&call["function"])).collect();
        message.content = format!("{CALLS}[{}]{END_CALLS}{}", calls.join(", "), message.content);
        message.extra.remove("tool_calls");
    }
}
