//! The tokenizer, template and generation files that are saved with an adapter, so that it is prompted and stopped as it was in training.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::text::TextFiles;
use crate::{LoadOptions, Result};

const GENERATION_CONFIG: &str = "generation_config.json";
/// What is read from an adapter's folder in place of its base's, with the files in [`TEMPLATE_FOLDER`].
const NAMES: [&str; 8] = [
    GENERATION_CONFIG,
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "processor_config.json",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
];
const TEMPLATE_FOLDER: &str = "additional_chat_templates";

/// The content of each file, by its path in the folder. An adapter that was trained with its base's own has none.
#[derive(Default)]
pub(super) struct AdapterFiles(pub BTreeMap<String, Vec<u8>>);

impl AdapterFiles {
    /// What `options` put in place of the files of `model`, and a token that is to end replies from now on.
    pub fn new(model: &Path, options: &LoadOptions, new_end_token: Option<u32>) -> Result<AdapterFiles> {
        if options.adapter.is_none() && options.chat_template.is_none() && new_end_token.is_none() {
            return Ok(AdapterFiles::default());
        }
        let export = |options: &LoadOptions| -> Result<BTreeMap<String, Vec<u8>>> {
            let mut files = BTreeMap::new();
            for (name, bytes) in TextFiles::new(model, options).export()? {
                files.insert(name, bytes);
            }
            Ok(files)
        };
        let mut files = export(options)?;
        let mut base_files = export(&LoadOptions::default())?;
        let parse =
            |bytes: Option<Vec<u8>>| bytes.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or(json!({}));
        let mut generation: Value = parse(files.remove(GENERATION_CONFIG));
        let base_generation = parse(base_files.remove(GENERATION_CONFIG));
        if let Some(token) = new_end_token {
            let known = generation["eos_token_id"].as_array().into_iter().flatten().cloned();
            generation["eos_token_id"] = known.chain([token.into()]).collect();
        }
        // A tokenizer, its config and its templates belong together, so the adapter has all of them or none.
        if files == base_files {
            files.clear();
        }
        if generation != base_generation {
            files.insert(GENERATION_CONFIG.to_owned(), format!("{generation:#}\n").into_bytes());
        }
        Ok(AdapterFiles(files))
    }

    /// The text files in `folder` that are not these, and that an adapter there would be loaded with.
    pub fn foreign(&self, folder: &Path) -> Vec<String> {
        let templates = folder.join(TEMPLATE_FOLDER).read_dir().into_iter().flatten().flatten();
        let templates = templates.map(|entry| format!("{TEMPLATE_FOLDER}/{}", entry.file_name().to_string_lossy()));
        let mut foreign = Vec::new();
        for name in NAMES.map(String::from).into_iter().chain(templates).chain(self.0.keys().cloned()) {
            let differs = fs::read(folder.join(&name)).is_ok_and(|bytes| self.0.get(&name) != Some(&bytes));
            if differs && !foreign.contains(&name) {
                foreign.push(name);
            }
        }
        foreign
    }
}
