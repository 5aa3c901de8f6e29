//! Finds the files that hold a folder's weights, and maps their tensors.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use ferrofuse::io;
use ferrofuse_nn::Weight;

use super::{Config, files};
use crate::{Error, Result};

pub(crate) const SINGLE_FILE: &str = "model.safetensors";
pub(crate) const INDEX: &str = "model.safetensors.index.json";
/// Where a checkpoint with a vision tower keeps what a text model has under `model.`.
pub(crate) const NESTED_PREFIX: &str = "model.language_model.";
/// The prefix that mlx-lm and older transformers give the text model in such a checkpoint.
const OUTER_PREFIX: &str = "language_model.";
/// How names start in a checkpoint that was saved without its LM head, and so without `model.`.
const BASE_MODEL_PARTS: [&str; 3] = ["embed_tokens.", "layers.", "norm."];

/// The files that a `model.safetensors.index.json` spreads the weights over.
fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    let object = files::read_object(index)?.ok_or_else(|| files::missing(index))?;
    let map = object.get("weight_map").and_then(|map| map.as_object());
    let map = map.ok_or_else(|| Error::file(index, "there is no `weight_map`"))?;
    let mut names = BTreeSet::new();
    for shard in map.values() {
        let Some(name) = shard.as_str().filter(|name| is_file_name(name)) else {
            return Err(Error::file(index, format!("{shard} is not a file in this folder")));
        };
        names.insert(name.to_owned());
    }
    Ok(names)
}

/// The files with a folder's weights. There may be none.
pub(crate) fn find(folder: &Path, config: &Config) -> Result<BTreeSet<String>> {
    let entries = folder.read_dir().map_err(|error| Error::file(folder, error))?;
    let names = entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect();
    choose_shards(folder, &names, config)
}

/// The one of a model's files that holds or lists its weights, in transformers' order of preference.
pub(crate) fn weights_or_index(names: &BTreeSet<String>, config: &Config) -> Result<Option<String>> {
    let named = config.optional::<String>("transformers_weights")?.filter(|name| is_file_name(name));
    Ok(named.into_iter().chain([SINGLE_FILE, INDEX].map(str::to_owned)).find(|name| names.contains(name)))
}

/// Which of a model's files hold its weights. Only an index is read from `folder`.
pub(crate) fn choose_shards(folder: &Path, names: &BTreeSet<String>, config: &Config) -> Result<BTreeSet<String>> {
    let listed = match weights_or_index(names, config)? {
        Some(index) if index.ends_with(".json") => shard_names(&folder.join(index))?,
        single => single.into_iter().collect(),
    };
    if !listed.is_disjoint(names) {
        return Ok(listed);
    }
    // mlx-lm needs no index, so its folders may hold that of the model that they were made from.
    Ok(numbered_shards(names).unwrap_or(listed))
}

/// The files `model-00001-of-00003.safetensors` and so on, if there is all of one such set and no other.
fn numbered_shards(names: &BTreeSet<String>) -> Option<BTreeSet<String>> {
    let is_shard = |name: &&String| name.starts_with("model-") && name.ends_with(".safetensors");
    let found: BTreeSet<String> = names.iter().filter(is_shard).cloned().collect();
    let is_whole = found.iter().zip(1..).all(|(name, number)| *name == shard_name(number, found.len()));
    Some(found).filter(|found| is_whole && !found.is_empty())
}

/// The usual name of one of `count` shards, which are numbered from 1.
pub(crate) fn shard_name(number: usize, count: usize) -> String {
    format!("model-{number:05}-of-{count:05}.safetensors")
}

fn is_file_name(name: &str) -> bool {
    Path::new(name).file_name().is_some_and(|file| file == name)
}

/// The tensors of a folder, under the names of a text model in transformers.
pub(crate) fn read(folder: &Path, config: &Config, has_float8: bool) -> Result<HashMap<String, Weight>> {
    let shards = find(folder, config)?;
    if shards.is_empty() {
        return Err(files::lacking(folder, &format!("weights: neither {SINGLE_FILE} nor {INDEX}")));
    }
    let load = if has_float8 { io::load_safetensors_with_float8 } else { io::load_safetensors };
    let mut tensors = HashMap::new();
    for path in shards.iter().map(|shard| folder.join(shard)) {
        if !path.exists() {
            return Err(files::missing(&path));
        }
        for (name, tensor) in load(path)? {
            tensors.insert(text_model_name(&name), tensor.into());
        }
    }
    Ok(tensors)
}

/// The name in a text model of a tensor that a checkpoint or an adapter stores.
pub(crate) fn text_model_name(stored: &str) -> String {
    let nested = stored.strip_prefix(NESTED_PREFIX);
    let name = nested.unwrap_or(stored).trim_start_matches(OUTER_PREFIX).replace(".switch_mlp.", ".experts.");
    let starts_with = |parts: &[&str]| parts.iter().any(|part| name.starts_with(part));
    let lacks_prefix = starts_with(&BASE_MODEL_PARTS) || (nested.is_some() && !starts_with(&["model.", "lm_head."]));
    if lacks_prefix { format!("model.{name}") } else { name }
}

/// The inverse of [`text_model_name`], for a text model that is nested in a larger one.
pub(crate) fn nested_name(name: &str) -> String {
    name.strip_prefix("model.").map_or(name.to_owned(), |rest| format!("{NESTED_PREFIX}{rest}"))
}

/// The layer that a tensor or a module is part of, which is the first number in its name.
pub(crate) fn layer_index(name: &str) -> Option<usize> {
    name.split('.').find_map(|part| part.parse().ok())
}
