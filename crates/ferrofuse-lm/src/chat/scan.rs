//! Recognises markup at the start of a text that has not all come.

/// Why a text does not start with what is looked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    /// More text may change that.
    Incomplete,
    /// No text that follows can.
    Mismatch,
}

/// What a text starts with, or why that is not known.
pub type Scan<T> = Result<T, Miss>;

/// What follows the tag that `text` starts with.
pub fn strip<'a>(text: &'a str, tag: &str) -> Scan<&'a str> {
    text.strip_prefix(tag).ok_or(if tag.starts_with(text) { Miss::Incomplete } else { Miss::Mismatch })
}

/// The same as [`strip`], where white space may come before the tag.
pub fn after<'a>(text: &'a str, tag: &str) -> Scan<&'a str> {
    strip(text.trim_start(), tag)
}

/// The name that `text` starts with, and what follows it.
pub fn name(text: &str, is_end: fn(char) -> bool) -> Scan<(&str, &str)> {
    match text.find(is_end).ok_or(Miss::Incomplete)? {
        0 => Err(Miss::Mismatch),
        end => Ok(text.split_at(end)),
    }
}

/// The first reading that is not ruled out.
pub fn first<T>(readings: impl IntoIterator<Item = Scan<T>>) -> Scan<T> {
    readings.into_iter().find(|reading| !matches!(reading, Err(Miss::Mismatch))).unwrap_or(Err(Miss::Mismatch))
}

/// Rules out any reading unless a condition holds.
pub fn require(condition: bool) -> Scan<()> {
    if condition { Ok(()) } else { Err(Miss::Mismatch) }
}

/// The first place in `text` where one of `markers` starts, or may once more has come; and that marker, if it is whole.
pub(super) fn find<'a>(text: &str, markers: &[&'a str]) -> Option<(usize, Option<&'a str>)> {
    text.char_indices().find_map(|(at, _)| {
        match first(markers.iter().map(|&marker| strip(&text[at..], marker).map(|_| marker))) {
            Err(Miss::Mismatch) => None,
            found => Some((at, found.ok())),
        }
    })
}
