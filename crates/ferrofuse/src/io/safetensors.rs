//! The safetensors format: the length of a JSON header, that header, and then the bytes of each tensor.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use serde_json::{Map, Value};

use super::file::{self, io_error, within};
use super::tensor_file::TensorFile;
use crate::error::{bail, ensure};
use crate::ordering::argsort;
use crate::{Array, DType, Error, ErrorKind, Result};

type Metadata = BTreeMap<String, String>;

const METADATA_KEY: &str = "__metadata__";
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// An element type of the format.
struct StoredType {
    name: &'static str,
    bits: usize,
    /// `None` if arrays cannot hold it.
    dtype: Option<DType>,
}

impl StoredType {
    const fn new(name: &'static str, bits: usize, dtype: Option<DType>) -> StoredType {
        StoredType { name, bits, dtype }
    }
}

static TYPES: [StoredType; 22] = [
    StoredType::new("BOOL", 8, Some(DType::Bool)),
    StoredType::new("U8", 8, Some(DType::U8)),
    StoredType::new("U16", 16, Some(DType::U16)),
    StoredType::new("U32", 32, Some(DType::U32)),
    StoredType::new("U64", 64, Some(DType::U64)),
    StoredType::new("I8", 8, Some(DType::I8)),
    StoredType::new("I16", 16, Some(DType::I16)),
    StoredType::new("I32", 32, Some(DType::I32)),
    StoredType::new("I64", 64, Some(DType::I64)),
    StoredType::new("F16", 16, Some(DType::F16)),
    StoredType::new("BF16", 16, Some(DType::BF16)),
    StoredType::new("F32", 32, Some(DType::F32)),
    StoredType::new("F64", 64, Some(DType::F64)),
    StoredType::new("C64", 64, Some(DType::C64)),
    StoredType::new("F4", 4, None),
    StoredType::new("F6_E2M3", 6, None),
    StoredType::new("F6_E3M2", 6, None),
    StoredType::new("F8_E4M3", 8, None),
    StoredType::new("F8_E4M3FNUZ", 8, None),
    StoredType::new("F8_E5M2", 8, None),
    StoredType::new("F8_E5M2FNUZ", 8, None),
    StoredType::new("F8_E8M0", 8, None),
];

/// A tensor's entry in the header.
struct Entry {
    name: String,
    stored_type: &'static StoredType,
    shape: Vec<usize>,
    /// Counted from the end of the header.
    bytes: Range<usize>,
}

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
    load(path.as_ref(), &["F8_E4M3", "F8_E8M0"]).map(|(arrays, _)| arrays)
}

/// [`load_safetensors`], and the metadata in the header.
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
fn load(path: &Path, as_bytes: &[&str]) -> Result<(BTreeMap<String, Array>, Metadata)> {
    file::read(path, |file, _| {
        let file = TensorFile::new(path, file)?;
        let (header, start) = read_header(&mut (&*file.file.lock()).take(file.length as u64))?;
        let mut metadata = Metadata::new();
        let mut entries = Vec::new();
        for (name, value) in &header {
            if name == METADATA_KEY {
                metadata = parse_metadata(value)?;
            } else {
                entries
                    .push(parse_entry(name, value).map_err(|error| within(&format_args!("tensor `{name}`"), &error))?);
            }
        }
        check_layout(&entries, file.length - start)?;

        let mut arrays = BTreeMap::new();
        for entry in entries {
            let array = tensor(&file, start, &entry, as_bytes).unwrap_or_else(|error| {
                Array::failed(within(&format_args!("tensor `{}` of {}", entry.name, path.display()), &error))
            });
            arrays.insert(entry.name, array);
        }
        Ok((arrays, metadata))
    })
}

/// The header, and where the data starts.
fn read_header(file: &mut dyn Read) -> Result<(Map<String, Value>, usize)> {
    let start = read_bytes(file, 8)?;
    ensure!(start != b"version ", Format, "it is a Git LFS pointer: fetch the real file with `git lfs pull`");
    let length = u64::from_le_bytes(bytemuck::pod_read_unaligned(&start));
    ensure!(length <= MAX_HEADER_BYTES, Format, "it is not a safetensors file");
    let header = read_bytes(file, length)?;
    let Ok(text) = str::from_utf8(&header) else { bail!(Format, "the header is not UTF-8") };
    match text.parse() {
        Ok(Value::Object(entries)) => Ok((entries, start.len() + header.len())),
        Ok(_) => bail!(Format, "the header is not a JSON object"),
        Err(error) => bail!(Format, "the header: {error}"),
    }
}

fn read_bytes(file: &mut dyn Read, length: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    file.take(length).read_to_end(&mut bytes).map_err(io_error)?;
    ensure!(bytes.len() as u64 == length, Format, "the file is cut short in its header");
    Ok(bytes)
}

fn parse_metadata(value: &Value) -> Result<Metadata> {
    ensure!(value.is_object() || value.is_null(), Format, "the metadata is not a JSON object");
    let mut metadata = Metadata::new();
    for (key, value) in value.as_object().into_iter().flatten() {
        let Value::String(text) = value else { bail!(Format, "the metadata `{key}` is not a string") };
        metadata.insert(key.clone(), text.clone());
    }
    Ok(metadata)
}

