//! A model on a device: how it is loaded, and what its users need to know of it.

use std::path::Path;
use std::sync::Arc;

use ferrofuse::{Array, Arrays, DType, Device, async_eval, eval, random, s};
use ferrofuse_nn::Module;

use crate::checkpoint::{Config, Tensors};
use crate::{Decoder, Error, MemoryPlan, Result, memory, models};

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
}

impl Default for LoadOptions {
    fn default() -> LoadOptions {
        LoadOptions { device: None, dtype: None, context: None, batch: 1, random_weights: false }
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
    /// Loads the checkpoint in a folder. A run that cannot fit on the device is refused before any weight is read.
    pub fn load(folder: impl AsRef<Path>, options: &LoadOptions) -> Result<Model> {
        let (mut model, mut tensors) = Model::outline(folder.as_ref(), options, !options.random_weights)?;
        model.context = memory::fitting_context(&model, options.batch, options.context.is_none())?;

        let mut seed = 0;
        let decoder = Arc::make_mut(&mut model.decoder);
        decoder.try_update(|name, parameter: &mut Array| {
            seed += 1;
            *parameter = match &mut tensors {
                Some(tensors) => tensors.parameter(name, parameter)?,
                None => model.device.scope(|| random_like(parameter, seed)),
            };
            Ok::<_, Error>(())
        })?;
        tensors.map_or(Ok(()), Tensors::finish)?;
        // One at a time, so that what a weight was converted from is freed at once.
        decoder.arrays().into_iter().try_for_each(async_eval)?;
        eval(&*decoder)?;
        Ok(model)
    }

    /// The memory that a run with a full context will need. It reads the config and file headers, and allocates nothing.
    pub fn plan(folder: impl AsRef<Path>, options: &LoadOptions) -> Result<MemoryPlan> {
        let has_weights = !options.random_weights && Tensors::exist(folder.as_ref());
        let (model, _) = Model::outline(folder.as_ref(), options, has_weights)?;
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

    /// A model whose parameters are blank, and the tensors to fill them from.
    fn outline(folder: &Path, options: &LoadOptions, with_tensors: bool) -> Result<(Model, Option<Tensors>)> {
        let device = options.device.clone().unwrap_or_else(Device::current);
        device.check()?;
        let config = Config::load(folder)?;
        let family = models::Family::of(&config)?;
        let tensors = with_tensors.then(|| device.scope(|| Tensors::open(folder))).transpose()?;
        let stored = tensors.as_ref().and_then(Tensors::dtype);
        let dtype = options.dtype.or(stored).or(config.dtype()?).unwrap_or(DType::BF16);
        if !dtype.is_half() && dtype != DType::F32 {
            return Err(Error::Invalid(format!("a model runs in f32, bf16 or f16, not in {dtype}")));
        }
        let context = options.context.or(config.optional_size("max_position_embeddings")?).unwrap_or(DEFAULT_CONTEXT);
        check_range("the context", context, MAX_CONTEXT)?;
        check_range("the batch", options.batch, MAX_BATCH)?;

        let decoder = device.scope(|| family.build(&config, dtype))?;
        decoder.arrays().into_iter().try_for_each(Array::check)?;
        let vocabulary = config.size("vocab_size")?;
        Ok((Model { decoder: Arc::new(decoder), device, dtype, vocabulary, context }, tensors))
    }
}

fn check_range(name: &str, value: usize, most: usize) -> Result<()> {
    if !(1..=most).contains(&value) {
        return Err(Error::Invalid(format!("{name} is {value}, but must be from 1 to {most}")));
    }
    Ok(())
}

/// Uniform weights that keep activations near unit size. Vectors, which are norms and biases, stay as they are.
fn random_like(blank: &Array, seed: u64) -> Array {
    if blank.ndim() < 2 {
        return blank.clone();
    }
    // The fraction of a product of two random numbers costs far less than a random number for each element.
    let (rows, columns) = (blank.size() / blank.dim(-1), blank.dim(-1));
    let factors = random::uniform(&random::key(seed), &[1, rows + columns], DType::F32) * 60.0 + 4.0;
    let product = factors.slice(s![.., ..rows]).t() * factors.slice(s![.., rows..]);
    let centred = &product - product.astype(DType::I32) - 0.5;
    (centred * (12.0 / columns as f32).sqrt()).astype(blank.dtype()).reshape(blank.shape())
}
