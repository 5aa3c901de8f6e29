//! One model's part of the Hugging Face cache, in the layout that the Python tools read and write too.
//!
//! `refs/main` holds a commit, `snapshots/COMMIT/NAME` links to `blobs/ETAG`, and an empty `.no_exist/COMMIT/NAME`
//! records that the model has no such file.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{home, is_plain_name, path_variable};

pub struct RepoCache {
    folder: PathBuf,
    locks: PathBuf,
}

/// What the cache knows of a file.
pub enum Entry {
    Present(PathBuf),
    Absent,
    Unknown,
}

impl RepoCache {
    pub fn new(id: &str) -> Result<RepoCache> {
        let root = path_variable("HF_HUB_CACHE").or_else(|| Some(home()?.join("hub")));
        let root = root.context("there is no home folder to keep models in; set HF_HOME")?;
        let name = format!("models--{}", id.replace('/', "--"));
        Ok(RepoCache { folder: root.join(&name), locks: root.join(".locks").join(name) })
    }

    pub fn commit(&self) -> Option<String> {
        let text = fs::read_to_string(self.folder.join("refs/main")).ok()?;
        Some(text.trim().to_owned()).filter(|commit| is_plain_name(commit))
    }

    pub fn set_commit(&self, commit: &str) -> Result<()> {
        let draft = self.folder.join(format!("refs/.main-{}", std::process::id()));
        let write = || {
            create_parent(&draft)?;
            fs::write(&draft, commit)?;
            fs::rename(&draft, self.folder.join("refs/main"))
        };
        write().with_context(|| format!("cannot write to {}; set HF_HOME to another folder", self.folder.display()))
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn entry(&self, commit: &str, name: &str) -> Entry {
        let path = self.snapshot(commit).join(name);
        if path.is_file() {
            Entry::Present(path)
        } else if self.absence_marker(commit, name).exists() {
            Entry::Absent
        } else {
            Entry::Unknown
        }
    }

    pub fn has(&self, commit: &str, name: &str) -> bool {
        matches!(self.entry(commit, name), Entry::Present(_))
    }

    /// Notes that the model has no such file. In a read-only cache the Hub is simply asked again next time.
    pub fn mark_absent(&self, commit: &str, name: &str) {
        let marker = self.absence_marker(commit, name);
        create_parent(&marker).and_then(|()| fs::write(&marker, "")).ok();
    }

    /// Adds a file. `complete` gets what an earlier attempt left, and the file takes its name only once that succeeds.
    pub fn store(
        &self,
        commit: &str,
        name: &str,
        etag: &str,
        complete: impl FnOnce(&mut File) -> Result<()>,
    ) -> Result<PathBuf> {
        let lock = open(&self.locks.join(format!("{etag}.lock")))?;
        lock.lock().context("cannot lock the cache")?;

        let (blob, path) = (self.folder.join("blobs").join(etag), self.snapshot(commit).join(name));
        if path.is_file() {
            return Ok(path);
        }
        if !blob.is_file() {
            let partial_path = blob.with_added_extension("incomplete");
            let mut partial = open(&partial_path)?;
            complete(&mut partial)?;
            partial.sync_all()?;
            drop(partial);
            fs::rename(partial_path, &blob)?;
        }
        create_parent(&path)?;
        let relative = Path::new(&"../".repeat(name.split('/').count() + 1)).join("blobs").join(etag);
        link(&relative, &path).or_else(|_| fs::rename(&blob, &path))?;
        Ok(path)
    }

    fn absence_marker(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }
}

fn create_parent(path: &Path) -> io::Result<()> {
    path.parent().map_or(Ok(()), fs::create_dir_all)
}

fn open(path: &Path) -> Result<File> {
    let open = |()| File::options().read(true).write(true).create(true).truncate(false).open(path);
    create_parent(path).and_then(open).with_context(|| format!("cannot write {}", path.display()))
}

/// Makes a symbolic link, where the system and the file system allow it.
fn link(target: &Path, path: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::symlink(target, path);
    #[cfg(windows)]
    return std::os::windows::fs::symlink_file(target, path);
}
