//! The GGUF format: typed metadata, a table of tensors, and then their bytes, which may be packed.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::file::{self, within};
use super::gguf_header::{Entry, GgufValue, Header};
use super::tensor_file::TensorFile;
use crate::error::{bail, ensure};
use crate::{Array, Arrays, DType, Format, Quantized, Result};

const DEFAULT_ALIGNMENT: i64 = 32;
const MAX_PARTS: i64 = 4096;

/// How a tensor's elements are stored.
#[derive(Clone, Copy)]
enum Storage {
    Plain(DType),
    Packed(Format),
    Unsupported(&'static str),
}

/// The contents of a GGUF file.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gguf {
    /// The values, by key.
    pub metadata: BTreeMap<String, GgufValue>,
    /// The tensors of plain elements. One of a type that is not supported is here too, as a failed array.
    pub arrays: BTreeMap<String, Array>,
    /// The tensors of packed blocks.
    pub quantized: BTreeMap<String, Quantized>,
}

/// The metadata and the tensors of a GGUF file, as lazy arrays on the current device, with their axes in NumPy's order.
///
/// Tensors are read as by [`load_safetensors`](super::load_safetensors). If it is one part of a split file, such as
/// `model-00001-of-00003.gguf`, all parts are read. A tensor `X.scale` is joined to the NVFP4 tensor `X.weight`.
///
/// A file is refused if it has more than 65,536 keys or tensors, a list of more than 2²⁴ values, lists nested more than
/// 4 deep, a string of more than 64 MiB, a tensor with more than 4 axes, or more than 4,096 parts.
pub fn load_gguf(path: impl AsRef<Path>) -> Result<Gguf> {
    load(path.as_ref())
}

fn load(path: &Path) -> Result<Gguf> {
    let parts = gguf_parts(path);
    let mut gguf = Gguf { metadata: BTreeMap::new(), arrays: BTreeMap::new(), quantized: BTreeMap::new() };
    gguf.metadata = gguf.add_part(&parts[0], parts.len())?;
    for part in &parts[1..] {
        gguf.add_part(part, parts.len())?;
    }
    gguf.join_scales().map_err(|error| within(&parts[0].display(), &error))?;
    Ok(gguf)
}

/// The metadata of a GGUF file alone, which needs no device.
pub fn load_gguf_metadata(path: impl AsRef<Path>) -> Result<BTreeMap<String, GgufValue>> {
    file::read(&gguf_parts(path.as_ref())[0], |mut file, _| Ok(Header::read(&mut file)?.metadata))
}

/// The paths of all parts of a split file, in order, by the name of any of them; or else the path alone.
///
/// ```
/// let parts = ferrofuse::io::gguf_parts("model-00002-of-00002.gguf".as_ref());
/// assert_eq!(parts[0].to_str(), Some("model-00001-of-00002.gguf"));
/// ```
pub fn gguf_parts(path: &Path) -> Vec<PathBuf> {
    let split = || {
        let (rest, count) = path.file_name()?.to_str()?.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, own) = rest.rsplit_once('-')?;
        let number = |text: &str| text.parse().ok().filter(|n| text.len() == 5 && (1..=MAX_PARTS).contains(n));
        let part = |index| path.with_file_name(format!("{stem}-{index:05}-of-{count}.gguf"));
        number(own).and(number(count)).map(|count: i64| (1..=count).map(part).collect())
    };
    split().unwrap_or_else(|| vec![path.to_owned()])
}

/// The name and the byte range of each tensor in a GGUF file of `size` bytes, in file order and with padding.
///
/// `start` is the beginning of the file, so a remote file can be inspected before it is downloaded. It is an error if
/// that does not hold the whole header.
pub fn gguf_tensor_ranges(mut start: &[u8], size: u64) -> Result<Vec<(String, Range<u64>)>> {
    let Header { metadata, entries, end } = Header::read(&mut start)?;
    let alignment = metadata.get("general.alignment").and_then(GgufValue::as_integer).unwrap_or(DEFAULT_ALIGNMENT);
    let data = (end as u64).next_multiple_of(alignment.max(1) as u64);
    let starts: Vec<u64> = entries.iter().map(|entry| data.saturating_add(entry.offset as u64).min(size)).collect();
    let ranges = starts.iter().zip(starts.iter().skip(1).chain([&size])).map(|(&from, &to)| from..to);
    Ok(entries.into_iter().map(|entry| entry.name).zip(ranges).collect())
}

impl Gguf {
    /// Adds the tensors of one of `count` files, and returns its metadata.
    fn add_part(&mut self, path: &Path, count: usize) -> Result<BTreeMap<String, GgufValue>> {
        file::read(path, |file, _| {
            let file = TensorFile::new(path, file)?;
            let Header { metadata, entries, end } = Header::read(&mut &*file.file.lock())?;
            let integer = |key: &str| metadata.get(key).and_then(GgufValue::as_integer);
            let parts = integer("split.count").unwrap_or(1).max(1);
            let hint = "their names must end like -00001-of-00002.gguf";
            ensure!(parts == count as i64, Format, "it is one of {parts} parts, not of {count}: {hint}");
            let alignment = integer("general.alignment").unwrap_or(DEFAULT_ALIGNMENT);
            let valid = (1..=1 << 30).contains(&alignment) && alignment.count_ones() == 1;
            ensure!(valid, Format, "the alignment {alignment} is not a power of two");

            let data = end.next_multiple_of(alignment as usize)..file.length;
            let mut free = data.clone();
            for entry in entries {
                let context = format!("tensor `{}`", entry.name);
                self.add(path, &file, entry, data.start, &mut free).map_err(|error| within(&context, &error))?;
            }
            Ok(metadata)
        })
    }

