//! NumPy's `.npy` format: a header and the bytes of one array.

use std::io::{Read, Write};
use std::path::Path;
use std::sync::Arc;

use super::file::{self, io_error};
use super::npy_header::Header;
use crate::error::ensure;
use crate::{Array, DType, Result};

/// The array in a `.npy` file, on the current device.
///
/// Any version of the format, either byte order and Fortran order can be read. Two-byte voids are `bf16`, as
/// [`save_npy`] writes it.
///
/// ```
/// # use ferrofuse::{Array, io};
/// # let folder = tempfile::tempdir().unwrap();
/// let path = folder.path().join("x.npy");
/// io::save_npy(&path, &Array::from_slice(&[1i32, 2, 3, 4], &[2, 2]).t())?;
/// assert_eq!(io::load_npy(&path)?.to_vec::<i32>()?, [1, 3, 2, 4]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
pub fn load_npy(path: impl AsRef<Path>) -> Result<Array> {
    load(path.as_ref())
}

/// Computes an array and writes it to a `.npy` file.
///
/// NumPy has no `bf16`. It is stored as two-byte voids, as MLX and `ml_dtypes` do.
///
/// ```
/// # use ferrofuse::{Array, DType, io};
/// # let folder = tempfile::tempdir().unwrap();
/// io::save_npy(folder.path().join("ones.npy"), &Array::ones(&[2, 3], DType::F32))?;
/// # Ok::<(), ferrofuse::Error>(())
/// ```
pub fn save_npy(path: impl AsRef<Path>, array: &Array) -> Result<()> {
    save(path.as_ref(), array)
}

fn load(path: &Path) -> Result<Array> {
    file::read(path, |mut file, length| decode(&mut file, length))
}

fn save(path: &Path, array: &Array) -> Result<()> {
    array.check()?;
    file::write(path, &mut |out| encode(out, array))
}

/// Reads an array from a source of at most `length` bytes.
pub(super) fn decode(source: &mut dyn Read, length: u64) -> Result<Array> {
    let mut source = source.take(length);
    let Header { dtype, big_endian, fortran_order, mut shape } = Header::read(&mut source)?;
    let (needed, left) = (file::data_bytes(&shape, dtype)?, source.limit());
    ensure!(needed as u64 <= left, Format, "the file is cut short: {dtype}{shape:?} needs {needed} bytes, not {left}");
    let mut bytes = Vec::new();
    ensure!(bytes.try_reserve_exact(needed).is_ok(), OutOfMemory, "out of memory: no room for {needed} bytes");
    source.take(needed as u64).read_to_end(&mut bytes).map_err(io_error)?;
    ensure!(bytes.len() == needed, Format, "the file is cut short");
    if big_endian {
        let word = if dtype == DType::C64 { DType::F32 } else { dtype };
        bytes.chunks_exact_mut(word.size()).for_each(<[u8]>::reverse);
    }
    if fortran_order {
        shape.reverse();
    }
    let stored = Array::from_host(Arc::new(bytes), shape, dtype);
    stored.check()?;
    Ok(if fortran_order { stored.t() } else { stored })
}

/// Writes an array, and returns the number of bytes.
pub(super) fn encode(out: &mut dyn Write, array: &Array) -> Result<()> {
    let header = Header::encode(array);
    out.write_all(&header).map_err(io_error)?;
    out.write_all(&array.to_bytes()?).map_err(io_error)
}
