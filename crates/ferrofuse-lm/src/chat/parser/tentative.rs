//! Tentative calls: those within reasoning. A model may only be thinking about them, or it may have forgotten to close
//! its reasoning.
//!
//! They count if the reply ends with them, or with the closing tag after them. Until then they are held back.

use serde_json::{Map, Value};

use super::ReplyPart;

#[derive(Clone)]
pub(super) struct TentativeCalls {
    /// The reply from the first call on, which is parsed again as reasoning if the calls are rejected.
    pub text: String,
    /// Whether the tag that closes the reasoning has followed them.
    pub is_closed: bool,
    /// The name and the arguments of each.
    calls: Vec<(String, String)>,
}

impl TentativeCalls {
    pub fn new(text: String) -> TentativeCalls {
        TentativeCalls { text, is_closed: false, calls: Vec::new() }
    }

    pub fn add(&mut self, part: ReplyPart) {
        match (part, self.calls.last_mut()) {
            (ReplyPart::Call(name), _) => self.calls.push((name, String::new())),
            (ReplyPart::Arguments(more), Some((_, arguments))) => *arguments += &more,
            _ => {}
        }
    }

    /// The first `limit` calls, if all are whole.
    pub fn confirmed(&self, limit: usize) -> Option<Vec<ReplyPart>> {
        let is_whole =
            |(_, arguments): &(String, String)| serde_json::from_str::<Map<String, Value>>(arguments).is_ok();
        let parts = |(name, arguments): (String, String)| [ReplyPart::Call(name), ReplyPart::Arguments(arguments)];
        self.calls.iter().all(is_whole).then(|| self.calls.iter().take(limit).cloned().flat_map(parts).collect())
    }
}
