//! The folder of a run: its adapter, and the checkpoint that it resumes from.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use ferrofuse::{eval, io};
use ferrofuse_nn::Module;
use serde_json::{Value, json};

use super::{History, Trainer, fingerprint, version_1};
use crate::adapter::{self, STATE_FILE};
use crate::{Error, Result};

/// The format version. It rises when a release writes a checkpoint that earlier ones would misread.
const VERSION: &str = "2";
const LOCK_FILE: &str = ".lock";
/// Files are written here and then renamed into place. What a killed run leaves here is cleared by the next save.
const STAGING_FOLDER: &str = ".drafts";
const OUTPUT_FILES: [&str; 3] = [STATE_FILE, adapter::WEIGHTS_FILE, adapter::CONFIG_FILE];

/// What to do with a run that a folder already holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Existing {
    /// Leave it, and fail.
    Refuse,
    /// Resume from its checkpoint.
    Resume,
    /// Replace it at the first save.
    Overwrite,
}

/// Where a run is saved. While this lives, no other run can open the folder.
pub struct RunFolder {
    path: PathBuf,
    /// The text files of the adapter that this run replaces, which would change how the new one is prompted.
    stale: Vec<PathBuf>,
    has_new_tokens: bool,
    /// Only rank 0, which alone writes the folder, holds it.
    _lock: Option<File>,
}

impl RunFolder {
    /// Opens or makes the folder. To resume it brings `trainer` to the checkpoint there, if one was written yet.
    ///
    /// In a group all ranks call it, and only rank 0 needs to reach the folder.
    pub fn open(path: impl AsRef<Path>, existing: Existing, trainer: &mut Trainer) -> Result<RunFolder> {
        let folder = match trainer.is_rank_0() {
            true => RunFolder::lock_and_restore(path.as_ref(), existing, trainer)?,
            false => {
                RunFolder { path: path.as_ref().to_owned(), stale: Vec::new(), has_new_tokens: false, _lock: None }
            }
        };
        trainer.broadcast_state()?;
        Ok(folder)
    }

