//! Writes the grammar of a reply: its reasoning, then tool calls or a JSON value.

use serde_json::{Value, json};

use super::calls::{CALL, CallStyle, END_CALL};
use super::{Conversation, THINK, Thinking, ToolChoice};
use crate::{Error, Result};

/// The rules that a reply must follow, or `None` if it is free.
pub(super) fn of_reply(conversation: &Conversation, style: CallStyle, thinking: Thinking) -> Result<Option<String>> {
    let Conversation { tool_choice, schema, .. } = conversation;
    let mut functions: Vec<&Value> = conversation.offered().iter().map(|tool| &tool["function"]).collect();
    if let ToolChoice::Named(name) = tool_choice {
        functions.retain(|function| function["name"] == *name);
    }
    let is_forced = matches!(tool_choice, ToolChoice::Required | ToolChoice::Named(_));
    if is_forced && functions.is_empty() {
        return Err(Error::Invalid("the tool choice asks for a tool that is not among the tools".to_owned()));
    }
    if !is_forced && schema.is_none() && functions.iter().all(|function| function["strict"] != true) {
        return Ok(None);
    }

    let is_single = conversation.single_call || matches!(tool_choice, ToolChoice::Named(_));
    let mut rules = if functions.is_empty() { Vec::new() } else { call_rules(&functions, style, is_single)? };
    let answer = match schema {
        _ if is_forced => "calls".to_owned(),
        Some(schema) => {
            rules.push(format!("value: {}", json(schema)?));
            if functions.is_empty() { "value" } else { "calls | value" }.to_owned()
        }
        None if style.is_tagged() => {
            // Free text, which may hold the reasoning too, until a call opens.
            rules.push(format!("TEXT: /(?s:.*)/\nlead[lazy]: TEXT {}", json!(CALL)));
            rules.push("start: TEXT | lead rest_of_calls".to_owned());
            return Ok(Some(rules.join("\n")));
        }
        None => r"calls | /[^{\[\s](?s:.*)/".to_owned(),
    };
    rules.push(format!("answer: {answer}\nthought[lazy]: /(?s:.*)<\\/think>/"));
    rules.push(match thinking {
        Thinking::Never => "start: answer".to_owned(),
        Thinking::Maybe => format!(r#"start: ({} thought "\n\n")? answer"#, json!(THINK)),
        Thinking::Begun => r#"start: thought "\n\n" answer"#.to_owned(),
    });
    Ok(Some(rules.join("\n")))
}

/// The expression for the JSON values of a schema.
pub(super) fn json(schema: &Value) -> Result<String> {
    let mut schema = match schema {
        Value::Object(schema) => schema.clone(),
        _ => return Err(Error::Invalid("a JSON schema must be an object".to_owned())),
    };
    // Given the choice, a weak model writes white space for ever.
    let spacing = json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "});
    schema.insert("x-guidance".to_owned(), spacing);
    Ok(format!("%json {}", Value::Object(schema)))
}

/// The rules up to `calls`. Arguments are JSON in every style, since only then can their schema be enforced.
fn call_rules(functions: &[&Value], style: CallStyle, is_single: bool) -> Result<Vec<String>> {
    let key = if style == CallStyle::Bare { "parameters" } else { "arguments" };
    let (mut rules, mut choices) = (Vec::new(), Vec::new());
    for (index, function) in functions.iter().enumerate() {
        let mut schema = function["parameters"].as_object().cloned().unwrap_or_default();
        // A function takes no arguments but those that it names, unless it says so.
        if schema.is_empty() || schema.contains_key("properties") {
            schema.entry("additionalProperties").or_insert(false.into());
        }
        schema.entry("type").or_insert("object".into());
        rules.push(format!("arguments_{index}: {}", json(&schema.into())?));
        let opening = format!(r#"{{"name": {}, "{key}": "#, function["name"]);
        choices.push(format!(r#"{} arguments_{index} "}}""#, json!(opening)));
    }
    rules.push(format!("call: {}", choices.join(" | ")));
    let more = |separator: String| if is_single { String::new() } else { format!("({} call)*", json!(separator)) };
    rules.push(match style {
        CallStyle::Bare => "calls: call".to_owned(),
        CallStyle::List => format!(r#"calls: "[" call {} "]""#, more(", ".to_owned())),
        CallStyle::Tagged => {
            let (more, end) = (more(format!("\n{END_CALL}\n{CALL}\n")), json!(format!("\n{END_CALL}")));
            format!("calls: {} rest_of_calls\nrest_of_calls: \"\\n\" call {more} {end}", json!(CALL))
        }
    });
    Ok(rules)
}
