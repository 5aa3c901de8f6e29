//! The text of a prompt and of its reply, through a chat template.
//!
//! A template says how to write a finished conversation, which need not start with the prompt for its last reply: Mistral's
//! move the system text, and DeepSeek's open the reasoning in the prompt and leave it out of the reply. So the prompt is
//! always rendered as a server would, and only the reply is taken from the finished conversation.

use super::invalid;
use crate::chat::{Opening, PromptWriter};
use crate::dialect::ReasoningTags;
use crate::{ChatTemplate, Conversation, Message, Result};

/// The content of a message whose place in a template's text is looked for.
const PROBE: &str = "probe_message";

/// A chat template, and what probing it has shcontent.
pub(super) struct ChatWriter {
    writer: PromptWriter,
    /// What the template writes after a reply's content.
    pub closing: String,
    drops_system: bool,
}

impl ChatWriter {
    pub fn new(template: ChatTemplate) -> ChatWriter {
        let mut writer =
            ChatWriter { writer: PromptWriter::new(template), closing: String::new(), drops_system: false };
        let plain = Conversation::default();
        let answered =
            writer.render(&plain, &[Message::user("?"), Message::assistant(PROBE)], false).unwrap_or_default();
        let instructed = writer.render(&plain, &[Message::system(PROBE), Message::user("?")], true);
        writer.closing = answered.rsplit_once(PROBE).map_or("", |(_, closing)| closing).to_owned();
        writer.drops_system = instructed.is_ok_and(|text| !text.contains(PROBE));
        writer
    }

    /// The prompt that the model would be given for message `index`.
    pub fn prompt(&self, conversation: &Conversation, index: usize) -> Result<String> {
        let history = &conversation.messages[..index];
        if self.drops_system && history.iter().any(|turn| turn.role == "system" && !turn.content.trim().is_empty()) {
            return Err(invalid("the chat template leaves out the system text; put it into the user's message"));
        }
        let prompt = self.writer.render(&part(conversation, history), true)?;
        prompt.log_repairs();
        Ok(prompt.text)
    }

    /// What the model is to write after `prompt`, for message `index`.
    pub fn reply(&self, conversation: &Conversation, index: usize, prompt: &str) -> Result<String> {
        let content = self.content_of(&conversation.messages[index]);
        let opening = self.writer.opening(prompt).1;
        if opening == Opening::Answer && !content.reasoning.is_empty() {
            return Err(invalid(
                "the reply has reasoning, but the chat template's prompt leaves no room for any; \
                 give the row `\"chat_template_kwargs\": {\"enable_thinking\": true}`",
            ));
        }
        let whole = self.render(conversation, &conversation.messages[..=index], false).unwrap_or_default();
        let ReasoningTags { open, close, padding, gap } = self.writer.reasoning.unwrap_or(ReasoningTags::THINK);
        let closes_reasoning = |text: &str| text.contains(close) && !text.trim_start().starts_with(open);
        if let Some(text) = whole.strip_prefix(prompt)
            && content.check(text).is_ok()
            && (opening != Opening::Reasoning || closes_reasoning(text))
        {
            return Ok(text.to_owned());
        }

        let answer = self.answer(conversation, &conversation.messages[index], content.answer)?;
        let after_reasoning = answer.trim_start().trim_start_matches(open).trim_start().strip_prefix(close);
        let reasoning = content.reasoning;
        let bare = after_reasoning.unwrap_or(&answer).trim_start();
        Ok(match opening {
            Opening::Reasoning => format!("{reasoning}{padding}{close}{gap}{bare}"),
            Opening::Answer => bare.to_owned(),
            _ if reasoning.is_empty() || self.writer.reasoning.is_none() => answer,
            _ => format!("{open}{padding}{reasoning}{padding}{close}{gap}{bare}"),
        })
    }

    /// The parts of a reply that the data gives, and that must be learnt however the template lays them out.
    pub fn content_of<'a>(&self, reply: &'a Message) -> ReplyContent<'a> {
        let field = reply.reasoning().unwrap_or_default().trim();
        let inline = self.writer.reasoning.filter(|_| field.is_empty()).and_then(|tags| {
            let (reasoning, answer) = reply.content.split_once(tags.close)?;
            let reasoning = reasoning.trim().trim_start_matches(tags.open).trim();
            (!reasoning.contains(tags.open)).then_some((reasoning, answer.trim_start()))
        });
        let (reasoning, answer) = inline.unwrap_or((field, &reply.content));
        let calls = reply.calls().iter().filter_map(|call| call["function"]["name"].as_str());
        ReplyContent { reasoning, answer, calls: calls.collect() }
    }

    /// How the template writes a reply without its reasoning. After a lone question it has no history to rewrite.
    fn answer(&self, conversation: &Conversation, reply: &Message, content: &str) -> Result<String> {
        let mut answer = Message::assistant(content);
        answer.extra.extend(reply.extra.get_key_value("tool_calls").map(|(key, calls)| (key.clone(), calls.clone())));
        let turns = [Message::user("?"), answer];
        let prompt = self.render(conversation, &turns[..1], true)?;
        let whole = self.render(conversation, &turns, false)?;
        let head = self.writer.opening(&prompt).0;
        let text = whole.strip_prefix(head).or_else(|| Some(whole.strip_prefix(head.trim_end())?.trim_start()));
        let problem = "the chat template opens a reply in one way for a prompt, and in another in a conversation";
        text.map(str::to_owned).ok_or_else(|| invalid(format!("{problem}, so what follows the prompt is not known")))
    }

    fn render(&self, conversation: &Conversation, messages: &[Message], add_generation_prompt: bool) -> Result<String> {
        Ok(self.writer.render(&part(conversation, messages), add_generation_prompt)?.text)
    }
}

/// Some messages, with the tools and the variables of `conversation`.
fn part(conversation: &Conversation, messages: &[Message]) -> Conversation {
    let tools = conversation.tools.clone();
    let variables = conversation.variables.clone();
    Conversation { messages: messages.to_vec(), tools, variables, ..Conversation::default() }
}

/// The content of a reply, which the rendered text must contain.
pub(super) struct ReplyContent<'a> {
    reasoning: &'a str,
    answer: &'a str,
    /// The names of the functions that it calls.
    calls: Vec<&'a str>,
}

impl<'a> ReplyContent<'a> {
    /// The content of a completion that no template writes.
    pub fn plain(answer: &'a str) -> ReplyContent<'a> {
        ReplyContent { reasoning: "", answer, calls: Vec::new() }
    }

    /// Fails if `text` lacks a part. White space is ignored, since a template may change it.
    pub fn check(&self, text: &str) -> Result<()> {
        let without_whitespace = |text: &str| text.split_whitespace().collect::<String>();
        let text = without_whitespace(text);
        let after = |start: usize, part: &str| {
            let part = without_whitespace(part);
            text[start..].find(&part).map(|at| start + at + part.len())
        };
        let Some(reasoning_end) = after(0, self.reasoning) else {
            let remedy = "put it into the content, or go without: --columns ignore=reasoning_content";
            return Err(invalid(format!("the chat template has no place for the reply's reasoning; {remedy}")));
        };
        if after(reasoning_end, self.answer).is_none() {
            let context = if self.calls.is_empty() { "" } else { " when it has tool calls" };
            return Err(invalid(format!("the chat template leaves out some of the reply's text{context}")));
        }
        let mut position = 0;
        for name in &self.calls {
            let lost = || invalid("the chat template cannot write all of the reply's tool calls in one turn");
            position = after(position, name).ok_or_else(lost)?;
        }
        Ok(())
    }
}
