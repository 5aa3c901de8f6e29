//! The safetensors format: the length of a JSON header, that header, and then the bytes of each tensor.

use std::borrow::Borrow;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::TensorInfo;
use serde_json::{Map, Value, json};

use super::file::{self, io_error, within};
use super::tensor_file::TensorFile;
use crate::error::{bail, ensure};
use crate::{Array, DType, Error, ErrorKind, Result};

type Metadata = BTreeMap<String, String>;

const METADATA_KEY: &str = "__metadata__";
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
const DTYPES: [(DType, Dtype); 14] = [
    (DType::Bool, Dtype::BOOL),
    (DType::U8, Dtype::U8),
    (DType::U16, Dtype::U16),
    (DType::U32, Dtype::U32),
    (DType::U64, Dtype::U64),
    (DType::I8, Dtype::I8),
    (DType::I16, Dtype::I16),
    (DType::I32, Dtype::I32),
    (DType::I64, Dtype::I64),
    (DType::F16, Dtype::F16),
    (DType::BF16, Dtype::BF16),
    (DType::F32, Dtype::F32),
    (DType::F64, Dtype::F64),
    (DType::C64, Dtype::C64),
];

/// The tensors of a safetensors file, as lazy arrays on the current device.
///
/// Only the header is read now, and each tensor when it is first needed. Where the system can guard a mapping against
/// writers, the CPU uses a tensor in place. The file may be replaced or removed meanwhile. If it is written to, the
/// arrays that were evaluated keep their values, and evaluating another is an error. A tensor of a type that the device
/// cannot hold, such as an 8-bit float, is a failed array.
///
/// ```
/// # use ferrofuse::{Array, io};
/// # let folder = tempfile::tempdir().unwrap();
/// let path = folder.path().join("model.safetensors");
/// io::save_safetensors(&path, [("weight", Array::from_slice(&[1.0f32, 2.0], &[2]))])?;
/// assert_eq!(io::load_safetensors(&path)?["weight"].to_vec::<f32>()?, [1.0, 2.0]);
/// # Ok::<(), ferrofuse::Error>(())
/// ```
pub fn load_safetensors(path: impl AsRef<Path>) -> Result<BTreeMap<String, Array>> {
    load(path.as_ref(), &[]).map(|(arrays, _)| arrays)
}

/// [`load_safetensors`], which gives the tensors of the 8-bit floats E4M3 and E8M0 as their bytes, in `u8`.
///
/// They are the codes and the scales of [`Quantized::from_scaled`](crate::Quantized::from_scaled).
pub fn load_safetensors_with_float8(path: impl AsRef<Path>) -> Result<BTreeMap<String, Array>> {
    load(path.as_ref(), &[Dtype::F8_E4M3, Dtype::F8_E8M0]).map(|(arrays, _)| arrays)
}

/// [`load_safetensors`], and the strings that the file holds beside its tensors.
///
/// ```
/// # use ferrofuse::{Array, io};
/// # let folder = tempfile::tempdir().unwrap();
/// let path = folder.path().join("state.safetensors");
/// io::save_safetensors_with_metadata(&path, [("loss", Array::scalar(0.5f32))], [("step", "100")])?;
/// let (arrays, metadata) = io::load_safetensors_with_metadata(&path)?;
/// assert_eq!((arrays.len(), &metadata["step"][..]), (1, "100"));
/// # Ok::<(), ferrofuse::Error>(())
/// ```
pub fn load_safetensors_with_metadata(
    path: impl AsRef<Path>,
) -> Result<(BTreeMap<String, Array>, BTreeMap<String, String>)> {
    load(path.as_ref(), &[])
}

/// Computes named arrays and writes them to a safetensors file. One array at a time is copied to the host.
///
/// ```
/// # use std::collections::HashMap;
/// # use ferrofuse::{Array, DType, io};
/// # let folder = tempfile::tempdir().unwrap();
/// let weights = HashMap::from([("bias", Array::zeros(&[4], DType::BF16))]);
/// io::save_safetensors(folder.path().join("model.safetensors"), &weights)?;
/// # Ok::<(), ferrofuse::Error>(())
/// ```
pub fn save_safetensors(
    path: impl AsRef<Path>,
    arrays: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Array>)>,
) -> Result<()> {
    save(path.as_ref(), file::by_name(arrays)?, &Metadata::new())
}

/// [`save_safetensors`], with pairs of strings in the header.
///
/// ```
/// # use ferrofuse::{Array, io};
/// # let folder = tempfile::tempdir().unwrap();
/// let path = folder.path().join("model.safetensors");
/// io::save_safetensors_with_metadata(path, [("scale", Array::scalar(2.0f32))], [("format", "pt")])?;
/// # Ok::<(), ferrofuse::Error>(())
/// ```
pub fn save_safetensors_with_metadata(
    path: impl AsRef<Path>,
    arrays: impl IntoIterator<Item = (impl AsRef<str>, impl Borrow<Array>)>,
    metadata: impl IntoIterator<Item = (impl AsRef<str>, impl AsRef<str>)>,
) -> Result<()> {
    let metadata = metadata.into_iter().map(|(key, value)| (key.as_ref().to_owned(), value.as_ref().to_owned()));
    save(path.as_ref(), file::by_name(arrays)?, &metadata.collect())
}

