//! Turns what any API asks for, a conversation or prompts with their settings, into work for the engine.

use ferrofuse_lm::{Conversation, Error, Request, TextStream};

use super::Served;
use super::choice::Choice;
use super::error::{ApiError, Result};
use super::prompts::Prompt;
use super::settings::Settings;

/// The most replies that one request may ask for.
pub const MAX_CHOICES: usize = 128;

/// The replies that one HTTP request asks for: `n` for the first prompt, then `n` for the next.
pub struct Job {
    pub requests: Vec<Request>,
    /// What follows the tokens of each.
    pub choices: Vec<Choice>,
    pub stream: bool,
}

impl Job {
    /// The next turn of a conversation.
    pub fn chat(served: &Served, mut conversation: Conversation, settings: &Settings) -> Result<Job> {
        let (format, mut job) = (served.format()?, Job::empty(settings));
        conversation.stop = settings.stop.clone();
        let (request, parser) = format.request(&conversation)?;
        job.add(served, request, settings, |request| {
            let text = settings.adjust(parser.text_stream(format.tokenizer()));
            Ok(Choice::new(request, Some(text), Some(parser.clone())))
        })?;
        Ok(job)
    }

    /// The continuations of some prompts, or with a suffix what goes between each and that.
    pub fn completions(
        served: &Served,
        prompts: Vec<Prompt>,
        suffix: Option<&str>,
        settings: &Settings,
    ) -> Result<Job> {
        if prompts.len() * settings.n > MAX_CHOICES {
            return Err(ApiError::field("prompt", format!("and `n` ask for more than {MAX_CHOICES} choices")));
        }
        let (format, mut job) = (served.format.as_ref(), Job::empty(settings));
        let stop = [settings.stop.as_slice(), format.map_or(&[][..], |format| format.stop_strings())].concat();
        for prompt in prompts {
            let request = match (suffix, format) {
                (Some(suffix), _) => infill(served, &prompt, suffix)?,
                (None, Some(format)) => format.completion(served.tokens(&prompt)?),
                (None, None) => Request::new(served.tokens(&prompt)?),
            };
            job.add(served, request, settings, |request| {
                let text = format.map(|format| settings.adjust(TextStream::new(format.tokenizer(), &stop)));
                Ok(Choice::new(request, text.map(|text| text.continuing(&request.prompt)).transpose()?, None))
            })?;
        }
        Ok(job)
    }

    fn empty(settings: &Settings) -> Job {
        Job { requests: Vec::new(), choices: Vec::new(), stream: settings.stream }
    }

    /// Adds the choices for one prompt.
    fn add(
        &mut self,
        served: &Served,
        mut request: Request,
        settings: &Settings,
        choice: impl Fn(&Request) -> Result<Choice>,
    ) -> Result<()> {
        settings.apply(&mut request)?;
        request.check(served.vocabulary, served.context)?;
        for index in 0..settings.n as u64 {
            let mut request = request.clone();
            request.sampling.seed = request.sampling.seed.map(|seed| seed.wrapping_add(index << 32));
            self.choices.push(choice(&request)?);
            self.requests.push(request);
        }
        Ok(())
    }
}

fn infill(served: &Served, prompt: &Prompt, suffix: &str) -> Result<Request> {
    let Prompt::Text(prefix) = prompt else { return Err(ApiError::field("suffix", "needs a prompt that is text")) };
    served.format()?.infill(prefix, suffix).map_err(|error| match error {
        Error::Unsupported(cause) => ApiError::unsupported("suffix", format!("is not supported: {cause}")),
        error => error.into(),
    })
}
