//! Turns the body of a request into work for the engine.

use std::collections::BTreeMap;

use axum::http::StatusCode;
use ferrofuse_lm::{ChatFormat, ReplyParser, Request};
use serde::Deserialize;
use serde_json::{Number, Value};

use super::conversation;
use super::error::{ApiError, Result};
use super::fields::Fields;
use super::prompts::{MAX_CHOICES, Prompt, Prompts};
use crate::commands::sampling::SamplingArgs;

const MAX_STOPS: usize = 16;
const MAX_STOP_BYTES: usize = 1024;
/// Each step uploads as many for every running reply as any of them has.
const MAX_BIASES: usize = 16_384;
/// The fields that name a client or a cache. Requests share a cache only if they agree in all of them.
const CACHE_FIELDS: [&str; 4] = ["user", "safety_identifier", "prompt_cache_key", "cache_salt"];
const MAX_CACHE_FIELD_BYTES: usize = 4096;
/// What the completions API gives unless told otherwise.
const DEFAULT_COMPLETION_TOKENS: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Api {
    Chat,
    Completions,
}

/// What a request is read against.
pub struct Served {
    /// Absent where the model has no tokenizer.
    pub format: Option<ChatFormat>,
    pub vocabulary: usize,
    pub context: usize,
}

/// All that one HTTP request asks for.
pub struct ApiRequest {
    /// One for each choice: `n` for the first prompt, then `n` for the next.
    pub requests: Vec<Request>,
    pub n: usize,
    /// Present in a chat.
    pub parser: Option<ReplyParser>,
    /// In a chat, the parser looks for them.
    pub stop: Vec<String>,
    pub stream: bool,
    pub include_usage: bool,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
enum Stop {
    One(String),
    Many(Vec<String>),
}

impl ApiRequest {
    pub fn read(model: &Served, api: Api, body: &[u8]) -> Result<ApiRequest> {
        let mut fields = Fields::parse(body)?;
        let settings = Settings::read(&mut fields, api)?;
        let (n, mut stop) = (fields.within("n", 1..=MAX_CHOICES)?.unwrap_or(1), stop(&mut fields)?);
        let stream = fields.flag("stream")?;
        let include_usage = fields.optional::<Value>("stream_options")?.unwrap_or_default()["include_usage"] == true;
        let (prompts, parser) = match api {
            Api::Chat => {
                let mut conversation = conversation::read(&mut fields)?;
                conversation.stop = stop.clone();
                fields.finish()?;
                let (request, parser) = format(model)?.request(&conversation)?;
                (vec![request], Some(parser))
            }
            Api::Completions => {
                let prompts = fields.prompts()?;
                fields.finish()?;
                stop.extend(format(model).iter().flat_map(|format| format.stop_strings()).cloned());
                (completions(model, prompts, n)?, None)
            }
        };
        let mut requests = Vec::new();
        for mut request in prompts {
            settings.apply(&mut request)?;
            request.check(model.vocabulary, model.context)?;
            for choice in 0..n as u64 {
                let mut request = request.clone();
                request.sampling.seed = request.sampling.seed.map(|seed| seed.wrapping_add(choice << 32));
                requests.push(request);
            }
        }
        Ok(ApiRequest { requests, n, parser, stop, stream, include_usage })
    }
}

fn format(model: &Served) -> Result<&ChatFormat> {
    let problem = "this model has no tokenizer; send token ids as the prompt of /v1/completions";
    model.format.as_ref().ok_or_else(|| ApiError::new(StatusCode::BAD_REQUEST, problem))
}

fn completions(model: &Served, prompts: Prompts, n: usize) -> Result<Vec<Request>> {
    let prompts = match prompts {
        Prompts::Token(_) => return Err(ApiError::field("prompt", "must be a string or a list")),
        Prompts::One(prompt) => vec![prompt],
        Prompts::Many(prompts) => prompts,
    };
    if prompts.len() * n > MAX_CHOICES {
        return Err(ApiError::field("prompt", format!("and `n` ask for more than {MAX_CHOICES} choices")));
    }
    let request = |prompt| {
        let tokens = match prompt {
            Prompt::Text(text) => {
                let tokenizer = format(model)?.tokenizer();
                tokenizer.check_length(&text, model.context)?;
                tokenizer.encode_in_pieces(&text)?
            }
            Prompt::Tokens(tokens) => tokens,
        };
        let request = match &model.format {
            Some(format) => format.completion(tokens),
            None => Request::new(tokens),
        };
        // One prompt that is refused saves encoding the others.
        request.check(model.vocabulary, model.context)?;
        Ok(request)
    };
    prompts.into_iter().map(request).collect()
}

fn stop(fields: &mut Fields) -> Result<Vec<String>> {
    let stop = match fields.optional("stop")? {
        None => Vec::new(),
        Some(Stop::One(stop)) => vec![stop],
        Some(Stop::Many(stop)) => stop,
    };
    if stop.len() > MAX_STOPS || stop.iter().any(|text| text.len() > MAX_STOP_BYTES) {
        return Err(ApiError::field("stop", format!("may hold {MAX_STOPS} strings of up to {MAX_STOP_BYTES} bytes")));
    }
    Ok(stop)
}

/// What all choices of a request have in common, where that differs from the model's defaults.
struct Settings {
    sampling: SamplingArgs,
    max_tokens: Option<usize>,
    frequency_penalty: f32,
    presence_penalty: f32,
    logit_bias: BTreeMap<u32, f32>,
    logprobs: Option<usize>,
    ignore_eos: bool,
    cache_salt: String,
}

impl Settings {
    fn read(fields: &mut Fields, api: Api) -> Result<Settings> {
        let limits = 1..=u32::MAX as usize;
        let max_tokens =
            fields.within("max_completion_tokens", limits.clone())?.or(fields.within("max_tokens", limits)?);
        let logit_bias: BTreeMap<u32, f32> = fields.optional("logit_bias")?.unwrap_or_default();
        if logit_bias.len() > MAX_BIASES {
            return Err(ApiError::field("logit_bias", format!("has more than {MAX_BIASES} entries")));
        }
        if logit_bias.values().any(|bias| bias.abs() > 100.0) {
            return Err(ApiError::field("logit_bias", "must hold values from -100 to 100"));
        }
        Ok(Settings {
            sampling: SamplingArgs {
                temperature: fields.within("temperature", 0.0..=2.0)?,
                // Some clients switch it off with -1.
                top_k: fields.within("top_k", -1..=i32::MAX)?.map(|count| count.max(0) as usize),
                top_p: fields.within("top_p", 0.0..=1.0)?,
                min_p: fields.within("min_p", 0.0..=1.0)?,
                repetition_penalty: fields.within("repetition_penalty", 0.01..=100.0)?,
                seed: fields.optional("seed")?.map(seed).transpose()?,
            },
            max_tokens: max_tokens.or((api == Api::Completions).then_some(DEFAULT_COMPLETION_TOKENS)),
            frequency_penalty: fields.within("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0),
            presence_penalty: fields.within("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0),
            logit_bias,
            logprobs: logprobs(fields, api)?,
            ignore_eos: fields.flag("ignore_eos")?,
            cache_salt: cache_salt(fields)?,
        })
    }

    fn apply(&self, request: &mut Request) -> Result<()> {
        if self.ignore_eos && request.grammar.is_some() {
            return Err(ApiError::field("ignore_eos", "cannot go with a schema or a forced tool call"));
        }
        if self.ignore_eos {
            request.end_tokens.clear();
        }
        self.sampling.apply(&mut request.sampling);
        (request.max_tokens, request.logprobs) = (self.max_tokens, self.logprobs);
        (request.frequency_penalty, request.presence_penalty) = (self.frequency_penalty, self.presence_penalty);
        request.logit_bias = self.logit_bias.clone();
        request.cache_salt = self.cache_salt.clone();
        Ok(())
    }
}

fn cache_salt(fields: &mut Fields) -> Result<String> {
    let mut salt = String::new();
    for field in CACHE_FIELDS {
        let json = fields.optional::<Value>(field)?.unwrap_or_default().to_string();
        if json.len() > MAX_CACHE_FIELD_BYTES {
            return Err(ApiError::field(field, format!("is over {MAX_CACHE_FIELD_BYTES} bytes")));
        }
        salt += &format!("{json},");
    }
    Ok(salt)
}

fn seed(number: Number) -> Result<u64> {
    number.as_u64().or(number.as_i64().map(i64::cast_unsigned)).ok_or_else(|| ApiError::field("seed", "must be whole"))
}

fn logprobs(fields: &mut Fields, api: Api) -> Result<Option<usize>> {
    if api == Api::Completions {
        return fields.within("logprobs", 0..=20);
    }
    match (fields.flag("logprobs")?, fields.within("top_logprobs", 0..=20)?.unwrap_or(0)) {
        (false, 1..) => Err(ApiError::field("top_logprobs", "needs `logprobs` to be true")),
        (wanted, count) => Ok(wanted.then_some(count)),
    }
}
