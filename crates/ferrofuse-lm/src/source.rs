//! Opens a model's path, be it a folder or a GGUF file, as the files and the tensors of its family's checkpoint.

use std::path::{Path, PathBuf};

use crate::architecture::Family;
use crate::checkpoint::files::{self, Object};
use crate::checkpoint::{Config, shards};
use crate::gguf::{self, GgufFile};
use crate::quantization::QuantMethod;
use crate::tensors::Tensors;
use crate::{Error, Result, models};

const CONFIG: &str = "config.json";

/// The object in one of a model's JSON files, or its equivalent from the metadata of a GGUF file.
pub(crate) fn json_file(model: &Path, name: &str) -> Result<Option<Object>> {
    match (gguf::is_file(model), name) {
        (true, CONFIG) => Ok(Some(gguf_config(model)?.into())),
        (true, _) => gguf::json_file(model, name),
        (false, _) => files::read_object(&model.join(name)),
    }
}

/// The file that [`json_file`] reads.
pub(crate) fn json_path(model: &Path, name: &str) -> PathBuf {
    if gguf::is_file(model) { model.to_owned() } else { model.join(name) }
}

/// The text model's config, as it is stored.
pub(crate) fn config(model: &Path) -> Result<Config> {
    files::check_is_whole(model)?;
    Config::from(json_file(model, CONFIG)?.ok_or_else(|| files::lacking(model, CONFIG))?).into_text_config()
}

/// A model's family, and the config that it is built from.
pub(crate) fn family(model: &Path) -> Result<(Family, Config)> {
    let config = config(model)?;
    QuantMethod::of(&config)?;
    let family = models::family_of(&config)?;
    Ok((family, family.complete(&config)?))
}

/// Whether a folder's text model is nested in a multimodal one.
pub(crate) fn is_nested(model: &Path) -> Result<bool> {
    Ok(!gguf::is_file(model)
        && files::read_object(&model.join(CONFIG))?.is_some_and(|config| config.contains_key("text_config")))
}

/// Whether a model has weights at all.
pub(crate) fn has_tensors(model: &Path) -> Result<bool> {
    Ok(gguf::is_file(model) || !shards::find(model, &config(model)?)?.is_empty())
}

/// Maps a model's tensors on the current device, under the names of its parameters.
pub(crate) fn tensors(model: &Path, family: &Family, config: &Config) -> Result<Tensors> {
    let (layout, method) = (family.gguf.filter(|_| gguf::is_file(model)), QuantMethod::of(config)?);
    let stored = match &layout {
        Some(layout) => gguf::read_tensors(model, config, layout)?,
        None => shards::read(model, config, method.has_float8())?,
    };
    method.check_listed_parts(config, &stored)?;
    // llama.cpp takes a bias that is not stored to be zero.
    let mut tensors = Tensors::new(stored, method, family.embedding, layout.is_some());
    tensors.remove_if(|name| family.ignores(name) && !(config.wants_mtp_head() && name.starts_with("mtp.")));
    let sanitize = layout.map_or(family.sanitize, |layout| layout.sanitize);
    sanitize(&mut tensors, config)?;
    Ok(tensors)
}

fn gguf_config(path: &Path) -> Result<Config> {
    let file = GgufFile::open(path)?;
    if file.architecture == "clip" {
        return Err(Error::file(path, "this is a vision tower; give the model's file, and this one with --mmproj"));
    }
    let known: Vec<_> =
        models::families().iter().filter_map(|family| Some((family.model_type, family.gguf?))).collect();
    let Some((model_type, layout)) = known.iter().find(|(_, layout)| layout.architecture == file.architecture) else {
        let mut names: Vec<&str> = known.iter().map(|(_, layout)| layout.architecture).collect();
        names.dedup();
        let name = &file.architecture;
        let problem = format!("the architecture `{name}` is not supported; these are: {}", names.join(", "));
        return Err(Error::Unsupported(problem));
    };
    file.config(model_type, layout.config)
}
