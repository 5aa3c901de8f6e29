//! The functions that a reply may call, and which of them a model means by a name.

use std::sync::Arc;

use serde_json::Value;

use crate::Conversation;

/// What models put before a function's name, from the way in which they were shown functions in training.
const NAMESPACES: [&str; 4] = ["functions.", "tools.", "default_api.", "default_api:"];

/// The functions that a reply may call. Clones share them.
#[derive(Clone)]
pub struct Tools {
    functions: Arc<[Value]>,
    /// The answer may be a requested JSON value, which must not be mistaken for an unmarked call.
    has_schema: bool,
}

impl Tools {
    pub(in crate::chat) fn of(conversation: &Conversation) -> Tools {
        Tools { functions: conversation.callable().cloned().collect(), has_schema: conversation.schema.is_some() }
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.functions.is_empty()
    }

    /// The `name` and `parameters` of the function that a name stands for, even in quotes or after `functions.`.
    pub fn find(&self, name: &str) -> Option<&Value> {
        let named = |name: &str| self.functions.iter().find(|function| function["name"] == name);
        let unquoted = name.trim_matches(['"', '\'', ' ']);
        let bare = NAMESPACES.iter().find_map(|namespace| unquoted.strip_prefix(namespace)).unwrap_or(unquoted);
        named(name).or_else(|| named(bare))
    }

    /// Whether a call of this function is recognised even without its proper marker.
    ///
    /// No grammar constrains such a call, so it is not allowed for a strict function.
    pub fn allows_unmarked(&self, name: &str) -> bool {
        self.find(name).is_some_and(|function| self.may_be_unmarked(function))
    }

    pub(super) fn allows_any_unmarked(&self) -> bool {
        self.functions.iter().any(|function| self.may_be_unmarked(function))
    }

    fn may_be_unmarked(&self, function: &Value) -> bool {
        !self.has_schema && function["strict"] != true
    }
}
