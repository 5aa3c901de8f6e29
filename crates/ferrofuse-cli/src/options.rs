//! The arguments that every command with a model shares.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use anyhow::{Result, bail, ensure};
use clap::builder::{PossibleValuesParser, TypedValueParser};
use ferrofuse::distributed::{self, Group};
use ferrofuse::{DType, Device};
use ferrofuse_lm::hub::Headers;
use ferrofuse_lm::{CacheType, LoadOptions, Model, Parallel, ReasoningEffort, Unquantized};
use indicatif::HumanBytes;

use crate::hub::{self, Needs};
use crate::parallel::Mode;
use crate::usage;

#[derive(clap::Args)]
#[command(next_help_heading = "Model options")]
pub struct ModelArgs {
    /// A Hub id such as HuggingFaceTB/SmolLM2-135M-Instruct or owner/name:Q4_K_M, a Hub URL, a folder, or a .gguf file
    #[arg(help_heading = None)]
    pub model: String,
    /// A branch, tag or commit on the Hub [default: main]
    #[arg(long, value_name = "REV")]
    pub revision: Option<String>,
    /// auto, cpu, cuda[:N] or wgpu[:N]
    #[arg(long, env = "FERROFUSE_DEVICE", default_value = "auto", value_parser = device_name)]
    device: String,
    /// The most memory to use on a GPU, such as 12G; weights that do not fit stay on the host [default: what is free]
    #[arg(long, value_name = "SIZE", value_parser = size)]
    gpu_memory: Option<u64>,
    /// The float type to run in; auto is that of the weights
    #[arg(long, value_enum, default_value_t = Precision::Auto)]
    dtype: Precision,
    /// The KV cache's type: that of --dtype, or 8 bits
    #[arg(long, value_enum, value_name = "TYPE", default_value_t = CachePrecision::Auto)]
    cache_type: CachePrecision,
    /// Quantise the weights to 2, 3, 4, 5, 6 or 8 bits while loading them
    #[arg(long, value_name = "N", value_parser = one_of(["2", "3", "4", "5", "6", "8"]), hide_possible_values = true)]
    pub bits: Option<usize>,
    /// With --bits, how many weights share a scale [default: 64]
    #[arg(long, value_name = "N", value_parser = one_of(["32", "64", "128"]))]
    group_size: Option<usize>,
    /// The folder of a LoRA adapter in PEFT's format
    #[arg(long, value_name = "DIR")]
    pub adapter: Option<PathBuf>,
    /// A Jinja chat template to use in place of the model's own
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// The GGUF file with the model's vision tower [default: its own tower, or the mmproj file in its folder]
    #[arg(long, value_name = "FILE")]
    mmproj: Option<PathBuf>,
    /// Scale larger images down to about so many tokens [default: as the model's preprocessor does]
    #[arg(long, value_name = "N")]
    image_tokens: Option<NonZeroUsize>,
    /// Take no images, and neither download nor convert a vision tower
    #[arg(long, conflicts_with_all = ["mmproj", "image_tokens"])]
    no_images: bool,
    /// The CPU threads to use [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// The most tokens of a sequence [default: the model's own limit, or as many as fit]
    #[arg(long, value_name = "N", value_parser = usage::checked(LoadOptions::check, |o, n| o.context = Some(n)))]
    pub context: Option<usize>,
    /// How the ranks of an mpirun or srun share the work
    #[arg(long, value_enum, value_name = "HOW")]
    parallel: Option<Mode>,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
    /// The temporary folder of a model whose weights were not fetched.
    #[arg(skip)]
    headers: OnceLock<Headers>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Precision {
    Auto,
    F32,
    Bf16,
    F16,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum CachePrecision {
    Auto,
    Q8,
}

#[derive(clap::Args)]
pub struct ReasoningArgs {
    /// Ask a reasoning model to answer at once
    #[arg(long, conflicts_with = "reasoning_effort")]
    no_think: bool,
    /// How long a reasoning model is to think: none, minimal, low, medium, high, xhigh or max
    #[arg(long, value_name = "LEVEL")]
    reasoning_effort: Option<ReasoningEffort>,
}

impl ReasoningArgs {
    pub fn effort(&self) -> Option<ReasoningEffort> {
        self.reasoning_effort.or(self.no_think.then_some(ReasoningEffort::None))
    }
}

impl ModelArgs {
    /// Opens the device and then finds the model, so that a missing device does not cost a download.
    pub fn prepare(&self, needs: Needs) -> Result<(PathBuf, LoadOptions)> {
        let options = self.load_options()?;
        let path = match hub::id_unless_path(&self.model, self.revision.as_deref())? {
            None => PathBuf::from(&self.model),
            Some(id) if needs == Needs::Config => {
                let headers = hub::open()?.fetch_headers(&id)?;
                self.headers.get_or_init(|| headers).path().to_owned()
            }
            Some(id) => {
                // A model that is sharded over ranks need not fit on one.
                let mut whole = options.clone();
                let mut fetch = needs.fetch_options();
                fetch.check_memory &= whole.parallel.take().is_none();
                hub::open()?.fetch_with(&id, &whole, &fetch)?
            }
        };
        warn_of_unquantized(&path, &options)?;
        Ok((path, options))
    }

    pub fn device(&self) -> Device {
        Device::named(&self.device)
    }

    /// All ranks, if the command was given `--parallel`.
    pub fn world(&self) -> Result<Option<Group>> {
        Ok(self.parallel.map(|_| distributed::init()).transpose()?)
    }

    /// Opens the device, and gives the options that the flags ask for.
    pub fn load_options(&self) -> Result<LoadOptions> {
        if self.group_size.is_some() && self.bits.is_none() {
            usage::wrong("--group-size needs --bits");
        }
        if let Some(threads) = self.threads {
            ferrofuse::set_threads(threads.get());
        }
        let mut options = LoadOptions::default();
        let device = options.device.insert(open_device(&self.device)?);
        if let Some(bytes) = self.gpu_memory.filter(|_| device.is_accelerator()) {
            device.set_memory_limit(bytes.try_into().unwrap_or(usize::MAX));
        }
        options.context = self.context;
        options.parallel = match self.parallel {
            Some(Mode::Tensor) => self.world()?.map(Parallel::Tensor),
            Some(Mode::Pipeline) => self.world()?.map(Parallel::Pipeline),
            Some(Mode::Data) | None => None,
        };
        options.bits = self.bits;
        options.group_size = self.group_size.unwrap_or(options.group_size);
        options.adapter = self.adapter.clone();
        options.chat_template = self.chat_template.clone();
        options.cache_type = match self.cache_type {
            CachePrecision::Auto => CacheType::Auto,
            CachePrecision::Q8 => CacheType::Q8,
        };
        options.images = !self.no_images;
        options.mmproj = self.mmproj.clone();
        options.max_image_tokens = self.image_tokens.map(Into::into);
        options.dtype = match self.dtype {
            Precision::Auto => None,
            Precision::F32 => Some(DType::F32),
            Precision::Bf16 => Some(DType::BF16),
            Precision::F16 => Some(DType::F16),
        };
        Ok(options)
    }
}

pub fn open_device(name: &str) -> Result<Device> {
    let device = Device::named(name);
    device.check()?;
    if name == "auto" {
        Device::passed_over().iter().for_each(|reason| notice!("warning: running on {device}: {reason}"));
    }
    Ok(device)
}

/// Parses the number of sequences that run together.
pub fn batch_size(text: &str) -> Result<usize> {
    usage::checked(LoadOptions::check, |options, batch| options.batch = batch)(text)
}

/// A number of bytes. Every unit is a power of 1024.
pub fn size(text: &str) -> Result<u64> {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let shift = match unit.to_ascii_lowercase().as_str() {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 10,
        "m" | "mb" | "mib" => 20,
        "g" | "gb" | "gib" => 30,
        _ => bail!("the unit must be K, M or G"),
    };
    let number: f64 = number.trim().parse()?;
    ensure!(number >= 0.0, "it cannot be negative");
    Ok((number * f64::from(1 << shift)) as u64)
}

/// Reports what was offloaded to the host, if the GPU had no room for all of a model's weights.
pub fn report_offloading(model: &Model) {
    let host = model.host_weights();
    let kinds = [(host.table_bytes, "tables"), (host.expert_bytes, "experts"), (host.layer_bytes, "layers")];
    let kinds = kinds.into_iter().filter(|&(bytes, _)| bytes > 0);
    let parts: Vec<String> = kinds.map(|(bytes, kind)| format!("{} of {kind}", HumanBytes(bytes))).collect();
    if !parts.is_empty() {
        let held = HumanBytes(model.weight_bytes() - host.total_bytes());
        let device = model.device();
        let context = model.context();
        notice!(
            "{device} holds {held} of weights and a context of {context} tokens; the host holds {}",
            parts.join(", ")
        );
    }
}

fn warn_of_unquantized(model: &Path, options: &LoadOptions) -> Result<()> {
    let Some(Unquantized { share, better, .. }) = Model::unquantized(model, options)? else { return Ok(()) };
    let percent = |share: f64| format!("{:.0}%", (100.0 * share).ceil());
    let remedy = match better {
        Some((group, left)) => format!("--group-size {group} leaves {}", percent(left)),
        None => "no other group size does better".to_owned(),
    };
    let share = percent(share);
    let group = options.group_size;
    notice!("warning: {share} of the weights are not quantised, as {group} does not divide their rows; {remedy}");
    Ok(())
}

fn one_of<const N: usize>(numbers: [&'static str; N]) -> impl TypedValueParser<Value = usize> {
    PossibleValuesParser::new(numbers).try_map(|number| number.parse::<usize>())
}

pub fn device_name(name: &str) -> ferrofuse::Result<String> {
    // An empty variable counts as one that is not set.
    let name = if name.is_empty() { "auto" } else { name };
    name.parse::<Device>().map(|_| name.to_owned())
}
