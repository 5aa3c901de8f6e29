//! Parser combinators for streamed text, which tell a mismatch from input that is still incomplete.

/// Why a text does not start with what is looked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Miss {
    /// More text may still make it match.
    Incomplete,
    /// No further text can make it match.
    Mismatch,
}

/// The result of matching the start of a text.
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

/// The first alternative that is not a [`Miss::Mismatch`].
pub fn first<T>(alternatives: impl IntoIterator<Item = Scan<T>>) -> Scan<T> {
    alternatives
        .into_iter()
        .find(|alternative| !matches!(alternative, Err(Miss::Mismatch)))
        .unwrap_or(Err(Miss::Mismatch))
}

/// A [`Miss::Mismatch`] unless the condition holds.
pub fn require(condition: bool) -> Scan<()> {
    if condition { Ok(()) } else { Err(Miss::Mismatch) }
}

/// The first offset in `text` at which one of `markers` starts, or may once more text has come; and that marker, if it
/// is complete.
pub(super) fn find<'a>(text: &str, markers: &[&'a str]) -> Option<(usize, Option<&'a str>)> {
    text.char_indices().find_map(|(at, _)| {
        match first(markers.iter().map(|&marker| strip(&text[at..], marker).map(|_| marker))) {
            Err(Miss::Mismatch) => None,
            found => Some((at, found.ok())),
        }
    })
}
