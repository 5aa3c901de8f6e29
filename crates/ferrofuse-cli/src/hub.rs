//! Resolves a model argument as a path or a Hub id, and shows download progress on standard error.

use std::path::Path;
use std::sync::Mutex;

use anyhow::{Result, anyhow, ensure};
use ferrofuse_lm::hub::{Event, FetchOptions, Hub, ModelId};
use indicatif::{HumanBytes, ProgressBar, ProgressFinish, ProgressStyle};

use crate::usage;

const BAR: &str = "{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}";

/// What a command needs of a model.
#[derive(Clone, Copy, PartialEq)]
pub enum Needs {
    /// The config alone.
    Config,
    /// Weights that fit on the device.
    Weights,
    /// The weights and a tokenizer.
    Text,
    /// Those, and the vision tower if the model has one.
    Images,
    /// All that with weights of any size, and the chat template if there is one.
    Files,
}

impl Needs {
    pub fn fetch_options(self) -> FetchOptions {
        let mut options = FetchOptions::default();
        options.check_memory = self != Needs::Files;
        options.text = self != Needs::Weights;
        options.check_template = self == Needs::Files;
        options.images = matches!(self, Needs::Images | Needs::Files);
        options
    }
}

/// The id that an argument is, unless there is a path of that name.
pub fn id_unless_path(model: &str, revision: Option<&str>) -> Result<Option<ModelId>> {
    if Path::new(model).exists() {
        if revision.is_some() {
            usage::wrong(format!("--revision is for a Hub id, and {model} is a path"));
        }
        return Ok(None);
    }
    let is_address = model.contains("://") || model.split('/').next().is_some_and(|host| host.ends_with(".co"));
    let has_tag = model.contains(':') && model.parse::<ModelId>().is_ok();
    ensure!(is_address || has_tag || !model.ends_with(".gguf"), "there is no file {model}");
    match id(model, revision) {
        Err(error) if !is_address && model.parse::<ModelId>().is_err() => {
            Err(anyhow!("there is no folder {model}, and {error}"))
        }
        id => id.map(Some),
    }
}

pub fn id(model: &str, revision: Option<&str>) -> Result<ModelId> {
    let id: ModelId = model.parse()?;
    Ok(match revision {
        Some(revision) => id.with_revision(revision).unwrap_or_else(|error| usage::wrong(error)),
        None => id,
    })
}

/// The Hub that the environment describes. Its progress bar goes away when it is dropped.
pub fn open() -> Result<Hub> {
    let style = ProgressStyle::with_template(BAR)?;
    let current: Mutex<Option<ProgressBar>> = Mutex::default();
    Ok(Hub::from_env()?.on_event(move |event| {
        let Ok(mut current) = current.lock() else { return };
        match (event, current.as_ref()) {
            (Event::Progress { file, done, .. }, Some(bar)) if bar.message() == file => bar.set_position(done),
            (Event::Progress { file, done, total }, _) => {
                *current = None;
                let bar = ProgressBar::new(total).with_style(style.clone()).with_message(file.to_owned());
                if bar.is_hidden() {
                    notice!("downloading {file} ({})", HumanBytes(total));
                }
                current.insert(bar.with_position(done).with_finish(ProgressFinish::AndClear)).reset_eta();
            }
            (Event::Notice(text), Some(bar)) => bar.suspend(|| notice!("warning: {text}")),
            (Event::Notice(text), None) => notice!("warning: {text}"),
            _ => {}
        }
    }))
}
