//! The ways in which models mark their tool calls.

use serde_json::json;

use super::tags::{ARGS, CALL, CALL_ID, END_CALL, PYTHON_TAG, TOOL_CALLS};
use crate::{ChatOptions, ChatTemplate, Message};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum CallStyle {
    /// Each between tags: JSON as Qwen2 and Qwen3 write it, or XML as Qwen3.5 does.
    Tagged,
    /// JSON objects, after a marker or at the start of the reply, as in Llama 3.
    Bare,
    /// A marker and a JSON list, as in Mistral.
    List,
    /// A marker before each name and one before its arguments, as in later Mistral models.
    Named,
}

impl CallStyle {
    /// The style of a template, or `None` if it does not show tools to the model.
    pub fn of(template: &ChatTemplate) -> Option<CallStyle> {
        let parameters = json!({"type": "object", "properties": {}});
        let function = json!({"name": "probe_tool", "description": "", "parameters": parameters});
        let mut options = ChatOptions::default();
        options.variables.insert("tools".to_owned(), json!([{"type": "function", "function": function}]));
        template.render(&[Message::user("?")], &options).ok().filter(|text| text.contains("probe_tool"))?;
        let signs = [(CALL, CallStyle::Tagged), (ARGS, CallStyle::Named), (TOOL_CALLS, CallStyle::List)];
        Some(signs.into_iter().find(|(tag, _)| template.mentions(tag)).map_or(CallStyle::Bare, |(_, style)| style))
    }

    /// The tags of a call, in their order.
    pub fn tags(self) -> &'static [&'static str] {
        match self {
            CallStyle::Tagged => &[CALL, END_CALL],
            CallStyle::Bare => &[PYTHON_TAG],
            CallStyle::List | CallStyle::Named => &[TOOL_CALLS, CALL_ID, ARGS],
        }
    }

    pub fn opener(self) -> &'static str {
        self.tags()[0]
    }

    /// Whether JSON at the start of a reply may be a call even without the opener.
    pub fn may_be_unmarked(self) -> bool {
        matches!(self, CallStyle::Bare | CallStyle::List)
    }
}
