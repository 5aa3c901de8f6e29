//! Writes the blocks of a reply as output items.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::tools::{CUSTOM_PARAMETER, Tools};
use crate::server::events::{Block, BlockKind};

/// Tells our `encrypted_content`, which is only encoded, from that of OpenAI's models.
const ENCODED_PREFIX: &str = "ferrofuse:";

pub struct ItemWriter {
    pub tools: Tools,
    /// Whether reasoning comes as `encrypted_content` too, which is all that some clients send back.
    pub encodes_reasoning: bool,
    pub response_id: String,
}

impl ItemWriter {
    /// It holds the response's id and the item's index, by which the store finds it.
    pub fn id(&self, index: usize, kind: &BlockKind) -> String {
        let prefix = match kind {
            BlockKind::Reasoning => "rs",
            BlockKind::Content => "msg",
            BlockKind::Call(_) if self.is_custom(kind) => "ctc",
            BlockKind::Call(_) => "fc",
        };
        format!("{prefix}_{}_{index}", self.response_id.trim_start_matches("resp_"))
    }

    pub fn is_custom(&self, kind: &BlockKind) -> bool {
        matches!(kind, BlockKind::Call(call) if self.tools.called(&call.name).is_custom)
    }

    pub fn item(&self, index: usize, Block { kind, text }: &Block, status: &str) -> Value {
        let content: Vec<Value> = part(kind, text).into_iter().filter(|_| !text.is_empty()).collect();
        let mut item = match kind {
            BlockKind::Reasoning => {
                let encoded = (self.encodes_reasoning && !text.is_empty()).then(|| encode_reasoning(text));
                json!({"type": "reasoning", "summary": [], "content": content, "encrypted_content": encoded})
            }
            BlockKind::Content => json!({"type": "message", "role": "assistant", "content": content}),
            BlockKind::Call(call) => {
                let tool = self.tools.called(&call.name);
                let mut item = match tool.is_custom {
                    true => json!({"type": "custom_tool_call", "input": custom_input(text)}),
                    false => json!({"type": "function_call", "arguments": text}),
                };
                item["call_id"] = call.id.as_str().into();
                item["name"] = tool.name.into();
                if let Some(namespace) = tool.namespace {
                    item["namespace"] = namespace.into();
                }
                item
            }
        };
        item["id"] = self.id(index, kind).into();
        item["status"] = status.into();
        item
    }
}

/// The one part of an item's content. A call has none.
pub fn part(kind: &BlockKind, text: &str) -> Option<Value> {
    match kind {
        BlockKind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
        BlockKind::Content => Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})),
        BlockKind::Call(_) => None,
    }
}

/// The text for a custom tool. If the model has written something else than its one argument, the tool gets all that.
pub fn custom_input(arguments: &str) -> String {
    let parsed: Value = serde_json::from_str(arguments).unwrap_or_default();
    parsed[CUSTOM_PARAMETER].as_str().unwrap_or(arguments).to_owned()
}

fn encode_reasoning(reasoning: &str) -> String {
    format!("{ENCODED_PREFIX}{}", BASE64_STANDARD.encode(reasoning))
}

pub fn decode_reasoning(encoded: &str) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(encoded.strip_prefix(ENCODED_PREFIX)?).ok()?).ok()
}
