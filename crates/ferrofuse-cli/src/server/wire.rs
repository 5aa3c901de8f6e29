//! Writes replies as OpenAI's objects: whole, or as the chunks of a stream.

use std::time::SystemTime;

use ferrofuse_lm::Tokenizer;
use serde_json::{Map, Value, json};

use super::choice::random_id;
use super::delta::{Call, Delta, End, Score};
use super::order::{Api, Order};

/// Stands for minus infinity, which JSON lacks.
const LEAST_LOGPROB: f32 = -9999.0;

/// Writes the objects of one response, and counts its tokens.
pub struct Writer {
    api: Api,
    /// The fields that every object starts with.
    head: Value,
    tokenizer: Option<Tokenizer>,
    n: usize,
    has_logprobs: bool,
    prompt_tokens: usize,
    cached_tokens: usize,
    completion_tokens: usize,
    reasoning_tokens: usize,
}

impl Writer {
    pub fn new(api: Api, order: &Order, model: &str, tokenizer: Option<Tokenizer>) -> Writer {
        let (prefix, object) = match (api, order.stream) {
            (Api::Chat, false) => ("chatcmpl", "chat.completion"),
            (Api::Chat, true) => ("chatcmpl", "chat.completion.chunk"),
            (Api::Completions, _) => ("cmpl", "text_completion"),
        };
        let id = format!("{prefix}-{}", random_id());
        let mut head = json!({"id": id, "object": object, "created": now(), "model": model, "choices": []});
        if order.include_usage {
            head["usage"] = Value::Null;
        }
        Writer {
            api,
            head,
            tokenizer,
            n: order.n,
            has_logprobs: order.requests.iter().any(|request| request.logprobs.is_some()),
            prompt_tokens: order.requests.iter().step_by(order.n).map(|request| request.prompt.len()).sum(),
            cached_tokens: 0,
            completion_tokens: 0,
            reasoning_tokens: 0,
        }
    }

    /// The response to a request that does not stream.
    pub fn whole(mut self, choices: &[Delta]) -> Value {
        let message = |delta: &Delta| {
            let mut message =
                json!({"role": "assistant", "content": delta.calls.is_empty().then_some(""), "refusal": null});
            fill_message(&mut message, delta, false);
            message
        };
        let choices: Value = choices.iter().map(|delta| self.choice(delta, "message", message(delta))).collect();
        let mut response = self.usage();
        response["choices"] = choices;
        response
    }

    /// The chunk that opens a choice, in a chat.
    pub fn opening(&mut self, index: usize) -> Option<Value> {
        let role = json!({"role": "assistant", "content": ""});
        (self.api == Api::Chat).then(|| self.chunk_of(&Delta { index, ..Delta::default() }, role))
    }

    pub fn chunk(&mut self, delta: &Delta) -> Value {
        let mut message = json!({});
        fill_message(&mut message, delta, true);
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

    fn chunk_of(&mut self, delta: &Delta, message: Value) -> Value {
        let mut chunk = self.head.clone();
        chunk["choices"] = json!([self.choice(delta, "delta", message)]);
        chunk
    }

    /// A chat's choice holds `message` under `key`.
    fn choice(&mut self, delta: &Delta, key: &str, message: Value) -> Value {
        if let Some(End { tokens, reasoning_tokens, cached_tokens, .. }) = delta.end {
            self.completion_tokens += tokens;
            self.reasoning_tokens += reasoning_tokens;
            // A prompt counts once, however many choices it has.
            self.cached_tokens += if delta.index.is_multiple_of(self.n) { cached_tokens } else { 0 };
        }
        let (key, body) = if self.api == Api::Chat { (key, message) } else { ("text", json!(delta.content)) };
        let logprobs = self.has_logprobs.then(|| match self.api {
            Api::Chat => self.chat_logprobs(&delta.scores),
            Api::Completions => self.completion_logprobs(&delta.scores),
        });
        json!({"index": delta.index, key: body, "logprobs": logprobs, "finish_reason": delta.end.map(|end| end.reason)})
    }

    fn chat_logprobs(&self, scores: &[Score]) -> Value {
        let entry = |&(token, logprob): &(u32, f32)| json!({"token": self.text(token), "logprob": logprob.max(LEAST_LOGPROB), "bytes": self.bytes(token)});
        let with_top = |Score { token, logprobs, .. }: &Score| {
            let mut chosen = entry(&(*token, logprobs.chosen));
            chosen["top_logprobs"] = logprobs.top.iter().map(entry).collect();
            chosen
        };
        json!({"content": scores.iter().map(with_top).collect::<Value>(), "refusal": null})
    }

    fn completion_logprobs(&self, scores: &[Score]) -> Value {
        let column = |field: &dyn Fn(&Score) -> Value| scores.iter().map(field).collect::<Value>();
        let top = |Score { token, logprobs, .. }: &Score| {
            let all = logprobs.top.iter().copied().chain([(*token, logprobs.chosen)]);
            all.map(|(token, logprob)| (self.text(token), logprob.max(LEAST_LOGPROB).into())).collect::<Map<_, _>>()
        };
        json!({
            "tokens": column(&|score| self.text(score.token).into()),
            "token_logprobs": column(&|score| score.logprobs.chosen.max(LEAST_LOGPROB).into()),
            "top_logprobs": column(&|score| top(score).into()),
            "text_offset": column(&|score| score.offset.into()),
        })
    }

    fn bytes(&self, token: u32) -> Vec<u8> {
        self.tokenizer.as_ref().map_or_else(|| format!(" {token}").into(), |tokenizer| tokenizer.token_bytes(token))
    }

    /// A token that is part of a character is spelled by its bytes, so that no two look the same.
    fn text(&self, token: u32) -> String {
        String::from_utf8(self.bytes(token))
            .unwrap_or_else(|error| format!("bytes:{}", error.as_bytes().escape_ascii()))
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
