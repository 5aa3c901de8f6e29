//! A temporary copy of a model whose weights are still on the Hub, so that the loaders can check it.
//!
//! Each file of weights is a sparse file of the real size that holds only the header.

use std::fs::{self, File};
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};

use ferrofuse::io::gguf_tensor_ranges;
use tempfile::TempDir;

use super::api::RemoteFile;
use super::cache::{RepoCache, create_parent, entries};
use super::client::Client;
use crate::{Error, Result};

const FOLDER_PREFIX: &str = "ferrofuse-headers-";
/// Locked while its folder is in use, and empty until it is locked.
const LOCK_FILE: &str = ".lock";
/// The first request is for this many bytes of a file.
const FIRST_BYTES: u64 = 8 << 10;
const MAX_HEADER_BYTES: u64 = 128 << 20;
/// A tensor up to this size that belongs to no layer may hold settings, as `rope_freqs` does.
const MAX_SETTINGS_BYTES: u64 = 8 << 10;

/// A model's config and file headers, in a temporary folder that lasts as long as this does.
///
/// It may lack the weights or have zeros for them, so it serves only for a plan or for random weights.
#[derive(Debug)]
pub struct Headers {
    path: PathBuf,
    _folder: Option<HeaderFolder>,
}

impl Headers {
    /// The folder or the GGUF file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// A model that needs no temporary folder.
    pub(super) fn in_cache(path: PathBuf) -> Headers {
        Headers { path, _folder: None }
    }
}

/// The temporary folder. If a killed run leaves one behind, the next to be made removes it.
#[derive(Debug)]
pub(super) struct HeaderFolder {
    _lock: File,
    folder: TempDir,
}

impl HeaderFolder {
    pub fn new(cache: &RepoCache) -> Result<HeaderFolder> {
        // Windows reserves a file's whole size, and the cache's disk is the one that must have that room anyway.
        let parent = if cfg!(windows) { cache.folder.clone() } else { std::env::temp_dir() };
        for name in entries(&parent).iter().filter(|name| name.starts_with(FOLDER_PREFIX)) {
            remove_if_abandoned(&parent.join(name));
        }
        let create = || {
            fs::create_dir_all(&parent)?;
            let folder = tempfile::Builder::new().prefix(FOLDER_PREFIX).tempdir_in(&parent)?;
            let mut lock = File::create(folder.path().join(LOCK_FILE))?;
            // On a file system without locks, the folder never counts as abandoned.
            if lock.lock().is_ok() {
                lock.write_all(b"locked")?;
            }
            Ok(HeaderFolder { _lock: lock, folder })
        };
        create().map_err(|error: io::Error| Error::file(&parent, error))
    }

    pub fn folder(&self) -> &Path {
        self.folder.path()
    }

    pub fn copy(&self, snapshot: &Path, name: &str) -> Result<()> {
        let path = self.folder().join(name);
        let copied = create_parent(&path).and_then(|()| fs::copy(snapshot.join(name), &path));
        copied.map(drop).map_err(|error| Error::file(&path, error))
    }

    /// Adds a file of weights. What is wrong with its header is left for the loaders to say.
    pub fn add_header(&self, client: &Client, file: &RemoteFile) -> Result<()> {
        let pieces =
            if file.name.ends_with(".gguf") { gguf_pieces(client, file)? } else { safetensors_pieces(client, file)? };
        let path = self.folder().join(&file.name);
        let write = || {
            create_parent(&path)?;
            let mut sparse = File::create(&path)?;
            sparse.set_len(file.size)?;
            pieces.iter().try_for_each(|(offset, bytes)| {
                sparse.seek(io::SeekFrom::Start(*offset))?;
                sparse.write_all(bytes)
            })
        };
        write().map_err(|error| Error::file(&path, error))
    }

    /// The same error, with the repository's name in place of the temporary folder.
    pub fn of_repository(&self, repository: &str, error: Error) -> Error {
        let (message, folder) = (error.to_string(), self.folder().display().to_string());
        if message.contains(&folder) { Error::Unsupported(message.replace(&folder, repository)) } else { error }
    }

    pub fn into_headers(self, path: PathBuf) -> Headers {
        Headers { path, _folder: Some(self) }
    }
}

/// The system releases a lock however its process ends.
fn remove_if_abandoned(folder: &Path) {
    let lock = folder.join(LOCK_FILE);
    let was_locked = lock.symlink_metadata().is_ok_and(|lock| lock.is_file() && lock.len() > 0);
    if was_locked && File::options().write(true).open(&lock).is_ok_and(|lock| lock.try_lock().is_ok()) {
        _ = fs::remove_dir_all(folder);
    }
}

/// Some bytes of a file, with their offset.
type Piece = (u64, Vec<u8>);

fn safetensors_pieces(client: &Client, file: &RemoteFile) -> Result<Vec<Piece>> {
    let start = client.read(file, 0..FIRST_BYTES)?;
    let length = start.first_chunk().map(|length| u64::from_le_bytes(*length));
    let end = length.filter(|&length| length <= MAX_HEADER_BYTES).map_or(0, |length| length + size_of::<u64>() as u64);
    Ok(vec![(0, start), (FIRST_BYTES, client.read(file, FIRST_BYTES..end)?)])
}

/// A GGUF header does not give its length, so more is read until it parses.
fn gguf_pieces(client: &Client, file: &RemoteFile) -> Result<Vec<Piece>> {
    let mut start = client.read(file, 0..FIRST_BYTES)?;
    let tensors = loop {
        let held = start.len() as u64;
        match gguf_tensor_ranges(&start, file.size) {
            Ok(tensors) => break tensors,
            Err(_) if held >= file.size.min(MAX_HEADER_BYTES) || !start.starts_with(b"GGUF") => break Vec::new(),
            Err(_) => start.extend(client.read(file, held..MAX_HEADER_BYTES.min(8 * held))?),
        }
    };
    let mut pieces = vec![(0, start)];
    for (name, range) in tensors {
        if !name.starts_with("blk.") && !range.is_empty() && range.end - range.start <= MAX_SETTINGS_BYTES {
            pieces.push((range.start, client.read(file, range)?));
        }
    }
    Ok(pieces)
}
