//! A model on a device: how it is loaded, and what its users need to know of it.

use std::path::Path;
use std::sync::Arc;

use ferrofuse::{Array, Arrays, DType, Device};

use crate::adapter::{self, Adapter};
use crate::architecture::Family;
use crate::cache::{Cache, CacheSize, LayerState};
use crate::checkpoint::Config;
use crate::load_options::check_context;
use crate::ranks::Ranks;
use crate::tensors::Tensors;
use crate::vision::Vision;
use crate::weight_loader::{self, Overheads, Source};
use crate::{Decoder, DraftKind, Error, Image, LoadOptions, PlacedImage, Result, Unquantized, gguf, source};

/// The context of a model whose config names none.
const DEFAULT_CONTEXT: usize = 2048;
/// A family that may have an MTP head ignores this tensor unless the head is asked for.
const MTP_TENSOR: &str = "mtp.fc.weight";
const TIED: &str = "tie_word_embeddings";

/// A network with its weights on a device. Clones share them.
#[derive(Clone)]
pub struct Model {
    decoder: Arc<Decoder>,
    pub(crate) device: Device,
    dtype: DType,
    vocabulary: usize,
    pub(crate) context: usize,
    pub(crate) overheads: Arc<Overheads>,
    /// The scratch memory of its passes, if memory was so short that loading had to compute it, and else 0.
    pub(crate) scratch_bytes: u64,
    /// What the network was built from.
    pub(crate) config: Config,
    /// Whether PEFT names its layers as part of a multimodal model.
    pub(crate) nests_adapters: bool,
    /// What it was loaded with.
    pub(crate) options: LoadOptions,
    pub(crate) vision: Arc<Vision>,
    /// The ranks that it runs on, if several.
    pub(crate) ranks: Option<Arc<Ranks>>,
}

impl Model {
    /// Reads the weights of a [lazy](Model::lazy) model onto its device.
    pub(crate) fn materialize(mut self) -> Result<Model> {
        let decoder = Arc::make_mut(&mut self.decoder);
        if self.options.random_weights {
            self.device.scope(|| weight_loader::randomise(decoder))?;
        }
        weight_loader::read(decoder)?;
        Ok(self)
    }

    pub(crate) fn decoder_mut(&mut self) -> &mut Decoder {
        Arc::make_mut(&mut self.decoder)
    }