fn parse_entry(name: &str, entry: &Value) -> Result<Entry> {
    let Some(stored_type) = TYPES.iter().find(|known| entry["dtype"] == known.name) else {
        bail!(Format, "its `dtype` is {}, which is not known", entry["dtype"])
    };
    let shape = parse_sizes(entry, "shape")?;
    let [from, to] = parse_sizes(entry, "data_offsets")?[..] else { bail!(Format, "it needs two `data_offsets`") };
    let bits = shape.iter().try_fold(stored_type.bits, |bits, &size| bits.checked_mul(size));
    let fits = bits.is_some_and(|bits| Some(bits.div_ceil(8)) == to.checked_sub(from));
    ensure!(fits, Format, "it is {}{shape:?}, which does not match its bytes {from}..{to}", stored_type.name);
    Ok(Entry { name: name.to_owned(), stored_type, shape, bytes: from..to })
}

fn parse_sizes(entry: &Value, key: &str) -> Result<Vec<usize>> {
    let Value::Array(values) = &entry[key] else { bail!(Format, "it has no list `{key}`") };
    let mut sizes = Vec::new();
    for value in values {
        let size = value.as_u64().and_then(|size| usize::try_from(size).ok());
        sizes.push(size.ok_or_else(|| Error::new(ErrorKind::Format, format!("its `{key}` cannot hold {value}")))?);
    }
    Ok(sizes)
}

/// Checks that the tensors fill `available` bytes, with no gap and no overlap.
fn check_layout(entries: &[Entry], available: usize) -> Result<()> {
    // An empty tensor comes before another that starts at the same byte.
    let key = |Entry { bytes, .. }: &Entry| (bytes.start as u64).saturating_mul(2) | u64::from(!bytes.is_empty());
    let mut end = 0;
    for index in argsort(&entries.iter().map(key).collect::<Vec<_>>()) {
        let Entry { name, bytes, .. } = &entries[index];
        let Range { start: from, end: to } = *bytes;
        ensure!(from == end, Format, "tensor `{name}` starts at byte {from}, but the data before it ends at {end}");
        ensure!(to <= available, Format, "the file is cut short: tensor `{name}` lacks {} bytes", to - available);
        end = to;
    }
    ensure!(end == available, Format, "{} bytes follow the last tensor", available - end);
    Ok(())
}

/// The array of an entry, in a file whose data begins at `start`.
fn tensor(file: &Arc<TensorFile>, start: usize, entry: &Entry, as_bytes: &[&str]) -> Result<Array> {
    let dtype = match entry.stored_type {
        StoredType { dtype: Some(dtype), .. } => *dtype,
        StoredType { name, .. } if as_bytes.contains(name) => DType::U8,
        StoredType { name, .. } => bail!(DType, "arrays cannot hold {name}"),
    };
    file.array(start + entry.bytes.start..start + entry.bytes.end, &entry.shape, dtype).checked()
}

fn save(path: &Path, arrays: BTreeMap<String, Array>, metadata: &Metadata) -> Result<()> {
    // With the widest types first, every tensor is aligned to its elements.
    let mut ordered = Vec::new();
    for width in [8, 4, 2, 1] {
        let of_width = arrays.iter().filter(|(_, array)| array.dtype().size() == width);
        ordered.extend(of_width.map(|(name, array)| (name.clone(), array.clone())));
    }
    // Each array is dropped once it is written, which frees its memory unless the caller holds it.
    drop(arrays);
    file::write(path, &mut |out| {
        let header = write_header(&ordered, metadata)?;
        out.write_all(&(header.len() as u64).to_le_bytes()).map_err(io_error)?;
        out.write_all(&header).map_err(io_error)?;
        for (_, array) in ordered.drain(..) {
            out.write_all(&array.to_bytes()?).map_err(io_error)?;
        }
        Ok(())
    })
}

fn write_header(arrays: &[(String, Array)], metadata: &Metadata) -> Result<Vec<u8>> {
    let mut header = Map::new();
    if !metadata.is_empty() {
        let mut strings = Map::new();
        for (key, text) in metadata {
            strings.insert(key.clone(), text.as_str().into());
        }
        header.insert(METADATA_KEY.into(), strings.into());
    }
    let mut start = 0usize;
    for (name, array) in arrays {
        ensure!(name != METADATA_KEY, Value, "the name `{name}` is reserved");
        let Some(stored_type) = TYPES.iter().find(|known| known.dtype == Some(array.dtype())) else {
            bail!(DType, "safetensors cannot hold {}", array.dtype())
        };
        let end = start.saturating_add(array.nbytes());
        let mut entry = Map::new();
        entry.insert("dtype".into(), stored_type.name.into());
        entry.insert("shape".into(), array.shape().into());
        entry.insert("data_offsets".into(), [start, end][..].into());
        header.insert(name.clone(), entry.into());
        start = end;
    }
    let mut bytes = Value::Object(header).to_string().into_bytes();
    bytes.resize(bytes.len().next_multiple_of(8), b' ');
    ensure!(bytes.len() as u64 <= MAX_HEADER_BYTES, Size, "the header exceeds {MAX_HEADER_BYTES} bytes");
    Ok(bytes)
}
