//! llama.cpp keeps a vision tower in a GGUF file of its own, the `mmproj`. This finds the one for a model.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use ferrofuse::io::{GgufValue, load_gguf_metadata};

use super::no_tower;
use crate::architecture::VisionLayout;
use crate::checkpoint::Config;
use crate::checkpoint::files::is_mmproj_name;
use crate::{Error, Result};

/// The types that such files come in, the most exact first. Towers are trained in the first.
const PRECISIONS: [&str; 3] = ["bf16", "f16", "f32"];

type Metadata = BTreeMap<String, GgufValue>;

/// A file that fits the model. The least is preferred.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Candidate {
    /// Its `general.name`, in lower case.
    name: Option<String>,
    rank: usize,
    path: PathBuf,
}

/// Of files that hold one tower in several types, that with the lowest rank is taken.
pub(crate) fn rank(name: &str) -> usize {
    PRECISIONS.iter().position(|precision| name.to_lowercase().contains(precision)).unwrap_or(PRECISIONS.len())
}

/// The file for a GGUF model of this hidden size: in its folder, or else in the one above, as for a model in several
/// parts.
pub(super) fn find(model: &Path, layout: &VisionLayout, hidden_size: usize) -> Result<PathBuf> {
    let model = std::path::absolute(model).map_err(|error| Error::file(model, error))?;
    let name = |metadata: &Metadata| text(metadata, "general.name").map(str::to_lowercase);
    let wanted = name(&load_gguf_metadata(&model)?);
    for folder in model.ancestors().skip(1).take(2) {
        let mut fitting = Vec::new();
        for entry in folder.read_dir().into_iter().flatten().flatten() {
            let file = entry.file_name().to_string_lossy().into_owned();
            if is_mmproj_name(&file) {
                let metadata = load_gguf_metadata(entry.path())?;
                let outputs = metadata.get("clip.vision.projection_dim").and_then(GgufValue::as_integer);
                if projector_type(&metadata) == Some(layout.projector_type) && outputs == Some(hidden_size as i64) {
                    fitting.push(Candidate { name: name(&metadata), rank: rank(&file), path: entry.path() });
                }
            }
        }
        if fitting.iter().any(|candidate| candidate.name == wanted) {
            fitting.retain(|candidate| candidate.name == wanted);
        }
        let Some(Candidate { name, path, .. }) = fitting.iter().min() else { continue };
        if fitting.iter().any(|other| other.name != *name) {
            return Err(Error::file(folder, "it has mmproj files of several models; choose one with --mmproj"));
        }
        if *name != wanted && !is_in_a_hub_snapshot(folder) {
            let problem = format!("{} names another model; if it is this one's, give it with --mmproj", path.display());
            return Err(Error::Unsupported(problem));
        }
        return Ok(path.clone());
    }
    Err(no_tower("a GGUF file needs its mmproj file beside it, or given with --mmproj"))
}

/// Whether a folder holds what one repository published together.
fn is_in_a_hub_snapshot(folder: &Path) -> bool {
    let names: Vec<_> = folder.iter().map(|name| name.to_string_lossy()).collect();
    names.windows(2).any(|pair| pair[0].starts_with("models--") && pair[1] == "snapshots")
}

/// What the file says of the preprocessor. It fails if the file holds no tower of this kind.
pub(super) fn preprocessor(path: &Path, layout: &VisionLayout) -> Result<Config> {
    let (metadata, mut config) = (load_gguf_metadata(path)?, Config::default());
    if projector_type(&metadata) != Some(layout.projector_type) {
        let problem = format!("this is no mmproj file of the type `{}`, which the model needs", layout.projector_type);
        return Err(Error::file(path, problem));
    }
    for field in ["image_mean", "image_std", "min_pixels", "max_pixels"] {
        match metadata.get(&format!("clip.vision.image_{}", field.trim_start_matches("image_"))) {
            Some(GgufValue::Floats(values)) => config.set(field, values.clone()),
            Some(&GgufValue::Integer(value)) => config.set(field, value),
            _ => {}
        }
    }
    Ok(config)
}

fn projector_type(metadata: &Metadata) -> Option<&str> {
    text(metadata, "clip.projector_type").or(text(metadata, "clip.vision.projector_type"))
}

fn text<'a>(metadata: &'a Metadata, key: &str) -> Option<&'a str> {
    metadata.get(key)?.as_str()
}
