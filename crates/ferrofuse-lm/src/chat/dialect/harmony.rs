//! OpenAI's harmony format, as gpt-oss writes it: messages whose headers name a channel, and a recipient for a call.
//!
//! ```text
//! <|channel|>analysis<|message|>Look it up.<|end|>
//! <|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Oslo"}<|call|>
//! ```

use serde_json::Value;

use super::{
    Call, Dialect, Lark, Markup, Miss, ReasoningTags, Repair, Scan, Section, Syntax, Tools, after, first, require,
};
use crate::{ChatTemplate, Conversation, ReasoningEffort};

const START: &str = "<|start|>";
const CHANNEL: &str = "<|channel|>";
const CONSTRAIN: &str = "<|constrain|>";
const MESSAGE: &str = "<|message|>";
const END: &str = "<|end|>";
const NEXT_MESSAGE: &str = "<|start|>assistant";
const RECIPIENT: &str = "to=";
/// No header comes near this, even with a long name for its function.
const MAX_HEADER_BYTES: usize = 512;

const SYNTAX: Syntax = Syntax {
    reasoning: &[ReasoningTags { open: "<|channel|>analysis<|message|>", close: END, padding: "", gap: NEXT_MESSAGE }],
    content_opener: "<|channel|>final<|message|>",
    markers: &[START, CHANNEL, CONSTRAIN, MESSAGE, END],
    end_tokens: &["<|return|>", "<|call|>"],
    ..Syntax::PLAIN
};

/// The template writes only the first system message, and only the first call of a turn.
const REPAIRS: [Repair; 5] = [
    Repair::ONE_SYSTEM_MESSAGE,
    Repair { description: "text beside calls is added to their reasoning", apply: join_text_to_reasoning },
    Repair::SINGLE_CALLS,
    Repair::COMPLETE_TOOLS,
    Repair { description: "the defaults of a tool's choices become text", apply: stringify_defaults },
];

pub(super) struct Harmony;

impl Dialect for Harmony {
    fn recognizes(&self, template: &ChatTemplate) -> bool {
        template.mentions(CHANNEL) && template.mentions(MESSAGE)
    }

    fn syntax(&self) -> &'static Syntax {
        &SYNTAX
    }

    fn read_markup<'a>(&self, text: &'a str, section: Section, tools: &Tools) -> Scan<(Markup, &'a str)> {
        let opening = first([START, CHANNEL, CONSTRAIN, MESSAGE, RECIPIENT].map(|tag| after(text, tag)));
        let next = opening.and_then(|_| header(text, tools)).map(|found| match found {
            // A header ends a message that lacks its own end, so such a call is no part of the reasoning.
            (Markup::Call(_), _) if section == Section::Reasoning => (Markup::Enter(Section::Start), text),
            found => found,
        });
        first([after(text, END).map(|rest| (Markup::Enter(Section::Start), rest)), next])
    }

    fn calls_rule(&self, lark: &mut Lark) -> String {
        lark.exclude_from_prose(r"(?s:.*)<\|(start|channel|constrain|message|end)\|>(?s:.*)");
        let [commentary, message, next] =
            ["<|channel|>commentary", MESSAGE, NEXT_MESSAGE].map(|text| lark.literal(text));
        let preamble = format!("({commentary} {message} {} {next})?", lark.prose_until(END));
        let format = format!(r#"(" " {}? "json")?"#, lark.literal(CONSTRAIN));
        let call = lark.call(|lark, name, arguments| {
            let recipient = format!(r#"" " {}"#, lark.literal(&format!("{RECIPIENT}functions.{name}")));
            format!("({recipient} {commentary} | {commentary} {recipient}) {format} {message} {arguments}")
        });
        format!("{preamble} {call}")
    }

    fn repairs(&self) -> &'static [Repair] {
        &REPAIRS
    }

    fn knows_effort(&self, effort: ReasoningEffort) -> bool {
        (ReasoningEffort::Low..=ReasoningEffort::High).contains(&effort)
    }
}

/// Reads a header word by word, as models put the recipient before or after the channel, and name several channels.
fn header<'a>(text: &'a str, tools: &Tools) -> Scan<(Markup, &'a str)> {
    let (header, body) = text.split_once(MESSAGE).map_or((text, None), |(header, body)| (header, Some(body)));
    require(header.len() <= MAX_HEADER_BYTES && !header.trim_start().contains('\n'))?;
    let Some(body) = body else {
        return if header.trim_start().starts_with(RECIPIENT) && !header.contains("functions.") {
            Err(Miss::Incomplete)
        } else {
            Ok((Markup::Unfinished, ""))
        };
    };
    let words = SYNTAX.markers.iter().fold(header.to_owned(), |words, marker| words.replace(marker, " "));
    let mut recipients = words.split_whitespace().filter_map(|word| word.strip_prefix(RECIPIENT));
    let Some(recipient) = recipients.rfind(|&recipient| recipient != "assistant") else {
        let channel = words.split_whitespace().rfind(|word| ["analysis", "commentary", "final"].contains(word));
        return Ok((
            Markup::Enter(if channel == Some("analysis") { Section::Reasoning } else { Section::AnswerStart }),
            body,
        ));
    };
    let function = recipient.strip_prefix("functions.").or(tools.find(recipient).map(|_| recipient));
    match (function.filter(|_| !tools.is_empty()), after(body, "{")) {
        (Some(function), Ok(rest)) => Ok((Markup::Call(Call::with_json_arguments(function, &SYNTAX)), rest)),
        (Some(_), Err(Miss::Incomplete)) => Ok((Markup::Unfinished, "")),
        // The models were trained with a browser and Python, and call them even when they are not offered.
        _ => Ok((Markup::Enter(Section::Reasoning), body)),
    }
}

/// The template takes either as the analysis before a call, and refuses both.
fn join_text_to_reasoning(conversation: &mut Conversation) {
    for message in &mut conversation.messages {
        let has_both = !message.calls().is_empty() && !message.content.is_empty();
        if let Some(reasoning) = message.reasoning().filter(|_| has_both) {
            let joined = format!("{reasoning}\n\n{}", message.content);
            message.set_reasoning(joined);
            message.content.clear();
        }
    }
}

/// The template adds the default of an `enum` or a `oneOf` to a text, and fails on any other value.
fn stringify_defaults(conversation: &mut Conversation) {
    let tools = conversation.tools.iter_mut();
    let properties = tools.filter_map(|tool| tool.pointer_mut("/function/parameters/properties")?.as_object_mut());
    for property in properties.flat_map(|properties| properties.values_mut()) {
        let has_choices = property.get("enum").is_some() || property.get("oneOf").is_some();
        if let Some(default) = property.get_mut("default").filter(|default| has_choices && !default.is_string()) {
            *default = Value::from(default.to_string());
        }
    }
}
