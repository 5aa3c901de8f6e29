//! LoRA fine-tuning: from a file of examples to an adapter that PEFT can load.
//!
//! ```no_run
//! use ferrofuse_lm::finetune::{DataOptions, Dataset, Existing, RunFolder, Settings, Trainer};
//! use ferrofuse_lm::{LoadOptions, Model};
//!
//! let base = "SmolLM2-135M-Instruct";
//! let model = Model::load(base, &LoadOptions::default())?;
//! let data = Dataset::load("facts.jsonl", base, &DataOptions::new(&model))?;
//! let mut trainer = Trainer::new(&model, data, &Settings::default())?;
//! let folder = RunFolder::open("adapter", Existing::Resume, &mut trainer)?;
//! while trainer.history().losses.len() < 100 {
//!     println!("{}", trainer.step()?.loss);
//! }
//! folder.save(&trainer, base)?;
//! # Ok::<(), ferrofuse_lm::Error>(())
//! ```

mod adapter_files;
mod batches;
mod dataset;
mod encoder;
mod examples;
mod fingerprint;
mod folder;
mod formats;
mod replies;
mod rows;
mod settings;
mod trainer;
mod version_1;

pub use dataset::{DataOptions, Dataset};
pub use folder::{Existing, RunFolder};
pub use rows::Columns;
pub use settings::{Decay, Settings};
pub use trainer::{History, Step, Trainer};

use crate::Error;

fn invalid(problem: impl Into<String>) -> Error {
    Error::Invalid(problem.into())
}

/// FNV-1a. Checkpoints store these hashes, so it must never change.
fn fnv1a(bytes: impl IntoIterator<Item = u8>) -> u64 {
    bytes.into_iter().fold(0xcbf2_9ce4_8422_2325, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
}
