//! Tells whether a file has changed, without reading it.

use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// A file's size and modification time.
#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct FileVersion {
    bytes: u64,
    /// Since the Unix epoch.
    modified: Duration,
}

impl FileVersion {
    pub fn of(path: &Path) -> Option<FileVersion> {
        let metadata = path.metadata().ok()?;
        let modified = metadata.modified().ok()?.duration_since(UNIX_EPOCH).unwrap_or_default();
        Some(FileVersion { bytes: metadata.len(), modified })
    }
}
