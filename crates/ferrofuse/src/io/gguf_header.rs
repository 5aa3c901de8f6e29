//! Reads the header of a GGUF file. Memory is allocated for a list only as its values are read.

use std::collections::BTreeMap;
use std::io::ErrorKind::UnexpectedEof;
use std::io::{BufRead, BufReader, Read, Take};

use super::file::{io_error, within};
use crate::Result;
use crate::error::{bail, ensure};
use crate::ordering::argsort;

const MAX_KEYS: u64 = 1 << 16;
const MAX_TENSORS: u64 = 1 << 16;
const MAX_LIST: u64 = 1 << 24;
const MAX_STRING: u64 = 1 << 26;
const MAX_NESTING: usize = 4;
const MAX_AXES: u32 = 4;

const FLOAT32: u32 = 6;
const BOOL: u32 = 7;
const STRING: u32 = 8;
const LIST: u32 = 9;
const FLOAT64: u32 = 12;

/// A value of a GGUF file's metadata.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum GgufValue {
    /// A bool.
    Bool(bool),
    /// An integer of any width. One beyond `i64` is read as its largest.
    Integer(i64),
    /// A float of either width.
    Float(f64),
    /// Text. What is not UTF-8 is replaced.
    String(String),
    /// A list of integers, or of bools as 0 and 1.
    Integers(Vec<i64>),
    /// A list of floats.
    Floats(Vec<f64>),
    /// A list of strings.
    Strings(Vec<String>),
    /// A list of lists.
    Lists(Vec<GgufValue>),
}

impl GgufValue {
    /// The integer, if this is one.
    pub fn as_integer(&self) -> Option<i64> {
        if let GgufValue::Integer(integer) = self { Some(*integer) } else { None }
    }

    /// The text, if this is one.
    pub fn as_str(&self) -> Option<&str> {
        if let GgufValue::String(text) = self { Some(text) } else { None }
    }
}

pub(super) struct Header {
    pub metadata: BTreeMap<String, GgufValue>,
    /// In the order of their data.
    pub entries: Vec<Entry>,
    /// The first byte after the header.
    pub end: usize,
}

/// A row of the table of tensors.
#[derive(Clone)]
pub(super) struct Entry {
    pub name: String,
    /// The outermost axis first.
    pub shape: Vec<usize>,
    pub kind: u32,
    /// From the start of all tensors' data.
    pub offset: usize,
}

/// A file from its start. The limit counts the bytes that have been read.
struct Reader<'a>(Take<BufReader<&'a mut dyn Read>>);

impl Header {
    pub fn read(file: &mut dyn Read) -> Result<Header> {
        Reader(BufReader::new(file).take(u64::MAX)).header()
    }
}

