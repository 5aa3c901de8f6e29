//! Reads a Hugging Face checkpoint: its config and its weights.

mod config;
pub(crate) mod files;
mod rope;
pub(crate) mod shards;

pub use config::Config;
pub(crate) use config::MAX_LAYERS;
pub use files::load_text;
pub(crate) use rope::{MAX_HEAD_DIM, read_rope};
pub(crate) use shards::{INDEX, NESTED_PREFIX, SINGLE_FILE, layer_index, nested_name, shard_name, text_model_name};
#[cfg(feature = "hub")]
pub(crate) use shards::{choose_shards, weights_or_index};
