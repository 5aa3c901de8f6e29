//! An open file whose tensors are fetched when they are first needed, and never change afterwards.
//!
//! A tensor is mapped only where the system lets that be safe from writers, and is read into memory elsewhere.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use memmap2::MmapMut;
use parking_lot::Mutex;

use super::file::{io_error, within};
use super::mapping::Mapper;
use crate::{Array, DType, HostBytes, Result};

/// A file up to this size is read at once, so that a program may hold more of them than it may keep open.
const SMALL_FILE_BYTES: usize = 1 << 20;
/// A smaller tensor is not worth pages of its own.
const LEAST_MAPPED_BYTES: usize = 64 << 10;

pub(super) struct TensorFile {
    pub path: PathBuf,
    /// The lock guards its position.
    pub file: Mutex<File>,
    pub length: usize,
    modified: Option<SystemTime>,
    pub mapper: Mapper,
}

impl TensorFile {
    pub fn new(path: &Path, file: File) -> Result<Arc<TensorFile>> {
        let metadata = file.metadata().map_err(io_error)?;
        Ok(Arc::new(TensorFile {
            path: path.to_owned(),
            file: Mutex::new(file),
            length: metadata.len() as usize,
            modified: metadata.modified().ok(),
            mapper: Mapper::default(),
        }))
    }

    /// A lazy array of a range that lies within the file, and has the size of its elements.
    pub fn array(self: &Arc<Self>, range: Range<usize>, shape: &[usize], dtype: DType) -> Array {
        let file = self.clone();
        let fetch = move || {
            let failure = |error| within(format_args!("cannot read {}", file.path.display()), &io_error(error));
            file.fetch(range.clone()).map_err(failure)
        };
        match self.length {
            ..=SMALL_FILE_BYTES => fetch().map_or_else(Array::failed, |bytes| Array::from_host(bytes, shape, dtype)),
            _ => Array::from_fetch(Arc::new(fetch), shape, dtype),
        }
    }

    /// Fails if the file has been written to since it was opened. Renaming, replacing or removing it does no harm.
    pub fn check_unchanged(&self) -> io::Result<()> {
        let now = self.file.lock().metadata()?;
        if (now.len(), now.modified().ok()) != (self.length as u64, self.modified) {
            return Err(io::Error::other("it was changed while it was in use"));
        }
        Ok(())
    }

    /// Reads a range that is not empty into pages of its own.
    pub fn read_pages(&self, range: Range<usize>) -> io::Result<MmapMut> {
        let mut pages = MmapMut::map_anon(range.len())?;
        // Huge pages make the first touch quicker. Without them the memory works all the same.
        #[cfg(target_os = "linux")]
        let _ = pages.advise(memmap2::Advice::HugePage);
        self.read_into(range.start, &mut pages).map(|()| pages)
    }

    fn fetch(self: &Arc<Self>, range: Range<usize>) -> io::Result<HostBytes> {
        let bytes = if range.len() < LEAST_MAPPED_BYTES || self.length <= SMALL_FILE_BYTES {
            let mut bytes = vec![0; range.len()];
            self.read_into(range.start, &mut bytes).map(|()| Arc::new(bytes) as HostBytes)
        } else if let Some(mapped) = self.mapper.map(self, range.clone())? {
            return Ok(mapped);
        } else {
            self.read_pages(range).map(|pages| Arc::new(pages) as HostBytes)
        };
        self.check_unchanged().and(bytes)
    }

    fn read_into(&self, start: usize, bytes: &mut [u8]) -> io::Result<()> {
        let mut file = self.file.lock();
        file.seek(SeekFrom::Start(start as u64))?;
        file.read_exact(bytes)
    }
}
