//! Which files give a model its tokenizer, its chat template and its generation config.

use std::path::{Path, PathBuf};

use crate::checkpoint::files::{self, Object};
use crate::{LoadOptions, Result, gguf, source};

pub(super) const TOKENIZER: &str = "tokenizer.json";
pub(super) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";

/// Where a model's text files come from. An adapter's files override the model's.
#[derive(Clone, Debug)]
pub(crate) struct TextFiles {
    /// A folder or a GGUF file.
    pub(super) model: PathBuf,
    pub(super) adapter: Option<PathBuf>,
    /// The user's own template, which overrides any other.
    pub(super) template: Option<PathBuf>,
}

impl TextFiles {
    pub fn new(model: &Path, options: &LoadOptions) -> TextFiles {
        TextFiles { model: model.to_owned(), adapter: options.adapter.clone(), template: options.chat_template.clone() }
    }

    /// The adapter's folder if it has a file of this name, and else the model.
    pub(super) fn source_of(&self, name: &str) -> &Path {
        let has_file = |folder: &&Path| folder.join(name).symlink_metadata().is_ok();
        self.adapter.as_deref().filter(has_file).unwrap_or(&self.model)
    }

    /// The object in a JSON file from the same source as the tokenizer's config. It is empty if there is no such file.
    pub(super) fn config_companion(&self, name: &str) -> Result<(PathBuf, Object)> {
        let origin = self.source_of(TOKENIZER_CONFIG);
        Ok((source::json_path(origin, name), source::json_file(origin, name)?.unwrap_or_default()))
    }

    /// The text of a file, or of what stands for it in a GGUF file.
    pub(super) fn text(origin: &Path, name: &str) -> Result<Option<String>> {
        if gguf::is_file(origin) {
            return Ok(gguf::json_file(origin, name)?.map(|json| serde_json::Value::from(json).to_string()));
        }
        files::read_text(&origin.join(name))
    }
}
