//! The flag for speculative decoding.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::builder::NonEmptyStringValueParser;
use ferrofuse_lm::{Draft, DraftKind, DraftModel, LoadOptions, Model, Tokenizer};

use crate::hub::{self, Needs};

#[derive(clap::Args)]
pub struct DraftArgs {
    /// Speculative decoding: auto, none, lookup (n-grams of the context), mtp (the model's own head), or a draft model with the same vocabulary
    #[arg(long, value_name = "SOURCE", default_value = "auto", value_parser = NonEmptyStringValueParser::new())]
    draft: String,
}

/// What the flag asks for.
pub enum DraftSource {
    /// Drafts that need no second model.
    BuiltIn(Draft),
    Model {
        name: String,
        path: PathBuf,
        /// The memory that is reserved for it.
        bytes: u64,
    },
}

impl DraftArgs {
    /// Fetches the draft model, if one is named, and adjusts the options of the target model.
    pub fn prepare(&self, load: &mut LoadOptions) -> Result<DraftSource> {
        load.draft = match self.draft.as_str() {
            "auto" => DraftKind::Auto,
            "none" => DraftKind::None,
            "lookup" => DraftKind::Lookup,
            "mtp" => DraftKind::Head,
            name => return prepare_model(name, load).with_context(|| format!("--draft {name}")),
        };
        Ok(DraftSource::BuiltIn(load.draft.into()))
    }
}

fn prepare_model(name: &str, load: &mut LoadOptions) -> Result<DraftSource> {
    let path = match hub::id_unless_path(name, None)? {
        None => PathBuf::from(name),
        Some(id) => hub::open()?.fetch_with(&id, &DraftModel::options(load), &Needs::Text.fetch_options())?,
    };
    let bytes = DraftModel::plan(&path, load)?.total_bytes();
    // Another model's drafts are verified like those of lookup.
    load.draft = DraftKind::Lookup;
    load.reserved_bytes = load.reserved_bytes.saturating_add(bytes);
    Ok(DraftSource::Model { name: name.to_owned(), path, bytes })
}

impl DraftSource {
    pub fn load(self, target: &Model, tokenizer: Option<&Tokenizer>) -> Result<Draft> {
        match self {
            DraftSource::BuiltIn(draft) => Ok(draft),
            DraftSource::Model { name, path, .. } => {
                DraftModel::load(path, target, tokenizer).map(Draft::Model).with_context(|| format!("--draft {name}"))
            }
        }
    }
}