impl Reader<'_> {
    fn header(mut self) -> Result<Header> {
        let pointer = self.0.fill_buf().map_err(io_error)?.starts_with(b"version https://git-lfs");
        ensure!(!pointer, Format, "it is a Git LFS pointer: fetch the real file with `git lfs pull`");
        ensure!(self.bytes().is_ok_and(|magic| magic == *b"GGUF"), Format, "it is not a GGUF file");
        let version = self.u32()?;
        ensure!(!matches!(version.swap_bytes(), 1..=3), Format, "it is big-endian, which is not supported");
        ensure!(matches!(version, 2 | 3), Format, "it has version {version} of GGUF, and only 2 and 3 are supported");
        let (tensors, keys) = (self.count("tensors", MAX_TENSORS)?, self.count("keys", MAX_KEYS)?);

        let mut metadata = BTreeMap::new();
        for _ in 0..keys {
            let (key, kind) = (self.string()?, self.u32()?);
            let value = self.value(kind, 0).map_err(|error| within(&format_args!("`{key}`"), &error))?;
            ensure!(!metadata.contains_key(&key), Format, "the key `{key}` is there twice");
            metadata.insert(key, value);
        }
        let listed = self.repeat(tensors, Reader::entry)?;
        let offsets: Vec<u64> = listed.iter().map(|entry| entry.offset as u64).collect();
        let entries = argsort(&offsets).into_iter().map(|index| listed[index].clone()).collect();
        Ok(Header { metadata, entries, end: (u64::MAX - self.0.limit()) as usize })
    }

    fn entry(&mut self) -> Result<Entry> {
        let (name, axes) = (self.string()?, self.u32()?);
        ensure!(axes <= MAX_AXES, Format, "tensor `{name}` has {axes} axes, and the limit is {MAX_AXES}");
        let mut shape = self.repeat(axes as usize, Reader::size)?;
        shape.reverse();
        ensure!(!shape.contains(&0), Format, "tensor `{name}` is empty");
        Ok(Entry { name, shape, kind: self.u32()?, offset: self.size()? })
    }

    fn value(&mut self, kind: u32, nesting: usize) -> Result<GgufValue> {
        Ok(match kind {
            BOOL => GgufValue::Bool(self.integer(kind)? != 0),
            FLOAT32 | FLOAT64 => GgufValue::Float(self.float(kind)?),
            STRING => GgufValue::String(self.string()?),
            LIST => self.list(nesting)?,
            _ => GgufValue::Integer(self.integer(kind)?),
        })
    }

    fn list(&mut self, nesting: usize) -> Result<GgufValue> {
        ensure!(nesting < MAX_NESTING, Format, "lists are nested deeper than the limit of {MAX_NESTING}");
        let (kind, count) = (self.u32()?, self.count("values in a list", MAX_LIST)?);
        Ok(match kind {
            FLOAT32 | FLOAT64 => GgufValue::Floats(self.repeat(count, |reader| reader.float(kind))?),
            STRING => GgufValue::Strings(self.repeat(count, Reader::string)?),
            LIST => GgufValue::Lists(self.repeat(count, |reader| reader.list(nesting + 1))?),
            _ => GgufValue::Integers(self.repeat(count, |reader| reader.integer(kind))?),
        })
    }

    fn integer(&mut self, kind: u32) -> Result<i64> {
        Ok(match kind {
            0 | BOOL => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.u32()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            10 => u64::from_le_bytes(self.bytes()?).try_into().unwrap_or(i64::MAX),
            11 => i64::from_le_bytes(self.bytes()?),
            _ => bail!(Format, "a value has the type number {kind}, which is not known"),
        })
    }

    fn float(&mut self, kind: u32) -> Result<f64> {
        Ok(if kind == FLOAT32 { f32::from_le_bytes(self.bytes()?).into() } else { f64::from_le_bytes(self.bytes()?) })
    }

    fn string(&mut self) -> Result<String> {
        let mut text = vec![0; self.count("bytes in a string", MAX_STRING)?];
        self.fill(&mut text)?;
        Ok(String::from_utf8(text).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned()))
    }

    /// Reads `count` values. The count may be damaged, so no memory is reserved for it.
    fn repeat<T>(&mut self, count: usize, mut read: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut values = Vec::new();
        for _ in 0..count {
            values.push(read(self)?);
        }
        Ok(values)
    }

    fn count(&mut self, things: &str, limit: u64) -> Result<usize> {
        let count = u64::from_le_bytes(self.bytes()?);
        ensure!(count <= limit, Format, "there are {count} {things}, and the limit is {limit}");
        Ok(count as usize)
    }

    fn size(&mut self) -> Result<usize> {
        Ok(u64::from_le_bytes(self.bytes()?).try_into().unwrap_or(usize::MAX))
    }

    fn u32(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        let mut bytes = [0; N];
        self.fill(&mut bytes).map(|()| bytes)
    }

    fn fill(&mut self, bytes: &mut [u8]) -> Result<()> {
        match self.0.read_exact(bytes) {
            Err(error) if error.kind() == UnexpectedEof => bail!(Format, "the file is cut short in its header"),
            outcome => outcome.map_err(io_error),
        }
    }
}
