//! Loads checkpoints that PyTorch wrote, and reports missing and unexpected tensors.

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

use ferrofuse::{Array, Error, ErrorKind, Result, io};
use serde_json::Value;

use crate::module::{find, join};
use crate::numbers::require;
use crate::parameters::{in_file, update};
use crate::{BatchNorm, Conv, ConvTranspose, Module, MultiHeadAttention, Parameters};

const SINGLE_FILE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// How many names of each list a report shows.
const SHOWN_NAMES: usize = 8;

/// The names that [`Module::load_pretrained`] could not match.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use = "missing parameters keep their old values: look at the report, or call `require_complete`"]
#[non_exhaustive]
pub struct LoadReport {
    /// The module's parameters that the checkpoint lacks. They keep their values.
    pub missing: Vec<String>,
    /// The checkpoint's tensors that the module has no parameter for. They are not read.
    pub unexpected: Vec<String>,
}

impl LoadReport {
    /// An error, which shows both lists, if any parameter was missing.
    pub fn require_complete(&self) -> Result<()> {
        require(self.missing.is_empty(), ErrorKind::Value, || format!("the checkpoint does not fit the module: {self}"))
    }
}

impl fmt::Display for LoadReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |names: &[String], state: &str| match names.len() {
            0 => format!("none {state}"),
            count @ ..=SHOWN_NAMES => format!("{count} {state} ({})", names.join(", ")),
            count => format!("{count} {state} ({}, ...)", names[..SHOWN_NAMES].join(", ")),
        };
        write!(f, "{}, {}", describe(&self.missing, "missing"), describe(&self.unexpected, "left over"))
    }
}

/// Renames or changes a tensor, or drops it.
type Adapt<'a> = &'a mut dyn FnMut(&str, Array) -> Option<(String, Array)>;

pub(crate) fn load(module: &mut dyn Module, path: &Path, adapt: Adapt) -> Result<LoadReport> {
    let mut tensors = Parameters::new();
    for file in files(path)? {
        for (name, tensor) in io::load_safetensors(&file)? {
            let Some((name, tensor)) = adapt(&name, tensor) else { continue };
            let is_new = !tensors.contains_key(&name);
            require(is_new, ErrorKind::Value, || format!("{}: two tensors are called `{name}`", path.display()))?;
            tensors.insert(name, tensor);
        }
    }
    convert_layouts(module, &mut tensors);

    let mut found = Parameters::new();
    let mut missing = Vec::new();
    for (name, _) in find::<Array>(module) {
        match tensors.remove(&name) {
            Some(tensor) => _ = found.insert(name, tensor),
            None => missing.push(name),
        }
    }
    update(module, &found).map_err(|error| in_file(path, &error))?;
    Ok(LoadReport { missing, unexpected: tensors.into_keys().collect() })
}

/// Converts the tensors of the layers whose layout in PyTorch is not the one here.
///
/// The kind of layer decides this. A shape could not: `[64, 3, 3, 3]` fits with channels first and last.
fn convert_layouts(module: &dyn Module, tensors: &mut Parameters) {
    for layer in [paths::<Conv<1>>(module), paths::<Conv<2>>(module), paths::<Conv<3>>(module)].concat() {
        if let Some(weight) = tensors.get_mut(&join(&layer, "weight")).filter(|weight| weight.ndim() > 2) {
            *weight = weight.moveaxis(1, -1).copy();
        }
    }
    transposed_convolutions::<1>(module, tensors);
    transposed_convolutions::<2>(module, tensors);
    transposed_convolutions::<3>(module, tensors);
    for layer in paths::<BatchNorm>(module) {
        tensors.remove(&join(&layer, "num_batches_tracked"));
    }
    for layer in paths::<MultiHeadAttention>(module) {
        for part in ["weight", "bias"] {
            let Some(joined) = tensors.remove(&join(&layer, &format!("in_proj_{part}"))) else { continue };
            let names = ["q", "k", "v"].map(|name| join(&layer, &format!("{name}_proj.{part}")));
            tensors.extend(names.into_iter().zip(joined.split::<3>(0).map(|part| part.copy())));
        }
    }
}

fn transposed_convolutions<const N: usize>(module: &dyn Module, tensors: &mut Parameters) {
    for (path, layer) in find::<ConvTranspose<N>>(module) {
        if let Some(weight) = tensors.get_mut(&join(&path, "weight")) {
            *weight = layer.weight_from_pytorch(weight).unwrap_or_else(|| weight.clone());
        }
    }
}

fn paths<T: Module>(module: &dyn Module) -> Vec<String> {
    find::<T>(module).into_iter().map(|(path, _)| path).collect()
}

/// The file itself, or the files of a folder that transformers would read.
fn files(path: &Path) -> Result<Vec<PathBuf>> {
    if !path.is_dir() {
        return Ok(vec![path.to_owned()]);
    }
    let single = path.join(SINGLE_FILE);
    let index = path.join(INDEX);
    if single.exists() {
        return Ok(vec![single]);
    }
    require(index.exists(), ErrorKind::Io, || {
        let remedy = "pickles such as pytorch_model.bin are not read";
        format!("{}: this folder has neither {SINGLE_FILE} nor {INDEX}; {remedy}", path.display())
    })?;
    let shards = shard_names(&index).map_err(|error| in_file(&index, &error))?;
    Ok(shards.iter().map(|name| path.join(name)).collect())
}

fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    let invalid = |cause: &dyn fmt::Display| Error::new(ErrorKind::Format, format!("no valid `weight_map`: {cause}"));
    let text = std::fs::read_to_string(index).map_err(|error| Error::new(ErrorKind::Io, error.to_string()))?;
    let fields: Value = serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| invalid(&error))?;
    let mut names = BTreeSet::new();
    for shard in fields["weight_map"].as_object().ok_or_else(|| invalid(&"it is not an object"))?.values() {
        let name = shard.as_str().ok_or_else(|| invalid(&"a file's name is not a string"))?;
        let is_file_name = Path::new(name).file_name().is_some_and(|last| last == name);
        require(is_file_name, ErrorKind::Format, || format!("{name:?} is not a file in this folder"))?;
        names.insert(name.to_owned());
    }
    Ok(names)
}
