//! Tells whether a file has changed, without reading it.

use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// A file's length and the time of its last change.
#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct Stamp(u64, Duration);

impl Stamp {
    pub fn of(path: &Path) -> Option<Stamp> {
        let metadata = path.metadata().ok()?;
        Some(Stamp(metadata.len(), metadata.modified().ok()?.duration_since(UNIX_EPOCH).unwrap_or_default()))
    }
}
