//! Tells an image's format, and calls its decoder.

use std::io::Cursor;

use image_webp::WebPDecoder;
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;
use zune_png::PngDecoder;

use super::Pixels;
use super::orientation::Orientation;
use crate::{Error, Result};

const PNG_SIGNATURE: &[u8] = b"\x89PNG\r\n\x1a\n";
/// The chunks that decide a PNG's pixels and orientation. Texts and profiles may inflate to any size.
const PNG_CHUNKS: [&[u8]; 6] = [b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"IDAT", b"IEND"];
/// Where a format that is not supported has its signature, that signature, and its name.
const OTHER_FORMATS: [(usize, &[u8], &str); 8] = [
    (0, b"GIF8", "GIF"),
    (0, b"BM", "BMP"),
    (0, b"II*\0", "TIFF"),
    (0, b"MM\0*", "TIFF"),
    (0, b"%PDF", "PDF"),
    (0, b"<svg", "SVG"),
    (4, b"ftypavi", "AVIF"),
    (4, b"ftyphei", "HEIC"),
];

type Bytes<'a> = Cursor<&'a [u8]>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Codec {
    Png,
    Jpeg,
    WebP,
}

/// The size is as stored, before the image is turned.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Header {
    pub height: usize,
    pub width: usize,
    pub orientation: Orientation,
}

impl Codec {
    pub fn of(bytes: &[u8]) -> Result<Codec> {
        let has = |at: usize, signature: &[u8]| bytes.get(at..).is_some_and(|rest| rest.starts_with(signature));
        if has(0, PNG_SIGNATURE) {
            Ok(Codec::Png)
        } else if has(0, b"\xff\xd8\xff") {
            Ok(Codec::Jpeg)
        } else if has(0, b"RIFF") && has(8, b"WEBP") {
            Ok(Codec::WebP)
        } else {
            Err(Error::Invalid(match OTHER_FORMATS.iter().find(|(at, signature, _)| has(*at, signature)) {
                Some((.., name)) => format!("the image is in the format {name}; save it as PNG, JPEG or WebP"),
                None => "this is not a PNG, JPEG or WebP image".to_owned(),
            }))
        }
    }

    pub fn header(self, bytes: &[u8]) -> Result<Header> {
        let header = |(width, height), exif: Option<&Vec<u8>>| {
            let orientation = exif.and_then(|exif| Orientation::from_exif(exif)).unwrap_or_default();
            Header { height, width, orientation }
        };
        self.attempt(|| match self {
            Codec::Png => {
                let decoder = png_decoder(bytes)?;
                let info = decoder.info().ok_or("it has no header")?;
                Ok(header((info.width, info.height), info.exif.as_ref()))
            }
            Codec::Jpeg => {
                let decoder = jpeg_decoder(bytes)?;
                Ok(header(decoder.output_dimensions().ok_or("it has no header")?, decoder.exif()))
            }
            Codec::WebP => {
                let mut decoder = WebPDecoder::new(Cursor::new(bytes)).map_err(cause)?;
                decoder.set_memory_limit(bytes.len());
                let (width, height) = decoder.dimensions();
                Ok(header((width as usize, height as usize), decoder.exif_metadata().map_err(cause)?.as_ref()))
            }
        })
    }

    /// The pixels as they are stored.
    pub fn decode(self, bytes: &[u8], Header { height, width, .. }: Header) -> Result<Pixels> {
        self.attempt(|| {
            let samples = match self {
                Codec::Png => png_decoder(bytes)?.decode_raw().map_err(cause)?,
                Codec::Jpeg => {
                    // Stray bytes between headers are harmless, but data that breaks off would be filled in as grey.
                    let mut decoder = jpeg_decoder(bytes)?;
                    decoder.set_options(decoder.options().set_strict_mode(true));
                    decoder.decode().map_err(cause)?
                }
                Codec::WebP => {
                    let mut decoder = WebPDecoder::new(Cursor::new(bytes)).map_err(cause)?;
                    let mut samples = vec![0; decoder.output_buffer_size().unwrap_or(0)];
                    decoder.read_image(&mut samples).map_err(cause)?;
                    samples
                }
            };
            Ok(Pixels { height, width, rgb: to_rgb(samples, height * width)? })
        })
    }

    /// Runs a decoder, whose panic on a damaged file is an error like any other.
    fn attempt<T>(self, read: impl FnOnce() -> Result<T, String> + std::panic::UnwindSafe) -> Result<T> {
        let outcome = std::panic::catch_unwind(read).unwrap_or_else(|_| Err("it cannot be decoded".to_owned()));
        let name = match self {
            Codec::Png => "PNG",
            Codec::Jpeg => "JPEG",
            Codec::WebP => "WebP",
        };
        outcome.map_err(|cause| Error::Invalid(format!("the {name} image is damaged: {cause}")))
    }
}

/// The decoders' own limits are lifted, since the number of pixels is checked.
fn options() -> DecoderOptions {
    DecoderOptions::default().set_max_width(usize::MAX).set_max_height(usize::MAX)
}

fn jpeg_decoder(bytes: &[u8]) -> Result<JpegDecoder<Bytes<'_>>, String> {
    let options = options().set_strict_mode(false).jpeg_set_out_colorspace(ColorSpace::RGB);
    let mut decoder = JpegDecoder::new_with_options(Cursor::new(bytes), options);
    decoder.decode_headers().map_err(cause)?;
    Ok(decoder)
}

fn png_decoder(bytes: &[u8]) -> Result<PngDecoder<Cursor<Vec<u8>>>, String> {
    let (mut kept, mut rest) = (PNG_SIGNATURE.to_vec(), &bytes[PNG_SIGNATURE.len()..]);
    loop {
        // A chunk is the length of its data, its name, the data, and a checksum.
        let size = rest.first_chunk().map(|&length| (u32::from_be_bytes(length) as usize).saturating_add(12));
        let chunk;
        (chunk, rest) = size.and_then(|size| rest.split_at_checked(size)).ok_or("the file is cut short")?;
        if PNG_CHUNKS.contains(&&chunk[4..8]) {
            kept.extend_from_slice(chunk);
        }
        if &chunk[4..8] == b"IEND" {
            break;
        }
    }
    let options = options().png_set_strip_to_8bit(true).png_set_confirm_crc(true);
    let mut decoder = PngDecoder::new_with_options(Cursor::new(kept), options);
    decoder.decode_headers().map_err(cause)?;
    Ok(decoder)
}

fn cause(error: impl std::fmt::Display) -> String {
    error.to_string().trim().to_owned()
}

/// From grey or RGB, each with or without alpha.
fn to_rgb(samples: Vec<u8>, pixels: usize) -> Result<Vec<u8>, String> {
    let on_white = |value: u8, alpha: u8| 255 - ((u32::from(255 - value) * u32::from(alpha) + 127) / 255) as u8;
    let rgb: Vec<[u8; 3]> = match (samples.len() / pixels, samples.len() % pixels) {
        (1, 0) => samples.iter().map(|&grey| [grey; 3]).collect(),
        (2, 0) => samples.as_chunks().0.iter().map(|&[grey, alpha]| [on_white(grey, alpha); 3]).collect(),
        (3, 0) => return Ok(samples),
        (4, 0) => samples.as_chunks().0.iter().map(|&[r, g, b, alpha]| [r, g, b].map(|x| on_white(x, alpha))).collect(),
        _ => return Err("its pixels do not fill its size".to_owned()),
    };
    Ok(rgb.into_flattened())
}
