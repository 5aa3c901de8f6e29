//! Offers a response's tools as plain functions, which is all that templates know, and remembers what each was.

use std::collections::{BTreeSet, HashMap};

use ferrofuse_lm::{Conversation, ToolChoice};
use serde_json::{Value, json};

use super::input::Item;
use crate::server::conversation;
use crate::server::error::{ApiError, Result};
use crate::server::fields::Fields;

/// A custom tool takes free text, which the model writes as this one argument.
pub const CUSTOM_PARAMETER: &str = "input";
/// Each tool in a namespace repeats its name.
const MAX_NAMESPACE_BYTES: usize = 256;

/// A tool as the client declared it.
#[derive(Clone)]
pub struct Tool {
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

/// The tools, by the names that the model knows.
#[derive(Default)]
pub struct Tools(HashMap<String, Tool>);

impl Tools {
    pub fn read(conversation: &mut Conversation, fields: &mut Fields, items: &[Item]) -> Result<Tools> {
        let mut tools = Tools::default();
        for (index, tool) in fields.optional::<Vec<Value>>("tools")?.iter().flatten().enumerate() {
            tools.add(conversation, &format!("tools[{index}]"), tool, None)?;
        }
        for item in items.iter().filter(|item| item.value["type"] == "additional_tools") {
            members(&item.value).try_for_each(|tool| tools.add(conversation, &item.name, tool, None))?;
        }
        if let Some(choice) = fields.optional("tool_choice")? {
            tools.read_choice(conversation, &choice)?;
        }
        conversation.single_call = fields.optional("parallel_tool_calls")? == Some(false);
        Ok(tools)
    }

    /// What a call is to. A model may name a function that it was not offered.
    pub fn called(&self, name: &str) -> Tool {
        self.0.get(name).cloned().unwrap_or_else(|| Tool { name: name.to_owned(), namespace: None, is_custom: false })
    }

    fn add(
        &mut self,
        conversation: &mut Conversation,
        field: &str,
        tool: &Value,
        namespace: Option<&str>,
    ) -> Result<()> {
        let name = || tool["name"].as_str().ok_or_else(|| ApiError::field(field, "must have a name"));
        let mut function = match tool["type"].as_str() {
            Some("function") => conversation::function(tool, &tool["parameters"]),
            Some("custom") => conversation::function(tool, &custom_parameters(&tool["format"])),
            Some("namespace") if namespace.is_none() => return self.add_namespace(conversation, field, tool),
            // The others are hosted, or built into OpenAI's models.
            Some(_) => {
                conversation::report_skipped_tool();
                return Ok(());
            }
            None => return Err(ApiError::field(field, "must have a type")),
        };
        let flat = flat_name(namespace, name()?);
        function["function"]["name"] = flat.as_str().into();
        conversation::add_tool(conversation, field, function)?;
        let name = name()?.to_owned();
        let namespace = namespace.map(str::to_owned);
        self.0.insert(flat, Tool { name, namespace, is_custom: tool["type"] == "custom" });
        Ok(())
    }

    fn add_namespace(&mut self, conversation: &mut Conversation, field: &str, namespace: &Value) -> Result<()> {
        let name = namespace["name"].as_str().filter(|name| name.len() <= MAX_NAMESPACE_BYTES);
        let name = name
            .ok_or_else(|| ApiError::field(field, format!("must have a name of up to {MAX_NAMESPACE_BYTES} bytes")))?;
        let first = conversation.tools.len();
        members(namespace).try_for_each(|member| self.add(conversation, field, member, Some(name)))?;
        // Templates have no place for what is said of all its tools, so the first of them says it.
        if let Some(about) = namespace["description"].as_str().filter(|about| !about.is_empty())
            && let Some(tool) = conversation.tools.get_mut(first)
            && let Value::String(own) = &mut tool["function"]["description"]
        {
            *own += &format!("\n\nAbout all {name} tools: {about}");
        }
        Ok(())
    }

    fn read_choice(&self, conversation: &mut Conversation, choice: &Value) -> Result<()> {
        let mut mode = choice;
        if choice["type"] == "allowed_tools" {
            let mut names = BTreeSet::new();
            members(choice).for_each(|tool| names.extend(self.names_for(tool)));
            conversation.allowed_tools = Some(names.into_iter().collect());
            mode = &choice["mode"];
        }
        conversation.tool_choice = match (mode.as_str(), self.names_for(choice).as_slice()) {
            (Some("auto"), _) => ToolChoice::Auto,
            (Some("none"), _) => ToolChoice::None,
            (Some("required"), _) => ToolChoice::Required,
            (_, [name]) => ToolChoice::Named(name.clone()),
            _ => {
                let problem = "must be auto, none, required, allowed_tools, or name a function or a custom tool";
                return Err(ApiError::field("tool_choice", problem));
            }
        };
        Ok(())
    }

    /// The model's names for what a tool choice refers to: a tool, a whole namespace, or nothing if it is hosted.
    fn names_for(&self, tool: &Value) -> Vec<String> {
        match (tool["type"].as_str(), tool["name"].as_str()) {
            (Some("function" | "custom"), Some(name)) => vec![flat_name(tool["namespace"].as_str(), name)],
            (Some("namespace"), Some(name)) => {
                let inside = self.0.iter().filter(|(_, tool)| tool.namespace.as_deref() == Some(name));
                inside.map(|(flat, _)| flat.clone()).collect()
            }
            _ => Vec::new(),
        }
    }
}

/// The name by which the model knows a tool.
pub fn flat_name(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.to_owned(), |namespace| format!("{}__{name}", namespace.trim_end_matches('_')))
}

fn members(object: &Value) -> impl Iterator<Item = &Value> {
    object["tools"].as_array().into_iter().flatten()
}

/// A grammar for the text is shown to the model, and not enforced.
fn custom_parameters(format: &Value) -> Value {
    let description = match (format["syntax"].as_str(), format["definition"].as_str()) {
        (Some(syntax), Some(grammar)) => format!("The tool's input, which follows this {syntax} grammar:\n{grammar}"),
        _ => "The tool's input, as plain text.".to_owned(),
    };
    let properties = json!({CUSTOM_PARAMETER: {"type": "string", "description": description}});
    json!({"type": "object", "properties": properties, "required": [CUSTOM_PARAMETER]})
}
