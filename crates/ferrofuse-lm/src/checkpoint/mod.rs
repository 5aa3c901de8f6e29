//! Reads a Hugging Face checkpoint: its config and its weights.

mod config;
pub(crate) mod files;
mod head;
mod rope;
mod shards;
mod tensors;

pub(crate) use config::Config;
pub use files::load_text;
pub(crate) use rope::{MAX_HEAD_SIZE, Rotated, read_rope};
pub(crate) use shards::{INDEX, NESTED_PREFIX, SINGLE_FILE, shard_name, text_model_name};
#[cfg(feature = "hub")]
pub(crate) use shards::{choose_shards, weights_or_index};
pub(crate) use tensors::Tensors;
