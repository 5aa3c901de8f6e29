//! A model on a device: how it is loaded, and what its users need to know of it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use ferrofuse::{Array, Arrays, DType, Device};

use crate::adapter::{self, Adapter};
use crate::cache::{Cache, CacheSize, LayerState};
use crate::checkpoint::{Config, Tensors};
use crate::loading::{self, Source};
use crate::quantization::Scheme;
use crate::{Decoder, Error, MemoryPlan, Result, Unquantized, gguf, memory, models};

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
    /// The folder of a LoRA adapter in PEFT's format, to run beside the weights. Its tokenizer, chat template and
    /// generation config take the place of the model's.
    pub adapter: Option<PathBuf>,
    /// A file with a Jinja chat template, to use in place of the model's or the adapter's own.
    pub chat_template: Option<PathBuf>,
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
            chat_template: None,
        }
    }
}

impl LoadOptions {
    /// Names the first size that is out of its range.
    pub fn check(&self) -> Result<()> {
        self.context.iter().try_for_each(|&context| check_range("the context", context, MAX_CONTEXT))?;
        check_batch(self.batch)
    }
}

pub(crate) fn check_batch(batch: usize) -> Result<()> {
    check_range("the batch", batch, MAX_BATCH)
}

/// A network with its weights on a device. Clones share them.
#[derive(Clone)]
pub struct Model {
    decoder: Arc<Decoder>,
    device: Device,
    dtype: DType,
    vocabulary: usize,
    context: usize,
    /// The most bytes that reading the weights holds at once.
    pub(crate) loading_bytes: u64,
    /// What the network was built from.
    pub(crate) config: Config,
    /// What it was loaded with.
    pub(crate) options: LoadOptions,
}

impl Model {
    /// Loads the checkpoint in a folder or a GGUF file. A run that cannot fit on the device is refused before any weight
    /// is read.
    pub fn load(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Model> {
        let mut model = Model::unread(path.as_ref(), options, !options.random_weights)?;
        model.context = memory::fitting_context(&model, options.batch, options.context.is_none())?;
        let decoder = Arc::make_mut(&mut model.decoder);
        if options.random_weights {
            model.device.scope(|| loading::randomise(decoder))?;
        }
        loading::read(decoder)?;
        Ok(model)
    }

    /// The memory that a run with a full context will need. It loads no weights.
    pub fn plan(path: impl AsRef<Path>, options: &LoadOptions) -> Result<MemoryPlan> {
        let has_weights = !options.random_weights && Tensors::exist(path.as_ref())?;
        let model = Model::unread(path.as_ref(), options, has_weights)?;
        MemoryPlan::new(&model, options.batch, model.context)
    }

    /// What `options.bits` will leave as it is stored, if anything. It reads only the config.
    pub fn unquantized(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Option<Unquantized>> {
        let Some(scheme) = Scheme::asked(options)? else { return Ok(None) };
        let config = Config::load(path.as_ref())?;
        let blank = Device::cpu().scope(|| models::Family::of(&config)?.build(&config, DType::F32))?;
        Ok(Unquantized::of(&blank, scheme))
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

    /// Whether it predicts tokens. An encoder does not, nor does a decoder without its head; both give embeddings.
    pub fn generates(&self) -> bool {
        self.decoder.has_head() && !self.is_encoder()
    }

    pub(crate) fn check_generates(&self) -> Result<()> {
        let problem = "this model gives embeddings, and cannot generate; use `ferrofuse embed` or /v1/embeddings";
        if self.generates() { Ok(()) } else { Err(Error::Unsupported(problem.to_owned())) }
    }

    /// Whether it keeps no state, and so must read each text whole.
    pub(crate) fn is_encoder(&self) -> bool {
        self.decoder.states().iter().all(|state| *state == LayerState::default())
    }

    /// Whether, within the context, a token's rotation depends on the length of its sequence.
    pub(crate) fn rotates_by_length(&self) -> bool {
        self.decoder.length_class(self.context) > 0
    }

    /// The bytes of all weights.
    pub fn weight_bytes(&self) -> u64 {
        crate::bytes::total(self.decoder())
    }

    /// A model whose parameters are still lazy: the checkpoint's tensors, or else blanks of their sizes.
    pub(crate) fn unread(folder: &Path, options: &LoadOptions, with_tensors: bool) -> Result<Model> {
        options.check()?;
        let device = options.device.clone().unwrap_or_else(Device::current);
        device.check()?;
        let config = Config::load(folder)?;
        let family = models::Family::of(&config)?;
        adapter::check_is_chosen(folder, options)?;
        let mut config = family.complete(&config);
        let mut tensors = with_tensors.then(|| device.scope(|| Tensors::open(folder, &config))).transpose()?;
        if let Some(tensors) = &mut tensors {
            tensors.skip(|name| family.is_harmless(name));
            tensors.resolve_head(folder, &mut config)?;
        }
        let open = |folder| device.scope(|| Adapter::open(folder, &family));
        let mut adapter = options.adapter.as_deref().map(open).transpose()?;
        if let Some(adapter) = &mut adapter {
            adapter.provide_head(&mut config, tensors.as_mut())?;
        }
        let stored = tensors.as_ref().and_then(Tensors::dtype).or(config.dtype()?);
        let dtype = options.dtype.or(stored).unwrap_or(DType::BF16);
        if !dtype.is_half() && dtype != DType::F32 {
            return Err(Error::Invalid(format!("a model runs in f32, bf16 or f16, not in {dtype}")));
        }
        let context = options.context.or(config.optional_size("max_position_embeddings")?).unwrap_or(DEFAULT_CONTEXT);
        check_range("the context", context, MAX_CONTEXT)?;
        if gguf::is_file(folder) {
            gguf::choose_rope_factors(&mut config, context)?;
        }

        let mut decoder = device.scope(|| family.build(&config, dtype))?;
        decoder.arrays().into_iter().try_for_each(Array::check)?;
        let blanks = Source::Blanks(&config, stored.filter(|_| !options.random_weights).unwrap_or(dtype));
        let (source, scheme) = (tensors.map_or(blanks, Source::Tensors), Scheme::asked(options)?);
        let loading_bytes = device.scope(|| loading::fill(&mut decoder, source, scheme))?;
        // Random weights are made in their final form.
        let loading_bytes = if options.random_weights { 0 } else { loading_bytes };
        if let Some(adapter) = adapter {
            adapter.attach(&mut decoder)?;
        }
        let vocabulary = config.size("vocab_size")?;
        let (decoder, options) = (Arc::new(decoder), options.clone());
        Ok(Model { decoder, device, dtype, vocabulary, context, loading_bytes, config, options })
    }
}

impl Cache {
    /// An empty cache on the model's device. It takes memory when it is first evaluated or used.
    pub fn new(model: &Model, size: CacheSize) -> Cache {
        model.device().scope(|| Cache::of(&model.decoder().states(), model.dtype(), size))
    }
}

fn check_range(name: &str, value: usize, most: usize) -> Result<()> {
    if !(1..=most).contains(&value) {
        return Err(Error::Invalid(format!("{name} is {value}, but must be from 1 to {most}")));
    }
    Ok(())
}
