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
/// The checkpoint beside a training run's adapter. It has all that resuming needs, so no save leaves parts that disagree.
pub(crate) const STATE_FILE: &str = "training_state.safetensors";
/// What PEFT puts before a model's own names.
const PREFIX: &str = "base_model.model.";
/// PEFT saves the head's own weight with its factors, and loads it in the place of the model's.
const SAVED_HEAD: &str = "lm_head.base_layer.weight";

/// Fails if a model's folder also holds an adapter, and options name none.
///
/// transformers applies such an adapter only where PEFT is installed, and the weights may have it merged in already.
/// A training run never changes the weights, so beside its checkpoint they are the base model.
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
    /// By their names in the model, each with its name in the file.
    tensors: BTreeMap<String, (String, Array)>,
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
        let mut tensors = BTreeMap::new();
        for (name, tensor) in io::load_safetensors(&path)?.into_iter().filter(|(name, _)| !family.ignores(name)) {
            let name = name.trim_start_matches(PREFIX);
            tensors.insert(text_model_name(name), (name.to_owned(), tensor));
        }
        if tensors.is_empty() {
            return Err(Error::file(&path, "it holds no factors for the text model"));
        }
        Ok(Adapter { path, config, tensors })
    }

    /// Gives a checkpoint a head that is apart from its embedding, if the adapter has factors for one.
    pub fn provide_head(&mut self, config: &mut Config, tensors: Option<&mut Tensors>) -> Result<()> {
        if !self.tensors.keys().any(|name| name.starts_with("lm_head.lora_")) {
            return Ok(());
        }
        match (tensors, self.tensors.remove(SAVED_HEAD)) {
            (Some(tensors), Some((_, head))) => tensors.replace_head(head),
            (Some(tensors), None) if config.flag("tie_word_embeddings")? => tensors.untie_head(),
            _ => {}
        }
        config.set("tie_word_embeddings", false);
        Ok(())
    }

    /// Puts the factors, in `f32`, beside the weights of `decoder`.
    pub fn attach(self, decoder: &mut Decoder) -> Result<()> {
        let Adapter { path, config, mut tensors } = self;
        decoder.try_update(|name, layer: &mut Linear| {
            let misfit = |problem: &str| Error::file(&path, format!("`{name}`: {problem}"));
            let [down, up] = ['A', 'B'].map(|letter| tensors.remove(&format!("{name}.lora_{letter}.weight")));
            let ((stored_name, down), (_, up)) = match (down, up) {
                (None, None) => return Ok(()),
                (Some(down), Some(up)) => (down, up),
                _ => return Err(misfit("one of the two factors is missing")),
            };
            let module = stored_name.trim_end_matches(".lora_A.weight");
            let (rank, configured) = (down.shape().first().copied().unwrap_or(0), config.rank(module));
            if !config.targets(module) {
                return Err(misfit(&format!("it has factors, but {CONFIG_FILE} leaves it out of `target_modules`")));
            }
            if rank != configured || rank == 0 {
                return Err(misfit(&format!("its factors have rank {rank}, but `r` in {CONFIG_FILE} is {configured}")));
            }
            let lora = Lora::new(down.astype(DType::F32), up.astype(DType::F32), config.scale(module));
            layer.adapt(lora).map_err(|error| misfit(&format!("{error}; is the adapter for another model?")))
        })?;
        let surplus = |name| format!("`{name}` is not a LoRA factor of one of this model's linear layers");
        tensors.keys().next().map_or(Ok(()), |name| Err(Error::file(&path, surplus(name))))
    }
}

/// The factors in a decoder, under the names that they have there.
pub(crate) fn factors(decoder: &Decoder) -> Parameters {
    let is_factor = |(name, _): &(String, &Array)| name.contains(".lora_");
    decoder.parameters().into_iter().filter(is_factor).map(|(name, factor)| (name, factor.clone())).collect()
}

/// Writes [`factors`] as an adapter's weights.
pub(crate) fn write_weights(path: &Path, factors: &Parameters, is_nested: bool) -> Result<()> {
    let named = factors.iter().map(|(name, factor)| (format!("{PREFIX}{}", peft_name(name, is_nested)), factor));
    Ok(io::save_safetensors_with_metadata(path, named, [("format", "pt")])?)
}

/// The config of the adapter that `decoder` has, over the model called `base`.
pub(crate) fn config(decoder: &Decoder, base: &str, is_nested: bool) -> Value {
    let sizes =
        |(name, lora): (String, &Lora)| (peft_name(&name, is_nested), (lora.rank(), lora.scale() * lora.rank() as f64));
    let layers: BTreeMap<String, (usize, f64)> = decoder.find().into_iter().map(sizes).collect();
    let (rank, alpha) = layers.values().next().copied().unwrap_or_default();
    let others = || layers.iter().filter(|&(_, &own)| own != (rank, alpha));
    let number = |x: f64| if x.fract() == 0.0 { json!(x as i64) } else { json!(x) };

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
        "rank_pattern": Object::from_iter(others().map(|(name, own)| (name.clone(), own.0.into()))),
        "alpha_pattern": Object::from_iter(others().map(|(name, own)| (name.clone(), number(own.1)))),
        "inference_mode": true,
    })
}

fn peft_name(name: &str, is_nested: bool) -> String {
    if is_nested { nested_name(name) } else { name.to_owned() }
}