/// Tensors of the types `as_bytes` are read as `u8`.
fn load(path: &Path, as_bytes: &[Dtype]) -> Result<(BTreeMap<String, Array>, Metadata)> {
    file::read(path, |file, _| {
        let file = TensorFile::new(path, file)?;
        let (mut header, start) = read_header((&*file.file.lock()).take(file.length as u64))?;
        let metadata: Option<Metadata> = serde_json::from_value(header.remove(METADATA_KEY).unwrap_or_default())
            .map_err(|error| within("the metadata", &json_error(error)))?;
        let mut arrays = BTreeMap::new();
        for (name, mut info) in read_entries(header, file.length - start)? {
            if as_bytes.contains(&info.dtype) {
                info.dtype = Dtype::U8;
            }
            let (from, to) = info.data_offsets;
            let failed = |error| Array::failed(within(format_args!("tensor `{name}` of {}", path.display()), &error));
            let array = tensor(&file, start + from..start + to, &info).unwrap_or_else(failed);
            arrays.insert(name, array);
        }
        Ok((arrays, metadata.unwrap_or_default()))
    })
}

/// The header, and where the data starts.
fn read_header(mut file: impl Read) -> Result<(Map<String, Value>, usize)> {
    let mut next = |length: u64| {
        let mut bytes = Vec::new();
        file.by_ref().take(length).read_to_end(&mut bytes).map_err(io_error)?;
        ensure!(bytes.len() as u64 == length, Format, "the file is cut short in its header");
        Ok(bytes)
    };
    let start = next(8)?;
    ensure!(start != b"version ", Format, "it is a Git LFS pointer: fetch the real file with `git lfs pull`");
    let length = u64::from_le_bytes(bytemuck::pod_read_unaligned(&start));
    ensure!(length <= MAX_HEADER_BYTES, Format, "it is not a safetensors file");
    let header = next(length)?;
    let entries = serde_json::from_slice(&header).map_err(|error| within("the header", &json_error(error)))?;
    Ok((entries, start.len() + header.len()))
}

/// The tensors in the order of their data, which must fill `available` bytes with no gap and no overlap.
fn read_entries(header: Map<String, Value>, available: usize) -> Result<Vec<(String, TensorInfo)>> {
    let entry = |(name, value)| match serde_json::from_value::<TensorInfo>(value) {
        Ok(info) => Ok((name, info)),
        Err(error) => Err(within(format_args!("tensor `{name}`"), &json_error(error))),
    };
    let mut entries: Vec<(String, TensorInfo)> = header.into_iter().map(entry).collect::<Result<_>>()?;
    entries.sort_by_key(|(_, info)| info.data_offsets);
    let mut end = 0;
    for (name, TensorInfo { dtype, shape, data_offsets: (from, to) }) in &entries {
        let bits = shape.iter().try_fold(dtype.bitsize(), |bits, &size| bits.checked_mul(size));
        let fits = bits.is_some_and(|bits| Some(bits.div_ceil(8)) == to.checked_sub(*from));
        ensure!(fits, Format, "tensor `{name}` is {dtype}{shape:?}, which does not match its bytes {from}..{to}");
        ensure!(*from == end, Format, "tensor `{name}` starts at byte {from}, but the data before it ends at {end}");
        ensure!(*to <= available, Format, "the file is cut short: tensor `{name}` lacks {} bytes", to - available);
        end = *to;
    }
    ensure!(end == available, Format, "{} bytes follow the last tensor", available - end);
    Ok(entries)
}

fn tensor(file: &Arc<TensorFile>, range: Range<usize>, info: &TensorInfo) -> Result<Array> {
    let Some(&(dtype, _)) = DTYPES.iter().find(|(_, theirs)| *theirs == info.dtype) else {
        bail!(DType, "arrays cannot hold {}", info.dtype)
    };
    let array = file.array(range, &info.shape, dtype);
    array.check().map(|()| array)
}

fn json_error(error: serde_json::Error) -> Error {
    Error::new(ErrorKind::Format, error.to_string())
}

fn save(path: &Path, arrays: BTreeMap<String, Array>, metadata: &Metadata) -> Result<()> {
    // With the widest types first, every tensor is aligned to its elements.
    let mut arrays = Vec::from_iter(arrays);
    arrays.sort_by_key(|(_, array)| Reverse(array.dtype().size()));
    file::write(path, |out| {
        let header = write_header(&arrays, metadata)?;
        out.write_all(&(header.len() as u64).to_le_bytes()).map_err(io_error)?;
        out.write_all(&header).map_err(io_error)?;
        arrays.into_iter().try_for_each(|(_, array)| out.write_all(&array.to_bytes()?).map_err(io_error))
    })
}

fn write_header(arrays: &[(String, Array)], metadata: &Metadata) -> Result<Vec<u8>> {
    let mut header = Map::new();
    if !metadata.is_empty() {
        header.insert(METADATA_KEY.into(), json!(metadata));
    }
    let mut end = 0usize;
    for (name, array) in arrays {
        ensure!(name != METADATA_KEY, Value, "the name `{name}` is reserved");
        let Some(&(_, dtype)) = DTYPES.iter().find(|(ours, _)| *ours == array.dtype()) else {
            bail!(DType, "safetensors cannot hold {}", array.dtype())
        };
        let data_offsets = (end, end.saturating_add(array.nbytes()));
        header.insert(name.clone(), json!(TensorInfo { dtype, shape: array.shape().to_vec(), data_offsets }));
        end = data_offsets.1;
    }
    let mut bytes = Value::Object(header).to_string().into_bytes();
    bytes.resize(bytes.len().next_multiple_of(8), b' ');
    ensure!(bytes.len() as u64 <= MAX_HEADER_BYTES, Size, "the header exceeds {MAX_HEADER_BYTES} bytes");
    Ok(bytes)
}
