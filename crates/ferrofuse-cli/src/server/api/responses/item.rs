//! Writes the blocks of a reply as output items.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::tools::{CUSTOM_PARAMETER, Tools};
use crate::server::events::{Block, Kind};

/// Tells our `encrypted_content`, which is only encoded, from that of OpenAI's models.
const SEAL: &str = "ferrofuse:";

pub struct ItemWriter {
    pub tools: Tools,
    /// Whether reasoning comes as `encrypted_content` too, which is all that some clients send back.
    pub seals_reasoning: bool,
    pub response_id: String,
}

impl ItemWriter {
    /// It holds the response's id and the item's place, by which the store finds it.
    pub fn id(&self, index: usize, kind: &Kind) -> String {
        let prefix = match kind {
            Kind::Reasoning => "rs",
            Kind::Content => "msg",
            Kind::Call(_) if self.is_custom(kind) => "ctc",
            Kind::Call(_) => "fc",
        };
        format!("{prefix}_{}_{index}", self.response_id.trim_start_matches("resp_"))
    }

    pub fn is_custom(&self, kind: &Kind) -> bool {
        matches!(kind, Kind::Call(call) if self.tools.called(&call.name).is_custom)
    }

    pub fn item(&self, index: usize, Block { kind, text }: &Block, status: &str) -> Value {
        let content: Vec<Value> = part(kind, text).into_iter().filter(|_| !text.is_empty()).collect();
        let mut item = match kind {
            Kind::Reasoning => {
                let sealed = (self.seals_reasoning && !text.is_empty()).then(|| seal(text));
                json!({"type": "reasoning", "summary": [], "content": content, "encrypted_content": sealed})
            }
            Kind::Content => json!({"type": "message", "role": "assistant", "content": content}),
            Kind::Call(call) => {
                let tool = self.tools.called(&call.name);
                let mut item = match tool.is_custom {
                    true => json!({"type": "custom_tool_call", "input": custom_input(text)}),
                    false => json!({"type": "function_call", "arguments": text}),
                };
                (item["call_id"], item["name"]) = (call.id.as_str().into(), tool.name.into());
                if let Some(namespace) = tool.namespace {
                    item["namespace"] = namespace.into();
                }
                item
            }
        };
        (item["id"], item["status"]) = (self.id(index, kind).into(), status.into());
        item
    }
}

/// The one part of an item's content. A call has none.
pub fn part(kind: &Kind, text: &str) -> Option<Value> {
    match kind {
        Kind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
        Kind::Content => Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})),
        Kind::Call(_) => None,
    }
}

/// The text for a custom tool. If the model has written something else than its one argument, the tool gets all that.
pub fn custom_input(arguments: &str) -> String {
    let parsed: Value = serde_json::from_str(arguments).unwrap_or_default();
    parsed[CUSTOM_PARAMETER].as_str().unwrap_or(arguments).to_owned()
}

fn seal(reasoning: &str) -> String {
    format!("{SEAL}{}", BASE64_STANDARD.encode(reasoning))
}

pub fn unseal(sealed: &str) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(sealed.strip_prefix(SEAL)?).ok()?).ok()
}
