//! Detects an image's format, and calls its decoder.

use std::io::Cursor;

use image_webp::WebPDecoder;
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;
use zune_png::PngDecoder;
use zune_png::zune_core::result::DecodingResult;

use super::orientation::Orientation;
use super::{Pixels, png_text};
use crate::{Error, Result};

const PNG_SIGNATURE: &[u8] = b"\x89PNG\r\n\x1a\n";
/// The chunks that the PNG decoder gets. It would inflate texts and profiles to any size.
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

/// The size is as stored, before the orientation is applied.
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
        let header = |(width, height), exif: Option<Vec<u8>>, xmp: Option<Vec<u8>>| {
            let orientation = Orientation::of(exif.as_deref(), xmp.as_deref());
            Header { height, width, orientation }
        };
        self.attempt(|| match self {
            Codec::Png => {
                let decoder = png_decoder(&png_chunks(bytes, &PNG_CHUNKS)?)?;
                let info = decoder.info().ok_or("it has no header")?;
                let texts = png_chunks(bytes, &png_text::CHUNKS)?;
                let exif = info.exif.clone().or_else(|| png_text::exif(&texts));
                Ok(header((info.width, info.height), exif, png_text::xmp(&texts)))
            }
            Codec::Jpeg => {
                let decoder = jpeg_decoder(bytes)?;
                let size = decoder.output_dimensions().ok_or("it has no header")?;
                Ok(header(size, decoder.exif().cloned(), decoder.xmp().cloned()))
            }
            Codec::WebP => {
                // The decoder reads only the first frame of an animation.
                if u32::from_le_bytes([bytes[4], bytes[5], bytes[6], bytes[7]]) as usize > bytes.len() - 8 {
                    return Err("the file is cut short".to_owned());
                }
                let mut decoder = WebPDecoder::new(Cursor::new(bytes)).map_err(cause)?;
                decoder.set_memory_limit(bytes.len());
                let (width, height) = decoder.dimensions();
                check_webp_frames(&bytes[12..], [width, height])?;
                let (exif, xmp) = (decoder.exif_metadata().map_err(cause)?, decoder.xmp_metadata().map_err(cause)?);
                Ok(header((width as usize, height as usize), exif, xmp))
            }
        })
    }

    /// The pixels as they are stored.
    pub fn decode(self, bytes: &[u8], Header { height, width, .. }: Header) -> Result<Pixels> {
        self.attempt(|| {
            let samples = match self {
                Codec::Png => png_samples(bytes)?,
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

fn png_chunks<'a>(bytes: &'a [u8], names: &[&[u8]]) -> Result<Vec<&'a [u8]>, String> {
    let (mut kept, mut rest) = (Vec::new(), &bytes[PNG_SIGNATURE.len()..]);
    loop {
        // A chunk is the length of its data, its name, the data, and a checksum.
        let size = rest.first_chunk().map(|&length| (u32::from_be_bytes(length) as usize).saturating_add(12));
        let chunk;
        (chunk, rest) = size.and_then(|size| rest.split_at_checked(size)).ok_or("the file is cut short")?;
        if names.contains(&&chunk[4..8]) {
            kept.push(chunk);
        }
        if &chunk[4..8] == b"IEND" {
            return Ok(kept);
        }
    }
}

fn png_samples(bytes: &[u8]) -> Result<Vec<u8>, String> {
    let chunks = png_chunks(bytes, &PNG_CHUNKS)?;
    let mut decoder = png_decoder(&chunks)?;
    let channels = decoder.colorspace().ok_or("it has no header")?.num_components();
    let mut samples = match decoder.decode().map_err(cause)? {
        DecodingResult::U16(samples) => samples,
        narrow => return narrow.u8().ok_or_else(|| "its samples are no integers".to_owned()),
    };
    // The decoder adds an alpha channel for a colour key of 16 bits, but compares with the key's bytes swapped.
    if let Some(chunk) = chunks.iter().find(|chunk| &chunk[4..8] == b"tRNS") {
        let key: Vec<u16> = chunk[8..chunk.len() - 4].as_chunks().0.iter().copied().map(u16::from_be_bytes).collect();
        for pixel in samples.chunks_exact_mut(channels) {
            pixel[channels - 1] = if pixel[..channels - 1] == key { 0 } else { u16::MAX };
        }
    }
    Ok(samples.into_iter().map(|sample| (sample >> 8) as u8).collect())
}

fn png_decoder(chunks: &[&[u8]]) -> Result<PngDecoder<Cursor<Vec<u8>>>, String> {
    let kept = [PNG_SIGNATURE, &chunks.concat()].concat();
    let options = options().png_set_confirm_crc(true);
    let mut decoder = PngDecoder::new_with_options(Cursor::new(kept), options);
    decoder.decode_headers().map_err(cause)?;
    Ok(decoder)
}

/// The decoder compares a lossy frame with the canvas only once it has decoded all of it.
fn check_webp_frames(mut chunks: &[u8], canvas: [u32; 2]) -> Result<(), String> {
    /// The position, size and duration that come before the chunks of an animation's frame.
    const FRAME_HEADER_BYTES: usize = 16;
    // A chunk is its name, the length of its data, and the data, padded to an even length.
    while let Some((&[name @ .., a, b, c, d], data)) = chunks.split_first_chunk::<8>() {
        if let (b"VP8 ", Some(sizes)) = (&name, data.get(6..10)) {
            let size = |axis: usize| u32::from(u16::from_le_bytes([sizes[2 * axis], sizes[2 * axis + 1]]) & 0x3fff);
            if size(0) > canvas[0] || size(1) > canvas[1] {
                return Err("a frame is larger than the image".to_owned());
            }
        }
        let length = u32::from_le_bytes([a, b, c, d]) as usize;
        let skipped = if &name == b"ANMF" { FRAME_HEADER_BYTES } else { length.saturating_add(length % 2) };
        chunks = data.get(skipped..).unwrap_or_default();
    }
    Ok(())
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
