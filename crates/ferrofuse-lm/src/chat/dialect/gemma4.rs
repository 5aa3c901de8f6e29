//! Gemma 4's replies. Arguments are like JSON, with bare keys and a token in place of the quotes.
//!
//! ```text
//! <|channel>thought
//! Look it up.<channel|><|tool_call>call:weather{city:<|"|>Oslo<|"|>,days:2}<tool_call|><|tool_response>
//! ```

use super::{
    Call, Dialect, Lark, Markup, Miss, ReasoningTags, Repair, Scan, Section, Syntax, Tools, after, first, name,
    require, strip,
};
use crate::ChatTemplate;
use crate::chat::{calls, repair};

const CHANNEL: &str = "<|channel>";
const END_CHANNEL: &str = "<channel|>";
const CALL: &str = "<|tool_call>";
const END_CALL: &str = "<tool_call|>";
const QUOTE: &str = "<|\"|>";

const SYNTAX: Syntax = Syntax {
    reasoning: &[ReasoningTags { open: "<|channel>thought", close: END_CHANNEL, padding: "\n", gap: "" }],
    markers: &[CHANNEL, END_CHANNEL],
    call_markers: &[CALL, END_CALL, QUOTE],
    call_closer: Some(END_CALL),
    string_delimiter: Some(QUOTE),
    end_tokens: &["<turn|>", "<|tool_response>"],
    ..Syntax::PLAIN
};

/// Of two adjacent assistant messages, the template closes the turn after the first and opens none for the second.
const JOIN_REPLIES: Repair = Repair {
    description: "neighbouring replies are joined",
    apply: |conversation| repair::join_neighbours(&mut conversation.messages, |role| role == "assistant"),
};

pub(super) struct Gemma4;

impl Dialect for Gemma4 {
    fn recognizes(&self, template: &ChatTemplate) -> bool {
        template.mentions(CALL) || template.mentions(END_CHANNEL)
    }

    fn syntax(&self) -> &'static Syntax {
        &SYNTAX
    }

    fn read_markup<'a>(&self, text: &'a str, section: Section, tools: &Tools) -> Scan<(Markup, &'a str)> {
        // The models open the channel again within an answer, and repeat tags, even when they are not to think.
        let thought = after(text, CHANNEL).and_then(|name| match strip(name, "thought") {
            Err(Miss::Incomplete) => Ok((Markup::Unfinished, "")),
            reasoning => reasoning.map(|rest| (Markup::Enter(Section::Reasoning), rest)),
        });
        let stray = first([CHANNEL, END_CHANNEL, END_CALL].map(|tag| after(text, tag)));
        let marked = after(text, CALL).and_then(|call| {
            require(!tools.is_empty())?;
            let call_proper = first([after(call, "call:"), Ok(call)]).and_then(|call| head(call, |_| true));
            first([calls::marked(call, tools, &SYNTAX), call_proper])
        });
        let without_opener = require(section == Section::AnswerStart && !tools.is_empty())
            .and_then(|()| head(after(text, "call:")?, |name| tools.allows_unmarked(name)));
        let unmarked = calls::unmarked(text, section, tools, &SYNTAX);
        first([thought, stray.map(|rest| (Markup::Enter(section), rest)), marked, without_opener, unmarked])
    }

    fn calls_rule(&self, lark: &mut Lark) -> String {
        let opening = lark.prose_until(CALL);
        let calls = lark.calls(&[END_CALL, CALL].concat(), |lark, name, arguments| {
            format!("{} {arguments}", lark.literal(&format!("call:{name}")))
        });
        format!("{opening} {calls} {}", lark.literal(END_CALL))
    }

    fn repairs(&self) -> &'static [Repair] {
        &[JOIN_REPLIES]
    }

    /// The template puts the text of a turn with calls after their results, and then closes the turn.
    fn missing_opening(&self, prompt: &str) -> &'static str {
        if prompt.ends_with("<turn|>\n") { "<|turn>model\n" } else { "" }
    }
}

/// Reads `NAME{`, or a name alone before the closer.
fn head(text: &str, accepts: impl Fn(&str) -> bool) -> Scan<(Markup, &str)> {
    let is_end = |character: char| matches!(character, '{' | '<') || character.is_whitespace();
    let (function, rest) = name(text.trim_start(), is_end)?;
    require(accepts(function))?;
    let with_arguments = after(rest, "{").map(|rest| (Call::with_json_arguments(function, &SYNTAX), rest));
    let without = strip(rest, END_CALL).map(|_| (Call::whole(function, Default::default()), rest));
    first([with_arguments, without]).map(|(call, rest)| (Markup::Call(call), rest))
}
