//! Renders a conversation through a model's chat template, and finds the state in which that leaves the reply.

use serde_json::json;

use super::dialect::{self, Dialect, Hermes, ReasoningTags, Repair, Unknown};
use super::{Conversation, plain_tools, repair};
use crate::{ChatOptions, ChatTemplate, Error, Message, Result};

/// A sentinel that is appended to a continued message, so that its end can be found in the rendered text. The space
/// shows whether the template trims it.
const SENTINEL: &str = "CONTINUE_FROM_HERE ";

/// Where a prompt leaves the reply.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Opening {
    /// At the start of the model's turn, where it may open its reasoning.
    Turn,
    /// Just after the tag that opens reasoning.
    Reasoning,
    WithinReasoning,
    /// Just after the tag that closes it.
    Answer,
    WithinContent,
}

/// How the reply to one prompt is written.
#[derive(Clone, Copy)]
pub(super) struct ReplyForm {
    pub dialect: &'static dyn Dialect,
    pub reasoning: Option<ReasoningTags>,
    pub opening: Opening,
}

impl ReplyForm {
    /// All the texts that markup is made of.
    pub fn markers(&self, has_tools: bool) -> Vec<&'static str> {
        let syntax = self.dialect.syntax();
        let mut markers = [syntax.markers, if has_tools { syntax.call_markers } else { &[] }].concat();
        let has_reasoning = !matches!(self.opening, Opening::Answer | Opening::WithinContent);
        for tag in self.reasoning.iter().filter(|_| has_reasoning).flat_map(|tags| [tags.open, tags.close]) {
            if !markers.iter().any(|marker| tag.starts_with(marker)) {
                markers.push(tag);
            }
        }
        markers
    }
}

/// A template's text, and the input from which it came.
pub(crate) struct Rendering {
    pub text: String,
    pub(super) messages: Vec<Message>,
    options: ChatOptions,
    repairs: Vec<Repair>,
}

impl Rendering {
    pub fn log_repairs(&self) {
        self.repairs.iter().for_each(Repair::log);
    }
}

/// A chat template, and what it shows of its model's replies.
pub(crate) struct PromptWriter {
    template: ChatTemplate,
    dialect: Option<&'static dyn Dialect>,
    /// Where the template has no place for tools, they are written into the messages.
    shows_tools: bool,
    /// The tags of reasoning, if the model has any.
    pub reasoning: Option<ReasoningTags>,
}

impl PromptWriter {
    pub fn new(template: ChatTemplate) -> PromptWriter {
        let parameters = json!({"type": "object", "properties": {}});
        let function = json!({"name": "probe_tool", "description": "", "parameters": parameters});
        let mut options = ChatOptions::default();
        options.variables.insert("tools".to_owned(), json!([{"type": "function", "function": function}]));
        let shows_tools =
            template.render(&[Message::user("?")], &options).is_ok_and(|text| text.contains("probe_tool"));
        let dialect = dialect::of(&template);
        let candidates = dialect.unwrap_or(&Unknown).syntax().reasoning;
        let reasoning = candidates.iter().find(|tags| template.mentions(tags.close) || template.mentions(tags.open));
        PromptWriter { reasoning: reasoning.copied(), template, dialect, shows_tools }
    }

