//! Turns one record of a data file into tokens, and marks those that are to be learnt.

use std::ops::Range;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;

use super::turns::{is_learnt, messages};
use crate::chat::CallStyle;
use crate::{ChatOptions, ChatTemplate, Conversation, Error, Message, Result, Tokenizer};

/// One sequence to train on.
pub(super) struct Example {
    pub tokens: Vec<u32>,
    /// The tokens that count in the loss. Nothing predicts the first, so it never does.
    pub learnt: Vec<Range<usize>>,
}

impl Example {
    fn learnt_from(start: usize, tokens: Vec<u32>) -> Example {
        Example { learnt: std::iter::once(start.max(1)..tokens.len()).collect(), tokens }
    }

    /// How many tokens count in the loss.
    pub fn weight(&self) -> usize {
        self.learnt.iter().map(Range::len).sum()
    }
}

/// The example in a record that gives token ids, and so needs no tokenizer.
pub(super) fn from_ids(record: &Value) -> Result<Vec<Example>> {
    if !record["labels"].is_null() && record["labels"] != record["input_ids"] {
        return Err(invalid("`labels` that differ from `input_ids` are not supported; use `messages`"));
    }
    let hides = |mask: &Value| mask.as_array().is_some_and(|mask| mask.iter().any(|bit| bit == 0 || bit == false));
    let mut fields = record.as_object().into_iter().flatten();
    if let Some((name, _)) = fields.find(|(name, value)| name.contains("_mask") && hides(value)) {
        return Err(invalid(format!(
            "`{name}` leaves tokens out, which is not supported; drop padding, or use `messages`"
        )));
    }
    let tokens =
        Vec::deserialize(&record["input_ids"]).map_err(|_| invalid("`input_ids` must be a list of token ids"))?;
    Ok(vec![Example::learnt_from(0, tokens)])
}

/// A model's way from text to tokens.
pub(super) struct Encoder {
    tokenizer: Tokenizer,
    template: ChatTemplate,
    style: Option<CallStyle>,
    end_token: Option<u32>,
}

impl Encoder {
    pub fn load(model: &Path) -> Result<Encoder> {
        let (tokenizer, template) = (Tokenizer::load(model)?, ChatTemplate::load(model)?.timeless());
        let end_token = template.special_token("eos_token").and_then(|token| tokenizer.token_id(token));
        Ok(Encoder { style: CallStyle::of(&template), tokenizer, template, end_token })
    }

    pub fn examples(&self, record: &Value) -> Result<Vec<Example>> {
        let has = |field: &str| !record[field].is_null();
        if has("messages") {
            self.conversation(record, &messages(record, "messages", None)?, 0)
        } else if has("prompt") && has("completion") {
            self.completion(record)
        } else if has("text") {
            self.continuation("", text(record, "text")?)
        } else {
            let fields: Vec<&String> = record.as_object().into_iter().flat_map(|fields| fields.keys()).collect();
            let wanted = "an example is an object with `messages`, with `prompt` and `completion`, or with `text`";
            Err(invalid(format!("{wanted}; this has the fields {fields:?}")))
        }
    }

    fn completion(&self, record: &Value) -> Result<Vec<Example>> {
        if !self.template.exists() {
            return self.continuation(text(record, "prompt")?, text(record, "completion")?);
        }
        let prompt = messages(record, "prompt", Some("user"))?;
        let completion = messages(record, "completion", Some("assistant"))?;
        self.conversation(record, &[&prompt[..], &completion[..]].concat(), prompt.len())
    }

    /// Plain text and an end token, of which what follows `prompt` is learnt.
    fn continuation(&self, prompt: &str, rest: &str) -> Result<Vec<Example>> {
        if rest.trim().is_empty() {
            return Err(invalid("the text to learn is empty"));
        }
        let mut tokens = self.tokenizer.encode(&[prompt, rest].concat())?;
        tokens.extend(self.end_token.filter(|end| tokens.last() != Some(end)));
        Ok(vec![Example::learnt_from(shared_length(&self.tokenizer.encode(prompt)?, &tokens), tokens)])
    }

    /// The replies from message `first` on, each after the prompt that the model would be given for it.
    ///
    /// They share one example, unless the template rewrites earlier turns, as one does that drops old reasoning.
    fn conversation(&self, record: &Value, messages: &[Message], first: usize) -> Result<Vec<Example>> {
        if !self.template.exists() {
            return Err(invalid("the model has no chat template for `messages`; use `prompt` and `completion`"));
        }
        let tools = Option::deserialize(&record["tools"]).map_err(|_| invalid("`tools` must be a list"))?;
        let (tools, mut examples): (Vec<Value>, Vec<Example>) = (tools.unwrap_or_default(), Vec::new());
        for reply in (first..messages.len()).rev() {
            if !is_learnt(&messages[reply])? {
                continue;
            }
            let tokens = self.render(&messages[..=reply], &tools, false)?;
            let start = shared_length(&self.render(&messages[..reply], &tools, true)?, &tokens);
            let own = Example::learnt_from(start, tokens);
            match examples.last_mut().filter(|longer| longer.tokens.starts_with(&own.tokens)) {
                Some(longer) => longer.learnt.extend(own.learnt),
                None => examples.push(own),
            }
        }
        if examples.is_empty() { Err(invalid("there is no `assistant` message to learn")) } else { Ok(examples) }
    }

    /// The tokens that a server would make of some messages.
    fn render(&self, messages: &[Message], tools: &[Value], add_generation_prompt: bool) -> Result<Vec<u32>> {
        let conversation =
            Conversation { messages: messages.to_vec(), tools: tools.to_vec(), ..Conversation::default() };
        let (messages, options) = conversation.template_input(self.style);
        let options = ChatOptions { add_generation_prompt, ..options };
        self.tokenizer.encode_verbatim(&self.template.render(&messages, &options)?)
    }
}

fn text<'a>(object: &'a Value, field: &str) -> Result<&'a str> {
    let problem = if object[field].is_null() { "is missing" } else { "must be a string" };
    object[field].as_str().ok_or_else(|| invalid(format!("`{field}` {problem}")))
}

fn shared_length(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}

fn invalid(problem: impl Into<String>) -> Error {
    Error::Invalid(problem.into())
}
