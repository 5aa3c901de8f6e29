//! The tensors in a checkpoint's files, and which of them fills each parameter of a model.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use ferrofuse::{Array, DType, Quantized, io, s, stack};
use ferrofuse_nn::Weight;

use super::{Config, files};
use crate::{Error, Result, gguf};

pub(crate) const SINGLE_FILE: &str = "model.safetensors";
pub(crate) const INDEX: &str = "model.safetensors.index.json";
/// Where a checkpoint with a vision tower keeps what a text model has under `model.`.
pub(crate) const NESTED_PREFIX: &str = "model.language_model.";
/// What mlx-lm puts before the names of such a checkpoint.
const MLX_PREFIX: &str = "language_model.";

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
    stored: HashMap<String, Weight>,
    /// The weights and biases of layers that no parameter has asked for.
    unused: BTreeSet<String>,
    /// Whether norms that scale by `1 + w` are stored as that sum.
    norms_are_summed: bool,
}

impl Tensors {
    /// Whether a model has weights at all.
    pub fn exist(model: &Path) -> bool {
        gguf::is_file(model) || model.join(SINGLE_FILE).exists() || model.join(INDEX).exists()
    }

    /// Maps a GGUF file, or the shards that a folder's index names, or else its `model.safetensors`.
    pub fn open(model: &Path, config: &Config) -> Result<Tensors> {
        if !Tensors::exist(model) {
            return Err(files::lacking(model, &format!("weights: neither {SINGLE_FILE} nor {INDEX}")));
        }
        let is_gguf = gguf::is_file(model);
        let mut stored = if is_gguf { gguf::read_tensors(model, config)? } else { read_shards(model)? };
        let mut norms_are_summed = false;
        for (_, filters) in stored.iter_mut().filter(|(name, _)| name.ends_with(".linear_attn.conv1d.weight")) {
            // mlx-lm turns the filters when it adds to the norms.
            let is_turned = matches!(filters.shape()[..], [_, taps, 1] if taps > 1);
            if is_turned {
                *filters = filters.dense().swapaxes(1, 2).into();
            }
            norms_are_summed |= is_turned || is_gguf;
        }
        let of_layer = |name: &&String| {
            name.starts_with("model.layers.") && (name.ends_with(".weight") || name.ends_with(".bias"))
        };
        Ok(Tensors { unused: stored.keys().filter(of_layer).cloned().collect(), stored, norms_are_summed })
    }

    /// Fails if a layer's tensor was left over: without it the model would run, and be wrong.
    pub fn finish(self) -> Result<()> {
        let surplus = |name: &String| Error::tensor(name, "is in the checkpoint, but the config has no place for it");
        self.unused.first().map(surplus).map_or(Ok(()), Err)
    }

    /// The type that the weights are stored in, if a model can run in it. GGUF's blocks have none.
    pub fn dtype(&self) -> Option<DType> {
        let part = |name: &str| self.stored.get(&format!("model.embed_tokens.{name}"));
        let stored = part("scales").or(part("weight")).filter(|stored| stored.quantized().is_none())?.dtype();
        (stored.is_half() || stored == DType::F32).then_some(stored)
    }

    /// Stores the embedding as the head too.
    pub fn untie_head(&mut self) {
        for part in ["weight", "scales", "biases"] {
            let embedding = self.stored.get(&format!("model.embed_tokens.{part}")).cloned();
            self.stored.remove(&format!("lm_head.{part}"));
            self.stored.extend(embedding.map(|tensor| (format!("lm_head.{part}"), tensor)));
        }
    }

    /// Puts a dense head in the place of the checkpoint's own.
    pub fn replace_head(&mut self, head: Array) {
        self.stored.retain(|name, _| !name.starts_with("lm_head."));
        self.stored.insert("lm_head.weight".to_owned(), head.into());
    }

    /// The weight of a layer as it is stored, which must have this shape.
    pub fn weight(&mut self, layer: &str, shape: &[usize]) -> Result<Weight> {
        let name = format!("{layer}.weight");
        self.join_affine(layer, shape[shape.len() - 1])?;
        match (name.split_once(".experts."), shape) {
            (Some((mlp, weight)), &[count, outputs, inputs]) if !self.stored.contains_key(&name) => {
                Ok(self.experts(mlp, weight, [count, outputs, inputs])?.into())
            }
            _ => self.take(&name, shape),
        }
    }

    /// The value of any other parameter, with the shape and the type of `blank`.
    pub fn parameter(&mut self, name: &str, blank: &Array) -> Result<Array> {
        let stored = self.get(name, blank.shape())?;
        let is_summed = self.norms_are_summed && name.ends_with("norm.weight") && !name.contains(".linear_attn.");
        Ok(if is_summed { stored.astype(DType::F32) - 1.0 } else { stored }.astype(blank.dtype()))
    }

    /// Makes one weight of a layer's words, scales and biases, if it has those. Their sizes tell the format.
    fn join_affine(&mut self, layer: &str, depth: usize) -> Result<()> {
        let name = |part: &str| format!("{layer}.{part}");
        if !self.stored.contains_key(&name("scales")) {
            return Ok(());
        }
        let mut part =
            |part: &str| Ok::<_, Error>(self.stored.remove(&name(part)).ok_or_else(|| missing(&name(part)))?.dense());
        let (words, scales, biases) = (part("weight")?, part("scales")?, part("biases")?);
        let (bits, group) = (32 * words.dim(-1) / depth, depth / scales.dim(-1).max(1));
        let packed = Quantized::from_affine(words, scales, biases, bits, group);
        let problem = |error: ferrofuse::Error| format!("is no packed form of rows of {depth}: {}", error.message());
        packed.check().map_err(|error| Error::tensor(&name("weight"), problem(error)))?;
        self.stored.insert(name("weight"), packed.into());
        Ok(())
    }

    /// One projection of all of a layer's experts. They are stored one by one, or stacked with gate and up joined.
    fn experts(&mut self, layer: &str, weight: &str, [count, outputs, inputs]: [usize; 3]) -> Result<Array> {
        let name = |rest: &str| format!("{layer}.experts.{rest}");
        if !self.stored.contains_key(&name("gate_up_proj")) {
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
        self.take(name, shape).map(|stored| stored.dense())
    }

    fn take(&mut self, name: &str, shape: &[usize]) -> Result<Weight> {
        let tensor = self.stored.get(name).ok_or_else(|| missing(name))?;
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

fn missing(name: &str) -> Error {
    Error::tensor(name, "is missing from the checkpoint")
}

/// The tensors of a folder, under the names of a text model in transformers.
fn read_shards(folder: &Path) -> Result<HashMap<String, Weight>> {
    let index = folder.join(INDEX);
    let shards = if index.exists() { shard_names(&index)? } else { [SINGLE_FILE.to_owned()].into() };
    let mut tensors = HashMap::new();
    for path in shards.iter().map(|shard| folder.join(shard)) {
        if !path.exists() {
            return Err(files::missing(&path));
        }
        for (name, tensor) in io::load_safetensors(&path)? {
            let name = name.strip_prefix(NESTED_PREFIX).map_or(name.clone(), |rest| format!("model.{rest}"));
            let name = name.trim_start_matches(MLX_PREFIX).replace(".switch_mlp.", ".experts.");
            tensors.insert(name, tensor.into());
        }
    }
    Ok(tensors)
}
