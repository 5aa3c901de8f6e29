//! An open file whose tensors are fetched when they are first needed, and never change afterwards.
//!
//! A tensor is mapped only where the system can protect the mapping from writers, and is read into memory elsewhere.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use memmap2::MmapMut;
use parking_lot::Mutex;

use super::file::{io_error, read_error};
use super::mapping::Mapper;
use crate::graph::HostSource;
use crate::{Array, DType, Error, HostBytes, Result};

/// A file up to this size is read at once, so that a program may hold more of them than it may keep open.
const SMALL_FILE_BYTES: usize = 1 << 20;
/// A smaller tensor is not worth pages of its own.
const MIN_MAPPED_BYTES: usize = 64 << 10;

pub(super) struct TensorFile {
    pub path: PathBuf,
    /// The lock guards its position.
    pub file: Mutex<File>,
    pub length: usize,
    modified: Option<SystemTime>,
    pub mapper: Mapper,
}

/// The part of a file that holds one tensor.
struct Tensor {
    file: Arc<TensorFile>,
    range: Range<usize>,
}

impl Tensor {
    fn failure(&self, error: io::Error) -> Error {
        read_error(&self.file.path, &io_error(error))
    }
}

impl HostSource for Tensor {
    fn fetch(&self) -> Result<HostBytes> {
        self.file.fetch(self.range.clone()).map_err(|error| self.failure(error))
    }

    /// These are not mapped, since a mapping is copied whole where it cannot be guarded.
    fn read(&self, pieces: &mut [(usize, &mut [u8])]) -> Result<()> {
        let read =
            pieces.iter_mut().try_for_each(|(start, piece)| self.file.read_into(self.range.start + *start, piece));
        self.file.check_unchanged().and(read).map_err(|error| self.failure(error))
    }

    #[cfg(target_os = "linux")]
    fn prefetch(&self, range: Range<usize>) {
        super::mapping::prefetch(&self.file, self.range.start + range.start, range.len());
    }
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

    /// A lazy array of a range that is within the file, and has the size of its elements.
    pub fn array(self: &Arc<Self>, range: Range<usize>, shape: &[usize], dtype: DType) -> Array {
        let tensor = Tensor { file: self.clone(), range };
        match self.length {
            ..=SMALL_FILE_BYTES => {
                tensor.fetch().map_or_else(Array::failed, |bytes| Array::from_host(bytes, shape, dtype))
            }
            _ => Array::from_source(Arc::new(tensor), shape, dtype),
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
        // Huge pages mean fewer page faults. This is only advice, so an error is ignored.
        #[cfg(target_os = "linux")]
        let _ = pages.advise(memmap2::Advice::HugePage);
        self.read_into(range.start, &mut pages).map(|()| pages)
    }

    fn fetch(self: &Arc<Self>, range: Range<usize>) -> io::Result<HostBytes> {
        let bytes = if range.len() < MIN_MAPPED_BYTES || self.length <= SMALL_FILE_BYTES {
            let mut bytes = vec![0; range.len()];
            self.read_into(range.start, &mut bytes).map(|()| Arc::new(bytes) as HostBytes)
        } else if let Some(mapped) = self.mapper.map(self, range.clone())? {
            return Ok(mapped);
        } else {
            self.read_pages(range).map(|pages| Arc::new(pages) as HostBytes)
        };
        self.check_unchanged().and(bytes)
    }

    #[cfg(unix)]
    fn read_into(&self, start: usize, bytes: &mut [u8]) -> io::Result<()> {
        std::os::unix::fs::FileExt::read_exact_at(&*self.file.lock(), bytes, start as u64)
    }

    #[cfg(not(unix))]
    fn read_into(&self, start: usize, bytes: &mut [u8]) -> io::Result<()> {
        use io::{Read, Seek, SeekFrom};

        let mut file = self.file.lock();
        file.seek(SeekFrom::Start(start as u64))?;
        file.read_exact(bytes)
    }
}
