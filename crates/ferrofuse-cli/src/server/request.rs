//! Turns what any API asks for, a conversation or prompts with their settings, into work for the engine.

use std::sync::Arc;

use axum::http::StatusCode;
use ferrofuse_lm::{Conversation, Error, Request, TextStream};

use super::ServedModel;
use super::choice::ChoiceDecoder;
use super::echo::Echo;
use super::error::{ApiError, Result};
use super::prompts::Prompt;
use super::settings::Settings;

/// The most replies that one request may ask for.
pub const MAX_CHOICES: usize = 128;

/// The replies that one HTTP request asks for: `n` for the first prompt, then `n` for the next.
pub struct Job {
    pub requests: Vec<Request>,
    /// The decoder for each request.
    pub choices: Vec<ChoiceDecoder>,
    pub stream: bool,
}

impl Job {
    /// The next turn of a conversation.
    pub fn chat(served: &ServedModel, mut conversation: Conversation, settings: &Settings) -> Result<Job> {
        let mut job = Job::empty(served, settings)?;
        let format = served.format()?;
        conversation.stop = settings.stop.clone();
        let (request, parser) = format.request(&conversation)?;
        let request = prepare(served, request, settings)?;
        for _ in 0..settings.n {
            let text = settings.configure(parser.text_stream(format.tokenizer()));
            job.choices.push(ChoiceDecoder::new(&request, Some(text), Some(parser.clone())));
        }
        job.requests.extend(copies(request, settings.n));
        Ok(job)
    }

    /// The continuations of some prompts, or with a suffix, fill-in-the-middle for each.
    pub fn completions(
        served: &ServedModel,
        prompts: Vec<Prompt>,
        suffix: Option<&str>,
        settings: &Settings,
    ) -> Result<Job> {
        if prompts.len() * settings.n > MAX_CHOICES {
            return Err(ApiError::field("prompt", format!("and `n` ask for more than {MAX_CHOICES} choices")));
        }
        let mut job = Job::empty(served, settings)?;
        let format = served.format.as_ref();
        let tokenizer = served.tokenizer().ok();
        let stop = [settings.stop.as_slice(), format.map_or(&[][..], |format| format.stop_strings())].concat();
        let mut echoed = 0;
        for prompt in prompts {
            let request = match (suffix, format) {
                (Some(suffix), _) => infill(served, &prompt, suffix)?,
                (None, Some(format)) => format.completion(served.tokens(&prompt)?),
                (None, None) => Request::new(served.tokens(&prompt)?),
            };
            // Each prompt is checked at once, so that a bad one saves tokenising the rest.
            let request = prepare(served, request, settings)?;
            echoed += if settings.echo { settings.n * request.prompt.len() } else { 0 };
            if echoed > served.max_listed_tokens() {
                let problem = format!("would give back more than {} tokens", served.max_listed_tokens());
                return Err(ApiError::field("echo", problem));
            }
            let echo =
                settings.echo.then(|| Echo::new(tokenizer, prompt, &request.prompt).map(Arc::new)).transpose()?;
            for _ in 0..settings.n {
                let text = tokenizer.map(|tokenizer| settings.configure(TextStream::new(tokenizer, &stop)));
                let text = text.map(|text| text.continuing(&request.prompt)).transpose()?;
                job.choices.push(ChoiceDecoder::new(&request, text, None).with_echo(echo.clone()));
            }
            job.requests.extend(copies(request, settings.n));
        }
        Ok(job)
    }

    fn empty(served: &ServedModel, settings: &Settings) -> Result<Job> {
        if !served.generates {
            return Err(ApiError::new(
                StatusCode::BAD_REQUEST,
                "this model is an encoder, and serves only /v1/embeddings",
            ));
        }
        Ok(Job { requests: Vec::new(), choices: Vec::new(), stream: settings.stream })
    }
}

fn prepare(served: &ServedModel, mut request: Request, settings: &Settings) -> Result<Request> {
    settings.apply(&mut request)?;
    request.check(served.vocabulary, served.context)?;
    Ok(request)
}

/// A request for each choice, with a seed of its own.
fn copies(request: Request, n: usize) -> impl Iterator<Item = Request> {
    (0u64..).zip(std::iter::repeat_n(request, n)).map(|(index, mut request)| {
        request.sampling.seed = request.sampling.seed.map(|seed| seed.wrapping_add(index << 32));
        request
    })
}

fn infill(served: &ServedModel, prompt: &Prompt, suffix: &str) -> Result<Request> {
    let Prompt::Text(prefix) = prompt else { return Err(ApiError::field("suffix", "needs a prompt that is text")) };
    served.format()?.infill(prefix, suffix).map_err(|error| match error {
        Error::Unsupported(cause) => ApiError::unsupported("suffix", format!("is not supported: {cause}")),
        error => error.into(),
    })
}
