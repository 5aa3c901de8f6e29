//! OpenAI's Responses API.

mod input;
mod item;
mod output;
mod store;
mod tools;

use ferrofuse_lm::Conversation;
use serde_json::{Value, json};

use self::output::Writer;
use self::store::PendingRecord;
pub use self::store::Store;
use self::tools::Tools;
use crate::server::ServedModel;
use crate::server::body::RequestParser;
use crate::server::conversation::{self, History};
use crate::server::error::{ApiError, Result};
use crate::server::fields::{Fields, SpecialFields};
use crate::server::ids::{random_id, unix_time};
use crate::server::lazy_json::shortest;
use crate::server::request::Job;
use crate::server::respond::Generation;
use crate::server::settings::Settings;

pub const PARSER: RequestParser<Generation> =
    RequestParser { special: SpecialFields { prompts: None, kept: &["metadata", "store"] }, read };

fn read(served: &ServedModel, mut fields: Fields) -> Result<Generation> {
    let mut response = initial_response(served, &fields);
    let settings = Settings::read(&mut fields, None)?;
    let mut conversation = Conversation::default();
    let mut history = History::default();
    if let Some(instructions) = fields.optional::<String>("instructions")?.filter(|text| !text.is_empty()) {
        history.add_text("system", instructions);
    }
    let items = input::items(served, &mut fields)?;
    let is_stored = fields.optional("store")? != Some(false);
    let pending = is_stored.then(|| PendingRecord::new(served.store.clone(), &items));
    let tools = Tools::read(&mut conversation, &mut fields, &items)?;
    input::add_to_history(&mut history, items)?;
    conversation.messages = history.into_messages("input", &mut fields)?;
    let text = conversation::options("text", &["format", "verbosity"], &mut fields)?;
    if let Some(format) = text.get("format") {
        conversation.schema = conversation::format_schema("text.format", format)?;
    }
    conversation::read_reasoning(&mut conversation, &mut fields)?;
    let encodes_reasoning = read_include(&mut fields)? || !is_stored;
    // It has no option that applies here.
    fields.optional::<Value>("stream_options")?;
    fields.finish()?;

    let job = Job::chat(served, conversation, &settings)?;
    let sampling = &job.requests[0].sampling;
    response["temperature"] = shortest(sampling.temperature);
    response["top_p"] = shortest(sampling.top_p);
    response["max_output_tokens"] = settings.max_tokens.into();
    Ok(Generation { job, writer: Box::new(Writer::new(response, tools, encodes_reasoning, pending)) })
}

/// The response before it has any output. It repeats most of the request.
fn initial_response(served: &ServedModel, fields: &Fields) -> Value {
    let mut response = json!({
        "id": format!("resp_{}", random_id()),
        "object": "response",
        "created_at": unix_time(),
        "completed_at": null,
        "status": "in_progress",
        "model": served.name,
        "output": [],
        "usage": null,
        "error": null,
        "incomplete_details": null,
        "background": false,
        "truncation": "disabled",
    });
    let repeated = [
        ("instructions", Value::Null),
        ("previous_response_id", Value::Null),
        ("tools", json!([])),
        ("tool_choice", json!("auto")),
        ("parallel_tool_calls", json!(true)),
        ("text", json!({"format": {"type": "text"}})),
        ("reasoning", Value::Null),
        ("metadata", json!({})),
        ("store", json!(true)),
    ];
    for (name, default) in repeated {
        response[name] = fields.peek(name).cloned().unwrap_or(default);
    }
    response
}

/// Whether reasoning is to come as `encrypted_content` too. The rest of what can be included is about hosted tools.
fn read_include(fields: &mut Fields) -> Result<bool> {
    let included: Vec<String> = fields.optional("include")?.unwrap_or_default();
    if included.iter().any(|name| name == "message.output_text.logprobs") {
        return Err(ApiError::unsupported("include", "asks for log-probabilities, which only chat completions give"));
    }
    Ok(included.iter().any(|name| name == "reasoning.encrypted_content"))
}
