//! EXIF or XMP orientation: how a camera's pixels are turned to stand upright.

use super::Pixels;

const ORIENTATION_TAG: usize = 0x0112;
const ENTRY_BYTES: usize = 12;

/// The stored rows and columns are each reversed or not, and then swapped or not.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Orientation {
    reverses_rows: bool,
    reverses_columns: bool,
    transposes: bool,
}

impl Orientation {
    /// EXIF overrides XMP.
    pub fn of(exif: Option<&[u8]>, xmp: Option<&[u8]>) -> Orientation {
        let value = exif.and_then(Orientation::exif_value).or_else(|| Orientation::xmp_value(xmp?)).unwrap_or(1);
        Orientation {
            reverses_rows: matches!(value, 3 | 4 | 6 | 7),
            reverses_columns: matches!(value, 2 | 3 | 7 | 8),
            transposes: matches!(value, 5..=8),
        }
    }

    /// The property may be an attribute or an element.
    fn xmp_value(xmp: &[u8]) -> Option<usize> {
        let xmp = String::from_utf8_lossy(xmp);
        let (_, value) = xmp.split_once("tiff:Orientation")?;
        value.trim_start_matches(['=', '"', '\'', '>']).get(..1)?.parse().ok()
    }

    /// It is in the first directory of an EXIF block, which is a TIFF file.
    fn exif_value(exif: &[u8]) -> Option<usize> {
        let tiff = exif.strip_prefix(b"Exif\0\0").unwrap_or(exif);
        let number = |at: usize, size: usize| {
            let bytes = tiff.get(at..)?.get(..size)?.iter();
            let append = |value, &byte| value << 8 | usize::from(byte);
            let is_little_endian = tiff.starts_with(b"II");
            Some(if is_little_endian { bytes.rev().fold(0, append) } else { bytes.fold(0, append) })
        };
        let directory = number(4, 4)?;
        let mut entries = (0..number(directory, 2)?).map(|index| directory + 2 + index * ENTRY_BYTES);
        let entry = entries.find(|&entry| number(entry, 2) == Some(ORIENTATION_TAG))?;
        // The value is a 16-bit integer, but some programs write one of 32 bits, which is type 4.
        number(entry + 8, if number(entry + 2, 2)? == 4 { 4 } else { 2 })
    }

    /// The upright height and width.
    pub fn size(self, [height, width]: [usize; 2]) -> [usize; 2] {
        if self.transposes { [width, height] } else { [height, width] }
    }

    pub fn apply(self, stored: Pixels) -> Pixels {
        if self == Orientation::default() {
            return stored;
        }
        let [height, width] = self.size([stored.height, stored.width]);
        let mut rgb = Vec::with_capacity(stored.rgb.len());
        for (y, x) in (0..height).flat_map(|y| (0..width).map(move |x| (y, x))) {
            let (row, column) = if self.transposes { (x, y) } else { (y, x) };
            let row = if self.reverses_rows { stored.height - 1 - row } else { row };
            let column = if self.reverses_columns { stored.width - 1 - column } else { column };
            rgb.extend_from_slice(&stored.rgb[3 * (row * stored.width + column)..][..3]);
        }
        Pixels { height, width, rgb }
    }
}
