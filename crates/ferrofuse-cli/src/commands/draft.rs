//! The flag for speculative decoding.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::builder::NonEmptyStringValueParser;
use ferrofuse_lm::{Draft, DraftKind, DraftModel, LoadOptions, Model, Tokenizer};

use crate::hub::{self, Needs};

#[derive(clap::Args)]
pub struct DraftArgs {
    /// Where guesses of the next tokens come from: auto, none, lookup, mtp (the model's own head), or a smaller model with the same tokens
    #[arg(long, value_name = "SOURCE", default_value = "auto", value_parser = NonEmptyStringValueParser::new())]
    draft: String,
}

/// What the flag asks for.
pub enum DraftSource {
    Own(Draft),
    /// Its name, its files, and the bytes that are left free for it.
    Model(String, PathBuf, u64),
}

impl DraftArgs {
    /// Fetches the draft model, if one is named, and has the model that it drafts for loaded to suit.
    pub fn prepare(&self, load: &mut LoadOptions) -> Result<DraftSource> {
        load.draft = match self.draft.as_str() {
            "auto" => DraftKind::Auto,
            "none" => DraftKind::None,
            "lookup" => DraftKind::Lookup,
            "mtp" => DraftKind::Head,
            name => return prepare_model(name, load).with_context(|| format!("--draft {name}")),
        };
        Ok(DraftSource::Own(load.draft.into()))
    }
}

fn prepare_model(name: &str, load: &mut LoadOptions) -> Result<DraftSource> {
    let path = match hub::id_unless_path(name, None)? {
        None => PathBuf::from(name),
        Some(id) => hub::open()?.fetch_with(&id, &DraftModel::options(load), &Needs::Text.fetch_options())?,
    };
    let bytes = DraftModel::plan(&path, load)?.total_bytes();
    // Another model's drafts are verified like those of lookup.
    (load.draft, load.reserved_bytes) = (DraftKind::Lookup, load.reserved_bytes.saturating_add(bytes));
    Ok(DraftSource::Model(name.to_owned(), path, bytes))
}

impl DraftSource {
    pub fn load(self, target: &Model, tokenizer: Option<&Tokenizer>) -> Result<Draft> {
        match self {
            DraftSource::Own(draft) => Ok(draft),
            DraftSource::Model(name, path, _) => {
                DraftModel::load(path, target, tokenizer).map(Draft::Model).with_context(|| format!("--draft {name}"))
            }
        }
    }
}
