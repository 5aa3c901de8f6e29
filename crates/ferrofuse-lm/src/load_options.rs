//! What a user can choose when a model is loaded.

use std::path::PathBuf;

use ferrofuse::distributed::Group;
use ferrofuse::{DType, Device};

use crate::quantization::Scheme;
use crate::{CacheType, Error, Result};

/// Positions are 32-bit, and must stay so when they are rounded up to whole pages and chunks.
const MAX_CONTEXT: usize = 1 << 30;
const MAX_BATCH: usize = 1 << 16;

/// How to load a model. Each field has a builder method of its name.
///
/// ```
/// use ferrofuse_lm::LoadOptions;
///
/// let options = LoadOptions::new().context(4096).bits(4).adapter("my-adapter");
/// assert_eq!((options.context, options.group_size), (Some(4096), 64));
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LoadOptions {
    /// Where to run; by default the current device.
    pub device: Option<Device>,
    /// The float type to run in; by default that of the weights.
    pub dtype: Option<DType>,
    /// How the KV cache holds keys and values; by default in that type.
    pub cache_type: CacheType,
    /// The most tokens of a sequence; by default the model's own limit, or as many as fit.
    pub context: Option<usize>,
    /// How many sequences the memory must suffice for; by default 1.
    pub batch: usize,
    /// Generates random weights instead of reading them, which is enough to measure speed.
    pub random_weights: bool,
    /// Quantises the weights to this many bits while they are loaded; by default they stay as they are stored.
    pub bits: Option<usize>,
    /// With `bits`, how many weights share a scale; by default 64.
    pub group_size: usize,
    /// The folder of a LoRA adapter in PEFT's format, to apply without merging. Its tokenizer, chat template and
    /// generation config take the place of the model's.
    pub adapter: Option<PathBuf>,
    /// A file with a Jinja chat template, to use in place of the model's or the adapter's own.
    pub chat_template: Option<PathBuf>,
    /// The speculation to load and to plan memory for; by default none. [`DraftKind::Auto`] loads the multi-token
    /// prediction head if the checkpoint has one, and [`DraftKind::Head`] fails without.
    pub draft: DraftKind,
    /// The bytes to leave free on a GPU, if need be by keeping weights on the host: for a draft model or a large cache.
    pub reserved_bytes: u64,
    /// Whether to leave room on a GPU for what an [`Engine`](crate::Engine) needs beyond the memory plan; by default
    /// true. A [`Session`](crate::Session) and a [`Generator`](crate::Generator) need none.
    pub room_for_engine: bool,
    /// Whether a model with a vision tower takes images; by default it does. The tower loads with the first image.
    pub images: bool,
    /// The GGUF file with the vision tower; by default the checkpoint's own, or the `mmproj` next to a GGUF file.
    pub mmproj: Option<PathBuf>,
    /// Larger images are scaled down to about this many tokens; by default the model's preprocessor decides.
    pub max_image_tokens: Option<usize>,
    /// Runs the model on the ranks of a group. Rank 0 loads and uses it as usual, and the others call
    /// [`Model::follow`](crate::Model::follow).
    pub parallel: Option<Parallel>,
}

/// The speculative decoding that a model is loaded for. It converts into the [`Draft`](crate::Draft) of the same name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DraftKind {
    /// No drafts.
    #[default]
    None,
    /// The multi-token prediction head if the checkpoint has one, and else lookup.
    Auto,
    /// Drafts that need nothing more of the checkpoint: those of n-gram lookup, or of a draft model.
    Lookup,
    /// The multi-token prediction head, which the checkpoint must have.
    Head,
}

/// How the ranks of a group share a model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Parallel {
    /// Tensor parallelism: each rank has a shard of every layer's heads and channels. It needs a fast link, and makes
    /// each pass faster.
    Tensor(Group),
    /// Pipeline parallelism: each rank has some of the layers, in proportion to its free memory. Little is sent, and a
    /// pass takes as long as on one device.
    Pipeline(Group),
}

impl Parallel {
    pub(crate) fn group(&self) -> &Group {
        let (Parallel::Tensor(group) | Parallel::Pipeline(group)) = self;
        group
    }

    pub(crate) fn name(&self) -> &'static str {
        if matches!(self, Parallel::Tensor(_)) { "tensor" } else { "pipeline" }
    }
}

impl Default for LoadOptions {
    fn default() -> LoadOptions {
        LoadOptions {
            device: None,
            dtype: None,
            cache_type: CacheType::Auto,
            context: None,
            batch: 1,
            random_weights: false,
            bits: None,
            group_size: 64,
            adapter: None,
            chat_template: None,
            draft: DraftKind::None,
            reserved_bytes: 0,
            room_for_engine: true,
            images: true,
            mmproj: None,
            max_image_tokens: None,
            parallel: None,
        }
    }
}

impl LoadOptions {
    /// The defaults.
    pub fn new() -> LoadOptions {
        LoadOptions::default()
    }

