//! Writes replies as the choices of OpenAI's completions and chat completions: whole, or as the chunks of a stream.

use serde_json::{Value, json};

use super::logprobs::LogprobsWriter;
use crate::server::ServedModel;
use crate::server::error::{ApiError, Result};
use crate::server::events::{BlockKind, Delta, Event, Reply, ScoredToken, StopReason, Usage};
use crate::server::fields::Fields;
use crate::server::ids::{random_id, unix_time};
use crate::server::lazy_json::LazyJson;
use crate::server::request::MAX_CHOICES;
use crate::server::respond::{ResponseWriter, Sse};
use crate::server::settings::Settings;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Api {
    Chat,
    Completions,
}

pub struct Writer {
    api: Api,
    /// The fields that every object starts with.
    envelope: Value,
    n: usize,
    include_usage: bool,
    /// Present if the request asked for log-probabilities.
    logprobs: Option<LogprobsWriter>,
    /// The total of the choices that have ended.
    usage: Usage,
}

impl Writer {
    /// Reads the fields that only these two APIs have.
    pub fn read(api: Api, served: &ServedModel, fields: &mut Fields, settings: &mut Settings) -> Result<Writer> {
        let name = fields.name(&["n", "n_cmpl"]);
        settings.n = fields.within(name, 1..=MAX_CHOICES)?.unwrap_or(1);
        let include_usage = fields.optional::<Value>("stream_options")?.unwrap_or_default()["include_usage"] == true;
        let (prefix, object) = match (api, settings.stream) {
            (Api::Chat, false) => ("chatcmpl", "chat.completion"),
            (Api::Chat, true) => ("chatcmpl", "chat.completion.chunk"),
            (Api::Completions, _) => ("cmpl", "text_completion"),
        };
        let id = format!("{prefix}-{}", random_id());
        let mut envelope =
            json!({"id": id, "object": object, "created": unix_time(), "model": served.name, "choices": []});
        if include_usage {
            envelope["usage"] = Value::Null;
        }
        let logprobs = settings.logprobs.map(|_| LogprobsWriter::new(api, served.tokenizer().ok().cloned()));
        Ok(Writer { api, envelope, n: settings.n, include_usage, logprobs, usage: Usage::default() })
    }

    fn count(&mut self, index: usize, usage: Usage) {
        self.usage.reply += usage.reply;
        self.usage.reasoning += usage.reasoning;
        // A prompt counts once, however many choices it has.
        if index.is_multiple_of(self.n) {
            self.usage.prompt += usage.prompt;
            self.usage.cached += usage.cached;
        }
    }

    /// An object with the usage and no choices.
    fn with_usage(&self) -> Value {
        let Usage { prompt, cached, reply, reasoning } = self.usage;
        let mut object = self.envelope.clone();
        object["usage"] = json!({
            "prompt_tokens": prompt,
            "completion_tokens": reply,
            "total_tokens": prompt + reply,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        });
        object
    }

    fn chunk(&self, choice: LazyJson) -> Value {
        let mut chunk = self.envelope.clone();
        chunk["choices"] = json!([choice.into_value()]);
        chunk
    }

    /// A chat's choice holds `message` under `key`, and a completion's only its content.
    fn choice(
        &self,
        index: usize,
        key: &str,
        message: Value,
        scores: Vec<ScoredToken>,
        finish: Option<StopReason>,
    ) -> LazyJson {
        let (key, body) = match self.api {
            Api::Chat => (key, message),
            Api::Completions => ("text", message["content"].as_str().unwrap_or_default().into()),
        };
        let reason = finish.map(|finish| match finish {
            StopReason::EndOfTurn | StopReason::StopString(_) => "stop",
            StopReason::ToolCalls => "tool_calls",
            StopReason::MaxTokens | StopReason::ContextFull => "length",
        });
        let choice = json!({"index": index, key: body, "logprobs": null, "finish_reason": reason});
        match &self.logprobs {
            Some(logprobs) => LazyJson::with_field(choice, "logprobs", logprobs.write(scores)),
            None => LazyJson::Value(choice),
        }
    }
}

impl ResponseWriter for Writer {
    fn whole(&mut self, replies: Vec<Reply>) -> LazyJson {
        let mut choices = Vec::new();
        for (index, Reply { blocks, scores, usage, finish }) in replies.into_iter().enumerate() {
            let has_calls = blocks.iter().any(|block| matches!(block.kind, BlockKind::Call(_)));
            let mut message = json!({"role": "assistant", "content": (!has_calls).then_some(""), "refusal": null});
            for block in blocks {
                open(&mut message, &block.kind);
                write(&mut message, &block.kind, block.text);
            }
            let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).into_iter().flatten();
            calls.filter_map(Value::as_object_mut).for_each(|call| drop(call.shift_remove("index")));
            self.count(index, usage);
            choices.push(self.choice(index, "message", message, scores, finish));
        }
        LazyJson::with_field(self.with_usage(), "choices", LazyJson::list(choices.into_iter()))
    }

    fn start(&mut self, sse: &mut Sse) {
        for index in (0..self.n).filter(|_| self.api == Api::Chat) {
            let role = json!({"role": "assistant", "content": ""});
            sse.data(self.chunk(self.choice(index, "delta", role, Vec::new(), None)));
        }
    }

    fn delta(&mut self, Delta { index, events, scores, usage, finish }: Delta, sse: &mut Sse) {
        let mut message = json!({});
        for event in events {
            match event {
                Event::Open(kind) => open(&mut message, &kind),
                Event::Text(kind, text) => write(&mut message, &kind, text),
                Event::Close(_) => {}
            }
        }
        if finish.is_some() {
            self.count(index, usage);
        }
        sse.data(self.chunk(self.choice(index, "delta", message, scores, finish)));
    }

    fn end(&mut self, sse: &mut Sse) {
        if self.include_usage {
            sse.data(self.with_usage());
        }
        sse.data("[DONE]");
    }

    fn fail(&mut self, error: ApiError, sse: &mut Sse) {
        sse.data(error.to_openai());
        sse.data("[DONE]");
    }
}

/// Only a call needs an opening in a message.
fn open(message: &mut Value, kind: &BlockKind) {
    if let BlockKind::Call(call) = kind {
        let function = json!({"name": call.name, "arguments": ""});
        *call_entry(message, call.index) =
            json!({"index": call.index, "id": call.id, "type": "function", "function": function});
    }
}

fn write(message: &mut Value, kind: &BlockKind, text: String) {
    let field = match kind {
        BlockKind::Reasoning => &mut message["reasoning_content"],
        BlockKind::Content => &mut message["content"],
        BlockKind::Call(call) => &mut call_entry(message, call.index)["function"]["arguments"],
    };
    match field {
        Value::String(earlier) => *earlier += &text,
        _ => *field = text.into(),
    }
}

/// The message's entry for its latest call, made if it is not there.
fn call_entry(message: &mut Value, index: usize) -> &mut Value {
    let mut calls = match message["tool_calls"].take() {
        Value::Array(calls) => calls,
        _ => Vec::new(),
    };
    if calls.last().is_none_or(|last| last["index"] != index) {
        calls.push(json!({"index": index}));
    }
    let last = calls.len() - 1;
    message["tool_calls"] = calls.into();
    &mut message["tool_calls"][last]
}
