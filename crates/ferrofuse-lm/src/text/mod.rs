//! Between text and tokens: the tokenizer, chat templates, and streaming with stop strings.

mod python_json;
mod spelling;
mod stops;
mod stream;
mod template;
mod tokenizer;

pub(crate) use stops::StopStrings;
pub use stream::TextStream;
pub use template::{ChatOptions, ChatTemplate, Message};
pub use tokenizer::Tokenizer;
