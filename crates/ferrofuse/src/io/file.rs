//! What all formats share: errors that name the file, atomic writes, and lists of named arrays.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;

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
type Encode<'a> = &'a mut dyn FnMut(&mut BufWriter<&File>) -> Result<()>;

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
    let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    // Unlike a temporary file of the usual kind, this gets the permissions of any new file.
    let new = tempfile::Builder::new().make_in(folder, |path| File::create_new(path)).map_err(io_error)?;
    if let Some(permissions) = permissions {
        new.as_file().set_permissions(permissions).map_err(io_error)?;
    }
    fill(new.as_file(), encode)?;
    new.as_file().sync_all().map_err(io_error)?;
    new.persist(path).map(drop).map_err(|failure| io_error(failure.error))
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
