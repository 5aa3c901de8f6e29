//! Between text and tokens: the tokenizer, chat templates, and streaming with stop strings.

mod export;
mod files;
mod generation_config;
mod infill;
mod jinja_filters;
mod message;
#[cfg(feature = "hub")]
pub(crate) mod needed;
mod operators;
mod pieces;
mod python_json;
mod python_str;
mod stops;
mod stream;
mod template;
mod template_files;
mod token_bytes;
mod tokenizer;
mod tokenizer_config;

pub(crate) use files::TextFiles;
pub(crate) use infill::InfillTokens;
pub use message::Message;
pub(crate) use stops::StopStrings;
pub use stream::TextStream;
pub use template::{ChatOptions, ChatTemplate};
pub use tokenizer::Tokenizer;
