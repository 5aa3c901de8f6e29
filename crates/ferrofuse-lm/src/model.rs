//! A model on a device: how it is loaded, and what its users need to know of it.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ferrofuse::{Array, Arrays, DType, Device, async_eval, eval};
use ferrofuse_nn::{Module, Weight};

use crate::checkpoint::{Config, Tensors};
use crate::quantization::Scheme;
use crate::{Decoder, Error, MemoryPlan, Result, adapter, memory, models, random_weights};

/// The context of a model whose config names none.
const DEFAULT_CONTEXT: usize = 2048;
/// Positions are 32-bit, and must stay so when they are rounded up to whole pages and chunks.
const MAX_CONTEXT: usize = 1 << 30;
const MAX_BATCH: usize = 1 << 16;

/// How to load a model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LoadOptions {
    /// Where to run; by default the current device.
    pub device: Option<Device>,
    /// The float type to run in; by default that of the weights.
    pub dtype: Option<DType>,
    /// The most tokens of a sequence; by default the model's own limit, or as many as fit.
    pub context: Option<usize>,
    /// How many sequences the memory must suffice for; by default 1.
    pub batch: usize,
    /// Makes up the weights instead of reading them, which is enough to measure speed.
    pub random_weights: bool,
    /// Quantises the weights to this many bits while they are loaded; by default they stay as they are stored.
    pub bits: Option<usize>,
    /// With `bits`, how many weights share a scale; by default 64.
    pub group_size: usize,
    /// The folder of a LoRA adapter in PEFT's format, to run beside the weights.
    pub adapter: Option<PathBuf>,
}

impl Default for LoadOptions {
    fn default() -> LoadOptions {
        LoadOptions {
            device: None,
            dtype: None,
            context: None,
            batch: 1,
            random_weights: false,
            bits: None,
            group_size: 64,
            adapter: None,
        }
    }
}

/// A network with its weights on a device. Clones share them.
#[derive(Clone)]
pub struct Model {
    decoder: Arc<Decoder>,
    device: Device,
    dtype: DType,
    vocabulary: usize,
    context: usize,
}

impl Model {
    /// Loads the checkpoint in a folder or a GGUF file. A run that cannot fit on the device is refused before any weight
    /// is read.
    pub fn load(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Model> {
        let mut model = Model::unread(path.as_ref(), options, !options.random_weights)?;
        model.context = memory::fitting_context(&model, options.batch, options.context.is_none())?;
        let decoder = Arc::make_mut(&mut model.decoder);
        if options.random_weights {
            model.device.scope(|| randomise(decoder))?;
        }
        // One at a time, so that what a weight was converted from is freed at once.
        decoder.find::<Weight>().into_iter().try_for_each(|(_, weight)| async_eval(weight))?;
        decoder.arrays().into_iter().try_for_each(async_eval)?;
        eval(&*decoder)?;
        Ok(model)
    }

    /// The memory that a run with a full context will need. It reads the config and file headers, and allocates nothing.
    pub fn plan(path: impl AsRef<Path>, options: &LoadOptions) -> Result<MemoryPlan> {
        let has_weights = !options.random_weights && Tensors::exist(path.as_ref());
        let model = Model::unread(path.as_ref(), options, has_weights)?;
        MemoryPlan::new(&model, options.batch, model.context)
    }

    /// The network.
    pub fn decoder(&self) -> &Decoder {
        &self.decoder
    }

    /// The device that holds the weights.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The float type that the model runs in.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of token ids.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// The most tokens that a sequence may have.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The bytes of all weights.
    pub fn weight_bytes(&self) -> u64 {
        memory::bytes(self.decoder())
    }

    /// A model whose parameters are still lazy: the checkpoint's tensors, or else blanks of their sizes.
    pub(crate) fn unread(folder: &Path, options: &LoadOptions, with_tensors: bool) -> Result<Model> {
        let device = options.device.clone().unwrap_or_else(Device::current);
        device.check()?;
        let config = Config::load(folder)?;
        let family = models::Family::of(&config)?;
        let tensors = with_tensors.then(|| device.scope(|| Tensors::open(folder, &config))).transpose()?;
        let stored = tensors.as_ref().and_then(Tensors::dtype);
        let dtype = options.dtype.or(stored).or(config.dtype()?).unwrap_or(DType::BF16);
        if !dtype.is_half() && dtype != DType::F32 {
            return Err(Error::Invalid(format!("a model runs in f32, bf16 or f16, not in {dtype}")));
        }
        let context = options.context.or(config.optional_size("max_position_embeddings")?).unwrap_or(DEFAULT_CONTEXT);
        check_range("the context", context, MAX_CONTEXT)?;
        check_range("the batch", options.batch, MAX_BATCH)?;

        let mut decoder = device.scope(|| family.build(&config, dtype))?;
        decoder.arrays().into_iter().try_for_each(Array::check)?;
        fill(&mut decoder, tensors, &config, Scheme::asked(options)?)?;
        if let Some(folder) = &options.adapter {
            device.scope(|| adapter::attach(&mut decoder, folder))?;
        }
        let vocabulary = config.size("vocab_size")?;
        Ok(Model { decoder: Arc::new(decoder), device, dtype, vocabulary, context })
    }
}

/// Gives each parameter its tensor, and each weight its format. Without tensors, the config tells the formats.
fn fill(decoder: &mut Decoder, mut tensors: Option<Tensors>, config: &Config, asked: Option<Scheme>) -> Result<()> {
    decoder.try_update(|layer, weight: &mut Weight| {
        let mut scheme = asked;
        match &mut tensors {
            Some(tensors) => *weight = tensors.weight(layer, weight)?,
            None => scheme = scheme.or(Scheme::configured(config, layer)?),
        }
        if let Some(scheme) = scheme {
            *weight = scheme.apply(layer, weight);
        }
        Ok::<_, Error>(weight.check()?)
    })?;
    let Some(mut tensors) = tensors else { return Ok(()) };
    update_others(decoder, |name, blank| tensors.parameter(name, blank))?;
    tensors.finish()
}

fn randomise(decoder: &mut Decoder) -> Result<()> {
    let mut seeds = 1..;
    let mut seed = || seeds.next().unwrap_or_default();
    decoder.try_update(|_, weight: &mut Weight| {
        *weight = random_weights::weight_like(weight, seed());
        weight.check()
    })?;
    update_others(decoder, |_, blank| Ok(random_weights::array_like(blank, seed())))
}

/// Replaces the parameters that are no part of a [`Weight`].
fn update_others(decoder: &mut Decoder, mut new: impl FnMut(&str, &Array) -> Result<Array>) -> Result<()> {
    let of_weights = decoder.weight_parts();
    decoder.try_update(|name, parameter: &mut Array| {
        if !of_weights.contains(name) {
            *parameter = new(name, parameter)?;
        }
        Ok(())
    })
}

impl Decoder {
    /// The names of the parameters that make up a [`Weight`].
    pub(crate) fn weight_parts(&self) -> HashSet<String> {
        let weights = self.find::<Weight>();
        let parts =
            weights.iter().flat_map(|(layer, weight)| weight.parameters().into_iter().map(move |part| (layer, part)));
        parts.map(|(layer, (part, _))| format!("{layer}.{part}")).collect()
    }
}

fn check_range(name: &str, value: usize, most: usize) -> Result<()> {
    if !(1..=most).contains(&value) {
        return Err(Error::Invalid(format!("{name} is {value}, but must be from 1 to {most}")));
    }
    Ok(())
}
