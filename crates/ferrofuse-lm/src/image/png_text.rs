//! The metadata that some programs put into a PNG's text chunks.

use zune_inflate::{DeflateDecoder, DeflateOptions};

pub(super) const CHUNKS: [&[u8]; 3] = [b"tEXt", b"zTXt", b"iTXt"];
/// A compressed text that is longer than this is ignored.
const MAX_TEXT_BYTES: usize = 1 << 20;

pub(super) fn xmp(chunks: &[&[u8]]) -> Option<Vec<u8>> {
    text(chunks, b"XML:com.adobe.xmp\0")
}

/// EXIF as ImageMagick writes it: its kind, its length, and then its bytes in hexadecimal.
pub(super) fn exif(chunks: &[&[u8]]) -> Option<Vec<u8>> {
    let text = String::from_utf8(text(chunks, b"Raw profile type exif\0")?).ok()?;
    let digits = text.split_whitespace().skip(2).flat_map(str::chars).map(|digit| digit.to_digit(16));
    let digits: Vec<u32> = digits.collect::<Option<_>>()?;
    Some(digits.as_chunks().0.iter().map(|&[high, low]| (16 * high + low) as u8).collect())
}

/// The text of the first chunk with this keyword.
fn text(chunks: &[&[u8]], keyword: &[u8]) -> Option<Vec<u8>> {
    let chunk = chunks.iter().find(|chunk| chunk[8..chunk.len() - 4].starts_with(keyword))?;
    let (is_compressed, text) = match (&chunk[4..8], &chunk[8 + keyword.len()..chunk.len() - 4]) {
        (b"zTXt", [_method, text @ ..]) => (true, text),
        // A language and a translation of the keyword come first.
        (b"iTXt", [flag, _method, rest @ ..]) => (*flag != 0, rest.splitn(3, |&byte| byte == 0).nth(2)?),
        (_, text) => (false, text),
    };
    if !is_compressed {
        return Some(text.to_vec());
    }
    DeflateDecoder::new_with_options(text, DeflateOptions::default().set_limit(MAX_TEXT_BYTES)).decode_zlib().ok()
}
