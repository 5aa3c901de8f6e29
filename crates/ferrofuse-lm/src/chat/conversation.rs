//! What a model is asked in a chat.

use serde_json::{Map, Value};

use crate::{Error, Message, ReasoningEffort, Result};

/// Whether the reply calls tools.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The model decides.
    #[default]
    Auto,
    /// It calls none.
    None,
    /// It calls at least one.
    Required,
    /// It calls this one, once.
    Named(String),
}

/// A chat request: the messages, the tools, and the form of the reply.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Conversation {
    /// The turns so far. The arguments in `tool_calls` are objects, or else the text that the model wrote.
    pub messages: Vec<Message>,
    /// The functions that may be called, each as `{"type": "function", "function": {"name": .., "parameters": ..}}`.
    pub tools: Vec<Value>,
    /// Whether the reply may or must call them.
    pub tool_choice: ToolChoice,
    /// Only these may be called, though the model is shown all. The prompt then stays the same from turn to turn.
    pub allowed_tools: Option<Vec<String>>,
    /// Allows one call at most.
    pub single_call: bool,
    /// The JSON schema of a reply that is not a tool call.
    pub schema: Option<Value>,
    /// The reply ends before the first of these in its content.
    pub stop: Vec<String>,
    /// How long the model is to think; by default the template decides.
    pub reasoning_effort: Option<ReasoningEffort>,
    /// Continues the last message, which must be the assistant's, instead of opening a new turn: its content, or else
    /// its reasoning.
    pub continue_last_message: bool,
    /// Further variables for the template, such as `enable_thinking`. They override `reasoning_effort`.
    pub variables: Map<String, Value>,
}

impl Conversation {
    /// A conversation of these turns, with no tools and a free-form reply.
    pub fn new(messages: Vec<Message>) -> Conversation {
        Conversation { messages, ..Conversation::default() }
    }

    /// Sets [`tools`](field@Self::tools).
    #[must_use]
    pub fn tools(self, tools: Vec<Value>) -> Conversation {
        Conversation { tools, ..self }
    }

    /// Sets [`tool_choice`](field@Self::tool_choice).
    #[must_use]
    pub fn tool_choice(self, tool_choice: ToolChoice) -> Conversation {
        Conversation { tool_choice, ..self }
    }

    /// Sets [`allowed_tools`](field@Self::allowed_tools).
    #[must_use]
    pub fn allowed_tools(self, allowed_tools: impl Into<Option<Vec<String>>>) -> Conversation {
        Conversation { allowed_tools: allowed_tools.into(), ..self }
    }

    /// Sets [`single_call`](field@Self::single_call).
    #[must_use]
    pub fn single_call(self, single_call: bool) -> Conversation {
        Conversation { single_call, ..self }
    }

    /// Sets [`schema`](field@Self::schema).
    #[must_use]
    pub fn schema(self, schema: impl Into<Option<Value>>) -> Conversation {
        Conversation { schema: schema.into(), ..self }
    }

    /// Sets [`stop`](field@Self::stop).
    #[must_use]
    pub fn stop(self, stop: Vec<String>) -> Conversation {
        Conversation { stop, ..self }
    }

    /// Sets [`reasoning_effort`](field@Self::reasoning_effort).
    #[must_use]
    pub fn reasoning_effort(self, reasoning_effort: impl Into<Option<ReasoningEffort>>) -> Conversation {
        Conversation { reasoning_effort: reasoning_effort.into(), ..self }
    }

    /// Sets [`continue_last_message`](field@Self::continue_last_message).
    #[must_use]
    pub fn continue_last_message(self, continue_last_message: bool) -> Conversation {
        Conversation { continue_last_message, ..self }
    }

    /// Adds one of the template's [`variables`](field@Self::variables), such as `enable_thinking`.
    #[must_use]
    pub fn variable(mut self, name: impl Into<String>, value: impl Into<Value>) -> Conversation {
        self.variables.insert(name.into(), value.into());
        self
    }

    /// The tools that the model is shown.
    pub(super) fn offered(&self) -> &[Value] {
        if self.tool_choice == ToolChoice::None { &[] } else { &self.tools }
    }

    /// The functions among them that it may call.
    pub(super) fn callable(&self) -> impl Iterator<Item = &Value> {
        self.offered().iter().map(|tool| &tool["function"]).filter(|function| {
            let is_it = |name: &String| function["name"] == *name;
            let is_chosen = if let ToolChoice::Named(name) = &self.tool_choice { is_it(name) } else { true };
            is_chosen && self.allowed_tools.as_ref().is_none_or(|allowed| allowed.iter().any(is_it))
        })
    }

    /// Fails if the choice of tools names one that is not there.
    pub(super) fn check_tools(&self) -> Result<()> {
        let is_unknown = |name: &&String| self.tools.iter().all(|tool| tool["function"]["name"] != **name);
        if let Some(name) = self.allowed_tools.iter().flatten().find(is_unknown) {
            return Err(Error::Invalid(format!("the allowed tool `{name}` is not among the tools")));
        }
        if self.must_call() && self.callable().next().is_none() {
            return Err(Error::Invalid("the tool choice asks for a tool that is not among the tools".to_owned()));
        }
        Ok(())
    }

    pub(super) fn must_call(&self) -> bool {
        matches!(self.tool_choice, ToolChoice::Required | ToolChoice::Named(_))
    }

    pub(super) fn allows_one_call(&self) -> bool {
        self.single_call || matches!(self.tool_choice, ToolChoice::Named(_))
    }

    pub(super) fn allows_prose(&self) -> bool {
        !self.must_call() && self.schema.is_none()
    }
}
