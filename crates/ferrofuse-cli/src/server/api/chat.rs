//! Reads a request to OpenAI's chat completions.

use ferrofuse_lm::{Conversation, ToolChoice};
use serde_json::{Map, Value, json};

use super::choices::{Api, Writer};
use crate::server::ServedModel;
use crate::server::body::RequestParser;
use crate::server::compatibility::is_neutral;
use crate::server::conversation::{self, check_keys, check_size, format_schema};
use crate::server::error::{ApiError, Result};
use crate::server::fields::{Fields, SpecialFields};
use crate::server::request::Job;
use crate::server::respond::Generation;
use crate::server::settings::Settings;

pub const PARSER: RequestParser<Generation> = RequestParser { special: SpecialFields::NONE, read };

fn read(served: &ServedModel, mut fields: Fields) -> Result<Generation> {
    let mut settings = Settings::read(&mut fields, None)?;
    settings.logprobs = match (fields.flag("logprobs")?, fields.within("top_logprobs", 0..=20)?.unwrap_or(0)) {
        (false, 1..) => return Err(ApiError::field("top_logprobs", "needs `logprobs` to be true")),
        (wanted, count) => wanted.then_some(count),
    };
    let writer = Writer::read(Api::Chat, served, &mut fields, &mut settings)?;
    let conversation = read_conversation(&mut fields)?;
    fields.finish()?;
    Ok(Generation { job: Job::chat(served, conversation, &settings)?, writer: Box::new(writer) })
}

pub fn read_conversation(fields: &mut Fields) -> Result<Conversation> {
    let mut conversation = Conversation::default();
    let messages: Vec<Map<String, Value>> = fields.required("messages")?;
    conversation::check_not_empty("messages", &messages)?;
    for (index, entry) in messages.into_iter().enumerate() {
        conversation.messages.push(conversation::message(&format!("messages[{index}]"), entry, fields)?);
    }
    conversation::order_results(&mut conversation.messages);
    // The template writes them, so vLLM's default for a chat is false.
    fields.flag("add_special_tokens")?;
    for (index, tool) in fields.optional::<Vec<Value>>("tools")?.into_iter().flatten().enumerate() {
        conversation::add_tool(&mut conversation, &format!("tools[{index}]"), tool)?;
    }
    if let Some(choice) = fields.optional("tool_choice")? {
        read_tool_choice(&mut conversation, &choice)?;
    }
    conversation.single_call = fields.optional("parallel_tool_calls")? == Some(false);
    conversation.schema = schema(fields)?;
    conversation.continue_last_message = continues(fields, conversation::awaits_continuation(&conversation))?;
    conversation::read_reasoning(&mut conversation, fields)?;
    Ok(conversation)
}

/// A last reply is continued, as in llama.cpp and Ollama, unless vLLM's two fields say otherwise.
fn continues(fields: &mut Fields, by_default: bool) -> Result<bool> {
    match (fields.optional("continue_final_message")?, fields.optional("add_generation_prompt")?) {
        (Some(true), Some(true)) => Err(ApiError::field("continue_final_message", "excludes `add_generation_prompt`")),
        (Some(true), _) => Ok(true),
        (None, None | Some(false)) if by_default => Ok(true),
        (_, Some(false)) => {
            Err(ApiError::unsupported("add_generation_prompt", "can be false only to continue a reply"))
        }
        _ => Ok(false),
    }
}

fn read_tool_choice(conversation: &mut Conversation, choice: &Value) -> Result<()> {
    let name = |tool: &Value| tool["function"]["name"].as_str().map(str::to_owned);
    let wrong = || ApiError::field("tool_choice", "must be auto, none, required, a named function or allowed_tools");
    let mut mode = choice;
    if choice["type"] == "allowed_tools" {
        let names = choice["allowed_tools"]["tools"].as_array().and_then(|tools| tools.iter().map(name).collect());
        conversation.allowed_tools = Some(names.ok_or_else(wrong)?);
        mode = &choice["allowed_tools"]["mode"];
    }
    conversation.tool_choice = match mode.as_str() {
        Some("auto") => ToolChoice::Auto,
        Some("none") => ToolChoice::None,
        // The second is Mistral's name.
        Some("required" | "any") => ToolChoice::Required,
        _ => ToolChoice::Named(name(choice).ok_or_else(wrong)?),
    };
    Ok(())
}

/// The schema of the reply, where OpenAI, llama.cpp, vLLM or Ollama expects it.
fn schema(fields: &mut Fields) -> Result<Option<Value>> {
    let mut schema = fields.optional("response_format")?.map_or(Ok(None), response_format)?;
    for name in ["json_schema", "guided_json", "structured_outputs", "format"] {
        let Some(mut given) = fields.optional::<Value>(name)?.filter(|given| !is_neutral(name, given)) else {
            continue;
        };
        if name == "structured_outputs" {
            check_keys(name, &given, &["json"])?;
            given = given["json"].take();
        }
        check_size(name, &given)?;
        if schema.replace(if given == "json" { json!({"type": "object"}) } else { given }).is_some() {
            return Err(ApiError::field(name, "cannot go with another schema for the reply"));
        }
    }
    Ok(schema)
}

fn response_format(mut format: Value) -> Result<Option<Value>> {
    let name = "response_format";
    if format["type"] == "json_schema" && !format["json_schema"].is_null() {
        check_keys(name, &format, &["type", "json_schema"])?;
        check_keys(
            "response_format.json_schema",
            &format["json_schema"],
            &["name", "description", "strict", "schema"],
        )?;
        format = json!({"type": "json_schema", "schema": format["json_schema"]["schema"]});
    }
    format_schema(name, &format)
}
