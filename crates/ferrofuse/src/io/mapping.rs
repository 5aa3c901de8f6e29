//! Files mapped into memory, and parts of them that give their pages back when they are dropped.

#![allow(unsafe_code)]

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use memmap2::Mmap;

use super::file::io_error;
use crate::{HostBytes, Result};

/// A whole file, read-only.
pub(super) struct Mapping(Arc<Mmap>);

struct Part {
    map: Arc<Mmap>,
    range: Range<usize>,
}

impl Mapping {
    pub fn new(file: &File) -> Result<Mapping> {
        // SAFETY: the bytes stay as they are unless someone changes the file in place, which the loaders' documentation
        // rules out. This crate's own writers replace a file instead.
        let map = unsafe { Mmap::map(file) }.map_err(io_error)?;
        Ok(Mapping(Arc::new(map)))
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// A range that lies within the file.
    pub fn part(&self, range: Range<usize>) -> HostBytes {
        Arc::new(Part { map: self.0.clone(), range })
    }
}

impl AsRef<[u8]> for Part {
    fn as_ref(&self) -> &[u8] {
        &self.map[self.range.clone()]
    }
}

#[cfg(unix)]
impl Drop for Part {
    fn drop(&mut self) {
        if !self.range.is_empty() {
            let advice = memmap2::UncheckedAdvice::DontNeed;
            // SAFETY: the mapping is shared and read-only, so a page that a neighbour still uses comes back from the file
            // with the same bytes. If the advice fails, the pages just stay.
            let _ = unsafe { self.map.unchecked_advise_range(advice, self.range.start, self.range.len()) };
        }
    }
}
