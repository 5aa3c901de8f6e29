//! Migrates the fingerprint in a checkpoint of version 1.
//!
//! That version stored no config, a digest of only the first values of each weight, and a digest of tokens that for some
//! rows were not the ones that are learnt now. Both digests are computed again in its way. Where they match, the base and
//! the data are the ones that the run began with, as far as the checkpoint can tell.

use ferrofuse::{Array, eval, s};
use serde::Deserialize;
use serde_json::Value;

use super::dataset::Origin;
use super::examples::{self, Example};
use super::fingerprint::{hex, sorted_parameters};
use super::{Trainer, formats};
use crate::chat::PromptWriter;
use crate::{ChatOptions, ChatTemplate, Conversation, Decoder, Message, Result, Tokenizer};

/// Brings a `saved` fingerprint to the current version. Returns whether the same data now gives other tokens.
pub(super) fn migrate(saved: &mut Value, trainer: &Trainer) -> Result<bool> {
    let current = &trainer.fingerprint;
    saved["config"] = current["config"].clone();
    if saved["model"] == hex(weights_digest(trainer.base.decoder())?) {
        saved["model"] = current["model"].clone();
    }
    let is_reread =
        saved["data"] != current["data"] && data_digest(&trainer.origin).is_some_and(|old| saved["data"] == hex(old));
    if is_reread {
        saved["data"] = current["data"].clone();
    }
    Ok(is_reread)
}

fn weights_digest(decoder: &Decoder) -> Result<u64> {
    let parameters = sorted_parameters(decoder);
    let starts: Vec<Array> = parameters.values().map(|parameter| parameter.flatten().slice(s![..256])).collect();
    eval(&starts)?;
    let mut bytes: Vec<u8> = Vec::new();
    for ((name, parameter), start) in parameters.into_iter().zip(starts) {
        bytes.extend(format!("{name} {} {:?}", parameter.dtype(), parameter.shape()).bytes());
        bytes.extend(start.to_bytes()?);
    }
    Ok(super::fnv1a(bytes))
}

/// `None` for data that version 1 could not read.
fn data_digest(origin: &Origin) -> Option<u64> {
    let tokenizer = Tokenizer::load(&origin.model).ok()?;
    let template = ChatTemplate::load(&origin.model).ok()?.with_fixed_time();
    let encoder = Encoder { writer: PromptWriter::new(template.clone()), tokenizer, template };
    let mut all = Vec::new();
    for (_, record) in formats::json_records(&origin.data).ok()? {
        let examples = encoder.examples(&record.ok()?)?;
        if examples.iter().all(|example| example.tokens.len() <= origin.options.max_length) {
            all.extend(examples);
        }
    }
    Some(examples::digest(&all))
}

struct Encoder {
    tokenizer: Tokenizer,
    template: ChatTemplate,
    writer: PromptWriter,
}

impl Encoder {
    fn examples(&self, record: &Value) -> Option<Vec<Example>> {
        let has = |field: &str| !record[field].is_null();
        let messages = |field: &str, role: &str| match &record[field] {
            Value::String(text) => Some(vec![Message::new(role, text)]),
            list => {
                list.as_array()?.iter().map(|entry| Message::from_openai(entry.as_object()?.clone()).ok()).collect()
            }
        };
        if has("input_ids") {
            Some(vec![Example::learnt_from(0, Vec::deserialize(&record["input_ids"]).ok()?)])
        } else if has("messages") {
            self.conversation(record, &messages("messages", "user")?, 0)
        } else if !has("prompt") || !has("completion") {
            self.continuation("", record["text"].as_str()?)
        } else if self.template.exists() {
            let prompt = messages("prompt", "user")?;
            let completion = messages("completion", "assistant")?;
            self.conversation(record, &[&prompt[..], &completion[..]].concat(), prompt.len())
        } else {
            self.continuation(record["prompt"].as_str()?, record["completion"].as_str()?)
        }
    }

    fn continuation(&self, prompt: &str, rest: &str) -> Option<Vec<Example>> {
        let mut tokens = self.tokenizer.encode_in_pieces(&[prompt, rest].concat()).ok()?;
        let end_token = self.template.special_token("eos_token").and_then(|token| self.tokenizer.token_id(token));
        tokens.extend(end_token.filter(|end| tokens.last() != Some(end)));
        Some(vec![learnt_after(&self.tokenizer.encode_in_pieces(prompt).ok()?, tokens)])
    }

    fn conversation(&self, record: &Value, messages: &[Message], first: usize) -> Option<Vec<Example>> {
        let render = |messages: &[Message], add_generation_prompt: bool| {
            let tools = record["tools"].as_array().cloned().unwrap_or_default();
            let conversation = Conversation { messages: messages.to_vec(), tools, ..Conversation::default() };
            let (messages, options) = self.writer.input(&conversation);
            let text = self.template.render(&messages, &ChatOptions { add_generation_prompt, ..options }).ok()?;
            self.tokenizer.encode_verbatim_in_pieces(&text).ok()
        };
        let is_learnt =
            |turn: &Message| turn.role == "assistant" && turn.extra.get("weight").and_then(Value::as_f64) != Some(0.0);
        let mut examples = Vec::new();
        for reply in (first..messages.len()).rev().filter(|&at| is_learnt(&messages[at])) {
            let example = learnt_after(&render(&messages[..reply], true)?, render(&messages[..=reply], false)?);
            examples::add_reply(&mut examples, example);
        }
        Some(examples)
    }
}

/// Learns the tokens from the first that differs from the prompt's.
fn learnt_after(prompt: &[u32], tokens: Vec<u32>) -> Example {
    Example::learnt_from(prompt.iter().zip(&tokens).take_while(|(a, b)| a == b).count(), tokens)
}
