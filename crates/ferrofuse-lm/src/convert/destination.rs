//! The folder that a conversion writes, which never holds what looks like a model before all of it is there.

use std::fs::{self, DirEntry};
use std::io;
use std::path::Path;

use crate::{Error, Result};

/// The prefix of the hidden staging folder that a model is written to first.
const STAGING_PREFIX: &str = ".converting-";

/// Fails unless `out` is new, or holds nothing but the staging folders of conversions that were killed, and is named as
/// a folder is.
pub(super) fn check(out: &Path) -> Result<()> {
    let extension = out.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    if ["gguf", "safetensors"].contains(&extension.as_str()) {
        let problem =
            format!("a converted model is a folder of safetensors, not a .{extension} file; choose another name");
        return Err(Error::file(out, problem));
    }
    let is_staging = |entry: DirEntry| entry.file_name().to_string_lossy().starts_with(STAGING_PREFIX);
    let is_empty = fs::read_dir(out).is_ok_and(|mut entries| entries.all(|entry| entry.is_ok_and(is_staging)));
    if out.symlink_metadata().is_ok() && !is_empty {
        return Err(Error::file(out, "it exists and is not an empty folder; choose a new one"));
    }
    Ok(())
}

/// Has `write` fill a staging folder, and moves that to `out`. A folder that exists is kept: it may be in use, or a
/// mount.
pub(super) fn fill<T>(out: &Path, write: impl FnOnce(&Path) -> Result<T>) -> Result<T> {
    let exists = out.is_dir();
    let parent = out.parent().filter(|_| !exists).unwrap_or(out);
    let staging =
        fs::create_dir_all(parent).and_then(|()| tempfile::Builder::new().prefix(STAGING_PREFIX).tempdir_in(parent));
    let staging = staging.map_err(|error| Error::file(parent, error))?;
    // A temporary folder is private, and one inside it has the usual permissions.
    let folder = staging.path().join("model");
    fs::create_dir(&folder).map_err(|error| Error::file(&folder, error))?;
    let written = write(&folder)?;
    check(out)?;
    let moved = if exists { move_files(&folder, out) } else { fs::rename(&folder, out) };
    moved.map(|()| written).map_err(|error| Error::file(out, error))
}

/// The config goes last, since without it no program takes the folder for a model.
fn move_files(from: &Path, to: &Path) -> io::Result<()> {
    const CONFIG: &str = "config.json";
    let names = fs::read_dir(from)?.map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    for name in names.iter().filter(|name| *name != CONFIG) {
        fs::rename(from.join(name), to.join(name))?;
    }
    fs::rename(from.join(CONFIG), to.join(CONFIG))
}