    /// The tokens at which the dialect ends a reply.
    pub(super) fn end_tokens(&self) -> &'static [&'static str] {
        self.dialect.map_or(&[], |dialect| dialect.syntax().end_tokens)
    }

    /// The markers in a reply that calls no tools.
    pub(super) fn reasoning_markers(&self) -> Vec<&'static str> {
        let dialect = self.dialect.unwrap_or(&Unknown);
        ReplyForm { dialect, reasoning: self.reasoning, opening: Opening::Turn }.markers(false)
    }

    /// What the template is given for the next turn, before any repair.
    pub fn input(&self, conversation: &Conversation) -> (Vec<Message>, ChatOptions) {
        let mut options = ChatOptions { add_generation_prompt: true, variables: conversation.variables.clone() };
        if let Some(effort) = conversation.reasoning_effort {
            effort.apply(&self.template, &mut options.variables);
        }
        let tools = conversation.offered();
        if !self.shows_tools {
            return (plain_tools::rewrite(&conversation.messages, tools), options);
        }
        if !tools.is_empty() {
            options.variables.insert("tools".to_owned(), json!(tools));
        }
        (conversation.messages.clone(), options)
    }

    /// The text of a conversation, in the first form that the template takes. The error is that of the first form.
    pub fn render(&self, conversation: &Conversation, opens_reply: bool) -> Result<Rendering> {
        let (messages, mut options) = self.input(conversation);
        options.add_generation_prompt = opens_reply;
        let tools = if self.shows_tools { conversation.offered().to_vec() } else { Vec::new() };
        let mut history = Conversation { messages, tools, ..Conversation::default() };
        let needed = self.dialect.map_or(&[][..], |dialect| dialect.repairs());
        let mut repairs: Vec<Repair> = needed.iter().filter(|repair| repair.changes(&mut history)).copied().collect();

        let mut attempt = |history: &Conversation, is_repaired: bool| {
            if is_repaired && !history.tools.is_empty() {
                options.variables.insert("tools".to_owned(), json!(history.tools));
            }
            self.template.render(&history.messages, &options)
        };
        let mut text = attempt(&history, !repairs.is_empty()).or_else(|error| {
            let retry = |repair: Repair| {
                repair.changes(&mut history).then(|| repairs.push(repair))?;
                attempt(&history, true).ok()
            };
            repair::AFTER_REFUSAL.into_iter().find_map(retry).ok_or(error)
        })?;
        if let Some(dialect) = self.dialect.filter(|_| opens_reply) {
            text += dialect.missing_opening(&text);
        }
        Ok(Rendering { text, messages: history.messages, options, repairs })
    }

    /// The prompt for the reply to a conversation, and the form of that reply.
    pub(super) fn prompt(&self, conversation: &Conversation) -> Result<(Rendering, ReplyForm)> {
        let (prompt, opening) = if conversation.continue_last_message {
            self.continuation(conversation.clone())?
        } else {
            self.new_turn(conversation)?
        };
        prompt.log_repairs();
        let has_tools = !conversation.offered().is_empty();
        let dialect = if has_tools && !self.shows_tools { Some(&Hermes as &dyn Dialect) } else { self.dialect };
        if has_tools && dialect.is_none() {
            super::warn_once("the chat template's way to call tools is not known, so calls come back as content");
        }
        Ok((prompt, ReplyForm { dialect: dialect.unwrap_or(&Unknown), reasoning: self.reasoning, opening }))
    }

    /// A prompt up to any tags of reasoning at its end, and what those tags say.
    pub fn opening<'a>(&self, prompt: &'a str) -> (&'a str, Opening) {
        let Some(tags) = self.reasoning else { return (prompt, Opening::Turn) };
        let before = |text: &'a str, tag: &str| text.trim_end().strip_suffix(tag);
        match (before(prompt, tags.open), before(prompt, tags.close)) {
            (Some(head), _) => (head, Opening::Reasoning),
            (_, Some(head)) => (before(head, tags.open).unwrap_or(head), Opening::Answer),
            _ => (prompt, Opening::Turn),
        }
    }

    /// The suffixes of a prompt that later turns may render differently, as templates do to drop reasoning: the
    /// generation prompt, and all tool steps since the last user message.
    pub(super) fn rewritable_ends<'a>(&self, prompt: &'a Rendering) -> Vec<&'a str> {
        let Rendering { text, messages, options, .. } = prompt;
        let options = ChatOptions { add_generation_prompt: false, ..options.clone() };
        let asked = messages.iter().rposition(|message| message.role == "user").map(|last| last + 1);
        let end = |count: usize| text.strip_prefix(&self.template.render(&messages[..count], &options).ok()?);
        // The last suffix must not start within the messages, since it also sets how much of them the prefix cache
        // keeps private.
        let opening = end(messages.len()).unwrap_or_default();
        asked.filter(|&count| count < messages.len()).and_then(end).into_iter().chain([opening]).collect()
    }

    fn new_turn(&self, conversation: &Conversation) -> Result<(Rendering, Opening)> {
        let prompt = self.render(conversation, true)?;
        let opening = self.opening(&prompt.text).1;
        Ok((prompt, opening))
    }

    /// The prompt that ends within the last message.
    fn continuation(&self, mut conversation: Conversation) -> Result<(Rendering, Opening)> {
        let is_reply = |message: &mut Message| message.role == "assistant" && message.calls().is_empty();
        let problem = "only a last message of the assistant without tool calls can be continued";
        let mut last = conversation.messages.pop_if(is_reply).ok_or_else(|| Error::Invalid(problem.to_owned()))?;
        if let Some((tags, reasoning)) = self.unfinished_reasoning(&last) {
            let mut prompt = self.render(&conversation, true)?;
            prompt.text = [self.opening(&prompt.text).0, tags.open, tags.padding, reasoning.trim_start()].concat();
            return Ok((prompt, Opening::WithinReasoning));
        }
        if last.content.is_empty() {
            return self.new_turn(&conversation);
        }
        last.content += SENTINEL;
        conversation.messages.push(last);
        let mut prompt = self.render(&conversation, false)?;
        let left_out = || Error::Template("it leaves out the last message, so that cannot be continued".to_owned());
        let (kept, rest) = prompt.text.split_at(prompt.text.rfind(SENTINEL.trim_end()).ok_or_else(left_out)?);
        let length = if rest.starts_with(SENTINEL) { kept.len() } else { kept.trim_end().len() };
        prompt.text.truncate(length);
        Ok((prompt, Opening::WithinContent))
    }

    /// The reasoning of a message that has nothing else: in its own field, or after a tag that the content leaves open.
    fn unfinished_reasoning<'a>(&self, message: &'a Message) -> Option<(ReasoningTags, &'a str)> {
        let tags = self.reasoning?;
        let inline = message.content.trim_start().strip_prefix(tags.open).filter(|rest| !rest.contains(tags.close));
        Some((tags, inline.or(message.reasoning().filter(|_| message.content.is_empty()))?))
    }
}