    /// What `options.bits` will leave as it is stored, if anything. It reads only the config.
    pub fn unquantized(path: impl AsRef<Path>, options: &LoadOptions) -> Result<Option<Unquantized>> {
        let Some(scheme) = options.quantization()? else { return Ok(None) };
        let (family, config) = source::family(path.as_ref())?;
        let blank = Device::cpu().scope(|| (family.build)(&config, DType::F32))?;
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

    /// Whether it predicts tokens. An encoder does not, nor does a decoder without its LM head; both give embeddings.
    pub fn generates(&self) -> bool {
        self.decoder.has_lm_head() && !self.is_encoder()
    }

    pub(crate) fn check_generates(&self) -> Result<()> {
        let problem = "this model gives embeddings, and cannot generate; use `ferrofuse embed` or /v1/embeddings";
        if self.generates() { Ok(()) } else { Err(Error::Unsupported(problem.to_owned())) }
    }

    /// Says why the model takes no images, if it does not. It reads no weights.
    pub fn check_images(&self) -> Result<()> {
        if self.ranks.is_some() {
            return Err(Error::Unsupported("a model on several ranks takes no images".to_owned()));
        }
        self.vision.check()
    }

    /// Decodes the images that a prompt's `placeholder` tokens stand for, and expands each placeholder to all of its
    /// image's tokens.
    ///
    /// The first call loads the vision tower.
    pub fn place_images(&self, prompt: &mut Vec<u32>, placeholder: u32, images: &[Image]) -> Result<Vec<PlacedImage>> {
        if !images.is_empty() {
            self.check_images()?;
        }
        self.vision.place(prompt, placeholder, images, self.context)
    }

    /// Whether it caches nothing, and so must process each text in one pass.
    pub(crate) fn is_encoder(&self) -> bool {
        self.decoder.states().iter().all(|state| *state == LayerState::default())
    }

    /// Whether, within the context, a token's RoPE depends on the length of its sequence.
    pub(crate) fn rotates_by_length(&self) -> bool {
        self.decoder.length_class(self.context) > 0
    }

    /// The bytes of all weights, [those on the host](Model::host_weights) too. Of several ranks, this one's.
    pub fn weight_bytes(&self) -> u64 {
        crate::bytes::total(self.decoder())
    }

    /// A model whose parameters are still lazy: the checkpoint's tensors, or without `with_tensors`, zeros of their
    /// shapes and formats.
    pub(crate) fn lazy(path: &Path, options: &LoadOptions, with_tensors: bool) -> Result<Model> {
        options.check()?;
        let (family, config) = source::family(path)?;
        let open = |with_mtp| Model::open(path, family, config.clone(), options, with_tensors, with_mtp);
        // Some configs list an MTP head that the checkpoint has dropped, so the tensors decide if there are any.
        let may_have_mtp = family.ignores(MTP_TENSOR) && (with_tensors || config.announces_mtp_head());
        match options.draft {
            DraftKind::Head => open(true),
            DraftKind::Auto if may_have_mtp => open(true).or_else(|_| open(false)),
            _ => open(false),
        }
    }

    fn open(
        path: &Path,
        family: Family,
        mut config: Config,
        options: &LoadOptions,
        with_tensors: bool,
        with_mtp: bool,
    ) -> Result<Model> {
        let device = options.device.clone().unwrap_or_else(Device::current);
        device.check()?;
        if with_mtp {
            config.request_mtp_head();
        }
        adapter::check_is_chosen(path, options)?;

        // The stored tensors and the adapter decide whether the LM head is tied, so they come before the network.
        let map_tensors = |config: &Config| source::tensors(path, &family, config);
        let mut tensors = with_tensors.then(|| device.scope(|| map_tensors(&config))).transpose()?;
        let mut lacks_head = false;
        if let Some(tensors) = &mut tensors {
            if with_mtp && family.ignores(MTP_TENSOR) && !tensors.names().any(|name| name.starts_with("mtp.")) {
                return Err(Error::file(path, "this checkpoint has no multi-token prediction head that can draft"));
            }
            tensors.resolve_head(&mut config, &map_tensors)?;
            // sentence-transformers saves a decoder without its LM head. Tying it keeps the network from asking for
            // one.
            lacks_head = !tensors.has_head() && !config.flag(TIED)? && path.join("modules.json").is_file();
            if lacks_head {
                config.set(TIED, true);
            }
        }
        let open_adapter = |folder| device.scope(|| Adapter::open(folder, &family));
        let mut adapter = options.adapter.as_deref().map(open_adapter).transpose()?;
        if let Some(adapter) = &mut adapter {
            adapter.provide_head(&mut config, tensors.as_mut())?;
        }

        let stored_dtype = tensors.as_ref().and_then(Tensors::dtype).or(config.dtype()?);
        let dtype = compute_dtype(options.dtype, stored_dtype, &family)?;
        let context = options.context.or(config.optional_size("max_position_embeddings")?).unwrap_or(DEFAULT_CONTEXT);
        check_context(context)?;
        if gguf::is_file(path) {
            gguf::choose_rope_factors(&mut config, context)?;
        }

        let mut decoder = device.scope(|| (family.build)(&config, dtype))?;
        if with_mtp && !decoder.has_mtp_head() {
            let kind = family.model_type;
            let problem = format!("a model of the type `{kind}` has no multi-token prediction head that can draft");
            return Err(Error::Unsupported(problem));
        }
        if lacks_head {
            decoder.disable_head();
        }
        if let Some(most) = decoder.max_positions().filter(|&most| context > most) {
            return Err(Error::Invalid(format!("the context is {context}, but this model has only {most} positions")));
        }
        decoder.arrays().into_iter().try_for_each(Array::check)?;

        let weights = match tensors {
            Some(tensors) => Source::Tensors(tensors),
            None if options.random_weights => Source::Zeros(&config, dtype),
            None => Source::Zeros(&config, stored_dtype.unwrap_or(dtype)),
        };
        let scheme = options.quantization()?;
        let overheads = device.scope(|| weight_loader::fill(&mut decoder, weights, scheme))?;
        if let Some(adapter) = adapter {
            adapter.attach(&mut decoder)?;
        }
        let vision = Vision::new(path, family, options, &device, dtype, decoder.hidden_size());
        if options.images && options.mmproj.is_some() {
            vision.check()?;
        }
        Ok(Model {
            vocabulary: config.size("vocab_size")?,
            vision: Arc::new(vision),
            nests_adapters: family.export.nests_adapters && source::is_nested(path)?,
            decoder: Arc::new(decoder),
            device,
            dtype,
            context,
            // Random weights are generated in their final format.
            overheads: Arc::new(if options.random_weights { Overheads::default() } else { overheads }),
            scratch_bytes: 0,
            config,
            options: options.clone(),
            ranks: None,
        })
    }
}

/// The float type to run in: the one asked for, or else the stored one if the family can run in that.
fn compute_dtype(asked: Option<DType>, stored: Option<DType>, family: &Family) -> Result<DType> {
    let usable = stored.filter(|&dtype| dtype != DType::F16 || !family.overflows_f16);
    let dtype = asked.or(usable).unwrap_or(DType::BF16);
    if !dtype.is_half() && dtype != DType::F32 {
        return Err(Error::Invalid(format!("a model runs in f32, bf16 or f16, not in {dtype}")));
    }
    Ok(dtype)
}

impl Cache {
    /// An empty cache on the model's device. It takes memory when it is first evaluated or used.
    pub fn new(model: &Model, size: CacheSize) -> Cache {
        Cache::on_this_rank(model.decoder().distribution(), size, |size| Cache::whole(model, size))
    }

    /// A cache with the layers of all ranks.
    pub(crate) fn whole(model: &Model, size: CacheSize) -> Cache {
        model.device().scope(|| Cache::of(&model.decoder().states(), model.dtype(), model.options.cache_type, size))
    }
}
