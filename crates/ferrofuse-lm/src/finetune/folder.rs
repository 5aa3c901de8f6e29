//! The folder of a run: its adapter, its loss curve, and the checkpoint that it resumes from.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use ferrofuse::{eval, io};
use ferrofuse_nn::Module;
use serde_json::{Value, json};

use super::{History, Trainer, curve};
use crate::{Error, Result, adapter};

/// All that resuming needs is in this one file, so no moment of a save leaves parts that disagree.
const STATE_FILE: &str = "training_state.safetensors";
/// Rises when a release writes a checkpoint that earlier ones would misread.
const VERSION: &str = "1";
const CURVE_FILE: &str = "loss.svg";
const LOCK_FILE: &str = ".lock";
/// Files are written here and then moved up. What a killed run leaves here is cleared by the next save.
const DRAFTS: &str = ".drafts";
const RESULTS: [&str; 4] = [STATE_FILE, adapter::WEIGHTS_FILE, adapter::CONFIG_FILE, CURVE_FILE];

/// What to do with a run that a folder already holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Existing {
    /// Leave it, and fail.
    Refuse,
    /// Go on from its checkpoint.
    Resume,
    /// Replace it at the first save.
    Overwrite,
}

/// Where a run is saved. While this lives, no other run can open the folder.
pub struct RunFolder {
    path: PathBuf,
    _lock: File,
}

impl RunFolder {
    /// Opens or makes the folder. To resume it brings `trainer` to the checkpoint there, if one was written yet.
    pub fn open(path: impl AsRef<Path>, existing: Existing, trainer: &mut Trainer) -> Result<RunFolder> {
        let path = path.as_ref();
        let folder = RunFolder { path: path.to_owned(), _lock: lock(path)? };
        let found = RESULTS.into_iter().find(|name| path.join(name).exists());
        match (found, existing) {
            (None, _) | (_, Existing::Overwrite) => {}
            (Some(STATE_FILE), Existing::Resume) => restore(&path.join(STATE_FILE), trainer)?,
            (Some(STATE_FILE), Existing::Refuse) => {
                let remedy = "go on with --resume, replace it with --overwrite, or choose another folder";
                return Err(Error::file(path, format!("it already holds a run; {remedy}")));
            }
            (Some(name), _) => {
                let remedy = "replace that with --overwrite, or choose another folder";
                return Err(Error::file(path, format!("it holds {name}, and no checkpoint to resume; {remedy}")));
            }
        }
        Ok(folder)
    }

    /// Writes the checkpoint, the curve, and the adapter for the model called `base`. Each file changes at once.
    ///
    /// Factors whose loss is not finite are refused, so what the folder holds is always good.
    pub fn save(&self, trainer: &Trainer, base: &str) -> Result<()> {
        trainer.check_factors()?;
        let drafts = self.path.join(DRAFTS);
        fs::remove_dir_all(&drafts).ok();
        fs::create_dir(&drafts).map_err(|error| Error::file(&drafts, error))?;

        let (run, history) = (trainer.identity.to_string(), json!(trainer.history).to_string());
        let metadata = [("version", VERSION), ("run", &run), ("history", &history)];
        io::save_safetensors_with_metadata(drafts.join(STATE_FILE), trainer.state.parameters(), metadata)?;
        adapter::write_weights(&drafts.join(adapter::WEIGHTS_FILE), &trainer.state.factors)?;
        write(&drafts.join(adapter::CONFIG_FILE), &format!("{:#}\n", adapter::config(&trainer.decoder, base)))?;
        write(&drafts.join(CURVE_FILE), &curve::svg(&trainer.history))?;

        for name in RESULTS {
            let path = self.path.join(name);
            fs::rename(drafts.join(name), &path).map_err(|error| Error::file(&path, error))?;
        }
        fs::remove_dir(&drafts).map_err(|error| Error::file(&drafts, error))
    }
}

/// The system lets go of the lock however the process ends. A file system without locks goes unguarded.
fn lock(folder: &Path) -> Result<File> {
    let file = fs::create_dir_all(folder).and_then(|()| File::create(folder.join(LOCK_FILE)));
    let file = file.map_err(|error| Error::file(folder, format!("cannot write to this folder: {error}")))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(Error::file(folder, "another run is using this folder")),
        _ => Ok(file),
    }
}

fn restore(path: &Path, trainer: &mut Trainer) -> Result<()> {
    let (arrays, metadata) = trainer.device.scope(|| io::load_safetensors_with_metadata(path))?;
    let field = |name: &str| metadata.get(name).map_or("", String::as_str);
    if let Some(version) = metadata.get("version").filter(|&version| version != VERSION) {
        return Err(Error::file(path, format!("its format has the version {version}; resume it with a newer release")));
    }
    let damaged = |_| Error::file(path, "this is not the checkpoint of a run");
    let saved: Value = serde_json::from_str(field("run")).map_err(damaged)?;
    let history: History = serde_json::from_str(field("history")).map_err(damaged)?;

    let mut own = trainer.identity.as_object().into_iter().flatten();
    if let Some((name, value)) = own.find(|&(name, value)| !is_same(&saved[name], value)) {
        let remedy = "resume it as it was started, or choose another folder";
        let difference = match name.as_str() {
            "data" => "had other tokens: the examples, the tokenizer or the chat template have changed".to_owned(),
            _ => format!("is {}, not {value}", saved[name]),
        };
        return Err(Error::file(path, format!("this run's `{name}` {difference}; {remedy}")));
    }
    if let Some((name, _)) = trainer.state.parameters().into_iter().find(|(name, _)| !arrays.contains_key(name)) {
        return Err(Error::file(path, format!("`{name}` is missing")));
    }
    trainer.state.update(&arrays).map_err(|error| Error::file(path, error))?;
    trainer.history = history;
    Ok(eval(&trainer.state)?)
}

/// Reading a float from JSON may change its last bit, so `own` is read the same way.
fn is_same(saved: &Value, own: &Value) -> bool {
    serde_json::from_str::<Value>(&own.to_string()).is_ok_and(|own| own == *saved)
}

fn write(path: &Path, text: &str) -> Result<()> {
    let attempt = |mut file: File| file.write_all(text.as_bytes()).and_then(|()| file.sync_all());
    File::create(path).and_then(attempt).map_err(|error| Error::file(path, error))
}
