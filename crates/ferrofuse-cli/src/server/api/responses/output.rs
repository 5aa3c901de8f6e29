//! Writes a reply as a response: whole, or as the events of a stream.

use serde_json::{Value, json};

use super::item::{ItemWriter, custom_input, part};
use super::store::PendingRecord;
use super::tools::Tools;
use crate::server::error::ApiError;
use crate::server::events::{Block, BlockKind, Delta, Event, Reply, StopReason, Usage};
use crate::server::ids::unix_time;
use crate::server::lazy_json::LazyJson;
use crate::server::respond::{ResponseWriter, Sse};

pub struct Writer {
    /// The response before any output. It repeats parts of the request, which take far less memory as text.
    initial_response: String,
    items: ItemWriter,
    /// Present if the response is to be stored.
    pending: Option<PendingRecord>,
    reply: Reply,
    /// How many events have been sent.
    sent: usize,
}

impl Writer {
    pub fn new(response: Value, tools: Tools, encodes_reasoning: bool, pending: Option<PendingRecord>) -> Writer {
        let response_id = response["id"].as_str().unwrap_or_default().to_owned();
        let items = ItemWriter { tools, encodes_reasoning, response_id };
        Writer { initial_response: response.to_string(), items, pending, reply: Reply::default(), sent: 0 }
    }

    fn response(&self) -> Value {
        serde_json::from_str(&self.initial_response).unwrap_or_default()
    }

    /// The response once the reply has ended. It is stored before the client can refer to it.
    fn final_response(&mut self) -> Value {
        let Reply { blocks, usage, finish, .. } = &self.reply;
        let mut response = self.response();
        let Usage { prompt, cached, reply, reasoning } = *usage;
        let is_cut_off = finish.as_ref().is_some_and(StopReason::is_cut_off);
        let item = |(index, block)| self.items.item(index, block, status(is_cut_off && index + 1 == blocks.len()));
        response["output"] = blocks.iter().enumerate().map(item).collect();
        response["status"] = status(is_cut_off).into();
        match is_cut_off {
            true => response["incomplete_details"] = json!({"reason": "max_output_tokens"}),
            false => response["completed_at"] = unix_time().into(),
        }
        response["usage"] = json!({
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": reply,
            "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": prompt + reply,
        });
        if let Some(pending) = self.pending.take() {
            pending.store(&response);
        }
        response
    }

    fn send(&mut self, kind: &str, fields: Value, sse: &mut Sse) {
        let mut event = json!({"type": format!("response.{kind}"), "sequence_number": self.sent});
        fields.as_object().into_iter().flatten().for_each(|(key, value)| event[key] = value.clone());
        sse.typed(&event);
        self.sent += 1;
    }

    /// This API's events for one event of the reply, which is about its last block.
    fn translate(&self, event: &Event, is_cut_off: bool) -> Vec<(&'static str, Value)> {
        let index = self.reply.blocks.len() - 1;
        let block @ Block { kind, text } = &self.reply.blocks[index];
        let item = |status| json!({"output_index": index, "item": self.items.item(index, block, status)});
        let about = |key: &str, value: Value| {
            let mut fields = json!({"item_id": self.items.id(index, kind), "output_index": index, key: value});
            if !matches!(kind, BlockKind::Call(_)) {
                fields["content_index"] = 0.into();
            }
            if *kind == BlockKind::Content && key != "part" {
                fields["logprobs"] = json!([]);
            }
            fields
        };
        let content_part = |name| part(kind, text).map(|part| (name, about("part", part)));
        let is_custom = self.items.is_custom(kind);
        let (delta, done, key) = match kind {
            BlockKind::Reasoning => ("reasoning_text.delta", "reasoning_text.done", "text"),
            BlockKind::Content => ("output_text.delta", "output_text.done", "text"),
            BlockKind::Call(_) if is_custom => ("custom_tool_call_input.delta", "custom_tool_call_input.done", "input"),
            BlockKind::Call(_) => ("function_call_arguments.delta", "function_call_arguments.done", "arguments"),
        };
        let events = match event {
            Event::Open(_) => {
                vec![Some(("output_item.added", item("in_progress"))), content_part("content_part.added")]
            }
            // A custom tool's text is inside JSON, and comes when that is whole.
            Event::Text(_, text) => vec![(!is_custom).then(|| (delta, about("delta", text.as_str().into())))],
            Event::Close(_) => {
                let whole = Value::from(if is_custom { custom_input(text) } else { text.clone() });
                vec![
                    is_custom.then(|| (delta, about("delta", whole.clone()))),
                    Some((done, about(key, whole))),
                    content_part("content_part.done"),
                    Some(("output_item.done", item(status(is_cut_off)))),
                ]
            }
        };
        events.into_iter().flatten().collect()
    }
}

impl ResponseWriter for Writer {
    fn whole(&mut self, replies: Vec<Reply>) -> LazyJson {
        self.reply = replies.into_iter().next().unwrap_or_default();
        LazyJson::Value(self.final_response())
    }

    fn start(&mut self, sse: &mut Sse) {
        for kind in ["created", "in_progress"] {
            self.send(kind, json!({"response": self.response()}), sse);
        }
    }

    fn delta(&mut self, Delta { events, usage, finish, .. }: Delta, sse: &mut Sse) {
        let is_cut_off = finish.as_ref().is_some_and(StopReason::is_cut_off);
        for (index, event) in events.iter().enumerate() {
            self.reply.apply(event);
            for (kind, fields) in self.translate(event, is_cut_off && index + 1 == events.len()) {
                self.send(kind, fields, sse);
            }
        }
        self.reply.usage = usage;
        self.reply.finish = finish;
    }

    /// Codex gives up on a stream that has only comments, as it would during a long prefill.
    fn keep_alive(&mut self, sse: &mut Sse) {
        match self.reply.blocks.is_empty() {
            true => self.send("in_progress", json!({"response": self.response()}), sse),
            false => sse.comment(),
        }
    }

    fn end(&mut self, sse: &mut Sse) {
        let is_cut_off = self.reply.finish.as_ref().is_some_and(StopReason::is_cut_off);
        let response = self.final_response();
        self.send(status(is_cut_off), json!({"response": response}), sse);
    }

    fn fail(&mut self, error: ApiError, sse: &mut Sse) {
        let mut response = self.response();
        response["status"] = "failed".into();
        response["error"] = json!({"code": "server_error", "message": error.to_openai()["error"]["message"]});
        self.send("failed", json!({"response": response}), sse);
    }
}

fn status(is_cut_off: bool) -> &'static str {
    if is_cut_off { "incomplete" } else { "completed" }
}
