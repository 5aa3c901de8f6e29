//! The flag for speculative decoding.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::builder::NonEmptyStringValueParser;
use ferrofuse_lm::{Draft, DraftModel, Model, Tokenizer};

use crate::hub::{self, Needs};
use crate::options::ModelArgs;

#[derive(clap::Args)]
pub struct DraftArgs {
    /// Where guesses of the next tokens come from: auto, none, lookup, mtp (the model's own head), or a smaller model with the same tokens
    #[arg(long, value_name = "SOURCE", default_value = "auto", value_parser = NonEmptyStringValueParser::new())]
    draft: String,
}

impl DraftArgs {
    /// Whether the model must be loaded with its multi-token prediction head.
    pub fn needs_head(&self) -> bool {
        self.draft == "mtp"
    }

    /// Fetches and loads the draft model, if one is named.
    pub fn load(&self, args: &ModelArgs, target: &Model, tokenizer: Option<&Tokenizer>) -> Result<Draft> {
        let load = |name: &str| -> Result<DraftModel> {
            let path = match hub::id_unless_path(name, None)? {
                None => PathBuf::from(name),
                Some(id) => {
                    let mut options = args.load_options()?;
                    (options.adapter, options.chat_template) = (None, None);
                    hub::open()?.fetch_with(&id, &options, &Needs::Text.fetch_options())?
                }
            };
            Ok(DraftModel::load(path, target, tokenizer)?)
        };
        Ok(match self.draft.as_str() {
            "auto" => Draft::Auto,
            "none" => Draft::None,
            "lookup" => Draft::Lookup,
            "mtp" => Draft::Head,
            name => Draft::Model(load(name).with_context(|| format!("--draft {name}"))?),
        })
    }
}
