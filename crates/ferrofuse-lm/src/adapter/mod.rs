//! Reads and writes LoRA adapters in PEFT's format.

mod config;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use ferrofuse::{Array, DType, io};
use ferrofuse_nn::{Linear, Lora, Module, Parameters};
use serde_json::{Value, json};

use self::config::LoraConfig;
use crate::architecture::Family;
use crate::checkpoint::files::{self, Object};
use crate::checkpoint::{Config, nested_name, text_model_name};
use crate::tensors::Tensors;
use crate::{Decoder, Error, LoadOptions, Result};

pub(crate) const CONFIG_FILE: &str = files::ADAPTER_CONFIG;
pub(crate) const WEIGHTS_FILE: &str = "adapter_model.safetensors";
/// The checkpoint in a training run's folder. It holds all that resuming needs, so an interrupted save cannot leave
/// files that disagree.
pub(crate) const STATE_FILE: &str = "training_state.safetensors";
/// What PEFT puts before a model's own names.
const PREFIX: &str = "base_model.model.";
/// PEFT saves the head's own weight with its factors, and loads it in the place of the model's.
const SAVED_HEAD: &str = "lm_head.base_layer.weight";

/// Fails if a model's folder also holds an adapter, and options name none.
///
/// transformers applies such an adapter only where PEFT is installed, and the weights may have it merged in already. A
/// training run never changes the weights, so in a folder with its checkpoint they are the base model.
pub(crate) fn check_is_chosen(model: &Path, options: &LoadOptions) -> Result<()> {
    if options.adapter.is_some() || !model.join(CONFIG_FILE).is_file() || model.join(STATE_FILE).is_file() {
        return Ok(());
    }
    let remedy = format!("to apply it, give this folder as the adapter too; to do without, move {CONFIG_FILE} away");
    Err(Error::file(model, format!("this folder holds both a model and an adapter; {remedy}")))
}

/// An adapter's files, with its tensors still lazy.
pub(crate) struct Adapter {
    path: PathBuf,
    config: LoraConfig,
    tensors: Vec<AdapterTensor>,
}

struct AdapterTensor {
    /// Its name in the model.
    name: String,
    /// Its name in the file, without PEFT's prefix. The config's patterns match this one.
    stored_name: String,
    array: Array,
}

/// Takes out the tensor that the model knows by this name.
fn take(tensors: &mut Vec<AdapterTensor>, name: &str) -> Option<AdapterTensor> {
    let index = tensors.iter().position(|tensor| tensor.name == name)?;
    Some(tensors.swap_remove(index))
}

impl Adapter {
    /// Opens the adapter in `folder`, on the current device.
    pub fn open(folder: &Path, family: &Family) -> Result<Adapter> {
        if folder.is_file() {
            return Err(Error::file(folder, format!("this is a file, and an adapter is a folder with {CONFIG_FILE}")));
        }
        let (config, path) = (LoraConfig::read(&folder.join(CONFIG_FILE))?, folder.join(WEIGHTS_FILE));
        if !path.exists() && path.with_extension("bin").exists() {
            let problem = "the file is missing, and pickles are not read; save the adapter as safetensors";
            return Err(Error::file(&path, problem));
        }
        let mut tensors = Vec::new();
        for (name, array) in io::load_safetensors(&path)?.into_iter().filter(|(name, _)| !family.ignores(name)) {
            let name = name.trim_start_matches(PREFIX);
            tensors.push(AdapterTensor { name: text_model_name(name), stored_name: name.to_owned(), array });
        }
        if tensors.is_empty() {
            return Err(Error::file(&path, "it holds no factors for the text model"));
        }
        Ok(Adapter { path, config, tensors })
    }

    /// Unties the LM head from the embedding, if the adapter has factors for the head.
    pub fn provide_head(&mut self, config: &mut Config, tensors: Option<&mut Tensors>) -> Result<()> {
        if !self.tensors.iter().any(|tensor| tensor.name.starts_with("lm_head.lora_")) {
            return Ok(());
        }
        match (tensors, take(&mut self.tensors, SAVED_HEAD)) {
            (Some(tensors), Some(head)) => tensors.replace_head(head.array),
            (Some(tensors), None) if config.flag("tie_word_embeddings")? => tensors.untie_head(),
            _ => {}
        }
        config.set("tie_word_embeddings", false);
        Ok(())
    }

