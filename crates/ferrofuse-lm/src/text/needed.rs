//! Which of a repository's files the tokenizer, the chat template and the generation config are read from.

use std::collections::BTreeSet;
use std::path::Path;

use super::files::{TOKENIZER, TOKENIZER_CONFIG};
use super::generation_config::GENERATION_CONFIG;
use super::template_files::{DEFAULT, JSON_FILES, TEMPLATE_FILE, TEMPLATE_FOLDER, TOOL_USE, templates_in};
use super::tokenizer_config::{LEGACY_FILES, LISTED_TOKENS};
use crate::LoadOptions;
use crate::checkpoint::files::read_object;

/// The text files among `names`, each after those that may override it.
///
/// The tokenizer is last, so that a fetch that broke off never leaves a model that runs without the others.
pub(crate) fn text_files(names: &BTreeSet<String>) -> impl Iterator<Item = &str> {
    let further = names.iter().map(String::as_str).filter(|name| further_template(name).is_some());
    let known = [TEMPLATE_FILE].into_iter().chain(JSON_FILES).chain(LEGACY_FILES).chain([GENERATION_CONFIG, TOKENIZER]);
    further.chain(known.filter_map(|name| names.get(name).map(String::as_str)))
}

/// Whether a text file could change a result, now that those before it are in `folder`.
pub(crate) fn is_needed(name: &str, folder: &Path, options: &LoadOptions) -> bool {
    let uses_own_template = options.chat_template.is_none();
    if let Some(template) = further_template(name) {
        return uses_own_template && [DEFAULT, TOOL_USE].contains(&template);
    }
    match name {
        TOKENIZER | TOKENIZER_CONFIG | GENERATION_CONFIG => true,
        TEMPLATE_FILE => uses_own_template,
        _ if LEGACY_FILES.contains(&name) => {
            let config = read_object(&folder.join(TOKENIZER_CONFIG)).ok().flatten();
            !config.is_some_and(|config| config.contains_key(LISTED_TOKENS))
        }
        _ => uses_own_template && templates_in(folder).unwrap_or_default().is_empty(),
    }
}

/// The name of the template in a file of [`TEMPLATE_FOLDER`].
fn further_template(file: &str) -> Option<&str> {
    let name = file.strip_prefix(TEMPLATE_FOLDER)?.strip_prefix('/')?.strip_suffix(".jinja")?;
    Some(name).filter(|name| !name.contains('/'))
}
