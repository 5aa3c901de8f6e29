//! NumPy's `.npz` format: a zip archive of `.npy` files.

use std::borrow::Borrow;
use std::collections::BTreeMap;
use std::io::{self, Read, Write};
use std::path::Path;

use flate2::read::DeflateDecoder;
use flate2::write::DeflateEncoder;
use flate2::{Compression, Crc, CrcReader, CrcWriter};
use rawzip::extra_fields::ExtraFieldId;
use rawzip::path::{EntryPath, ZipFilePath};
use rawzip::{
    CompressionMethod, DataDescriptorOutput, FileReader, Header, ZipArchive, ZipArchiveWriter, ZipFileHeaderRecord,
};

use super::file::{self, io_error, within};
use super::npy;
use crate::error::{bail, ensure};
use crate::{Array, Error, ErrorKind, Result};

/// The highest compression ratio that deflate can reach.
const MAX_DEFLATE_RATIO: u64 = 1032;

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
    save(path.as_ref(), file::by_name(arrays)?, CompressionMethod::STORE)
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
    save(path.as_ref(), file::by_name(arrays)?, CompressionMethod::DEFLATE)
}

fn load(path: &Path) -> Result<BTreeMap<String, Array>> {
    file::read(path, |file, length| {
        let mut buffer = vec![0; rawzip::MAX_CENTRAL_DIRECTORY_RECORD_SIZE];
        let archive = ZipArchive::from_file(file, &mut buffer).map_err(zip_error)?;
        let mut entries = archive.entries(&mut buffer);
        let mut arrays = BTreeMap::new();
        let mut count = 0;
        while let Some(entry) = entries.next_entry().map_err(zip_error)? {
            count += 1;
            if entry.is_dir() {
                continue;
            }
            let name = String::from_utf8_lossy(entry.file_path().as_bytes());
            let name = name.strip_suffix(".npy").unwrap_or(&name);
            let array = match read_entry(&archive, &entry, length) {
                Ok(array) => array,
                Err(error) if error.kind() == ErrorKind::DType => {
                    Array::failed(within(&format_args!("array `{name}` of {}", path.display()), &error))
                }
                Err(error) => return Err(within(&format_args!("array `{name}`"), &error)),
            };
            arrays.insert(name.to_owned(), array);
        }
        let expected = archive.entries_hint();
        ensure!(count >= expected, Format, "the zip directory holds only {count} of its {expected} entries");
        Ok(arrays)
    })
}

/// Decodes one entry of an archive of `length` bytes, and verifies its checksum.
fn read_entry(archive: &ZipArchive<FileReader>, entry: &ZipFileHeaderRecord, length: u64) -> Result<Array> {
    ensure!(!entry.flags().is_encrypted(), Format, "it is encrypted");
    let stored = archive.get_entry(entry.wayfinder()).map_err(zip_error)?.reader();
    let (data, max_ratio): (Box<dyn Read>, u64) = match entry.compression_method() {
        CompressionMethod::STORE => (Box::new(stored), 1),
        CompressionMethod::DEFLATE => (Box::new(DeflateDecoder::new(stored)), MAX_DEFLATE_RATIO),
        other => bail!(Format, "it is compressed with {other}, which is not supported"),
    };
    // A damaged directory must not cause an allocation that the file could never fill.
    let size = entry.uncompressed_size_hint().min(entry.compressed_size_hint().min(length).saturating_mul(max_ratio));
    let mut data = CrcReader::new(data);
    let array = npy::decode(&mut data, size)?;
    io::copy(&mut (&mut data).take(size), &mut io::sink()).map_err(io_error)?;
    ensure!(data.crc().sum() == entry.crc32(), Format, "its checksum does not match");
    Ok(array)
}

fn save(path: &Path, arrays: BTreeMap<String, Array>, method: CompressionMethod) -> Result<()> {
    let mut arrays = arrays.into_iter();
    file::write(path, &mut |out| {
        let mut archive = ZipArchiveWriter::new(out);
        for (name, array) in &mut arrays {
            write_entry(&mut archive, &format!("{name}.npy"), &array, method)?;
        }
        archive.finish().map(drop).map_err(zip_error)
    })
}

fn write_entry(
    archive: &mut ZipArchiveWriter<&mut dyn Write>,
    name: &str,
    array: &Array,
    method: CompressionMethod,
) -> Result<()> {
    // The writer marks a name as UTF-8 only after normalising it as a path, which would turn `kernel:0` into `0`.
    let builder = if ZipFilePath::from_str(name).as_str() == name {
        archive.new_file(EntryPath::conformant(name))
    } else {
        let builder = archive.new_file(EntryPath::verbatim(name.as_bytes()));
        builder
            .extra_field(ExtraFieldId::INFO_ZIP_UNICODE_PATH, &unicode_path(name), Header::CENTRAL)
            .map_err(zip_error)?
    };
    let (mut entry, _) = builder.compression_method(method).start().map_err(zip_error)?;
    let descriptor = if method == CompressionMethod::DEFLATE {
        let mut encoder = DeflateEncoder::new(&mut entry, Compression::default());
        let descriptor = encode_with_checksum(&mut encoder, array)?;
        encoder.finish().map_err(io_error)?;
        descriptor
    } else {
        encode_with_checksum(&mut entry, array)?
    };
    entry.finish(descriptor).map(drop).map_err(zip_error)
}

/// The checksum is `flate2`'s, which uses the processor's CRC instructions.
fn encode_with_checksum(out: &mut dyn Write, array: &Array) -> Result<DataDescriptorOutput> {
    let mut out = CrcWriter::new(out);
    let size = npy::encode(&mut out, array)?;
    Ok(DataDescriptorOutput::new(out.crc().sum(), size))
}

/// Info-ZIP's field for a name in UTF-8: a version, the checksum of the entry's own name, and the name.
fn unicode_path(name: &str) -> Vec<u8> {
    let mut crc = Crc::new();
    crc.update(name.as_bytes());
    [&[1], &crc.sum().to_le_bytes()[..], name.as_bytes()].concat()
}

fn zip_error(error: rawzip::Error) -> Error {
    match error.into_kind() {
        rawzip::ErrorKind::IO(error) => io_error(error),
        other => Error::new(ErrorKind::Format, format!("it is not a valid zip archive: {other}")),
    }
}
