//! Writes replies as OpenAI's objects: whole, or as the chunks of a stream.

use std::time::SystemTime;

use ferrofuse_lm::Tokenizer;
use serde_json::{Value, json};

use super::choice::random_id;
use super::delta::{Call, Delta, End};
use super::lazy_json::LazyJson;
use super::logprobs::LogprobsWriter;
use super::request::{Api, ApiRequest};

/// Writes the objects of one response, and counts its tokens.
pub struct Writer {
    api: Api,
    /// The fields that every object starts with.
    head: Value,
    n: usize,
    /// If the request asked for them.
    logprobs: Option<LogprobsWriter>,
    prompt_tokens: usize,
    cached_tokens: usize,
    completion_tokens: usize,
    reasoning_tokens: usize,
}

impl Writer {
    pub fn new(api: Api, request: &ApiRequest, model: &str, tokenizer: Option<Tokenizer>) -> Writer {
        let (prefix, object) = match (api, request.stream) {
            (Api::Chat, false) => ("chatcmpl", "chat.completion"),
            (Api::Chat, true) => ("chatcmpl", "chat.completion.chunk"),
            (Api::Completions, _) => ("cmpl", "text_completion"),
        };
        let id = format!("{prefix}-{}", random_id());
        let mut head = json!({"id": id, "object": object, "created": now(), "model": model, "choices": []});
        if request.include_usage {
            head["usage"] = Value::Null;
        }
        let has_logprobs = request.requests.iter().any(|choice| choice.logprobs.is_some());
        Writer {
            api,
            head,
            n: request.n,
            logprobs: has_logprobs.then(|| LogprobsWriter::new(api, tokenizer)),
            prompt_tokens: request.requests.iter().step_by(request.n).map(|choice| choice.prompt.len()).sum(),
            cached_tokens: 0,
            completion_tokens: 0,
            reasoning_tokens: 0,
        }
    }

    /// The response to a request that does not stream.
    pub fn whole(mut self, choices: Vec<Delta>) -> LazyJson {
        let choice = |delta: Delta| {
            let mut message =
                json!({"role": "assistant", "content": delta.calls.is_empty().then_some(""), "refusal": null});
            fill_message(&mut message, &delta, false);
            self.choice(delta, "message", message)
        };
        // All choices are counted before the usage is written.
        let choices: Vec<LazyJson> = choices.into_iter().map(choice).collect();
        LazyJson::with_field(self.usage(), "choices", LazyJson::list(choices.into_iter()))
    }

    /// The chunk that opens a choice, in a chat.
    pub fn opening(&mut self, index: usize) -> Option<Value> {
        let role = json!({"role": "assistant", "content": ""});
        (self.api == Api::Chat).then(|| self.chunk_of(Delta { index, ..Delta::default() }, role))
    }

    pub fn chunk(&mut self, delta: Delta) -> Value {
        let mut message = json!({});
        fill_message(&mut message, &delta, true);
        self.chunk_of(delta, message)
    }

    /// An object with no choices, and the usage of those that have ended.
    pub fn usage(&self) -> Value {
        let mut object = self.head.clone();
        object["usage"] = json!({
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": self.completion_tokens,
            "total_tokens": self.prompt_tokens + self.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        });
        object
    }

    fn chunk_of(&mut self, delta: Delta, message: Value) -> Value {
        let mut chunk = self.head.clone();
        chunk["choices"] = json!([self.choice(delta, "delta", message).into_value()]);
        chunk
    }

    /// A chat's choice holds `message` under `key`.
    fn choice(&mut self, delta: Delta, key: &str, message: Value) -> LazyJson {
        if let Some(End { tokens, reasoning_tokens, cached_tokens, .. }) = delta.end {
            self.completion_tokens += tokens;
            self.reasoning_tokens += reasoning_tokens;
            // A prompt counts once, however many choices it has.
            self.cached_tokens += if delta.index.is_multiple_of(self.n) { cached_tokens } else { 0 };
        }
        let (key, body) = if self.api == Api::Chat { (key, message) } else { ("text", json!(delta.content)) };
        let reason = delta.end.map(|end| end.reason);
        let choice = json!({"index": delta.index, key: body, "logprobs": null, "finish_reason": reason});
        match &self.logprobs {
            Some(logprobs) => LazyJson::with_field(choice, "logprobs", logprobs.write(delta.scores)),
            None => LazyJson::Value(choice),
        }
    }
}

fn fill_message(message: &mut Value, delta: &Delta, is_chunk: bool) {
    for (key, text) in [("reasoning_content", &delta.reasoning), ("content", &delta.content)] {
        if !text.is_empty() {
            message[key] = json!(text);
        }
    }
    let entry = |Call { index, head, arguments }: &Call| {
        let mut entry = match head {
            Some((id, name)) => json!({"id": id, "type": "function", "function": {"name": name}}),
            None => json!({}),
        };
        entry["function"]["arguments"] = json!(arguments);
        if is_chunk {
            entry["index"] = json!(index);
        }
        entry
    };
    if !delta.calls.is_empty() {
        message["tool_calls"] = delta.calls.iter().map(entry).collect();
    }
}

/// In seconds since 1970.
pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs())
}
