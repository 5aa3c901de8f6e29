//! The folder that a conversion writes, which never holds what looks like a model before all of it is there.

use std::fs::{self, DirEntry};
use std::io;
use std::path::Path;

use crate::{Error, Result};

/// Starts the name of a hidden folder that a model is written to first.
const DRAFT: &str = ".converting-";

/// Fails unless `out` is new, or holds nothing but the drafts of conversions that were killed, and is named as a
/// folder is.
pub(super) fn check(out: &Path) -> Result<()> {
    let extension = out.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    if ["gguf", "safetensors"].contains(&extension.as_str()) {
        let problem =
            format!("a converted model is a folder of safetensors, not a .{extension} file; choose another name");
        return Err(Error::file(out, problem));
    }
    let is_draft = |entry: DirEntry| entry.file_name().to_string_lossy().starts_with(DRAFT);
    let is_empty = fs::read_dir(out).is_ok_and(|mut entries| entries.all(|entry| entry.is_ok_and(is_draft)));
    if out.symlink_metadata().is_ok() && !is_empty {
        return Err(Error::file(out, "it exists and is not an empty folder; choose a new one"));
    }
    Ok(())
}

/// Has `write` fill a draft, and moves that to `out`. A folder that exists is kept: it may be in use, or a mount.
pub(super) fn fill<T>(out: &Path, write: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    let exists = out.is_dir();
    let home = out.parent().filter(|_| !exists).unwrap_or(out);
    let draft = fs::create_dir_all(home).and_then(|()| tempfile::Builder::new().prefix(DRAFT).tempdir_in(home));
    let draft = draft.map_err(|error| Error::file(home, error))?;
    // A temporary folder is private, and one inside it has the usual permissions.
    let folder = draft.path().join("model");
    fs::create_dir(&folder).map_err(|error| Error::file(&folder, error))?;
    let written = write(&folder)?;
    check(out)?;
    let moved = if exists { move_files(&folder, out) } else { fs::rename(&folder, out) };
    moved.map(|()| written).map_err(|error| Error::file(out, error))
}

/// The config goes last, since without it no program takes the folder for a model.
fn move_files(from: &Path, to: &Path) -> io::Result<()> {
    let mut names = fs::read_dir(from)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    names.sort_by_key(|name| name == "config.json");
    names.iter().try_for_each(|name| fs::rename(from.join(name), to.join(name)))
}