    /// Sets [`device`](field@Self::device).
    #[must_use]
    pub fn device(self, device: impl Into<Option<Device>>) -> LoadOptions {
        LoadOptions { device: device.into(), ..self }
    }

    /// Sets [`dtype`](field@Self::dtype).
    #[must_use]
    pub fn dtype(self, dtype: impl Into<Option<DType>>) -> LoadOptions {
        LoadOptions { dtype: dtype.into(), ..self }
    }

    /// Sets [`cache_type`](field@Self::cache_type).
    #[must_use]
    pub fn cache_type(self, cache_type: CacheType) -> LoadOptions {
        LoadOptions { cache_type, ..self }
    }

    /// Sets [`context`](field@Self::context).
    #[must_use]
    pub fn context(self, context: impl Into<Option<usize>>) -> LoadOptions {
        LoadOptions { context: context.into(), ..self }
    }

    /// Sets [`batch`](field@Self::batch).
    #[must_use]
    pub fn batch(self, batch: usize) -> LoadOptions {
        LoadOptions { batch, ..self }
    }

    /// Sets [`random_weights`](field@Self::random_weights).
    #[must_use]
    pub fn random_weights(self, random_weights: bool) -> LoadOptions {
        LoadOptions { random_weights, ..self }
    }

    /// Sets [`bits`](field@Self::bits).
    #[must_use]
    pub fn bits(self, bits: impl Into<Option<usize>>) -> LoadOptions {
        LoadOptions { bits: bits.into(), ..self }
    }

    /// Sets [`group_size`](field@Self::group_size).
    #[must_use]
    pub fn group_size(self, group_size: usize) -> LoadOptions {
        LoadOptions { group_size, ..self }
    }

    /// Sets [`adapter`](field@Self::adapter).
    #[must_use]
    pub fn adapter(self, adapter: impl Into<PathBuf>) -> LoadOptions {
        LoadOptions { adapter: Some(adapter.into()), ..self }
    }

    /// Sets [`chat_template`](field@Self::chat_template).
    #[must_use]
    pub fn chat_template(self, chat_template: impl Into<PathBuf>) -> LoadOptions {
        LoadOptions { chat_template: Some(chat_template.into()), ..self }
    }

    /// Sets [`draft`](field@Self::draft).
    #[must_use]
    pub fn draft(self, draft: DraftKind) -> LoadOptions {
        LoadOptions { draft, ..self }
    }

    /// Sets [`reserved_bytes`](field@Self::reserved_bytes).
    #[must_use]
    pub fn reserved_bytes(self, reserved_bytes: u64) -> LoadOptions {
        LoadOptions { reserved_bytes, ..self }
    }

    /// Sets [`room_for_engine`](field@Self::room_for_engine).
    #[must_use]
    pub fn room_for_engine(self, room_for_engine: bool) -> LoadOptions {
        LoadOptions { room_for_engine, ..self }
    }

    /// Sets [`images`](field@Self::images).
    #[must_use]
    pub fn images(self, images: bool) -> LoadOptions {
        LoadOptions { images, ..self }
    }

    /// Sets [`mmproj`](field@Self::mmproj).
    #[must_use]
    pub fn mmproj(self, mmproj: impl Into<PathBuf>) -> LoadOptions {
        LoadOptions { mmproj: Some(mmproj.into()), ..self }
    }

    /// Sets [`max_image_tokens`](field@Self::max_image_tokens).
    #[must_use]
    pub fn max_image_tokens(self, max_image_tokens: impl Into<Option<usize>>) -> LoadOptions {
        LoadOptions { max_image_tokens: max_image_tokens.into(), ..self }
    }

    /// Sets [`parallel`](field@Self::parallel).
    #[must_use]
    pub fn parallel(self, parallel: impl Into<Option<Parallel>>) -> LoadOptions {
        LoadOptions { parallel: parallel.into(), ..self }
    }

    /// Names the first size that is out of its range.
    pub fn check(&self) -> Result<()> {
        if let Some(context) = self.context {
            check_context(context)?;
        }
        check_batch(self.batch)
    }

    /// The quantisation to apply while loading, if any.
    pub(crate) fn quantization(&self) -> Result<Option<Scheme>> {
        self.bits.map(|bits| Scheme { bits, group: self.group_size }.checked()).transpose()
    }

    /// The parallelism, unless the group is just this process.
    pub(crate) fn parallelism(&self) -> Option<&Parallel> {
        self.parallel.as_ref().filter(|parallel| parallel.group().transport() != "none")
    }
}

pub(crate) fn check_batch(batch: usize) -> Result<()> {
    check_range("the batch", batch, MAX_BATCH)
}

pub(crate) fn check_context(context: usize) -> Result<()> {
    check_range("the context", context, MAX_CONTEXT)
}

fn check_range(name: &str, value: usize, most: usize) -> Result<()> {
    if !(1..=most).contains(&value) {
        return Err(Error::Invalid(format!("{name} is {value}, but must be from 1 to {most}")));
    }
    Ok(())
}
