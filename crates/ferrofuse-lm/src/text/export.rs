//! Exports the tokenizer, the templates and the generation config to a new folder, in a form that transformers reads
//! too.

use serde_json::Value;

use super::files::{TOKENIZER, TOKENIZER_CONFIG, TextFiles};
use super::generation_config::GENERATION_CONFIG;
use super::template_files::{DEFAULT, TEMPLATE_FILE, TEMPLATE_FOLDER};
use super::tokenizer_config::LEGACY_FILES;
use crate::{ChatTemplate, Error, Result, Tokenizer, gguf};

/// Other forms of the vocabulary in `tokenizer.json`, for the programs that read those.
const VOCABULARY_FILES: [&str; 3] = ["tokenizer.model", "vocab.json", "merges.txt"];

impl TextFiles {
    /// The contents of each file, by its path within the folder.
    pub fn export(&self) -> Result<Vec<(String, Vec<u8>)>> {
        let (vocabulary_origin, config_origin) = (self.source_of(TOKENIZER), self.source_of(TOKENIZER_CONFIG));
        let configs = [TOKENIZER_CONFIG].into_iter().chain(LEGACY_FILES).map(|name| (config_origin, name));
        let mut texts = Vec::new();
        for (origin, name) in [(vocabulary_origin, TOKENIZER)].into_iter().chain(configs) {
            texts.extend(TextFiles::text(origin, name)?.map(|text| (name.to_owned(), text)));
        }
        let has_tokenizer = texts.iter().any(|(name, _)| name == TOKENIZER);

        let template = ChatTemplate::open(self)?;
        for (name, source) in template.self_contained_sources() {
            if name == DEFAULT {
                texts.push((TEMPLATE_FILE.to_owned(), source));
            } else if !name.is_empty() && name.chars().all(|letter| letter.is_alphanumeric() || "_- ".contains(letter))
            {
                texts.push((format!("{TEMPLATE_FOLDER}/{name}.jinja"), source));
            } else {
                return Err(Error::Template(format!("one is named {name:?}, which cannot be the name of a file")));
            }
        }

        let (_, mut generation) = self.generation_config()?;
        // transformers stops only at the tokens in this file, and an adapter may name its own in its tokenizer's config.
        if let Some(end) = template.special_token("eos_token").filter(|_| has_tokenizer && self.adapter.is_some()) {
            let end = Tokenizer::open(self)?.token_id(end).map(Value::from);
            if let Value::Array(ends) = generation.entry("eos_token_id").or_insert(Value::Array(Vec::new())) {
                ends.extend(end.filter(|end| !ends.contains(end)));
            }
        }
        if !generation.is_empty() {
            texts.push((GENERATION_CONFIG.to_owned(), format!("{:#}\n", Value::from(generation))));
        }

        let mut files: Vec<_> = texts.into_iter().map(|(name, text)| (name, text.into_bytes())).collect();
        for name in VOCABULARY_FILES.into_iter().filter(|_| !gguf::is_file(vocabulary_origin)) {
            let path = vocabulary_origin.join(name);
            if path.is_file() {
                files.push((name.to_owned(), std::fs::read(&path).map_err(|error| Error::file(&path, error))?));
            }
        }
        Ok(files)
    }
}
