//! Image files, and the upright RGB pixels that they show.

mod codecs;
mod orientation;
mod png_text;
mod resize;

use std::fmt;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use self::codecs::{Codec, Header};
use crate::{Error, Result};

/// Far more than any file within [`Image::MAX_PIXELS`] needs.
const MAX_FILE_BYTES: u64 = 1 << 30;

/// A PNG, JPEG or WebP file. Only its header is read until a prompt needs the pixels. Clones share the bytes.
///
/// Its EXIF orientation is applied, and what is transparent becomes white. An animation gives its first frame.
#[derive(Clone, PartialEq)]
pub struct Image {
    bytes: Arc<Vec<u8>>,
    codec: Codec,
    header: Header,
}

/// Rows of pixels, each three bytes: red, green and blue.
#[derive(Clone)]
pub(crate) struct Pixels {
    pub height: usize,
    pub width: usize,
    pub rgb: Vec<u8>,
}

impl Image {
    /// The most pixels of an image, which is 8,192 × 8,192. A larger one is refused from its header.
    pub const MAX_PIXELS: usize = 1 << 26;

    /// Reads a file. Its contents tell the format, whatever its name.
    pub fn open(path: impl AsRef<Path>) -> Result<Image> {
        let (path, mut bytes) = (path.as_ref(), Vec::new());
        let read = std::fs::File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
        read.map_err(|error| Error::file(path, error))?;
        Image::from_bytes(bytes).map_err(|error| error.in_file(path))
    }

    /// Takes the contents of a file.
    pub fn from_bytes(bytes: Vec<u8>) -> Result<Image> {
        let codec = Codec::of(&bytes)?;
        let header = codec.header(&bytes)?;
        let Header { height, width, .. } = header;
        if !(1..=Image::MAX_PIXELS).contains(&height.saturating_mul(width)) {
            let limit = Image::MAX_PIXELS;
            let problem = format!("the image has {width} x {height} pixels, but must have from 1 to {limit} in all");
            return Err(Error::Invalid(problem));
        }
        Ok(Image { bytes: Arc::new(bytes), codec, header })
    }

    /// Its height and its width in pixels, when it is upright.
    pub fn size(&self) -> [usize; 2] {
        self.header.orientation.size([self.header.height, self.header.width])
    }

    /// Its pixels at a height and a width.
    pub(crate) fn pixels(&self, size: [usize; 2]) -> Result<Pixels> {
        Ok(self.header.orientation.apply(self.codec.decode(&self.bytes, self.header)?).resized(size))
    }
}

impl fmt::Debug for Image {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_struct("Image").field("format", &self.codec).field("size", &self.size()).finish_non_exhaustive()
    }
}
