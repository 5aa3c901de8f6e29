//! Writes a reply as Anthropic's message: whole, or as the events of a stream.

use serde_json::{Map, Value, json};

use crate::server::error::ApiError;
use crate::server::events::{Block, BlockKind, Delta, Event, Reply, StopReason, Usage};
use crate::server::ids::random_id;
use crate::server::lazy_json::LazyJson;
use crate::server::respond::{ResponseWriter, Sse};

/// Clients send back only the thinking that has a signature. Nothing checks it.
const SIGNATURE: &str = "ferrofuse";

pub struct Writer {
    model: String,
    /// A stream starts with its first token, since only then is it known how much of the prompt was cached.
    has_started: bool,
    /// The index of the open block, or else of the next.
    index: usize,
}

impl Writer {
    pub fn new(model: &str) -> Writer {
        Writer { model: model.to_owned(), has_started: false, index: 0 }
    }

    fn message(&self, content: Vec<Value>, finish: Option<&StopReason>, tokens: Usage) -> Value {
        let (reason, sequence) = finish.map(stop).unzip();
        json!({
            "id": format!("msg_{}", random_id()),
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            "stop_reason": reason,
            "stop_sequence": sequence.flatten(),
            "usage": usage(tokens),
        })
    }

    fn block_delta(&self, kind: &str, key: &str, text: &str) -> Value {
        json!({"type": "content_block_delta", "index": self.index, "delta": {"type": kind, key: text}})
    }
}

impl ResponseWriter for Writer {
    fn whole(&mut self, replies: Vec<Reply>) -> LazyJson {
        let Reply { blocks, usage, finish, .. } = replies.into_iter().next().unwrap_or_default();
        LazyJson::Value(self.message(blocks.into_iter().map(block).collect(), finish.as_ref(), usage))
    }

    fn delta(&mut self, delta: Delta, sse: &mut Sse) {
        if !std::mem::replace(&mut self.has_started, true) {
            sse.typed(&json!({"type": "message_start", "message": self.message(Vec::new(), None, delta.usage)}));
        }
        for event in delta.events {
            match event {
                Event::Open(kind) => {
                    let block = block(Block { kind, text: String::new() });
                    sse.typed(&json!({"type": "content_block_start", "index": self.index, "content_block": block}));
                }
                Event::Text(kind, text) => sse.typed(&match kind {
                    BlockKind::Reasoning => self.block_delta("thinking_delta", "thinking", &text),
                    BlockKind::Content => self.block_delta("text_delta", "text", &text),
                    BlockKind::Call(_) => self.block_delta("input_json_delta", "partial_json", &text),
                }),
                Event::Close(kind) => {
                    if kind == BlockKind::Reasoning {
                        sse.typed(&self.block_delta("signature_delta", "signature", SIGNATURE));
                    }
                    sse.typed(&json!({"type": "content_block_stop", "index": self.index}));
                    self.index += 1;
                }
            }
        }
        if let Some((reason, sequence)) = delta.finish.as_ref().map(stop) {
            let ending = json!({"stop_reason": reason, "stop_sequence": sequence});
            sse.typed(&json!({"type": "message_delta", "delta": ending, "usage": usage(delta.usage)}));
            sse.typed(&json!({"type": "message_stop"}));
        }
    }

    fn keep_alive(&mut self, sse: &mut Sse) {
        sse.typed(&json!({"type": "ping"}));
    }

    fn fail(&mut self, error: ApiError, sse: &mut Sse) {
        sse.typed(&error.to_anthropic());
    }
}

fn block(Block { kind, text }: Block) -> Value {
    match kind {
        BlockKind::Reasoning => {
            let signature = if text.is_empty() { "" } else { SIGNATURE };
            json!({"type": "thinking", "thinking": text, "signature": signature})
        }
        BlockKind::Content => json!({"type": "text", "text": text}),
        BlockKind::Call(call) => json!({"type": "tool_use", "id": call.id, "name": call.name, "input": input(text)}),
    }
}

/// A call's input must be an object. Anything else is wrapped, so that the tool can tell the model of it.
fn input(arguments: String) -> Value {
    match serde_json::from_str::<Map<String, Value>>(&arguments) {
        Ok(object) => object.into(),
        Err(_) if arguments.is_empty() => json!({}),
        Err(_) => json!({"INVALID_JSON": arguments}),
    }
}

/// The reason, and the stop sequence if it is one.
fn stop(finish: &StopReason) -> (&'static str, Option<&str>) {
    match finish {
        StopReason::EndOfTurn => ("end_turn", None),
        StopReason::ToolCalls => ("tool_use", None),
        StopReason::StopString(sequence) => ("stop_sequence", Some(sequence)),
        StopReason::MaxTokens => ("max_tokens", None),
        StopReason::ContextFull => ("model_context_window_exceeded", None),
    }
}

/// Here the input and the cached tokens add up to the prompt.
fn usage(Usage { prompt, cached, reply, .. }: Usage) -> Value {
    json!({
        "input_tokens": prompt - cached,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": cached,
        "output_tokens": reply,
    })
}
