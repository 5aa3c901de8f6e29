//! Reads a Hugging Face checkpoint: its config and its weights.

mod config;
pub(crate) mod files;
mod rope;
mod tensors;

pub(crate) use config::Config;
pub use files::load_text;
pub(crate) use rope::read_rope;
pub use tensors::shard_names;
pub(crate) use tensors::{INDEX, NESTED_PREFIX, SINGLE_FILE, Tensors};
