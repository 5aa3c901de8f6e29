//! The arguments that every command with a model shares.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::Result;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use ferrofuse::{DType, Device};
use ferrofuse_lm::LoadOptions;

use crate::hub::{self, Needs};

#[derive(clap::Args)]
#[command(next_help_heading = "Model options")]
pub struct ModelArgs {
    /// A Hub id such as HuggingFaceTB/SmolLM2-135M-Instruct or owner/name:Q4_K_M, a folder, or a .gguf file
    #[arg(help_heading = None)]
    pub model: String,
    /// auto, cpu, cuda[:N] or wgpu[:N]
    #[arg(long, env = "FERROFUSE_DEVICE", default_value = "auto", value_parser = device_name)]
    device: String,
    /// The float type to run in; auto is that of the weights
    #[arg(long, value_enum, default_value_t = Precision::Auto)]
    dtype: Precision,
    /// Quantise the weights to 2, 3, 4, 5, 6 or 8 bits while loading them
    #[arg(long, value_name = "N", value_parser = one_of(["2", "3", "4", "5", "6", "8"]), hide_possible_values = true)]
    bits: Option<usize>,
    /// With --bits, how many weights share a scale
    #[arg(long, value_name = "N", value_parser = one_of(["32", "64", "128"]), default_value = "64")]
    group_size: usize,
    /// The folder of a LoRA adapter in PEFT's format
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,
    /// The CPU threads to use [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<NonZeroUsize>,
    /// The most tokens of a sequence [default: the model's own limit, or as many as fit]
    #[arg(long, value_name = "N")]
    context: Option<NonZeroUsize>,
    /// Print the result as JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Precision {
    Auto,
    F32,
    Bf16,
    F16,
}

impl ModelArgs {
    /// Opens the device and then finds the model, so that a missing device does not cost a download.
    pub fn prepare(&self, needs: Needs) -> Result<(PathBuf, LoadOptions)> {
        if let Some(threads) = self.threads {
            ferrofuse::set_threads(threads.get());
        }
        let mut options = LoadOptions::default();
        options.device = Some(self.device()?);
        options.context = self.context.map(NonZeroUsize::get);
        (options.bits, options.group_size) = (self.bits, self.group_size);
        options.adapter = self.adapter.clone();
        options.dtype = match self.dtype {
            Precision::Auto => None,
            Precision::F32 => Some(DType::F32),
            Precision::Bf16 => Some(DType::BF16),
            Precision::F16 => Some(DType::F16),
        };
        Ok((hub::locate(&self.model, needs)?, options))
    }

    fn device(&self) -> Result<Device> {
        let device = Device::named(&self.device);
        device.check()?;
        if self.device == "auto" {
            Device::passed_over().iter().for_each(|reason| eprintln!("warning: running on {device}: {reason}"));
        }
        Ok(device)
    }
}

fn one_of<const N: usize>(numbers: [&'static str; N]) -> impl TypedValueParser<Value = usize> {
    PossibleValuesParser::new(numbers).try_map(|number| number.parse::<usize>())
}

fn device_name(name: &str) -> ferrofuse::Result<String> {
    name.parse::<Device>().map(|_| name.to_owned())
}
