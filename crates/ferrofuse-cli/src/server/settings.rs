//! Reads how replies are sampled and where they end, under the names of any API or other server.

use std::collections::BTreeMap;

use ferrofuse_lm::{Request, Sampling, TextStream};
use serde::Deserialize;
use serde_json::{Number, Value};

use super::error::{ApiError, Result};
use super::fields::{Fields, typed};
use crate::commands::sampling::SamplingArgs;

const MAX_STOPS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
/// The limit on all stop strings together. The time that a token takes to check grows with it.
const MAX_ALL_STOPS_BYTES: usize = 16 << 10;
/// Each step uploads the logit biases of every running sequence, padded to the longest list.
const MAX_BIASES: usize = 16_384;
/// The bias that bans a token.
const BAN: f32 = -100.0;
/// The fields that name a client or a cache. Requests share a cache only if they agree in all of them.
const CACHE_FIELDS: [&str; 4] = ["user", "safety_identifier", "prompt_cache_key", "cache_salt"];
const MAX_CACHE_FIELD_BYTES: usize = 4096;
const MAX_TOKENS_NAMES: &[&str] =
    &["max_completion_tokens", "max_output_tokens", "max_tokens", "max_new_tokens", "n_predict", "num_predict"];

/// What all choices of a request have in common, where that differs from the model's defaults.
pub struct Settings {
    /// How many choices each prompt gets.
    pub n: usize,
    pub stream: bool,
    pub logprobs: Option<usize>,
    pub max_tokens: Option<usize>,
    /// Whether each choice starts with its prompt.
    pub echo: bool,
    pub stop: Vec<String>,
    pub cache_salt: String,
    shows_special_tokens: bool,
    stop_tokens: Vec<u32>,
    ignore_eos: bool,
    min_tokens: usize,
    sampling: SamplingArgs,
    frequency_penalty: f32,
    presence_penalty: f32,
    penalty_window: Option<usize>,
    /// llama.cpp's list of the stages of sampling.
    samplers: Option<Vec<String>>,
    logit_bias: BTreeMap<u32, f32>,
}