    fn lock_and_restore(path: &Path, existing: Existing, trainer: &mut Trainer) -> Result<RunFolder> {
        if path.join("config.json").exists() {
            if existing != Existing::Resume || !path.join(STATE_FILE).exists() {
                return Err(Error::file(
                    path,
                    "it holds a model's config.json, and a new run needs a folder of its own",
                ));
            }
            // The text files here are the model's, and no save may replace them.
            trainer.adapter_files.0.clear();
        }
        let mut folder =
            RunFolder { path: path.to_owned(), stale: Vec::new(), has_new_tokens: false, _lock: Some(lock(path)?) };
        let found = OUTPUT_FILES.into_iter().find(|name| path.join(name).exists());
        let foreign = trainer.adapter_files.foreign(path);
        match (found, existing) {
            (None, _) => {
                if let Some(name) = foreign.first() {
                    let problem = format!("it holds {name}, which the adapter would take for its own");
                    return Err(Error::file(path, format!("{problem}; choose another folder")));
                }
            }
            (_, Existing::Overwrite) => {
                let stale = foreign.iter().filter(|&name| !trainer.adapter_files.0.contains_key(name));
                folder.stale = stale.map(|name| path.join(name)).collect();
            }
            (Some(STATE_FILE), Existing::Resume) => folder.has_new_tokens = restore(&path.join(STATE_FILE), trainer)?,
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

    /// Whether the run was resumed from a checkpoint of version 1, and its data now gives other tokens than it did.
    pub fn has_new_tokens(&self) -> bool {
        self.has_new_tokens
    }

    /// Writes the checkpoint, and the adapter for the model called `base`. Each file is replaced atomically.
    ///
    /// Factors whose loss is not finite are refused, so what the folder holds is always good. In a group, the other
    /// ranks wait while rank 0 writes.
    pub fn save(&self, trainer: &Trainer, base: &str) -> Result<()> {
        self.save_with(trainer, base, &[])
    }

    /// The same with more files, each a name and its text, such as a chart of the losses.
    pub fn save_with(&self, trainer: &Trainer, base: &str, more: &[(&str, String)]) -> Result<()> {
        if trainer.is_rank_0() {
            self.write(trainer, base, more)?;
        }
        trainer.wait_for_rank_0();
        Ok(())
    }

    fn write(&self, trainer: &Trainer, base: &str, more: &[(&str, String)]) -> Result<()> {
        trainer.check_factors()?;
        let staging = self.path.join(STAGING_FOLDER);
        fs::remove_dir_all(&staging).ok();
        fs::create_dir(&staging).map_err(|error| Error::file(&staging, error))?;

        let run = trainer.fingerprint.to_string();
        let history = json!(trainer.history).to_string();
        let metadata = [("version", VERSION), ("run", &run), ("history", &history)];
        io::save_safetensors_with_metadata(staging.join(STATE_FILE), trainer.state.parameters(), metadata)?;
        let is_nested = trainer.base.nests_adapters;
        adapter::write_weights(&staging.join(adapter::WEIGHTS_FILE), &trainer.state.factors, is_nested)?;
        write(
            &staging.join(adapter::CONFIG_FILE),
            format!("{:#}\n", adapter::config(&trainer.decoder, base, is_nested)),
        )?;
        for (name, text) in more {
            write(&staging.join(name), text)?;
        }
        for (name, bytes) in &trainer.adapter_files.0 {
            write(&staging.join(name), bytes)?;
        }

        for path in self.stale.iter().filter(|path| path.exists()) {
            fs::remove_file(path).map_err(|error| Error::file(path, error))?;
        }
        let more = more.iter().map(|(name, _)| *name);
        for name in OUTPUT_FILES.into_iter().chain(more).chain(trainer.adapter_files.0.keys().map(String::as_str)) {
            let path = self.path.join(name);
            make_parent(&path)
                .and_then(|()| fs::rename(staging.join(name), &path))
                .map_err(|error| Error::file(&path, error))?;
        }
        fs::remove_dir_all(&staging).map_err(|error| Error::file(&staging, error))
    }
}

/// The lock is released however the process ends. On a file system without locks, the run goes on without one.
fn lock(folder: &Path) -> Result<File> {
    let file = fs::create_dir_all(folder).and_then(|()| File::create(folder.join(LOCK_FILE)));
    let file = file.map_err(|error| Error::file(folder, format!("cannot write to this folder: {error}")))?;
    match file.try_lock() {
        Err(TryLockError::WouldBlock) => Err(Error::file(folder, "another run is using this folder")),
        _ => Ok(file),
    }
}

/// Returns whether the run's data now gives other tokens than it did, as only that of version 1 can.
fn restore(path: &Path, trainer: &mut Trainer) -> Result<bool> {
    let (arrays, metadata) = trainer.base.device().scope(|| io::load_safetensors_with_metadata(path))?;
    let field = |name: &str| metadata.get(name).map_or("", String::as_str);
    let version = metadata.get("version").map_or("1", String::as_str);
    if version != VERSION && version != "1" {
        return Err(Error::file(path, format!("its format has the version {version}; resume it with a newer release")));
    }
    let damaged = |_| Error::file(path, "this is not the checkpoint of a run");
    let mut saved = Value::Object(serde_json::from_str(field("run")).map_err(damaged)?);
    let history: History = serde_json::from_str(field("history")).map_err(damaged)?;

    let has_new_tokens = version == "1" && version_1::migrate(&mut saved, trainer)?;
    if let Some(difference) = fingerprint::difference(&saved, &trainer.fingerprint) {
        return Err(Error::file(path, format!("{difference}; resume it as it was started, or choose another folder")));
    }
    // A run takes its rate from its schedule, and older checkpoints have no array for another.
    let is_missing = |name: &str| !arrays.contains_key(name) && name != "optimizer.learning_rate";
    if let Some((name, _)) = trainer.state.parameters().into_iter().find(|(name, _)| is_missing(name)) {
        return Err(Error::file(path, format!("`{name}` is missing")));
    }
    trainer.state.update(&arrays).map_err(|error| Error::file(path, error))?;
    trainer.history = history;
    eval(&trainer.state)?;
    Ok(has_new_tokens)
}

fn write(path: &Path, bytes: impl AsRef<[u8]>) -> Result<()> {
    let attempt = |mut file: File| file.write_all(bytes.as_ref()).and_then(|()| file.sync_all());
    make_parent(path).and_then(|()| File::create(path)).and_then(attempt).map_err(|error| Error::file(path, error))
}

fn make_parent(path: &Path) -> std::io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}
