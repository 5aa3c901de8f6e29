//! Anthropic's Messages API.

mod input;
mod output;

use serde_json::{Value, json};

use self::output::Writer;
use crate::server::Served;
use crate::server::body::Reader;
use crate::server::error::Result;
use crate::server::fields::{Fields, Layout};
use crate::server::lazy_json::LazyJson;
use crate::server::request::Job;
use crate::server::settings::{Settings, salt};

pub const PATH: &str = "/v1/messages";
pub const READER: Reader<(Job, Writer)> = Reader { layout: Layout { prompts: None, kept: &["metadata"] }, read };
pub const COUNT_TOKENS: Reader<LazyJson> = Reader { layout: Layout::PLAIN, read: count_tokens };

fn read(served: &Served, mut fields: Fields) -> Result<(Job, Writer)> {
    let mut settings = Settings::read(&mut fields, None)?;
    let metadata: Value = fields.optional("metadata")?.unwrap_or_default();
    if !metadata["user_id"].is_null() {
        settings.cache_salt += &salt("metadata.user_id", &metadata["user_id"])?;
    }
    let conversation = input::read(&mut fields)?;
    fields.finish()?;
    Ok((Job::chat(served, conversation, &settings)?, Writer::new(&served.name)))
}

fn count_tokens(served: &Served, mut fields: Fields) -> Result<LazyJson> {
    // Some clients send the whole request that they mean to make.
    Settings::read(&mut fields, None)?;
    let conversation = input::read(&mut fields)?;
    fields.finish()?;
    Ok(LazyJson::Value(json!({"input_tokens": served.format()?.prompt(&conversation)?.len()})))
}
