//! Reads the conversation of a request to the Messages API.

use ferrofuse_lm::{Conversation, ReasoningEffort, ToolChoice};
use serde::Deserialize;
use serde_json::Value;

use crate::server::content::{Content, text};
use crate::server::conversation::{self, History};
use crate::server::error::{ApiError, Result};
use crate::server::fields::{Fields, typed};

/// Claude Code starts its system prompt with such a line. It is not for the model, and differs in every request.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

#[derive(Deserialize)]
struct Turn {
    role: String,
    content: Value,
}

#[derive(Deserialize)]
struct ToolUse {
    id: String,
    name: String,
    #[serde(default)]
    input: Value,
}

#[derive(Deserialize)]
struct ToolResult {
    tool_use_id: String,
    #[serde(default)]
    content: Value,
    is_error: Option<bool>,
}

#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ToolChoiceField {
    Auto,
    Any,
    None,
    Tool { name: String },
}

pub fn read(fields: &mut Fields) -> Result<Conversation> {
    let mut conversation = Conversation::default();
    let mut history = History::default();
    let system = text("system", fields.optional("system")?.unwrap_or_default())?;
    let system = match system.strip_prefix(BILLING_HEADER) {
        Some(rest) => rest.split_once('\n').unwrap_or_default().1,
        None => &system,
    };
    if !system.is_empty() {
        history.add_text("system", system.to_owned());
    }
    let turns: Vec<Value> = fields.required("messages")?;
    conversation::check_not_empty("messages", &turns)?;
    for (index, turn) in turns.into_iter().enumerate() {
        let name = format!("messages[{index}]");
        add_turn(&mut history, &name, typed(&name, turn)?)?;
    }
    conversation.messages = history.into_messages("messages", fields)?;
    read_tools(&mut conversation, fields)?;
    read_output(&mut conversation, fields)?;
    conversation.continue_last_message = conversation::awaits_continuation(&conversation);
    Ok(conversation)
}

fn add_turn(history: &mut History, name: &str, Turn { role, content }: Turn) -> Result<()> {
    if !["user", "assistant", "system"].contains(&role.as_str()) {
        return Err(ApiError::field(name, "must have the role user, assistant or system"));
    }
    let Value::Array(blocks) = content else {
        history.add_text(&role, text(name, content)?);
        return Ok(());
    };
    let mut parts = Vec::new();
    for mut block in blocks {
        match block["type"].as_str() {
            Some("thinking") => history.add_reasoning(typed(name, block["thinking"].take())?),
            // No other model can read it.
            Some("redacted_thinking") => {}
            Some("tool_use") => {
                let call: ToolUse = typed(name, block)?;
                history.add_tool_call(call.id, call.name, call.input);
            }
            Some("tool_result") => {
                let result: ToolResult = typed(name, block)?;
                // Templates have no place for the flag.
                let prefix = if result.is_error == Some(true) { "Error: " } else { "" };
                history.add_tool_result(result.tool_use_id, Content::read(name, result.content)?.with_prefix(prefix));
            }
            _ => parts.push(block),
        }
    }
    if !parts.is_empty() {
        history.add_content(name, &role, Content::read(name, parts.into())?)?;
    }
    Ok(())
}

fn read_tools(conversation: &mut Conversation, fields: &mut Fields) -> Result<()> {
    for (index, tool) in fields.optional::<Vec<Value>>("tools")?.into_iter().flatten().enumerate() {
        // Tools of the other types are Anthropic's own, and come without a schema.
        if tool["type"].is_null() || tool["type"] == "custom" {
            let function = conversation::function(&tool, &tool["input_schema"]);
            conversation::add_tool(conversation, &format!("tools[{index}]"), function)?;
        } else {
            conversation::report_skipped_tool();
        }
    }
    conversation.single_call =
        fields.peek("tool_choice").is_some_and(|choice| choice["disable_parallel_tool_use"] == true);
    conversation.tool_choice = match fields.optional("tool_choice")? {
        None | Some(ToolChoiceField::Auto) => ToolChoice::Auto,
        Some(ToolChoiceField::Any) => ToolChoice::Required,
        Some(ToolChoiceField::None) => ToolChoice::None,
        Some(ToolChoiceField::Tool { name }) => ToolChoice::Named(name),
    };
    Ok(())
}

/// The reply's schema, and how much thinking comes before it.
fn read_output(conversation: &mut Conversation, fields: &mut Fields) -> Result<()> {
    let mut config = conversation::options("output_config", &["format", "effort", "task_budget"], fields)?;
    let format = config.remove("format").or(fields.optional("output_format")?);
    if let Some(format) = format {
        conversation.schema = conversation::format_schema("output_config.format", &format)?;
    }
    let effort = conversation::effort("output_config.effort", config.remove("effort").unwrap_or_default())?;
    // In this API a model thinks only when it is asked to.
    let is_asked = fields.peek("thinking").is_some();
    let by_budget = fields.peek("thinking").and_then(|thinking| thinking["budget_tokens"].as_u64()).map(effort_of);
    conversation::read_reasoning(conversation, fields)?;
    let unless_asked = (!is_asked).then_some(ReasoningEffort::None);
    conversation.reasoning_effort = conversation.reasoning_effort.or(effort).or(by_budget).or(unless_asked);
    Ok(())
}

fn effort_of(budget_tokens: u64) -> ReasoningEffort {
    match budget_tokens {
        ..4096 => ReasoningEffort::Low,
        4096..16_384 => ReasoningEffort::Medium,
        _ => ReasoningEffort::High,
    }
}
