//! Finds a model's chat templates, wherever transformers or the user may have put them.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::Value;

use super::files::{TOKENIZER_CONFIG, TextFiles};
use crate::checkpoint::files;
use crate::{Error, Result, gguf, source};

pub(super) const DEFAULT: &str = "default";
pub(super) const TOOL_USE: &str = "tool_use";
pub(super) const TEMPLATE_FILE: &str = "chat_template.jinja";
/// Holds a file `NAME.jinja` for each further template.
pub(super) const TEMPLATE_FOLDER: &str = "additional_chat_templates";
/// The files that may have a `chat_template` field. The last two are those of a model with a vision tower.
pub(super) const JSON_FILES: [&str; 3] = [TOKENIZER_CONFIG, "chat_template.json", "processor_config.json"];

/// The sources of templates, by name.
pub(super) type Templates = BTreeMap<String, String>;

impl TextFiles {
    /// The user's template, or else the adapter's, or else the model's.
    pub(super) fn templates(&self) -> Result<Templates> {
        if let Some(path) = &self.template {
            return users_templates(path);
        }
        let adapters = self.adapter.as_deref().map(templates_in).transpose()?.unwrap_or_default();
        if adapters.is_empty() { templates_in(&self.model) } else { Ok(adapters) }
    }
}

/// The user may also name one of a model's JSON files.
fn users_templates(path: &Path) -> Result<Templates> {
    let templates = if path.extension().is_some_and(|extension| extension == "json") {
        let fields = files::read_object(path)?.ok_or_else(|| files::missing(path))?;
        from_field(fields.get("chat_template"), path)?
    } else {
        [(DEFAULT.to_owned(), files::load_text(path)?)].into()
    };
    if !templates.values().any(|source| source.contains("{{") || source.contains("{%")) {
        return Err(Error::file(path, "it holds no chat template in Jinja"));
    }
    Ok(templates)
}

/// Those of the first place that has any: Jinja files, or a JSON file.
pub(super) fn templates_in(model: &Path) -> Result<Templates> {
    let mut templates = if gguf::is_file(model) { Templates::new() } else { jinja_files(model)? };
    for name in JSON_FILES {
        if templates.is_empty() {
            let fields = source::json_file(model, name)?.unwrap_or_default();
            templates = from_field(fields.get("chat_template"), &source::json_path(model, name))?;
        }
    }
    Ok(templates)
}

fn jinja_files(folder: &Path) -> Result<Templates> {
    let mut templates = Templates::new();
    templates.extend(files::read_text(&folder.join(TEMPLATE_FILE))?.map(|source| (DEFAULT.to_owned(), source)));
    for entry in folder.join(TEMPLATE_FOLDER).read_dir().into_iter().flatten().flatten() {
        let file = entry.file_name().into_string().unwrap_or_default();
        if let Some(name) = file.strip_suffix(".jinja").filter(|name| !name.starts_with('.')) {
            templates.insert(name.to_owned(), files::load_text(entry.path())?);
        }
    }
    Ok(templates)
}

/// A `chat_template` field holds the default template, or named ones as a list or an object.
fn from_field(field: Option<&Value>, path: &Path) -> Result<Templates> {
    let entries: Vec<(Option<&str>, &Value)> = match field {
        None | Some(Value::Null) => Vec::new(),
        Some(Value::Array(list)) => list.iter().map(|named| (named["name"].as_str(), &named["template"])).collect(),
        Some(Value::Object(named)) => named.iter().map(|(name, source)| (Some(name.as_str()), source)).collect(),
        Some(source) => vec![(Some(DEFAULT), source)],
    };
    let mut templates = Templates::new();
    for (name, source) in entries {
        let (Some(name), Some(source)) = (name, source.as_str()) else {
            return Err(Error::file(path, "`chat_template` must be a text, or a list of `name` and `template`"));
        };
        templates.insert(name.to_owned(), source.to_owned());
    }
    Ok(templates)
}
