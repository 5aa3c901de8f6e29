//! NumPy's `.npz` format: a zip archive of `.npy` files.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::io::{self, BufReader};
use std::path::Path;

use zip::result::ZipError;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use super::file::{self, io_error, within};
use super::npy;
use crate::{Array, Error, ErrorKind, Result};

/// The highest compression ratio that deflate can reach.
const MAX_DEFLATE_RATIO: u64 = 1032;
/// An array that might reach 4 GiB with its header needs the zip64 extension.
const LARGE_BYTES: usize = 1 << 31;

/// The arrays in a `.npz` file, compressed or not, on the current device.
///
/// One of a type that the device cannot hold, such as strings, is a failed array.
///
/// ```
/// # use ferrofuse::{Array, io};
/// # let folder = tempfile::tempdir().unwrap();
/// let path = folder.path().join("data.npz");
/// io::save_npz(&path, [("x", Array::scalar(1.5f32)), ("labels", Array::from_slice(&[3u8, 1], &[2]))])?;
/// assert_eq!(io::load_npz(&path)?["labels"].to_vec::<u8>()?, [3, 1]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
pub fn load_npz(path: impl AsRef<Path>) -> Result<BTreeMap<String, Array>> {
    load(path.as_ref())
}

/// Computes named arrays and writes them to a `.npz` file, as NumPy's `savez` does.
///
/// ```
/// # use ferrofuse::{Array, DType, io};
/// # let folder = tempfile::tempdir().unwrap();
/// let (x, y) = (Array::ones(&[8, 2], DType::F32), Array::zeros(&[8], DType::I32));
/// io::save_npz(folder.path().join("data.npz"), [("x", &x), ("y", &y)])?;
/// # Ok::<(), ferrofuse::Error>(())
/// ```
pub fn save_npz(
    path: impl AsRef<Path>,
    arrays: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Array>)>,
) -> Result<()> {
    save(path.as_ref(), file::by_name(arrays)?, CompressionMethod::Stored)
}

/// [`save_npz`] with deflate, as NumPy's `savez_compressed` does.
///
/// ```
/// # use ferrofuse::{Array, DType, io};
/// # let folder = tempfile::tempdir().unwrap();
/// let path = folder.path().join("zeros.npz");
/// io::save_npz_compressed(&path, [("zeros", Array::zeros(&[10_000], DType::F32))])?;
/// assert!(path.metadata().unwrap().len() < 1000);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
pub fn save_npz_compressed(
    path: impl AsRef<Path>,
    arrays: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Array>)>,
) -> Result<()> {
    save(path.as_ref(), file::by_name(arrays)?, CompressionMethod::Deflated)
}

// `inline` leaves the generic code of `zip` uncompiled unless a program calls this.
#[inline]
fn load(path: &Path) -> Result<BTreeMap<String, Array>> {
    file::read(path, |file, length| {
        let mut archive = ZipArchive::new(BufReader::new(file)).map_err(zip_error)?;
        let mut arrays = BTreeMap::new();
        for index in 0..archive.len() {
            let mut entry = archive.by_index(index).map_err(zip_error)?;
            if entry.is_dir() {
                continue;
            }
            let name = entry.name().map_err(zip_error)?;
            let name = name.strip_suffix(".npy").unwrap_or(&name).to_owned();
            let ratio = if entry.compression() == CompressionMethod::Stored { 1 } else { MAX_DEFLATE_RATIO };
            // A damaged directory must not cause an allocation that the file could never fill.
            let max_length = entry.size().min(entry.compressed_size().min(length).saturating_mul(ratio));
            // The checksum is compared at the end of the entry.
            let decoded = npy::decode(&mut entry, max_length)
                .and_then(|array| io::copy(&mut entry, &mut io::sink()).map(|_| array).map_err(io_error));
            let array = match decoded {
                Err(error) if error.kind() == ErrorKind::DType => {
                    Array::failed(within(&format_args!("array `{name}` of {}", path.display()), &error))
                }
                decoded => decoded.map_err(|error| within(&format_args!("array `{name}`"), &error))?,
            };
            arrays.insert(name, array);
        }
        Ok(arrays)
    })
}

#[inline]
fn save(path: &Path, arrays: BTreeMap<String, Array>, method: CompressionMethod) -> Result<()> {
    let mut arrays = arrays.into_iter();
    file::write(path, &mut |out| {
        let mut archive = ZipWriter::new(out);
        for (name, array) in &mut arrays {
            let options = SimpleFileOptions::default().compression_method(method);
            let options = options.large_file(array.nbytes() >= LARGE_BYTES);
            archive.start_file(format!("{name}.npy"), options).map_err(zip_error)?;
            npy::encode(&mut archive, &array)?;
        }
        archive.finish().map(drop).map_err(zip_error)
    })
}

fn zip_error(error: ZipError) -> Error {
    match error {
        ZipError::Io(error) => io_error(error),
        other => Error::new(ErrorKind::Format, other.to_string()),
    }
}
