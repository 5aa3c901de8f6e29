//! What all formats share: errors that name the file, atomic writes, and lists of named arrays.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use crate::error::ensure;
use crate::{Array, DType, Error, ErrorKind, Result, shape};

/// An I/O error, or a decoder's report of damaged data.
pub(super) fn io_error(error: io::Error) -> Error {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => Error::new(ErrorKind::Format, "the file is cut short"),
        io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput => Error::new(ErrorKind::Format, error.to_string()),
        _ => Error::new(ErrorKind::Io, error.to_string()),
    }
}

/// The error with a prefix that names a file or a part of one.
pub(super) fn within(context: &dyn Display, error: &Error) -> Error {
    Error::new(error.kind(), format!("{context}: {}", error.message()))
}

/// Opens a file and gives it to `decode` with its length.
pub(super) fn read<T>(path: &Path, decode: impl FnOnce(File, u64) -> Result<T>) -> Result<T> {
    open(path).and_then(|(file, length)| decode(file, length)).map_err(|error| read_error(path, &error))
}

pub(super) fn read_error(path: &Path, error: &Error) -> Error {
    within(&format_args!("cannot read {}", path.display()), error)
}

fn open(path: &Path) -> Result<(File, u64)> {
    let metadata = fs::metadata(path).map_err(io_error)?;
    ensure!(metadata.is_file(), Io, "it is not a file");
    let mut options = File::options();
    // `FILE_SHARE_READ | FILE_SHARE_DELETE`: others may read, replace or remove the file, but not write to it.
    #[cfg(windows)]
    std::os::windows::fs::OpenOptionsExt::share_mode(&mut options, 0x1 | 0x4);
    Ok((options.read(true).open(path).map_err(io_error)?, metadata.len()))
}

/// Writes the contents of a file.
type Encode<'a> = &'a mut dyn FnMut(&mut dyn Write) -> Result<()>;

/// Lets `encode` fill a new file, which then replaces the one at `path`, or the target of a link there.
pub(super) fn write(path: &Path, encode: Encode) -> Result<()> {
    let written = match fs::metadata(path) {
        // A pipe or a device cannot be replaced.
        Ok(old) if !old.is_file() => File::create(path).map_err(io_error).and_then(|file| fill(&file, encode)),
        Ok(old) => {
            let target = fs::canonicalize(path).map_err(io_error);
            target.and_then(|target| replace(&target, Some(old.permissions()), encode))
        }
        Err(_) => replace(path, None, encode),
    };
    written.map_err(|error| within(&format_args!("cannot write {}", path.display()), &error))
}

fn fill(file: &File, encode: Encode) -> Result<()> {
    let mut out = BufWriter::new(file);
    encode(&mut out)?;
    out.flush().map_err(io_error)
}

fn replace(path: &Path, permissions: Option<fs::Permissions>, encode: Encode) -> Result<()> {
    let (mut temporary, file) = TemporaryPath::create_next_to(path).map_err(io_error)?;
    if let Some(permissions) = permissions {
        file.set_permissions(permissions).map_err(io_error)?;
    }
    fill(&file, encode)?;
    file.sync_all().map_err(io_error)?;
    drop(file);
    fs::rename(&temporary.path, path).map_err(io_error)?;
    temporary.is_renamed = true;
    Ok(())
}

/// A file that is removed on drop, unless it was renamed.
struct TemporaryPath {
    path: PathBuf,
    is_renamed: bool,
}

impl TemporaryPath {
    /// A new file in the folder of `path`, with the permissions of any new file.
    fn create_next_to(path: &Path) -> io::Result<(TemporaryPath, File)> {
        static COUNT: AtomicU64 = AtomicU64::new(0);
        loop {
            let name = format!(".tmp{}-{}", std::process::id(), COUNT.fetch_add(1, Ordering::Relaxed));
            let path = path.parent().unwrap_or(path).join(name);
            match File::create_new(&path) {
                // A killed process may have left it, or one with the same id in another container may be writing it.
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => continue,
                file => return file.map(|file| (TemporaryPath { path, is_renamed: false }, file)),
            }
        }
    }
}

impl Drop for TemporaryPath {
    fn drop(&mut self) {
        if !self.is_renamed {
            _ = fs::remove_file(&self.path);
        }
    }
}

/// Arrays by name. It is an error if one has failed or a name repeats.
pub(super) fn by_name(
    arrays: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Array>)>,
) -> Result<BTreeMap<String, Array>> {
    let mut named = BTreeMap::new();
    for (name, array) in arrays {
        insert_new(&mut named, name.as_ref(), array.borrow())?;
    }
    Ok(named)
}

fn insert_new(named: &mut BTreeMap<String, Array>, name: &str, array: &Array) -> Result<()> {
    array.check()?;
    ensure!(named.insert(name.to_owned(), array.clone()).is_none(), Value, "two arrays are named `{name}`");
    Ok(())
}

/// The bytes of an array that a header describes.
pub(super) fn data_bytes(shape: &[usize], dtype: DType) -> Result<usize> {
    shape::check_size(shape, dtype).map_err(|error| Error::new(ErrorKind::Format, error.message()))?;
    Ok(shape.iter().product::<usize>() * dtype.size())
}
