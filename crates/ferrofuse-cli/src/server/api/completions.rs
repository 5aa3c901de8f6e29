//! Reads a request to OpenAI's completions.

use super::choices::{Api, Writer};
use crate::server::ServedModel;
use crate::server::body::RequestParser;
use crate::server::error::{ApiError, Result};
use crate::server::fields::{Fields, SpecialFields};
use crate::server::request::Job;
use crate::server::respond::Generation;
use crate::server::settings::Settings;

/// What this API gives unless told otherwise.
const DEFAULT_MAX_TOKENS: usize = 16;

pub const PARSER: RequestParser<Generation> =
    RequestParser { special: SpecialFields { prompts: Some("prompt"), kept: &[] }, read };

fn read(served: &ServedModel, mut fields: Fields) -> Result<Generation> {
    let mut settings = Settings::read(&mut fields, Some(DEFAULT_MAX_TOKENS))?;
    settings.logprobs = fields.within("logprobs", 0..=20)?;
    settings.echo = fields.flag("echo")?;
    let writer = Writer::read(Api::Completions, served, &mut fields, &mut settings)?;
    let prompts = fields.prompts()?;
    let suffix = fields.optional::<String>("suffix")?.filter(|suffix| !suffix.is_empty());
    if settings.echo && suffix.is_some() {
        return Err(ApiError::field("echo", "cannot go with `suffix`"));
    }
    fields.finish()?;
    let job = Job::completions(served, prompts, suffix.as_deref(), &settings)?;
    Ok(Generation { job, writer: Box::new(writer) })
}
