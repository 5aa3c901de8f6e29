//! The tags that models write, and how one is recognised in a text that has not all come.

pub(super) const THINK: &str = "<think>";
pub(super) const END_THINK: &str = "</think>";
pub(super) const CALL: &str = "<tool_call>";
pub(super) const END_CALL: &str = "</tool_call>";
pub(super) const PYTHON_TAG: &str = "<|python_tag|>";
pub(super) const TOOL_CALLS: &str = "[TOOL_CALLS]";
pub(super) const CALL_ID: &str = "[CALL_ID]";
pub(super) const ARGS: &str = "[ARGS]";

/// Why a text does not start with what is looked for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Miss {
    /// More text may change that.
    NotYet,
    Never,
}

pub(super) type Scan<T> = Result<T, Miss>;

/// What follows the tag that `text` starts with.
pub(super) fn strip<'a>(text: &'a str, tag: &str) -> Scan<&'a str> {
    text.strip_prefix(tag).ok_or(if tag.starts_with(text) { Miss::NotYet } else { Miss::Never })
}

/// The same, where white space may come before the tag.
pub(super) fn after<'a>(text: &'a str, tag: &str) -> Scan<&'a str> {
    strip(text.trim_start(), tag)
}

/// The name that `text` starts with, and what follows it.
pub(super) fn name(text: &str, is_end: fn(char) -> bool) -> Scan<(&str, &str)> {
    match text.find(is_end).ok_or(Miss::NotYet)? {
        0 => Err(Miss::Never),
        end => Ok(text.split_at(end)),
    }
}

/// The first reading that is not ruled out.
pub(super) fn first<T>(readings: impl IntoIterator<Item = Scan<T>>) -> Scan<T> {
    readings.into_iter().find(|reading| !matches!(reading, Err(Miss::Never))).unwrap_or(Err(Miss::Never))
}
