//! Reads a request to OpenAI's completions.

use super::choices::{Api, Writer};
use crate::server::Served;
use crate::server::body::Reader;
use crate::server::error::{ApiError, Result};
use crate::server::fields::{Fields, Layout};
use crate::server::request::Job;
use crate::server::settings::Settings;

/// What this API gives unless told otherwise.
const DEFAULT_MAX_TOKENS: usize = 16;

pub const READER: Reader<(Job, Writer)> = Reader { layout: Layout { prompts: Some("prompt"), kept: &[] }, read };

fn read(served: &Served, mut fields: Fields) -> Result<(Job, Writer)> {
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
    Ok((Job::completions(served, prompts, suffix.as_deref(), &settings)?, writer))
}
