//! The tensors in a checkpoint's safetensors files, and which of them fills each parameter of a model.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use ferrofuse::{Array, DType, io, s, stack};

use super::files;
use crate::{Error, Result};

const SINGLE_FILE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
/// Where a checkpoint with a vision tower keeps what a text model has under `model.`.
const NESTED_PREFIX: &str = "model.language_model.";

/// The files that a `model.safetensors.index.json` spreads the weights over.
pub fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    let object = files::read_object(index)?.ok_or_else(|| files::missing(index))?;
    let map = object.get("weight_map").and_then(|map| map.as_object());
    let name = |shard: &serde_json::Value| {
        let name = shard.as_str().filter(|&name| Path::new(name).file_name().is_some_and(|file| file == name));
        name.map(str::to_owned).ok_or_else(|| Error::file(index, format!("{shard} is not a file in this folder")))
    };
    map.ok_or_else(|| Error::file(index, "there is no `weight_map`"))?.values().map(name).collect()
}

/// Mapped tensors by name. None is read until it is evaluated.
pub(crate) struct Tensors {
    arrays: HashMap<String, Array>,
    /// The weights and biases of layers that no parameter has asked for.
    unused: BTreeSet<String>,
}

impl Tensors {
    /// Whether a folder has weights at all.
    pub fn exist(folder: &Path) -> bool {
        folder.join(SINGLE_FILE).exists() || folder.join(INDEX).exists()
    }

    /// Maps the shards that a folder's index names, or else its `model.safetensors`.
    pub fn open(folder: &Path) -> Result<Tensors> {
        if !Tensors::exist(folder) {
            return Err(Error::file(folder, format!("there are no weights: neither {SINGLE_FILE} nor {INDEX}")));
        }
        let index = folder.join(INDEX);
        let shards = if index.exists() { shard_names(&index)? } else { [SINGLE_FILE.to_owned()].into() };
        let mut arrays = HashMap::new();
        for path in shards.iter().map(|shard| folder.join(shard)) {
            if !path.exists() {
                return Err(files::missing(&path));
            }
            for (name, tensor) in io::load_safetensors(&path)? {
                let name = name.strip_prefix(NESTED_PREFIX).map_or(name.clone(), |rest| format!("model.{rest}"));
                arrays.insert(name, tensor);
            }
        }
        let of_layer = |name: &&String| {
            name.starts_with("model.layers.") && (name.ends_with(".weight") || name.ends_with(".bias"))
        };
        Ok(Tensors { unused: arrays.keys().filter(of_layer).cloned().collect(), arrays })
    }

    /// Fails if a layer's tensor was left over: without it the model would run, and be wrong.
    pub fn finish(self) -> Result<()> {
        let surplus = |name: &String| Error::tensor(name, "is in the checkpoint, but the config has no place for it");
        self.unused.first().map(surplus).map_or(Ok(()), Err)
    }

    /// The type that the weights are stored in, if a model can run in it.
    pub fn dtype(&self) -> Option<DType> {
        let stored = self.arrays.get("model.embed_tokens.weight")?.dtype();
        (stored.is_half() || stored == DType::F32).then_some(stored)
    }

    /// The value of the parameter `name`, with the shape and the type of `blank`.
    pub fn parameter(&mut self, name: &str, blank: &Array) -> Result<Array> {
        let stored = match (name.split_once(".experts."), blank.shape()) {
            (Some((layer, weight)), &[count, outputs, inputs]) => {
                self.experts(layer, weight, [count, outputs, inputs])?
            }
            (_, shape) => self.get(name, shape)?,
        };
        Ok(stored.astype(blank.dtype()))
    }

    /// One projection of all of a layer's experts. They are stored one by one, or stacked with gate and up joined.
    fn experts(&mut self, layer: &str, weight: &str, [count, outputs, inputs]: [usize; 3]) -> Result<Array> {
        let name = |rest: &str| format!("{layer}.experts.{rest}");
        if !self.arrays.contains_key(&name("gate_up_proj")) {
            let expert = |index| self.get(&name(&format!("{index}.{weight}")), &[outputs, inputs]);
            let experts: Vec<Array> = (0..count).map(expert).collect::<Result<_>>()?;
            return Ok(stack(&experts, 0));
        }
        let mut joined = || self.get(&name("gate_up_proj"), &[count, 2 * outputs, inputs]);
        match weight {
            "gate_proj.weight" => Ok(joined()?.slice(s![.., ..outputs])),
            "up_proj.weight" => Ok(joined()?.slice(s![.., outputs..])),
            _ => self.get(&name("down_proj"), &[count, outputs, inputs]),
        }
    }

    fn get(&mut self, name: &str, shape: &[usize]) -> Result<Array> {
        let tensor = self.arrays.get(name).ok_or_else(|| Error::tensor(name, "is missing from the checkpoint"))?;
        self.unused.remove(name);
        tensor.check()?;
        if !tensor.dtype().is_float() {
            return Err(Error::tensor(name, format!("holds {}, not floats", tensor.dtype())));
        }
        if tensor.shape() != shape {
            let problem = format!("has the shape {:?}, but the config calls for {shape:?}", tensor.shape());
            return Err(Error::tensor(name, problem));
        }
        Ok(tensor.clone())
    }
}
