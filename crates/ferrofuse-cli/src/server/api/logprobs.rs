//! Writes the log-probabilities of a choice, which can be hundreds of times longer than its text.

use std::sync::Arc;

use ferrofuse_lm::Tokenizer;
use serde_json::{Value, json};

use super::choices::Api;
use crate::server::events::ScoredToken;
use crate::server::lazy_json::LazyJson;

/// Stands for minus infinity, which JSON lacks.
const MIN_LOGPROB: f32 = -9999.0;

#[derive(Clone)]
pub struct LogprobsWriter {
    api: Api,
    tokenizer: Option<Tokenizer>,
}

impl LogprobsWriter {
    pub fn new(api: Api, tokenizer: Option<Tokenizer>) -> LogprobsWriter {
        LogprobsWriter { api, tokenizer }
    }

    pub fn write(&self, scores: Vec<ScoredToken>) -> LazyJson {
        let scores: Arc<[ScoredToken]> = scores.into();
        let column = |name: &str, entry: fn(&LogprobsWriter, &ScoredToken) -> Value| {
            let writer = self.clone();
            let scores = scores.clone();
            let entries = (0..scores.len()).map(move |index| LazyJson::Value(entry(&writer, &scores[index])));
            (name.to_owned(), LazyJson::list(entries))
        };
        LazyJson::Object(match self.api {
            Api::Chat => {
                vec![column("content", Self::chat_entry), ("refusal".to_owned(), LazyJson::Value(Value::Null))]
            }
            Api::Completions => vec![
                column("tokens", |writer, score| writer.text(score.token).into()),
                column("token_logprobs", |_, score| {
                    score.logprobs.as_ref().map(|own| own.chosen.max(MIN_LOGPROB)).into()
                }),
                column("top_logprobs", Self::top_by_text),
                column("text_offset", |_, score| score.offset.into()),
            ],
        })
    }

    fn chat_entry(&self, ScoredToken { token, logprobs, .. }: &ScoredToken) -> Value {
        let Some(logprobs) = logprobs else { return Value::Null };
        let entry = |&(token, logprob): &(u32, f32)| {
            let text = self.text(token);
            let bytes = self.bytes(token);
            json!({"token": text, "logprob": logprob.max(MIN_LOGPROB), "bytes": bytes})
        };
        let mut chosen = entry(&(*token, logprobs.chosen));
        chosen["top_logprobs"] = logprobs.top.iter().map(entry).collect();
        chosen
    }

    fn top_by_text(&self, ScoredToken { token, logprobs, .. }: &ScoredToken) -> Value {
        let Some(logprobs) = logprobs else { return Value::Null };
        let all = logprobs.top.iter().copied().chain([(*token, logprobs.chosen)]);
        all.map(|(token, logprob)| (self.text(token), logprob.max(MIN_LOGPROB))).collect()
    }

    fn bytes(&self, token: u32) -> Vec<u8> {
        self.tokenizer.as_ref().map_or_else(|| format!(" {token}").into(), |tokenizer| tokenizer.token_bytes(token))
    }

    /// A token that is part of a character is written as its bytes, so that no two look the same.
    fn text(&self, token: u32) -> String {
        String::from_utf8(self.bytes(token))
            .unwrap_or_else(|error| format!("bytes:{}", error.as_bytes().escape_ascii()))
    }
}
