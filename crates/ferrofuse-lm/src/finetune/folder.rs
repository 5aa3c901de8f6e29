//! The folder of a run: its adapter, and the checkpoint that it resumes from.

use std::fs::{self, File, TryLockError};
use std::io::Write;
use std::path::{Path, PathBuf};

use ferrofuse::{eval, io};
use ferrofuse_nn::Module;
use serde_json::{Value, json};

use super::{History, Trainer, identity, version_1};
use crate::adapter::{self, STATE_FILE};
use crate::{Error, Result};

/// Rises when a release writes a checkpoint that earlier ones would misread.
const VERSION: &str = "2";
const LOCK_FILE: &str = ".lock";
/// Files are written here and then moved up. What a killed run leaves here is cleared by the next save.
const DRAFTS: &str = ".drafts";
const RESULTS: [&str; 3] = [STATE_FILE, adapter::WEIGHTS_FILE, adapter::CONFIG_FILE];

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
    /// The text files of the adapter that this run replaces, which would change how the new one is prompted.
    stale: Vec<PathBuf>,
    has_new_tokens: bool,
    /// Absent on the ranks after the first, which leave the folder alone.
    _lock: Option<File>,
}

impl RunFolder {
    /// Opens or makes the folder. To resume it brings `trainer` to the checkpoint there, if one was written yet.
    ///
    /// In a group all ranks call it, and only rank 0 needs to reach the folder.
    pub fn open(path: impl AsRef<Path>, existing: Existing, trainer: &mut Trainer) -> Result<RunFolder> {
        let folder = match trainer.is_first() {
            true => RunFolder::lock_and_restore(path.as_ref(), existing, trainer)?,
            false => {
                RunFolder { path: path.as_ref().to_owned(), stale: Vec::new(), has_new_tokens: false, _lock: None }
            }
        };
        trainer.copy_first().map(|()| folder)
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
        let found = RESULTS.into_iter().find(|name| path.join(name).exists());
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

    /// Writes the checkpoint, and the adapter for the model called `base`. Each file changes at once.
    ///
    /// Factors whose loss is not finite are refused, so what the folder holds is always good. In a group, the other
    /// ranks wait while rank 0 writes.
    pub fn save(&self, trainer: &Trainer, base: &str) -> Result<()> {
        self.save_with(trainer, base, &[])
    }

    /// The same with more files, each a name and its text, such as a chart of the losses.
    pub fn save_with(&self, trainer: &Trainer, base: &str, more: &[(&str, String)]) -> Result<()> {
        if trainer.is_first() {
            self.write(trainer, base, more)?;
        }
        trainer.await_first();
        Ok(())
    }

    fn write(&self, trainer: &Trainer, base: &str, more: &[(&str, String)]) -> Result<()> {
        trainer.check_factors()?;
        let drafts = self.path.join(DRAFTS);
        fs::remove_dir_all(&drafts).ok();
        fs::create_dir(&drafts).map_err(|error| Error::file(&drafts, error))?;

        let (run, history) = (trainer.identity.to_string(), json!(trainer.history).to_string());
        let metadata = [("version", VERSION), ("run", &run), ("history", &history)];
        io::save_safetensors_with_metadata(drafts.join(STATE_FILE), trainer.state.parameters(), metadata)?;
        let is_nested = trainer.base.nests_adapters;
        adapter::write_weights(&drafts.join(adapter::WEIGHTS_FILE), &trainer.state.factors, is_nested)?;
        write(
            &drafts.join(adapter::CONFIG_FILE),
            format!("{:#}\n", adapter::config(&trainer.decoder, base, is_nested)),
        )?;
        more.iter().try_for_each(|(name, text)| write(&drafts.join(name), text))?;
        trainer.adapter_files.0.iter().try_for_each(|(name, bytes)| write(&drafts.join(name), bytes))?;

        for path in self.stale.iter().filter(|path| path.exists()) {
            fs::remove_file(path).map_err(|error| Error::file(path, error))?;
        }
        let more = more.iter().map(|(name, _)| *name);
        for name in RESULTS.into_iter().chain(more).chain(trainer.adapter_files.0.keys().map(String::as_str)) {
            let path = self.path.join(name);
            make_parent(&path)
                .and_then(|()| fs::rename(drafts.join(name), &path))
                .map_err(|error| Error::file(&path, error))?;
        }
        fs::remove_dir_all(&drafts).map_err(|error| Error::file(&drafts, error))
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
    if let Some(difference) = identity::difference(&saved, &trainer.identity) {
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
