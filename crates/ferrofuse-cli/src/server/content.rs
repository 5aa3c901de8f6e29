//! Reads the content of a message in any API's shape: a string, or a list of texts and images.

use base64::Engine;
use base64::engine::general_purpose::STANDARD_PAD_INDIFFERENT;
use ferrofuse_lm::Image;
use serde_json::Value;

use super::error::{ApiError, Result};

/// A text, and its images with the number of its bytes before each.
#[derive(Default)]
pub struct Content {
    pub text: String,
    pub images: Vec<(usize, Image)>,
}

impl Content {
    /// Texts that follow each other get a line end between them. `name` is what an error calls the message.
    pub fn read(name: &str, content: Value) -> Result<Content> {
        let parts = match content {
            Value::Null => Vec::new(),
            Value::String(text) => return Ok(text.into()),
            Value::Array(parts) => parts,
            _ => return Err(ApiError::field(name, "must have a content that is a string or a list of parts")),
        };
        let mut content = Content::default();
        let mut follows_text = false;
        for part in &parts {
            if is_image(part) {
                content.images.push((content.text.len(), image(name, part)?));
            } else {
                content.text += if follows_text { "\n" } else { "" };
                content.text += text_of(name, part)?;
            }
            follows_text = !is_image(part);
        }
        Ok(content)
    }

    /// The same with some text before it.
    pub fn with_prefix(mut self, text: &str) -> Content {
        self.text.insert_str(0, text);
        self.images.iter_mut().for_each(|(offset, _)| *offset += text.len());
        self
    }
}

impl From<String> for Content {
    fn from(text: String) -> Content {
        Content { text, images: Vec::new() }
    }
}

/// A content that must have no image.
pub fn text(name: &str, content: Value) -> Result<String> {
    let Content { text, images } = Content::read(name, content)?;
    if images.is_empty() { Ok(text) } else { Err(misplaced_image(name)) }
}

pub fn misplaced_image(name: &str) -> ApiError {
    ApiError::field(name, "has an image, which only the user's messages and the results of tools can have")
}

fn is_image(part: &Value) -> bool {
    matches!(part["type"].as_str(), Some("image_url" | "input_image" | "image"))
}

fn text_of<'a>(name: &str, part: &'a Value) -> Result<&'a str> {
    let text = match part["type"].as_str() {
        Some("refusal") => &part["refusal"],
        Some("document") if part["source"]["type"] == "text" => &part["source"]["data"],
        _ => &part["text"],
    };
    let problem =
        || format!("has a part of the type {} without text; only text and images are supported", part["type"]);
    text.as_str().ok_or_else(|| ApiError::field(name, problem()))
}

/// The bytes must be in the request. Its contents tell an image's format, so the media type is not read.
fn image(name: &str, part: &Value) -> Result<Image> {
    let places = [&part["image_url"]["url"], &part["image_url"], &part["source"]["data"], &part["source"]["url"]];
    let given = places.into_iter().find_map(Value::as_str).unwrap_or_default().trim();
    let encoded =
        given.strip_prefix("data:").and_then(|rest| rest.split_once(";base64,")).map_or(given, |(_, data)| data);
    // Tools such as `base64` break their output into lines.
    let digits: Vec<u8> = encoded.bytes().filter(|byte| !byte.is_ascii_whitespace()).collect();
    let bytes = STANDARD_PAD_INDIFFERENT.decode(digits).ok().filter(|bytes| !bytes.is_empty()).ok_or_else(|| {
        ApiError::field(name, "has an image that is no base64 or data URL; the server fetches no URL and opens no file")
    })?;
    Image::from_bytes(bytes)
        .map_err(|error| ApiError::field(name, format_args!("has an image that is refused: {error}")))
}
