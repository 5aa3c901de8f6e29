//! The turns of a conversation.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::Image;

/// The names that clients and templates have for a turn's reasoning.
const REASONING_FIELDS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];

/// One turn of a conversation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Message {
    /// Who speaks: `system`, `user`, `assistant` or `tool`.
    pub role: String,
    /// What is said.
    pub content: String,
    /// What is shown, each image with the number of bytes of `content` that come before it. These are not serialised.
    #[serde(skip)]
    pub images: Vec<(usize, Image)>,
    /// Whatever else the template may read, such as `tool_calls` or `reasoning_content`.
    #[serde(flatten)]
    pub extra: Map<String, Value>,
}

impl Message {
    /// A turn of any role.
    pub fn new(role: impl Into<String>, content: impl Into<String>) -> Message {
        Message { role: role.into(), content: content.into(), images: Vec::new(), extra: Map::new() }
    }

    /// Instructions for the model.
    pub fn system(content: impl Into<String>) -> Message {
        Message::new("system", content)
    }

    /// A turn of the user.
    pub fn user(content: impl Into<String>) -> Message {
        Message::new("user", content)
    }

    /// A turn of the model.
    pub fn assistant(content: impl Into<String>) -> Message {
        Message::new("assistant", content)
    }

    /// The same turn with one more image, before its text.
    #[must_use]
    pub fn with_image(mut self, image: Image) -> Message {
        self.images.insert(self.images.partition_point(|(offset, _)| *offset == 0), (0, image));
        self
    }

    /// The images of some turns, in their order.
    pub(crate) fn all_images(messages: &[Message]) -> Vec<Image> {
        messages.iter().flat_map(|message| &message.images).map(|(_, image)| image.clone()).collect()
    }

    /// Adds the text and the images of another turn to this one's.
    pub(crate) fn append(&mut self, other: &Message) {
        self.images.extend(
            other.images.iter().map(|(offset, image)| (offset.saturating_add(self.content.len()), image.clone())),
        );
        self.content += &other.content;
    }

    /// The turn's reasoning, from `reasoning_content`, `thinking` or `reasoning`.
    pub fn reasoning(&self) -> Option<&str> {
        REASONING_FIELDS.iter().filter_map(|&field| self.extra.get(field)?.as_str()).find(|text| !text.is_empty())
    }

    pub(crate) fn set_reasoning(&mut self, reasoning: String) {
        self.extra.retain(|field, _| !REASONING_FIELDS.contains(&field.as_str()));
        self.extra.insert(REASONING_FIELDS[0].to_owned(), reasoning.into());
    }

    /// The turn's `tool_calls`.
    pub(crate) fn calls(&self) -> &[Value] {
        self.extra.get("tool_calls").and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    /// What a template sees. As in transformers, that has the reasoning under both of the names that templates read.
    pub(super) fn for_template(&self) -> Value {
        let mut fields = json!(self);
        if let Some(reasoning) = self.reasoning() {
            REASONING_FIELDS[..2].iter().for_each(|&field| fields[field] = reasoning.into());
        }
        if !self.images.is_empty() {
            fields["content"] = self.parts().into();
        }
        fields
    }

    /// The content as a list of texts and images.
    fn parts(&self) -> Vec<Value> {
        let text = |text: &str| (!text.is_empty()).then(|| json!({"type": "text", "text": text}));
        let (mut parts, mut start) = (Vec::new(), 0);
        for (offset, _) in &self.images {
            let end = self.content.floor_char_boundary(*offset).max(start);
            parts.extend(text(&self.content[start..end]));
            parts.push(json!({"type": "image"}));
            start = end;
        }
        parts.extend(text(&self.content[start..]));
        parts
    }
}