    /// Gives the rows of each NVFP4 tensor the scale that a tensor of its own holds: one, or one for each matrix.
    fn join_scales(&mut self) -> Result<()> {
        for (name, packed) in self.quantized.iter_mut().filter(|(_, packed)| packed.format() == Format::NVFP4) {
            let Some(name) = name.strip_suffix(".weight").map(|stem| format!("{stem}.scale")) else { continue };
            let Some(scale) = self.arrays.remove(&name) else { continue };
            let blocks = packed.arrays()[0].clone();
            let rows = blocks.shape_with(blocks.ndim() - 1, 1);
            let matrices = &blocks.shape()[..blocks.ndim().saturating_sub(2)];
            let fits =
                scale.dtype().is_float() && (scale.size() == 1 || (!matrices.is_empty() && scale.shape() == matrices));
            scale.check()?;
            ensure!(fits, Format, "tensor `{name}` must hold one float, or one for each matrix");
            let mut shape = if scale.size() == 1 { Vec::new() } else { matrices.to_vec() };
            shape.resize(rows.len(), 1);
            let scales = scale.astype(DType::F32).reshape(shape).broadcast_to(&rows[..]).copy();
            *packed = Quantized::from_scaled(blocks, scales, Format::NVFP4);
        }
        Ok(())
    }

    /// Adds a tensor, which must be within the `free` bytes after those before it.
    fn add(
        &mut self,
        path: &Path,
        file: &Arc<TensorFile>,
        entry: Entry,
        start: usize,
        free: &mut Range<usize>,
    ) -> Result<()> {
        let Entry { name, mut shape, kind, offset } = entry;
        ensure!(!self.arrays.contains_key(&name) && !self.quantized.contains_key(&name), Format, "it is there twice");
        let (dtype, format) = match storage(kind)? {
            Storage::Plain(dtype) => (dtype, None),
            Storage::Packed(format) => (DType::U8, Some(format)),
            Storage::Unsupported(kind) => {
                let message =
                    format!("tensor `{name}` of {} has the type {kind}, which is not supported", path.display());
                self.arrays.insert(name, Array::failed(crate::Error::new(crate::ErrorKind::DType, message)));
                return Ok(());
            }
        };
        if let Some(format) = format {
            let Some(row) = shape.last_mut().filter(|row| row.is_multiple_of(format.block_values())) else {
                bail!(Format, "its rows are no whole number of blocks of {format}")
            };
            *row = (*row / format.block_values()).saturating_mul(format.block_words());
        }
        let from = start.saturating_add(offset);
        let to = from.saturating_add(file::data_bytes(&shape, dtype)?);
        ensure!(from >= free.start, Format, "it overlaps the tensor before it");
        ensure!(to <= free.end, Format, "the file is cut short: {} bytes are missing", to - free.end);
        free.start = to;

        let array = file.array(from..to, &shape, dtype);
        match format {
            Some(format) => _ = self.quantized.insert(name, Quantized::from_blocks(array, format)),
            None => _ = self.arrays.insert(name, array),
        }
        Ok(())
    }
}

/// The storage of a `ggml_type`.
fn storage(kind: u32) -> Result<Storage> {
    use Storage::{Packed, Plain, Unsupported};
    Ok(match kind {
        0 => Plain(DType::F32),
        1 => Plain(DType::F16),
        2 => Packed(Format::Q4_0),
        3 => Packed(Format::Q4_1),
        6 => Packed(Format::Q5_0),
        7 => Packed(Format::Q5_1),
        8 => Packed(Format::Q8_0),
        9 => Unsupported("Q8_1"),
        10 => Packed(Format::Q2_K),
        11 => Packed(Format::Q3_K),
        12 => Packed(Format::Q4_K),
        13 => Packed(Format::Q5_K),
        14 => Packed(Format::Q6_K),
        15 => Unsupported("Q8_K"),
        16 => Packed(Format::IQ2_XXS),
        17 => Packed(Format::IQ2_XS),
        18 => Packed(Format::IQ3_XXS),
        19 => Packed(Format::IQ1_S),
        20 => Packed(Format::IQ4_NL),
        21 => Packed(Format::IQ3_S),
        22 => Packed(Format::IQ2_S),
        23 => Packed(Format::IQ4_XS),
        24 => Plain(DType::I8),
        25 => Plain(DType::I16),
        26 => Plain(DType::I32),
        27 => Plain(DType::I64),
        28 => Plain(DType::F64),
        29 => Packed(Format::IQ1_M),
        30 => Plain(DType::BF16),
        34 => Unsupported("TQ1_0"),
        35 => Unsupported("TQ2_0"),
        39 => Packed(Format::MXFP4),
        40 => Packed(Format::NVFP4),
        41 => Unsupported("Q1_0"),
        42 => Unsupported("Q2_0"),
        43 => Unsupported("F8_E4M3"),
        _ => bail!(DType, "it has the type number {kind}, which is not known"),
    })
}