    /// Attaches the factors, in `f32`, to the linear layers of `decoder`.
    pub fn attach(self, decoder: &mut Decoder) -> Result<()> {
        let Adapter { path, config, mut tensors } = self;
        decoder.try_update(|name, layer: &mut Linear| {
            let mismatch = |problem: &str| Error::file(&path, format!("`{name}`: {problem}"));
            let lora_a = take(&mut tensors, &format!("{name}.lora_A.weight"));
            let lora_b = take(&mut tensors, &format!("{name}.lora_B.weight"));
            let (lora_a, lora_b) = match (lora_a, lora_b) {
                (None, None) => return Ok(()),
                (Some(lora_a), Some(lora_b)) => (lora_a, lora_b),
                _ => return Err(mismatch("one of the two factors is missing")),
            };
            let module = lora_a.stored_name.trim_end_matches(".lora_A.weight");
            let (rank, configured) = (lora_a.array.shape().first().copied().unwrap_or(0), config.rank(module));
            if !config.targets(module) {
                return Err(mismatch(&format!("it has factors, but {CONFIG_FILE} leaves it out of `target_modules`")));
            }
            if rank != configured || rank == 0 {
                let problem = format!("its factors have rank {rank}, but `r` in {CONFIG_FILE} is {configured}");
                return Err(mismatch(&problem));
            }
            let lora =
                Lora::new(lora_a.array.astype(DType::F32), lora_b.array.astype(DType::F32), config.scale(module));
            layer.adapt(lora).map_err(|error| mismatch(&format!("{error}; is the adapter for another model?")))
        })?;
        let surplus = |name| format!("`{name}` is not a LoRA factor of one of this model's linear layers");
        tensors.iter().map(|tensor| &tensor.name).min().map_or(Ok(()), |name| Err(Error::file(&path, surplus(name))))
    }
}

/// The factors in a decoder, under the names that they have there.
pub(crate) fn factors(decoder: &Decoder) -> Parameters {
    let mut factors = Parameters::new();
    for (name, array) in decoder.parameters() {
        if name.contains(".lora_") {
            factors.insert(name, array.clone());
        }
    }
    factors
}

/// Writes [`factors`] as an adapter's weights.
pub(crate) fn write_weights(path: &Path, factors: &Parameters, is_nested: bool) -> Result<()> {
    let named = factors.iter().map(|(name, factor)| (format!("{PREFIX}{}", peft_name(name, is_nested)), factor));
    Ok(io::save_safetensors_with_metadata(path, named, [("format", "pt")])?)
}

/// The config of the adapter that `decoder` has, over the model called `base`.
pub(crate) fn config(decoder: &Decoder, base: &str, is_nested: bool) -> Value {
    let mut layers: BTreeMap<String, &Lora> = BTreeMap::new();
    for (name, lora) in decoder.find::<Lora>() {
        layers.insert(peft_name(&name, is_nested), lora);
    }
    let rank_and_alpha = |lora: &Lora| (lora.rank(), lora.scale() * lora.rank() as f64);
    let number = |x: f64| if x.fract() == 0.0 { json!(x as i64) } else { json!(x) };

    // The first layer sets `r` and `lora_alpha`, and the patterns list the layers that differ.
    let (rank, alpha) = layers.values().next().map(|lora| rank_and_alpha(lora)).unwrap_or_default();
    let (mut rank_pattern, mut alpha_pattern) = (Object::new(), Object::new());
    for (name, lora) in &layers {
        let (own_rank, own_alpha) = rank_and_alpha(lora);
        if (own_rank, own_alpha) != (rank, alpha) {
            rank_pattern.insert(name.clone(), own_rank.into());
            alpha_pattern.insert(name.clone(), number(own_alpha));
        }
    }

    // A short name stands for every layer that ends in it, also in a vision tower.
    let short = |name: &String| name.rsplit('.').next().unwrap_or_default().to_owned();
    let mut targets: BTreeSet<String> = layers.keys().map(short).collect();
    let is_left_out = |name: &String| targets.contains(&short(name)) && !layers.contains_key(name);
    if is_nested || decoder.find::<Linear>().iter().any(|(name, _)| is_left_out(name)) {
        targets = layers.keys().cloned().collect();
    }
    json!({
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": rank,
        "lora_alpha": number(alpha),
        "lora_dropout": 0.0,
        "bias": "none",
        "target_modules": targets,
        "rank_pattern": rank_pattern,
        "alpha_pattern": alpha_pattern,
        "inference_mode": true,
    })
}

fn peft_name(name: &str, is_nested: bool) -> String {
    if is_nested { nested_name(name) } else { name.to_owned() }
}
