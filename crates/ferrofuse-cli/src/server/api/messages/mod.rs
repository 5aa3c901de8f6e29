//! Anthropic's Messages API.

mod input;
mod output;

use serde_json::{Value, json};

use self::output::Writer;
use crate::server::ServedModel;
use crate::server::body::RequestParser;
use crate::server::error::Result;
use crate::server::fields::{Fields, SpecialFields};
use crate::server::lazy_json::LazyJson;
use crate::server::request::Job;
use crate::server::respond::Generation;
use crate::server::settings::{Settings, salt};

pub const PATH: &str = "/v1/messages";
pub const PARSER: RequestParser<Generation> =
    RequestParser { special: SpecialFields { prompts: None, kept: &["metadata"] }, read };
pub const COUNT_TOKENS: RequestParser<LazyJson> = RequestParser { special: SpecialFields::NONE, read: count_tokens };

fn read(served: &ServedModel, mut fields: Fields) -> Result<Generation> {
    let mut settings = Settings::read(&mut fields, None)?;
    let metadata: Value = fields.optional("metadata")?.unwrap_or_default();
    if !metadata["user_id"].is_null() {
        settings.cache_salt += &salt("metadata.user_id", &metadata["user_id"])?;
    }
    let conversation = input::read(&mut fields)?;
    fields.finish()?;
    Ok(Generation { job: Job::chat(served, conversation, &settings)?, writer: Box::new(Writer::new(&served.name)) })
}

fn count_tokens(served: &ServedModel, mut fields: Fields) -> Result<LazyJson> {
    // Some clients send the whole request that they mean to make.
    Settings::read(&mut fields, None)?;
    let conversation = input::read(&mut fields)?;
    fields.finish()?;
    Ok(LazyJson::Value(json!({"input_tokens": served.format()?.prompt(&conversation)?.len()})))
}