impl Settings {
    /// The settings for one choice without log-probabilities, as APIs differ in how they ask for more.
    pub fn read(fields: &mut Fields, default_max_tokens: Option<usize>) -> Result<Settings> {
        let name = fields.name(MAX_TOKENS_NAMES);
        // To llama.cpp and Ollama, -1 and -2 mean no limit.
        let max_tokens = fields.within(name, -2..=i64::MAX)?.map(|count| usize::try_from(count).ok());
        let stop_tokens: Vec<u32> = fields.optional("stop_token_ids")?.unwrap_or_default();
        if stop_tokens.len() > MAX_STOPS {
            return Err(ApiError::field("stop_token_ids", format!("has more than {MAX_STOPS} entries")));
        }
        Ok(Settings {
            n: 1,
            stream: fields.flag("stream")?,
            logprobs: None,
            echo: false,
            max_tokens: max_tokens.unwrap_or(default_max_tokens),
            stop: stop(fields)?,
            cache_salt: cache_salt(fields)?,
            shows_special_tokens: fields.optional("skip_special_tokens")? == Some(false),
            stop_tokens,
            ignore_eos: fields.flag("ignore_eos")?,
            min_tokens: fields.optional("min_tokens")?.unwrap_or(0),
            sampling: sampling(fields)?,
            frequency_penalty: fields.within("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0),
            presence_penalty: fields.within("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0),
            penalty_window: penalty_window(fields)?,
            samplers: samplers(fields)?,
            logit_bias: logit_bias(fields)?,
        })
    }

    /// Applies `skip_special_tokens`.
    pub fn configure(&self, text: TextStream) -> TextStream {
        if self.shows_special_tokens { text.keeping_special_tokens() } else { text }
    }

    pub fn apply(&self, request: &mut Request) -> Result<()> {
        if (self.ignore_eos || self.min_tokens > 0) && request.grammar.is_some() {
            let name = if self.ignore_eos { "ignore_eos" } else { "min_tokens" };
            return Err(ApiError::field(name, "cannot go with a schema or a forced tool call"));
        }
        if self.ignore_eos {
            request.end_tokens.clear();
        }
        request.end_tokens.extend(&self.stop_tokens);
        self.sampling.apply(&mut request.sampling);
        request.min_tokens = self.min_tokens;
        request.max_tokens = self.max_tokens;
        request.logprobs = self.logprobs;
        request.prompt_logprobs = self.logprobs.filter(|_| self.echo);
        request.frequency_penalty = self.frequency_penalty;
        request.presence_penalty = self.presence_penalty;
        request.penalty_window = self.penalty_window.or(request.penalty_window);
        request.logit_bias = self.logit_bias.clone();
        request.cache_salt = self.cache_salt.clone();
        self.samplers.as_ref().map_or(Ok(()), |samplers| check_samplers(samplers, request))
    }
}

fn sampling(fields: &mut Fields) -> Result<SamplingArgs> {
    // To llama.cpp, a temperature below 0 is greedy too.
    let temperature = fields.within("temperature", -1.0..=100.0)?.map(|temperature: f32| temperature.max(0.0));
    let is_greedy = fields.optional("do_sample")? == Some(false);
    let name = fields.name(&["repetition_penalty", "repeat_penalty"]);
    let repetition_penalty = fields.within(name, 0.01..=100.0)?;
    Ok(SamplingArgs {
        temperature: if is_greedy { Some(0.0) } else { temperature },
        // Some clients switch it off with -1.
        top_k: fields.within("top_k", -1..=i32::MAX)?.map(|count| count.max(0) as usize),
        top_p: fields.within("top_p", 0.0..=1.0)?,
        min_p: fields.within("min_p", 0.0..=1.0)?,
        repetition_penalty,
        seed: seed(fields)?,
    })
}

fn penalty_window(fields: &mut Fields) -> Result<Option<usize>> {
    let name = fields.name(&["repeat_last_n", "repetition_context_size"]);
    // The whole sequence is -1 to llama.cpp and Ollama, and 0 to mlx-lm, whose name is the second.
    let whole = |tokens: i64| tokens < 0 || tokens == 0 && name != "repeat_last_n";
    Ok(fields.within(name, -1..=i64::MAX)?.map(|tokens| if whole(tokens) { usize::MAX } else { tokens as usize }))
}

fn samplers(fields: &mut Fields) -> Result<Option<Vec<String>>> {
    Ok(fields.optional::<Vec<String>>("samplers")?.filter(|samplers| !samplers.is_empty()))
}

/// The stages have one order here, so a list must name those that act on the request, and in that order.
fn check_samplers(samplers: &[String], request: &Request) -> Result<()> {
    let Sampling { repetition_penalty, temperature, top_k, top_p, min_p, .. } = request.sampling;
    let penalises = repetition_penalty != 1.0 || request.frequency_penalty != 0.0 || request.presence_penalty != 0.0;
    let samples = temperature > 0.0;
    let stages = [
        ("penalties", penalises),
        ("temperature", temperature != 1.0),
        ("top_k", samples && top_k > 0),
        ("top_p", samples && top_p < 1.0),
        ("min_p", samples && min_p > 0.0),
    ];
    let active: Vec<&str> = stages.into_iter().filter_map(|(name, acts)| acts.then_some(name)).collect();
    let position = |name: &str| samplers.iter().position(|listed| listed == name);
    // The temperature keeps the ranks of the tokens, so it may come on either side of `top_k`.
    let precedes = |first, second| (first, second) == ("temperature", "top_k") || position(first) < position(second);
    let fits =
        |(index, &stage)| position(stage).is_some() && active[index + 1..].iter().all(|&later| precedes(stage, later));
    if active.iter().enumerate().all(fits) {
        return Ok(());
    }
    Err(ApiError::unsupported("samplers", format!("must be left out, or have {} in this order", active.join(", "))))
}

fn seed(fields: &mut Fields) -> Result<Option<u64>> {
    let name = fields.name(&["seed", "random_seed"]);
    let Some(seed) = fields.optional::<Number>(name)? else { return Ok(None) };
    match (seed.as_i64(), seed.as_u64()) {
        // As in llama.cpp, Ollama and vLLM, this asks for a random one.
        (Some(-1), _) => Ok(None),
        (Some(seed), _) => Ok(Some(seed.cast_unsigned())),
        (None, Some(seed)) => Ok(Some(seed)),
        (None, None) => Err(ApiError::field(name, "must be whole")),
    }
}

fn stop(fields: &mut Fields) -> Result<Vec<String>> {
    #[derive(Deserialize)]
    #[serde(untagged, expecting = "expected a string or a list of strings")]
    enum Stop {
        One(String),
        Many(Vec<String>),
    }

    let mut stop = Vec::new();
    for name in ["stop", "stop_sequences"] {
        match fields.optional(name)? {
            None => {}
            Some(Stop::One(one)) => stop.push(one),
            Some(Stop::Many(many)) => stop.extend(many),
        }
        let longest = stop.iter().map(String::len).max();
        let all = stop.iter().map(String::len).sum::<usize>();
        if stop.len() > MAX_STOPS || longest > Some(MAX_STOP_BYTES) || all > MAX_ALL_STOPS_BYTES {
            let limit =
                format!("{MAX_STOPS} strings of up to {MAX_STOP_BYTES} bytes, and {MAX_ALL_STOPS_BYTES} in all");
            return Err(ApiError::field(name, format!("may hold {limit}")));
        }
    }
    Ok(stop)
}

/// OpenAI's object of biases by token, or llama.cpp's list of pairs, in which `false` bans a token.
fn logit_bias(fields: &mut Fields) -> Result<BTreeMap<u32, f32>> {
    let name = "logit_bias";
    let pairs: Vec<(u32, Value)> = match fields.optional(name)? {
        None => Vec::new(),
        Some(list @ Value::Array(_)) => typed(name, list)?,
        Some(object) => typed::<BTreeMap<u32, Value>>(name, object)?.into_iter().collect(),
    };
    if pairs.len() > MAX_BIASES {
        return Err(ApiError::field(name, format!("has more than {MAX_BIASES} entries")));
    }
    let entry = |(token, bias): (u32, Value)| match bias.as_f64() {
        Some(bias @ -100.0..=100.0) => Ok((token, bias as f32)),
        None if bias == false => Ok((token, BAN)),
        _ => Err(ApiError::field(name, "must hold values from -100 to 100")),
    };
    pairs.into_iter().map(entry).collect()
}

pub fn cache_salt(fields: &mut Fields) -> Result<String> {
    CACHE_FIELDS.into_iter().map(|name| salt(name, &fields.optional(name)?.unwrap_or_default())).collect()
}

/// What one field that names a client adds to the cache's salt.
pub fn salt(name: &str, value: &Value) -> Result<String> {
    match value.to_string() {
        json if json.len() <= MAX_CACHE_FIELD_BYTES => Ok(json + ","),
        _ => Err(ApiError::field(name, format!("is over {MAX_CACHE_FIELD_BYTES} bytes"))),
    }
}
