//! The header of a `.npy` file: a magic string, a version, and a Python dictionary that describes the array.

use std::io::Read;

use ferrofuse_ir::Kind;

use super::file::io_error;
use crate::error::{bail, ensure};
use crate::{Array, DType, Result};

const MAGIC: &[u8] = b"\x93NUMPY";
/// NumPy starts the data at a multiple of this.
const ALIGNMENT: usize = 64;
/// Far more than any array of numbers needs.
const MAX_BYTES: usize = 1 << 20;

pub(super) struct Header {
    pub dtype: DType,
    pub big_endian: bool,
    pub fortran_order: bool,
    pub shape: Vec<usize>,
}

impl Header {
    pub fn read(source: &mut dyn Read) -> Result<Header> {
        let mut start = [0; 8];
        source.read_exact(&mut start).map_err(io_error)?;
        ensure!(start.starts_with(MAGIC), Format, "it is not a .npy file");
        let [.., major, minor] = start;
        ensure!((1..=3).contains(&major), Format, "version {major}.{minor} of the .npy format is unknown");
        let mut length = [0; 4];
        source.read_exact(&mut length[..if major == 1 { 2 } else { 4 }]).map_err(io_error)?;
        let length = u32::from_le_bytes(length) as usize;
        ensure!(length <= MAX_BYTES, Format, "the header is damaged: it claims {length} bytes");
        let mut text = vec![0; length];
        source.read_exact(&mut text).map_err(io_error)?;
        Header::parse(&String::from_utf8_lossy(&text))
    }

    fn parse(text: &str) -> Result<Header> {
        let text = text.replace('"', "'").replace(char::is_whitespace, "");
        let after = |key: &str| text.split_once(&format!("'{key}':")).map_or("", |(_, rest)| rest);
        ensure!(!after("descr").starts_with('['), DType, "arrays cannot hold records with named fields");
        let Some(code) = enclosed(after("descr"), '\'', '\'') else { bail!(Format, "the header has no valid `descr`") };
        let mut known = DType::ALL.iter().chain(&[DType::C64]);
        let Some(&dtype) = known.find(|&&dtype| type_code(dtype) == code.trim_start_matches(BYTE_ORDERS)) else {
            bail!(DType, "arrays cannot hold NumPy's type `{code}`")
        };
        let fortran_order = match after("fortran_order").split([',', '}']).next() {
            Some("True") => true,
            Some("False") => false,
            _ => bail!(Format, "the header has no valid `fortran_order`"),
        };
        let Some(shape) = enclosed(after("shape"), '(', ')').and_then(parse_sizes) else {
            bail!(Format, "the header has no valid `shape`")
        };
        Ok(Header { dtype, big_endian: code.starts_with('>'), fortran_order, shape })
    }

    /// The bytes that come before an array's row-major elements, in version 1.0.
    pub fn encode(array: &Array) -> Vec<u8> {
        let sizes: Vec<String> = array.shape().iter().map(usize::to_string).collect();
        let shape = sizes.join(", ") + if sizes.len() == 1 { "," } else { "" };
        let (order, code) = (if array.dtype().size() == 1 { '|' } else { '<' }, type_code(array.dtype()));
        let text = format!("{{'descr': '{order}{code}', 'fortran_order': False, 'shape': ({shape}), }}");
        let before = MAGIC.len() + 4;
        let length = (before + text.len() + 1).next_multiple_of(ALIGNMENT) - before;
        let padded = format!("{text:<0$}\n", length - 1);
        [MAGIC, &[1, 0], &(length as u16).to_le_bytes(), padded.as_bytes()].concat()
    }
}

const BYTE_ORDERS: [char; 4] = ['<', '>', '|', '='];

/// NumPy's name for a type, without its byte order.
fn type_code(dtype: DType) -> String {
    let letter = match Kind::of(dtype) {
        Kind::Bool => 'b',
        Kind::Unsigned => 'u',
        Kind::Signed => 'i',
        Kind::Float if dtype == DType::BF16 => 'V',
        Kind::Float if dtype == DType::C64 => 'c',
        Kind::Float => 'f',
    };
    format!("{letter}{}", dtype.size())
}

/// The text between a leading `open` and the next `close`.
fn enclosed(text: &str, open: char, close: char) -> Option<&str> {
    text.strip_prefix(open)?.split_once(close).map(|(inside, _)| inside)
}

/// Python 2 wrote an `L` after a long integer.
fn parse_sizes(list: &str) -> Option<Vec<usize>> {
    list.split_terminator(',').map(|size| size.trim_end_matches('L').parse().ok()).collect()
}
