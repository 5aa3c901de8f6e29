//! Windows refuses writers while a file is open for readers alone. Other systems have no such means, and map nothing.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use memmap2::{Mmap, MmapOptions};

use crate::HostBytes;
use crate::io::tensor_file::TensorFile;

#[derive(Default)]
pub(in crate::io) struct Mapper {}

struct Part {
    map: Mmap,
    _file: Arc<TensorFile>,
}

impl Mapper {
    /// A range of the file in place, on Windows alone.
    pub fn map(&self, file: &Arc<TensorFile>, range: Range<usize>) -> io::Result<Option<HostBytes>> {
        if !cfg!(windows) {
            return Ok(None);
        }
        // SAFETY: the file was opened without sharing it with writers, and the part keeps it open.
        let map = unsafe { MmapOptions::new().offset(range.start as u64).len(range.len()).map(&*file.file.lock()) }?;
        Ok(Some(Arc::new(Part { map, _file: file.clone() })))
    }
}

impl AsRef<[u8]> for Part {
    fn as_ref(&self) -> &[u8] {
        &self.map
    }
}
